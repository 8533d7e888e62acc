#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/Pool.hpp>
#include <Mila/Compute/Pool/Recorder.hpp>

#include <fmt/format.h>

#include <cstdio>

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
    : slot_(processWide<PoolCount>().made++ % LaneSlots::count), alignment_(settings.alignment),
      capacity_(std::min(source->shape().capacity, largestCapacity)), source_(std::move(source)),
      growth_(Growth::forSource(*source_)),
      context_{this, std::move(settings.name), std::move(settings.everything), settings.reuse == Reuse::inOrder} {
    const std::size_t granularity = source_->shape().granularity;
    if (!std::has_single_bit(alignment_) || !std::has_single_bit(granularity) || capacity_ == 0) {
        throw std::invalid_argument(
            fmt::format("a pool needs a capacity, and powers of two for its alignment ({}) and granularity ({})",
                        alignment_, granularity));
    }
    alignment_ = std::max(alignment_, Slab::step);
    tinyBytes_ = settings.hostOnly && alignment_ == Slab::step && reusesMemory() ? Tuning::tinyBytes : 0;
    followRecording();
}

Pool::~Pool() {
    reclaimer_.releaseAll(false);
    partitions_.forEachLane([](Lane& lane) { lane.freeFence().timeline->lanes().forget(&lane); });
}

Lane* Pool::laneElsewhere(Timeline& timeline) const noexcept {
    Lane* lane = &timeline == &everything() ? partitions_.streamless() : timeline.lanes().findAnywhere(this);
    return lane != nullptr && lane->pool == this ? lane : nullptr;
}

Lane& Pool::enter(Timeline& timeline) {
    if (Lane* lane = &timeline != &everything() ? cachedLane(timeline) : nullptr;
        lane != nullptr && lane->enter(timeline)) {
        return *lane;
    }
    for (;;) { // It may retire before it is entered.
        if (Lane& lane = partitions_.laneOf(timeline); lane.enter(timeline)) {
            if (&timeline != &everything()) {
                timeline.lanes().set(this, slot_, &lane);
            }
            return lane;
        }
    }
}

template <class Attempt> void Pool::untilHandlerGivesUp(std::size_t bytes, const Attempt& attempt) {
    if (bytes > capacity_) {
        throwOutOfMemory(bytes);
    }
    while (!attempt()) {
        const auto handler = (Mutex::Guard(handlerMutex_), std::shared_ptr(handler_));
        if (!handler || !(*handler)(bytes)) {
            throwOutOfMemory(bytes);
        }
    }
}

template <class Attempt> void* Pool::allocateBy(std::size_t bytes, Timeline& timeline, const Attempt& attempt) {
    Lane& lane = enter(timeline);
    const ScopeExit atEnd([&lane] { lane.leave(); });
    void* pointer = nullptr;
    untilHandlerGivesUp(bytes, [&] { return (pointer = attempt(lane)) != nullptr; });
    noteAllocation(lane, pointer, bytes, timeline);
    return pointer;
}

void Pool::noteAllocation(Lane& lane, void* pointer, std::size_t bytes, const Timeline& timeline) {
    context_.usage.watch(lane.account());
    if (context_.recorded) {
        processWide<Recorder>().allocated(name(), pointer, bytes, timeline);
        if (!processWide<Recorder>().recording()) {
            followRecording();
        }
    }
}

void* Pool::allocateAt(void* pointer, std::size_t bytes, Timeline& timeline) {
    if (bytes - 1 >= capacity_ || toAddress(pointer) % alignment_ != 0 || !reusesMemory()) {
        return nullptr;
    }
    Lane& lane = enter(timeline);
    const ScopeExit atEnd([&lane] { lane.leave(); });
    lane.collect();
    void* block = lane.allocateAt(toAddress(pointer), {bytes, roundUp(bytes, alignment_)});
    if (block != nullptr) {
        noteAllocation(lane, block, bytes, timeline);
    }
    return block;
}

