#pragma once

#include <Support/Basics.hpp>

#include <map>

/// A source that knows which physical byte each address is.
class TrackingSource final : public PageSource {
public:
    using Span = Detail::Span;

    TrackingSource(Layout layout, std::size_t granularity) : PageSource({layout, granularity, 64 * gibi}) {}

    // Side by side, to tempt the pool into merging them.
    Address reserve(std::size_t bytes) override {
        ++objects;
        return std::exchange(next_, Detail::roundUp(next_ + bytes, 2 * mebi));
    }

    Handle create(std::size_t bytes) override { return shape().layout <= Layout::segments ? 0 : reserve(bytes); }
    void destroy(Handle page) noexcept override { objects -= page != 0 ? 1 : 0; }
    void unreserve(Address /*address*/, std::size_t /*bytes*/) noexcept override { --objects; }

    void map(Address address, std::size_t bytes, Handle page) override {
        EXPECT_TRUE(mapped_.emplace(address, Span{page != 0 ? page : address, bytes}).second);
    }

    void unmap(Address address, std::size_t bytes) noexcept override {
        onUnmap({address, bytes});
        EXPECT_EQ(mapped_.erase(address), 1U);
    }

    void enable(Address /*address*/, std::size_t /*bytes*/) override { whileMapping(); }
    std::optional<std::size_t> addressRoom() override { return room; }

    /// Throws where a part is not mapped.
    [[nodiscard]] std::vector<Span> physical(Span block) const {
        std::vector<Span> spans;
        for (Address at = block.address; at < block.end(); at += spans.back().size) {
            const auto& [start, page] = *std::prev(mapped_.upper_bound(at));
            if (at >= start + page.size) {
                throw std::logic_error("a live block is not mapped");
            }
            spans.push_back({page.address + (at - start), std::min(block.end(), start + page.size) - at});
        }
        return spans;
    }

    int objects = 0;
    std::optional<std::size_t> room;
    std::function<void()> whileMapping = [] {};
    std::function<void(Span)> onUnmap = [](Span /*addresses*/) {};

private:
    Address next_ = Address{1} << 50;
    std::map<Address, Span> mapped_{{0, {}}};
};
