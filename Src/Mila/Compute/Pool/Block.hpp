#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace Mila::Dnn::Compute {

/// An address as a number: the pool never reads or writes the memory that it manages.
using Address = std::uintptr_t;

namespace Detail {

inline constexpr std::size_t mebibyte = std::size_t{1} << 20;

/// `step` is a power of two.
constexpr std::size_t roundUp(std::size_t value, std::size_t step) noexcept { return (value + step - 1) & ~(step - 1); }

/// A hash whose low bits differ even for aligned addresses.
constexpr std::size_t scatter(Address address) noexcept { return address * 0x9E3779B97F4A7C15U >> 36; }

inline Address toAddress(const void* pointer) noexcept { return reinterpret_cast<Address>(pointer); }

inline void* toPointer(Address address) noexcept {
    return reinterpret_cast<void*>(address); // NOLINT(performance-no-int-to-ptr)
}

struct Span {
    Address address = 0;
    std::size_t size = 0;

    [[nodiscard]] Address end() const noexcept { return address + size; }
    [[nodiscard]] bool contains(Span other) const noexcept { return address <= other.address && other.end() <= end(); }
};

/// A span and the reservation that it lies in. Spans of two reservations never merge.
struct Extent : Span {
    void* origin = nullptr;
};

struct Stitch;

/// The record of one span of a heap.
struct Block : Extent {
    Block* before = nullptr; ///< Neighbours by address. An edge block stands at each end.
    Block* after = nullptr;
    Block* next = nullptr; ///< In the bin, the table's bucket or the spare list.
    Block** link = nullptr; ///< What points at it in the bin.
    Address key = 0; ///< The address that the user holds.
    std::size_t requested = 0;
    Stitch* stitch = nullptr; ///< Set on the first piece of a stitched allocation.
    std::uint64_t freedAt = 0; ///< Its own lane's ticket at the last free that may concern it.
    std::uint16_t bin = 0;
    bool free = false;
    bool shared = false; ///< Also used on other streams.
    std::uint16_t fences = 0; ///< How many must pass before a deferred free takes effect.
};

/// Recycles block records. A record stays readable for the store's life, so a stale hint is harmless.
class BlockStore {
public:
    /// Records come back with `free`, `shared`, `stitch` and `fences` clear.
    Block* get() {
        if (spare_ == nullptr) [[unlikely]] {
            refill();
        }
        Block* block = spare_;
        spare_ = block->next;
        return block;
    }

    void put(Block* block) noexcept {
        block->free = false;
        block->next = spare_;
        spare_ = block;
    }

    [[nodiscard]] std::size_t bytes() const noexcept { return slabs_.size() * slabBlocks * sizeof(Block); }

private:
    static constexpr std::size_t slabBlocks = 128;

    [[gnu::noinline]] void refill() {
        for (Block& block : slabs_.emplace_back(slabBlocks)) {
            put(&block);
        }
    }

    Block* spare_ = nullptr;
    std::vector<std::vector<Block>> slabs_;
};

} // namespace Detail
} // namespace Mila::Dnn::Compute