void* Pool::allocate(std::size_t bytes, std::size_t alignment, Timeline& timeline, bool mayWait) {
    if (!std::has_single_bit(alignment)) {
        throw std::invalid_argument(fmt::format("an alignment must be a power of two, not {}", alignment));
    }
    if (alignment > capacity_) {
        throwOutOfMemory(bytes);
    }
    return allocateBy(bytes, timeline, [&](Lane& lane) {
        const std::size_t size = roundUp(std::max<std::size_t>(bytes, 1), reusesMemory() ? alignment_ : 1);
        Lane::Request request{bytes, size};
        if (alignment > alignment_) {
            request = {bytes, size + alignment - alignment_, alignment, size};
        } else if (bytes - 1 < tinyBytes_ && lane.allocations() >= Tuning::loansBeforeHeap) {
            request = {.bytes = bytes, .size = Tuning::slabBytes, .forSlab = true};
        }
        return supplier_.allocate({lane, timeline, request, mayWait});
    });
}

void* Pool::allocateExtensible(std::size_t bytes, std::size_t capacity, Timeline& timeline, bool mayWait) {
    if (!canExtend()) {
        throw std::logic_error("blocks in " + name() + " cannot grow in place");
    }
    return allocateBy(bytes, timeline, [&](Lane& lane) {
        return supplier_.allocateExtensible({lane, timeline, {bytes}, mayWait}, std::min(capacity, capacity_));
    });
}

void Pool::extend(void* pointer, std::size_t bytes) {
    Block* block = nullptr;
    Lane* lane = partitions_.findHome(
        toAddress(pointer), nullptr, [&](Lane& home) { return (block = home.enterAt(toAddress(pointer))) != nullptr; });
    if (lane == nullptr) {
        throwNotLive(pointer);
    }
    const ScopeExit atEnd([lane] { lane->leave(); });
    if (bytes > block->requested) {
        untilHandlerGivesUp(bytes > capacity_ ? bytes : bytes - block->requested,
                            [&] { return supplier_.extend(*lane, block, bytes); });
        context_.usage.watch(lane->account());
    }
}

void Pool::free(Lane::Free call) noexcept {
    if (call.key == 0) {
        return;
    }
    Lane* likely = call.timeline != nullptr ? cachedLane(*call.timeline) : nullptr;
    const bool found =
        partitions_.findHome(call.key, likely, [&call](Lane& lane) { return lane.free(call); }) != nullptr;
    if (found ? call.otherSize.has_value() : !growth_->forgetLost(call.key)) {
        reportInvalidFree(call);
    }
}

void Pool::pollFor(Timeline& timeline) {
    if (Lane* lane = cachedLane(timeline); lane != nullptr && lane->enter(timeline)) {
        const ScopeExit atEnd([lane] { lane->leave(); });
        lane->collect();
        anyPending(lane->partition().commons().fences(lane->follower(), Tuning::mostPollsInRound));
    }
}

std::optional<Fence> Pool::recordUse(const void* pointer, Timeline& timeline) {
    std::optional<Fence> earlierWork;
    if (partitions_.findHome(toAddress(pointer), cachedLane(timeline), [&](Lane& lane) {
            return lane.recordUse(toAddress(pointer), timeline, earlierWork);
        }) == nullptr) {
        throwNotLive(pointer);
    }
    return earlierWork;
}

void Pool::trim() {
    reclaimer_.trim();
    if (context_.recorded && reusesMemory()) {
        processWide<Recorder>().trimmed(name());
    }
}

void Pool::throwNotLive(const void* pointer) const {
    throw std::invalid_argument(fmt::format("{} is not the start of a live block in {}", pointer, name()));
}

void Pool::reportInvalidFree(const Lane::Free& call) noexcept {
    ++invalidFrees_;
    std::array<char, 96> reason{"it was freed before, or this pool did not allocate it"};
    if (call.otherSize) {
        std::snprintf(reason.data(), reason.size(), "the block there has %zu bytes, not %zu", *call.otherSize,
                      call.bytes);
    }
    std::fprintf(stderr, "MilaCompute: ignored an invalid free of %p in %s: %s\n", toPointer(call.key), name().c_str(),
                 reason.data());
}

void Pool::throwOutOfMemory(std::size_t bytes) {
    const MemoryStatistics now = statistics();
    throw OutOfMemory(name(), {bytes, now.liveBytes, now.heldBytes, source_->freeBytes(), limit()});
}

