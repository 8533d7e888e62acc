#pragma once

#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Pool/Backing.hpp>
#include <Mila/Compute/Pool/PageSource.hpp>

#include <memory>

namespace Mila::Dnn::Compute {

/// Addresses with no memory behind them. It counts the driver calls that a GPU would get.
class DryRunSource final : public PageSource {
public:
    DryRunSource() : DryRunSource(Backing::pages, std::make_shared<std::atomic<Address>>(firstAddress())) {}

    /// For a region: its addresses lie apart from those of its parent's source.
    DryRunSource(const DryRunSource& parent, Backing backing) : DryRunSource(backing, parent.next_) {}

    Address reserve(std::size_t bytes) override {
        countCalls();
        return next_->fetch_add(bytes);
    }

    Handle create(std::size_t /*bytes*/) override {
        countCalls();
        return 0;
    }

    void map(Address /*address*/, std::size_t /*bytes*/, Handle /*page*/) override { countCalls(); }
    void enable(Address /*address*/, std::size_t /*bytes*/) override { countCalls(); }
    void unreserve(Address /*address*/, std::size_t /*bytes*/) noexcept override { countCalls(); }
    void destroy(Handle /*page*/) noexcept override { countCalls(); }
    void unmap(Address /*address*/, std::size_t /*bytes*/) noexcept override { countCalls(); }

private:
    static constexpr std::size_t capacity = std::size_t{1} << 44;

    DryRunSource(Backing backing, std::shared_ptr<std::atomic<Address>> next) noexcept
        : PageSource({.layout = backing == Backing::segments ? Layout::segments : Layout::stitchedRange,
                      .capacity = capacity,
                      .sleep = Sleep::empty,
                      .largePages = backing == Backing::largePages}),
          next_(std::move(next)) {}

    // Above any real address, so that touching one faults. Each dry run has its own, since one may sleep.
    static Address firstAddress() {
        constexpr Address places = 1024;
        return (Address{1} << 60) + (Detail::processWide<Count>().made++ % places << 53);
    }

    struct Count {
        static constexpr const char* processName = "DryRuns";
        std::atomic<Address> made{0};
    };

    std::shared_ptr<std::atomic<Address>> next_;
};

} // namespace Mila::Dnn::Compute
