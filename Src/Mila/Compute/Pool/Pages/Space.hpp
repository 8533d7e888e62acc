#pragma once

#include <Mila/Compute/Platform/BiasedLock.hpp>
#include <Mila/Compute/Pool/Heap/Survey.hpp>

namespace Mila::Dnn::Compute::Detail {

struct Range;

/// An arena that threads share and that can grow: the base of a lane and of the commons.
/// With its lock held, no call is made that a driver could hold up.
class Space {
public:
    using Guard = BiasedLock::Guard;

    /// The arena is made when it is first needed.
    Arena& arena() MILA_REQUIRES(lock) {
        if (!arena_) {
            arena_ = std::make_unique<Arena>();
        }
        return *arena_;
    }

    /// All that it has, used or free. Any thread may ask.
    [[nodiscard]] std::size_t bytes() const noexcept { return bytes_.get(); }

    /// Call it after memory has joined or left the arena.
    void recount() noexcept MILA_REQUIRES(lock) { bytes_.set(arena_ ? arena_->heap().bytes() : 0); }

    /// Moves idle stitches to `evicted`, until those that stay map at most `keptBytes`.
    void evictStitches(std::size_t keptBytes, Stitches& evicted) noexcept {
        if (const Guard guard(lock); arena_ && !keepsLayout()) {
            arena_->stitches().evict(keptBytes, evicted);
        }
    }

    /// Whether every address that a block has had in it must stay usable. Any thread may ask.
    [[nodiscard]] bool keepsLayout() const noexcept { return keepsLayout_.load(std::memory_order_relaxed); }

    /// Adds its memory to the survey.
    void survey(Survey& survey) {
        if (const Guard guard(lock); arena_) {
            survey.add(*arena_);
        }
    }

    /// Appends its free memory.
    void listHoles(std::vector<Span>& holes) {
        if (const Guard guard(lock); arena_) {
            arena_->heap().visitLargest([&holes](const Block& hole) { return holes.push_back(hole), true; });
        }
    }

    BiasedLock lock;

protected:
    /// Forgets all its memory, and moves its stitches to `removed`.
    void dropArena(Stitches& removed) noexcept MILA_REQUIRES(lock) {
        if (arena_) {
            arena_->stitches().removeAll(removed);
        }
        arena_.reset();
        growsInto_.reset();
        recount();
    }

    std::unique_ptr<Arena> arena_ MILA_GUARDED_BY(lock);
    std::atomic<bool> keepsLayout_{false};

private:
    friend class PageGrowth;

    Counter bytes_;
    std::weak_ptr<Range> growsInto_ MILA_GUARDED_BY(lock);
};

} // namespace Mila::Dnn::Compute::Detail