std::optional<std::size_t> Pool::limit() const noexcept {
    const std::size_t bytes = growth_->limit();
    return bytes != unbounded ? std::optional(bytes) : std::nullopt;
}

void Pool::setOutOfMemoryHandler(OutOfMemoryHandler handler) {
    auto shared = handler ? std::make_shared<const OutOfMemoryHandler>(std::move(handler)) : nullptr;
    const Mutex::Guard guard(handlerMutex_);
    handler_.swap(shared);
}

MemoryStatistics Pool::statistics() {
    MemoryStatistics result = context_.usage.statistics();
    result.heldBytes = growth_->held();
    result.peakHeldBytes = std::max(growth_->peakHeld(), result.heldBytes);
    result.driverCalls = source_->driverCalls();
    result.invalidFrees = invalidFrees_;
    result.timesAtLimit = supplier_.timesAtLimit();
    result.mappings = growth_->mappings();
    return result;
}

std::size_t Pool::metadataBytes() {
    return sizeof(Pool) + growth_->mappings() * sizeof(Page) + (lost_ ? 0 : partitions_.metadataBytes());
}

void Pool::resetPeaks() {
    context_.usage.resetPeak();
    growth_->resetPeak();
}

void Pool::forEachLiveBlock(const std::function<void(void*, std::size_t)>& visit) {
    if (!lost_) {
        partitions_.forEachLane([&](Lane& lane) {
            lane.forEachLive(
                [&](void* pointer, std::size_t bytes, const Timeline& /*timeline*/) { visit(pointer, bytes); });
        });
    }
}

std::vector<Span> Pool::piecesOf(const void* pointer) {
    std::vector<Span> pieces;
    partitions_.findHome(toAddress(pointer), nullptr,
                         [&](Lane& lane) { return !(pieces = lane.piecesAt(toAddress(pointer))).empty(); });
    return pieces;
}

void Pool::validate() {
    const std::size_t pageBytes = growth_->validate();
    std::size_t bytes = 0;
    partitions_.forEach([&bytes](Partition& partition) {
        partition.validate();
        bytes += partition.commons().bytes();
    });
    partitions_.forEachLane([&bytes](const Lane& lane) { bytes += lane.bytes(); });
    ensure(bytes == pageBytes, "every page is in a heap");
}

// A recording may start or end meanwhile, so it asks until the answer stays.
void Pool::followRecording() noexcept {
    auto& recorder = processWide<Recorder>();
    for (bool covered = recorder.covers(name()), known = !covered; covered != known;
         covered = recorder.covers(name())) {
        context_.recorded = known = covered;
        diverted_ = covered || lost_ || !reusesMemory();
    }
}

void Pool::joinRecording() {
    ForkGuard::forEachOwner(typeid(Pool), [](void* owner) {
        Pool& pool = *static_cast<Pool*>(owner);
        if (pool.followRecording(); pool.context_.recorded && !pool.lost_) {
            pool.partitions_.forEachLane([&pool](Lane& lane) {
                lane.forEachLive([&pool](void* pointer, std::size_t bytes, const Timeline& timeline) {
                    processWide<Recorder>().allocated(pool.name(), pointer, bytes, timeline);
                });
            });
        }
    });
}

// A source that the child loses may hold the pool's locks over a driver's call, and the driver has locks of its own
// around a fork. So that pool is not stopped, but for its figures.
void Pool::beforeFork() noexcept {
    if (!source_->shape().lostInFork) {
        growth_->mutex().lock();
        partitions_.lockAll();
        growth_->lostMutex().lock();
    }
    context_.usage.mutex().lock();
    handlerMutex_.lock();
}

void Pool::afterFork(bool inChild) noexcept {
    handlerMutex_.unlock();
    context_.usage.mutex().unlock();
    if (source_->shape().lostInFork) {
        if (inChild) {
            diverted_ = lost_ = true;
        }
        return;
    }
    if (inChild) {
        growth_->forgetOtherThreads();
    }
    growth_->lostMutex().unlock();
    partitions_.unlockAll(inChild);
    growth_->mutex().unlock();
}

} // namespace Mila::Dnn::Compute
