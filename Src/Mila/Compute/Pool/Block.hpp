#pragma once

#include <Mila/Compute/Pool/Address.hpp>

#include <memory>
#include <vector>

namespace Mila::Dnn::Compute {
class Timeline;
}

namespace Mila::Dnn::Compute::Detail {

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

/// The record of one span of a heap. What its neighbours need of it is in its first cache line.
struct alignas(64) Block : Extent {
    Block* before = nullptr; ///< Neighbours by address. An edge block stands at each end.
    Block* after = nullptr;
    Block* next = nullptr; ///< In the bin, the table's bucket or the spare list.
    Block** link = nullptr; ///< What points at it in the bin.
    std::uint16_t bin = 0;
    bool free = false;
    bool shared = false; ///< Also used on other streams.
    std::uint32_t tenure = 0; ///< Of its lane, when it was made.
    Address key = 0; ///< The address that the user holds.
    std::size_t requested = 0;
    Stitch* stitch = nullptr; ///< Set on the first piece of a stitched allocation.
    std::uint64_t freedAt = 0; ///< Its own lane's ticket at the last free that may concern it.
    std::uint32_t fences = 0; ///< How many must pass before a deferred free takes effect.
    std::shared_ptr<Timeline> freedOn; ///< Only while its lane has it parked.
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

    /// Makes sure that the next `count` calls of `get` do not throw.
    void reserve(std::size_t count) {
        std::size_t spares = 0;
        for (const Block* block = spare_; block != nullptr && spares < count; block = block->next) {
            ++spares;
        }
        for (; spares < count; spares += slabBlocks) {
            refill();
        }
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

} // namespace Mila::Dnn::Compute::Detail
