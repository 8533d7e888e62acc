#pragma once

#include <Mila/Compute/Pool/Address.hpp>

#include <atomic>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// The host's copy of a sleeping pool's bytes, with no gaps between them. It lies on huge pages that are not pinned:
/// pinning takes longer than copying.
class SavedBytes {
public:
    SavedBytes() = default;
    SavedBytes(const SavedBytes&) = delete;
    SavedBytes& operator=(const SavedBytes&) = delete;
    ~SavedBytes() { release(); }

    /// How much more host memory it would take to hold so many bytes.
    [[nodiscard]] std::size_t shortOf(std::size_t bytes) const noexcept { return beyond(bytes, heldBytes()); }

    /// Makes room for these spans, which are in order of address, in place of what it held. Throws `std::bad_alloc`.
    void prepareFor(const std::vector<Span>& spans);

    /// Keeps those bytes of `part` that lie in its spans. Several threads may call it, for parts that lie apart.
    void save(Span part, const std::byte* bytes) noexcept;

    /// Writes all of `part`: what was saved, and zeros between.
    void restore(Span part, std::byte* bytes) const noexcept;

    /// Forgets the contents, and keeps the memory for the next sleep.
    void clear() noexcept { entries_.clear(); }
    void release() noexcept;

    [[nodiscard]] bool empty() const noexcept { return entries_.empty(); }

    /// Any thread may ask.
    [[nodiscard]] std::size_t heldBytes() const noexcept { return held_; }

private:
    struct Entry : Span {
        std::size_t offset = 0;
    };

    /// Calls `visit(offset in part, saved bytes, count)` for each stretch of `part` that it has.
    template <class Visitor> void forEachStretch(Span part, Visitor visit) const;
    void shrinkTo(std::size_t bytes) noexcept;

    std::vector<Entry> entries_;
    std::byte* start_ = nullptr;
    std::size_t reserved_ = 0;
    std::atomic<std::size_t> held_{0};
};

} // namespace Mila::Dnn::Compute::Detail
