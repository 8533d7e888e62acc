// A pool's life, its slow paths and its reports.
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/Diversions.hpp>
#include <Mila/Compute/Pool/Pool.hpp>
#include <Mila/Compute/Pool/Recorder.hpp>

#include <fmt/format.h>

#include <cstdio>
#include <deque>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;

struct PoolCount {
    static constexpr const char* processName = "PoolCount";
    std::atomic<std::size_t> made{0};
};

// The heap's bins end above this.
constexpr std::size_t largestCapacity = std::size_t{1} << 47;

std::string describe(std::optional<std::size_t> bytes, const char* otherwise = "") {
    return bytes ? fmt::format("{} bytes ({:.1f} MiB)", *bytes, static_cast<double>(*bytes) / mebibyte) : otherwise;
}

} // namespace

OutOfMemory::OutOfMemory(std::string_view memoryName, const Figures& figures)
    : message_(fmt::format("out of {}: requested {}, live {}, held {}, free {}, limit {}", memoryName,
                           describe(figures.requestedBytes), describe(figures.liveBytes), describe(figures.heldBytes),
                           describe(figures.freeBytes, "unknown"), describe(figures.limitBytes, "none"))),
      figures_(figures) {}

Pool::Pool(Settings settings, std::unique_ptr<PageSource> source)
    : slot_(processWide<PoolCount>().made++ % Timeline::laneSlots), alignment_(settings.alignment),
      capacity_(std::min(source->shape().capacity, largestCapacity)), diversions_(&processWide<Diversions>().reasons),
      layout_(source->shape().layout), reuse_(settings.reuse), name_(std::move(settings.name)),
      everything_(std::move(settings.everything)), source_(std::move(source)),
      unordered_(&lanes_.openStreamless(this, *everything_)), pages_(*source_, [this](Span span) {
          const std::scoped_lock lock(lostMutex_);
          return lost_.lower_bound(span.address) != lost_.lower_bound(span.end());
      }) {
    const std::size_t granularity = source_->shape().granularity;
    if (!std::has_single_bit(alignment_) || !std::has_single_bit(granularity) || capacity_ == 0) {
        throw std::invalid_argument(
            fmt::format("a pool needs a capacity, and powers of two for its alignment ({}) and granularity ({})",
                        alignment_, granularity));
    }
    alignment_ = std::max<std::size_t>(alignment_, 64);
    processWide<Recorder>(); // Which starts if the environment asks for it.
}

Pool::~Pool() {
    releaseAll();
    for (Lane& lane : lanes_) {
        Lane* expected = &lane;
        lane.timeline->lanes_[slot_].compare_exchange_strong(expected, nullptr);
    }
}

void* Pool::allocate(std::size_t bytes, std::size_t alignment, Timeline& timeline, bool mayWait) {
    if (!std::has_single_bit(alignment)) {
        throw std::invalid_argument(fmt::format("an alignment must be a power of two, not {}", alignment));
    }
    if (bytes > capacity_ || alignment > capacity_) {
        throwOutOfMemory(bytes);
    }
    const std::size_t slack = alignment > alignment_ ? alignment - alignment_ : 0;
    const std::size_t size = roundUp(std::max<std::size_t>(bytes, 1), layout_ == Layout::exact ? 1 : alignment_);
    const Visit visit(*this, timeline);
    const Request request{visit.lane, bytes, alignment, size + slack, mayWait};

    collect(request);
    void* pointer = serve(request);
    if (pointer == nullptr) {
        pointer = awaitOwnFrees(request);
    }
    if (pointer == nullptr) {
        pointer = supplyAndServe(request, false);
    }
    if (pointer == nullptr) {
        pointer = serveUnderPressure(bytes, [&] { return supplyAndServe(request, true); });
    }
    watchPeak(request.lane);
    processWide<Recorder>().allocated(name_, pointer, bytes, timeline);
    return pointer;
}

