#include <Mila/Compute/Platform/PairGuard.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Platform/System.hpp>
#include <Mila/Compute/Pool/Pages/PageGrowth.hpp>
#include <Mila/Compute/Pool/Pages/SegmentGrowth.hpp>
#include <Mila/Compute/Pool/Tuning.hpp>

namespace Mila::Dnn::Compute::Detail {

std::unique_ptr<Growth> Growth::forSource(PageSource& source, Quota& quota, const std::string& name) {
    switch (source.shape().layout) {
    case PageSource::Layout::exact:
        return std::make_unique<ExactGrowth>(source, quota, name);
    case PageSource::Layout::segments:
        return std::make_unique<SegmentGrowth>(source, quota, name);
    default:
        return std::make_unique<PageGrowth>(source, quota, name);
    }
}

Growth::Growth(PageSource& source, Quota& quota, const std::string& name)
    : source_(&source), quota_(&quota),
      pages_(source, quota,
             [this](Span span) {
                 const Mutex::Guard guard(lostMutex_);
                 return lost_.lower_bound(span.address) != lost_.lower_bound(span.end());
             }),
      name_(&name) {}

void Growth::checkOpen() const {
    if (mode_ != Mode::open) {
        throwAsleep(*name_);
    }
}

Block* Growth::supply(Space& space, const Need& need) {
    const ScopeExit atEnd([&] {
        if (need.mayWait || !source_->shape().releaseWaits) {
            unreserveEmptyRanges();
        }
    });
    try {
        const Mutex::Guard guard(mutex_);
        checkOpen();
        return makeRoom(space, need);
    } catch (const std::bad_alloc&) {
        return nullptr;
    }
}

// The host gives pages that it does not have, until they are touched, and a segment fails in one call.
std::size_t Growth::ceiling() const {
    const std::size_t before = held();
    const auto free = stitches() ? source_->freeBytes() : std::nullopt;
    const std::size_t room = std::min(quota_->room(), free.value_or(unbounded));
    const std::size_t own = std::max(before, held());
    return own + std::min(room, unbounded - own);
}

std::size_t Growth::checkedGrowth(std::size_t bytes) const {
    bytes = roundUp(bytes, source_->shape().granularity);
    if (bytes > quota_->room() || (bytes >= Tuning::growthWorthAsking && held() + bytes > ceiling())) {
        throw std::bad_alloc();
    }
    return bytes;
}

Block* Growth::addInUse(Space& space, Extent extent) {
    try {
        const Space::Guard guard(space.lock);
        Block* block = space.arena().heap().add(extent);
        block->key = block->address;
        space.recount();
        return block;
    } catch (const std::bad_alloc&) {
        pages_.release(extent);
        throw;
    }
}

bool Growth::movePages(Space& from, const SpanFilter& filter, Space& to, std::size_t size) {
    const std::size_t granularity = source_->shape().granularity;
    const Mutex::Guard growing(mutex_);
    const PairGuard guard(from.lock, to.lock);
    std::vector<Run> runs;
    for (const Run& run : from.arena().largestRuns(granularity, size, filter)) {
        for (const Span pages : pages_.wholePages(run, false)) {
            runs.push_back({pages, run.hole});
        }
    }
    // The first pages of the smallest run that is enough, or else the largest runs.
    std::ranges::sort(runs, std::greater(), &Run::size);
    const auto tooSmall = std::ranges::partition_point(runs, [size](const Run& run) { return run.size >= size; });
    runs.erase(runs.begin(), tooSmall != runs.begin() ? tooSmall - 1 : tooSmall);
    std::size_t missing = size;
    for (Run& run : runs) {
        run.size = missing != 0 ? pages_.boundaryFrom(run.address + std::min(missing, run.size)) - run.address : 0;
        run.size = run.size <= 2 * roundUp(size, granularity) ? run.size : 0; // A large page would be wasted.
        missing -= std::min(missing, run.size);
    }
    std::erase_if(runs, [](const Run& run) { return run.size == 0; });
    std::ranges::sort(runs, {}, &Run::address); // So that each `hole` is still what lies beyond the runs before.
    for (const Run& run : runs) {
        from.arena().hand(run, to.arena());
        from.recount();
        to.recount();
    }
    return !runs.empty();
}

void Growth::releasePages(Space& space, const SpanFilter& filter, bool discard, std::size_t goal) {
    const ScopeExit atEnd([this] { unreserveEmptyRanges(); });
    const Mutex::Guard growing(mutex_);
    if (mode_ == Mode::frozen || (unmapRetired(), space.bytes() == 0)) {
        return;
    }
    std::vector<Span> removed;
    const ScopeExit release([&]() MILA_UNCHECKED_LOCKS {
        for (const Span pages : removed) {
            pages_.release(pages);
        }
    });
    const Space::Guard guard(space.lock);
    auto runs = space.arena().largestRuns(source_->shape().granularity, unbounded, filter);
    std::ranges::sort(runs, {}, &Run::address); // So that each `hole` is still what lies beyond the pages before.
    std::size_t excess = goal != 0 ? beyond(held(), goal) : unbounded; // Pages that sleep are not held.
    for (const Run& run : runs) {
        for (Span pages : pages_.wholePages(run, true)) {
            if (excess != 0) {
                pages.size = pages_.boundaryFrom(pages.address + std::min(excess, pages.size)) - pages.address;
                excess -= std::min(excess, pages.size);
                removed.reserve(std::bit_ceil(removed.size() + 1));
                removed.push_back(space.arena().heap().remove(run.hole, pages));
                space.recount();
            }
        }
    }
    for (const Run& run :
         discard ? space.arena().largestRuns(Tuning::leastTrimmedBytes, unbounded, filter) : std::vector<Run>()) {
        source_->discard(run.address, run.size);
    }
}

Extensible* Growth::addExtensible(Extensibles& all, std::size_t rangeBytes) {
    const ScopeExit atEnd([this] { unreserveEmptyRanges(); });
    try {
        const Mutex::Guard guard(mutex_);
        checkOpen();
        const auto range = pages_.reserveKept(rangeBytes);
        ScopeExit rollback([&]() MILA_UNCHECKED_LOCKS { pages_.dropKept(*range); });
        Extensible* block = all.add(range);
        rollback.cancel();
        return block;
    } catch (const std::bad_alloc&) {
        return nullptr;
    }
}

// Spare pages go only under the mutex, so the block's pages are then those of its range.
bool Growth::extend(Extensibles& all, Extensible& block, std::size_t size) {
    try {
        const Mutex::Guard guard(mutex_);
        checkOpen();
        if (const std::size_t mapped = block.range->top - block.address; mapped < size) {
            std::ignore = checkedGrowth(size - mapped);
            pages_.growKept(block.range, size);
            all.setMapped(block, size);
        }
        all.setSize(block, size);
        return true;
    } catch (const std::bad_alloc&) {
        return false;
    }
}

void Growth::releaseSpare(Extensibles& all, std::size_t bytes) {
    const ScopeExit atEnd([this] { unreserveEmptyRanges(); });
    const Mutex::Guard guard(mutex_);
    if (mode_ == Mode::frozen) {
        return;
    }
    for (const auto& [pages, range] : all.takeSpare(bytes)) {
        pages_.release(pages);
        if (range) {
            pages_.dropKept(*range);
        }
    }
}

void Growth::retire(Stitches& stitches) {
    if (stitches.empty()) {
        return;
    }
    const Mutex::Guard guard(mutex_);
    retired_.splice(retired_.end(), stitches);
}

// The driver unmaps without waiting for kernels, so the fence comes first.
void Growth::unmapRetired() {
    for (auto stitch = retired_.begin(); stitch != retired_.end();) {
        if (std::ranges::all_of(stitch->lastWork, &Fence::passed)) {
            pages_.unstitch(*stitch);
            stitch = retired_.erase(stitch);
        } else {
            ++stitch;
        }
    }
}

std::vector<Fence> Growth::retiredFences() {
    std::vector<Fence> fences;
    const Mutex::Guard guard(mutex_);
    for (const Stitch& stitch : retired_) {
        std::ranges::remove_copy_if(stitch.lastWork, std::back_inserter(fences), &Fence::reached);
    }
    return fences;
}

// Returning a segment waits for the device, so the mutex is not held meanwhile.
void Growth::unreserveEmptyRanges() noexcept MILA_UNCHECKED_LOCKS {
    std::unique_lock lock(mutex_);
    while (const auto range = pages_.takeEmptyRange()) {
        ++rangesInFlight_;
        lock.unlock();
        pages_.unreserve(*range);
        --rangesInFlight_;
        lock.lock();
    }
}

void Growth::awaitReleases() const {
    while (rangesInFlight_ > 0) {
        System::sleepFor(Tuning::pauseForReleases);
    }
}

void Growth::releaseAll(Stitches& stitches, Extensibles& extensibles) noexcept {
    {
        const Mutex::Guard guard(mutex_);
        retired_.splice(retired_.end(), stitches);
        for (; !retired_.empty(); retired_.pop_front()) {
            pages_.unstitch(retired_.front());
        }
        extensibles.clear([this](Range& range) MILA_UNCHECKED_LOCKS { pages_.dropKept(range); });
        pages_.release({0, std::numeric_limits<Address>::max()});
    }
    unreserveEmptyRanges();
}

void Growth::noteLost(std::set<Address> lost) noexcept {
    const Mutex::Guard guard(lostMutex_);
    lost_.merge(lost);
    anyLost_ = !lost_.empty();
}

bool Growth::forgetLost(Address address) noexcept {
    const Mutex::Guard guard(lostMutex_);
    const bool found = lost_.erase(address) != 0;
    anyLost_ = !lost_.empty();
    return found;
}

std::size_t Growth::validate() {
    const Mutex::Guard guard(mutex_);
    return pages_.validate();
}

} // namespace Mila::Dnn::Compute::Detail
