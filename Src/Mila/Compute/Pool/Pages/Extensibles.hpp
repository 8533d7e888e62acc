#pragma once

#include <Mila/Compute/Platform/Mutex.hpp>
#include <Mila/Compute/Pool/Pages/PageTable.hpp>

#include <list>

namespace Mila::Dnn::Compute::Detail {

/// A block that grows in place. It has a range to itself, and lies in no heap.
///
/// Its `size` is the part of the range that it uses. The pages from there up to `mappedBytes` are *spare*: they count
/// as the pool's free memory, and the block has them back without a driver call until the pool wants them.
struct Extensible : Block {
    std::shared_ptr<Range> range;
    std::size_t mappedBytes = 0;
    std::size_t capacity = 0;
    std::vector<Fence> lastWork; ///< On the spare pages. It has room for two.
    std::list<Extensible>* list = nullptr; ///< The one that it is in.
    std::list<Extensible>::iterator place;
};

/// The records of a pool's extensible blocks, live or freed. Thread-safe; it calls no driver and no timeline.
class Extensibles {
public:
    /// Spare pages that are no longer a block's. With a range, that has no block any more either.
    struct Released {
        Span pages;
        std::shared_ptr<Range> range;
    };

    /// An empty block in a new range.
    Extensible* add(std::shared_ptr<Range> range);

    /// An empty block in a freed one's range of about that size, whose work `follower` follows. Null if there is none.
    Extensible* reuse(std::size_t rangeBytes, const Timeline* follower) noexcept;

    /// Makes the block use so many bytes, unless some of them have no pages; returns how many have none.
    /// `work` may touch what it leaves.
    std::size_t setSize(Extensible& block, std::size_t size, std::vector<Fence> work = {}) noexcept;
    void setMapped(Extensible& block, std::size_t bytes) noexcept;

    /// Takes a freed block.
    void takeBack(Extensible& block, FencePair work) noexcept;

    /// Takes about `bytes` of the spare pages whose work is known to have ended, those of freed blocks first.
    /// If `unbounded`, the ranges of freed blocks that have no pages go too.
    std::vector<Released> takeSpare(std::size_t bytes);

    /// What spare pages still wait for: the last fence of each timeline.
    [[nodiscard]] std::vector<Fence> fences();

    /// Forgets all blocks, and calls `visit(range)` for each.
    template <class Visitor> void clear(Visitor visit) noexcept {
        const Mutex::Guard guard(mutex_);
        for (auto* list : {&full_, &shrunk_, &freed_}) {
            for (; !list->empty(); list->pop_front()) {
                visit(*list->front().range);
            }
        }
        spareBytes_.set(0);
        liveBlocks_.set(0);
        blocksInUse_.set(0);
    }

    /// The pages of each block that has some.
    [[nodiscard]] std::vector<Span> spans();

    /// Throws `std::logic_error` if an invariant is broken. Returns the bytes in pages.
    std::size_t validate();

    [[nodiscard]] std::size_t metadataBytes() noexcept;
    [[nodiscard]] std::size_t spareBytes() const noexcept { return spareBytes_.get(); }
    [[nodiscard]] std::size_t liveBlocks() const noexcept { return liveBlocks_.get(); }

    /// The live ones that are not empty.
    [[nodiscard]] std::size_t blocksInUse() const noexcept { return blocksInUse_.get(); }

    /// For a fork. It comes after a lane's lock.
    Mutex& mutex() noexcept { return mutex_; }

private:
    static std::size_t spareOf(const Extensible& block) noexcept { return block.mappedBytes - block.size; }

    /// Gives a block those figures, and moves it to the end of the list that they ask for.
    void update(Extensible& block, std::size_t size, std::size_t mappedBytes, bool live) noexcept MILA_REQUIRES(mutex_);

    Mutex mutex_;
    std::list<Extensible> full_; ///< Live, with no spare page. The mutex guards all three.
    std::list<Extensible> shrunk_; ///< Live, with some.
    std::list<Extensible> freed_; ///< Oldest first.
    Counter spareBytes_;
    Counter liveBlocks_;
    Counter blocksInUse_;
};

} // namespace Mila::Dnn::Compute::Detail