void* Pool::serve(const Request& request, bool underPressure) {
    Lane& lane = request.lane;
    const Lane::Guard guard(lane.lock);
    Block* block = layout_ == Layout::exact ? nullptr : lane.take(request.size, true);
    if (block == nullptr && underPressure) {
        block = lane.arena.takeTightly(request.size);
    }
    if (block == nullptr) {
        return nullptr;
    }
    if (request.alignment > alignment_) {
        block = lane.arena.align(block, request.size - (request.alignment - alignment_), request.alignment);
    }
    return lane.admit(block, request.bytes);
}

Lane* Pool::streamlessLane(const Timeline& timeline) const noexcept {
    return &timeline == everything_.get() && layout_ != Layout::exact ? lanes_.streamless() : nullptr;
}

Lane& Pool::laneOf(Timeline& timeline) {
    if (&timeline == everything_.get()) {
        return lanes_.openStreamless(this, timeline);
    }
    if (Lane* lane = cachedLane(timeline)) {
        return *lane;
    }
    if (timeline.replays()) {
        for (Lane& vacant : lanes_) {
            if (!vacant.streamless && vacant.spareBytes() != 0 && lanes_.hasClosed(vacant)) {
                recall(vacant, true);
            }
        }
    }
    Lane& lane = lanes_.open(
        this, timeline, reuse_ == Reuse::inOrder ? Lane::Kind::inOrder : Lane::Kind::afterCompletion, *everything_);
    if (layout_ != Layout::exact) { // Which must never take the fast path.
        timeline.lanes_[slot_].store(&lane);
        if (timeline.closed()) {
            timeline.close();
        }
    }
    return lane;
}

Lane& Pool::enter(Timeline& timeline) {
    for (;;) {
        Lane& lane = laneOf(timeline);
        if (const Lane::Guard guard(lane.lock); lane.timeline.get() == &timeline) {
            ++lane.threadsInNeed;
            return lane;
        }
        timeline.lanes_[slot_].store(nullptr); // It has passed to another timeline meanwhile.
    }
}

void Pool::free(void* pointer, std::size_t bytes, Timeline* freeing, bool afterOwn) noexcept {
    std::optional<std::size_t> otherSize;
    const auto freeBlock = [&](Lane& home, Block** link) {
        if (!hasSize(**link, bytes)) {
            otherSize = (*link)->requested;
            return;
        }
        processWide<Recorder>().freed(name_, pointer, freeing != nullptr ? *freeing : *home.timeline);
        home.free(home.dismiss(link), freeing, afterOwn);
    };
    if (pointer == nullptr) {
        return;
    }
    if (!lanes_.withBlock(toAddress(pointer), freeing != nullptr ? cachedLane(*freeing) : nullptr, freeBlock)) {
        if (const std::scoped_lock lock(lostMutex_); lost_.erase(toAddress(pointer)) == 0) {
            reportInvalidFree(pointer, bytes, {});
        }
    } else if (otherSize) {
        reportInvalidFree(pointer, bytes, otherSize);
    }
}

std::optional<Fence> Pool::recordUse(const void* pointer, Timeline& timeline) {
    std::optional<Fence> earlierWork;
    if (!lanes_.withBlock(toAddress(pointer), cachedLane(timeline),
                          [&](Lane& home, Block** link) { earlierWork = home.share(*link, timeline); })) {
        throwNotLive(pointer);
    }
    return earlierWork;
}

void Pool::throwNotLive(const void* pointer) const {
    throw std::invalid_argument(fmt::format("{} is not the start of a live block in {}", pointer, name_));
}

void Pool::notePeak(Lane& lane) { lanes_.notePeak(lane); }

void Pool::reportInvalidFree(const void* pointer, std::size_t bytes, std::optional<std::size_t> realBytes) noexcept {
    ++invalidFrees_;
    std::array<char, 96> reason{"it was freed before, or this pool did not allocate it"};
    if (realBytes) {
        std::snprintf(reason.data(), reason.size(), "the block there has %zu bytes, not %zu", *realBytes, bytes);
    }
    std::fprintf(stderr, "MilaCompute: ignored an invalid free of %p in %s: %s\n", pointer, name_.c_str(),
                 reason.data());
}

void Pool::throwOutOfMemory(std::size_t bytes) {
    const MemoryStatistics now = statistics();
    throw OutOfMemory(name_, {bytes, now.liveBytes, now.heldBytes, source_->freeBytes(), limit()});
}

std::optional<std::size_t> Pool::limit() const noexcept {
    const std::size_t bytes = limit_;
    return bytes != noLimit ? std::optional(bytes) : std::nullopt;
}

void Pool::setOutOfMemoryHandler(OutOfMemoryHandler handler) {
    const std::scoped_lock lock(growthMutex_);
    handler_.swap(handler);
}

MemoryStatistics Pool::statistics() {
    MemoryStatistics result;
    for (Lane& lane : lanes_) {
        result.liveBlocks += lane.arena.live().size();
        result.liveBytes += lane.liveBytes.get();
        result.allocations += lane.allocations.get();
    }
    result.peakLiveBytes = std::max(lanes_.peakLive(), result.liveBytes);
    result.heldBytes = pages_.held();
    result.peakHeldBytes = std::max(pages_.peakHeld(), result.heldBytes);
    result.driverCalls = source_->driverCalls();
    result.invalidFrees = invalidFrees_;
    result.mappings = pages_.mappings();
    return result;
}

std::size_t Pool::metadataBytes() {
    std::size_t bytes = sizeof(Pool) + pages_.mappings() * sizeof(Page);
    for (Lane& lane : lanes_) {
        const Lane::Guard guard(lane.lock);
        bytes += lane.arena.metadataBytes();
    }
    return bytes;
}

void Pool::resetPeaks() {
    lanes_.resetPeak();
    pages_.resetPeak();
}

void Pool::forEachLiveBlock(const std::function<void(void*, std::size_t)>& visit) {
    for (Lane& lane : lanes_) {
        const Lane::Guard guard(lane.lock);
        lane.arena.live().forEach([&](const Block& block) { visit(toPointer(block.key), block.requested); });
    }
}

void Pool::recordLiveBlocks() {
    ForkGuard::forEachOwner(typeid(Pool), [](void* owner) {
        Pool& pool = *static_cast<Pool*>(owner);
        for (Lane& lane : pool.lanes_) {
            const Lane::Guard guard(lane.lock);
            lane.arena.live().forEach([&](const Block& block) {
                processWide<Recorder>().allocated(pool.name_, toPointer(block.key), block.requested, *lane.timeline);
            });
        }
    });
}

// A source that the child loses may hold these locks over a driver's call, and the driver has locks of its own
// around a fork. So that pool is not stopped: the child gets new locks, and only ever reads its figures.
void Pool::beforeFork() noexcept {
    if (source_->shape().lostInFork) {
        return;
    }
    for (std::mutex* mutex : {&growthMutex_, &lostMutex_, &lanes_.mutex()}) {
        mutex->lock();
    }
    for (Lane& lane : lanes_) {
        lane.lock.lock();
    }
}

void Pool::afterFork(bool inChild) noexcept {
    const auto release = [inChild, stopped = !source_->shape().lostInFork](auto& lock) {
        if (stopped) {
            lock.unlock();
        } else if (inChild) {
            std::construct_at(&lock);
        }
    };
    for (Lane& lane : lanes_) {
        release(lane.lock);
        if (inChild) { // Its other threads are gone.
            lane.threadsInNeed = 0;
            lane.lastThreadInNeed = nullptr;
        }
    }
    if (inChild) {
        rangesInFlight_ = 0;
    }
    for (std::mutex* mutex : {&growthMutex_, &lostMutex_, &lanes_.mutex()}) {
        release(*mutex);
    }
}

} // namespace Mila::Dnn::Compute
