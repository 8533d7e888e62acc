#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/Pool.hpp>
#include <Mila/Compute/Pool/Recorder.hpp>
#include <Mila/Compute/Pool/Regions.hpp>

#include <fmt/format.h>

#include <cstdio>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;

/// How many pools try each of a timeline's slots first.
struct SlotUsers {
    static constexpr const char* processName = "SlotUsers";

    std::size_t leastUsed() noexcept {
        const auto slot = std::ranges::min_element(pools, {}, [](const auto& count) { return count.load(); });
        return static_cast<std::size_t>(slot - pools.begin());
    }

    std::array<std::atomic<std::size_t>, LaneSlots::count> pools{};
};

PoolName nameOf(const Pool::Settings& settings, const PageSource& source) {
    if (settings.parent == nullptr) {
        return {settings.name, settings.name};
    }
    const std::string& memory = settings.parent->name();
    return {fmt::format("region \"{}\" of {}", settings.name, memory), memory, settings.name, Timeline::uniqueNumber(),
            source.shape().layout == PageSource::Layout::segments ? Backing::segments
            : source.shape().largePages                           ? Backing::largePages
                                                                  : Backing::pages};
}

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
    : slot_(processWide<SlotUsers>().leastUsed()), alignment_(settings.alignment),
      capacity_(std::min(source->shape().capacity, largestCapacity)), parent_(settings.parent),
      source_(std::move(source)), quota_(parent_ != nullptr ? &parent_->quota_ : nullptr),
      context_{this, nameOf(settings, *source_), std::move(settings.everything), settings.reuse == Reuse::inOrder,
               Usage(parent_ != nullptr ? &parent_->context_.usage : nullptr)},
      sleeper_(context_, partitions_, *growth_, reclaimer_, *source_, [this](bool on) { divert(sleeping, on); }),
      regions_(std::make_unique<Regions>()) {
    ScopeExit rollback([this] { context_.usage.closeAll(); });
    const std::size_t granularity = source_->shape().granularity;
    if (!std::has_single_bit(alignment_) || !std::has_single_bit(granularity) || capacity_ == 0) {
        throw std::invalid_argument(
            fmt::format("a pool needs a capacity, and powers of two for its alignment ({}) and granularity ({})",
                        alignment_, granularity));
    }
    alignment_ = std::max(alignment_, Slab::step);
    tinyBytes_ = settings.hostOnly && alignment_ == Slab::step && reusesMemory() ? Tuning::tinyBytes : 0;
    rollback.cancel();
    ++processWide<SlotUsers>().pools[slot_];
    divert(forGood, !reusesMemory());
    followRecording();
}

Pool::~Pool() {
    --processWide<SlotUsers>().pools[slot_];
    reclaimer_.releaseAll(false);
    context_.usage.closeAll();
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

template <class Attempt> void Pool::untilThereIsRoom(std::size_t bytes, const Attempt& attempt) {
    if (bytes > capacity_) {
        throwOutOfMemory(bytes);
    }
    for (bool relativesTrimmed = false; checkAwake(), !attempt();) {
        if (!makeRoom(bytes, relativesTrimmed)) {
            throwOutOfMemory(bytes);
        }
    }
}

// First from the other pools of its family, then by a handler. False if there is no point in trying again.
bool Pool::makeRoom(std::size_t bytes, bool& relativesTrimmed) {
    if (!std::exchange(relativesTrimmed, true) && trimRelatives(bytes)) {
        return true;
    }
    relativesTrimmed = false;
    const auto handlerOf = [](Pool& pool) { return Mutex::Guard(pool.handlerMutex_), std::shared_ptr(pool.handler_); };
    auto handler = handlerOf(*this);
    handler = !handler && parent_ != nullptr ? handlerOf(*parent_) : handler;
    return handler && (*handler)(bytes);
}

template <class Attempt> void* Pool::allocateBy(std::size_t bytes, Timeline& timeline, const Attempt& attempt) {
    Lane& lane = enter(timeline);
    const ScopeExit atEnd([&lane] { lane.leave(); });
    void* pointer = nullptr;
    untilThereIsRoom(bytes, [&] { return (pointer = attempt(lane)) != nullptr; });
    noteAllocation(lane, pointer, bytes, timeline);
    return pointer;
}

void Pool::noteAllocation(Lane& lane, void* pointer, std::size_t bytes, const Timeline& timeline) {
    context_.usage.watch(lane.account());
    if (context_.recorded) {
        processWide<Recorder>().allocated(context_.name, pointer, bytes, timeline);
        if (!processWide<Recorder>().recording()) {
            followRecording();
        }
    }
}

void* Pool::allocateAt(void* pointer, std::size_t bytes, Timeline& timeline) {
    if (bytes - 1 >= capacity_ || toAddress(pointer) % alignment_ != 0 || !reusesMemory()) {
        return nullptr;
    }
    checkAwake();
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
    void* pointer = allocateBy(0, timeline, [&](Lane& lane) {
        return supplier_.allocateExtensible({lane, timeline, {}, mayWait},
                                            std::min(std::max(bytes, capacity), capacity_));
    });
    ScopeExit rollback([&] { deallocate(pointer, 0, timeline); });
    if (bytes != 0) {
        extend(pointer, bytes);
    }
    rollback.cancel();
    return pointer;
}

template <class Action> void Pool::withExtensible(void* pointer, const Action& action) {
    const auto inPool = [&](Pool& pool) {
        Block* block = nullptr;
        Lane* lane = pool.partitions_.findHome(toAddress(pointer), nullptr, [&](Lane& home) {
            return (block = home.enterAt(toAddress(pointer))) != nullptr;
        });
        if (lane != nullptr) {
            const ScopeExit atEnd([lane] { lane->leave(); });
            if (!block->extensible) {
                throw std::length_error("only a block from allocateExtensible can change its size");
            }
            action(pool, *lane, static_cast<Extensible&>(*block));
        }
        return lane != nullptr;
    };
    if (!inPool(*this) && !(parent_ != nullptr ? parent_ : this)->findMember(inPool)) {
        throwNotLive(pointer);
    }
}

void Pool::extend(void* pointer, std::size_t bytes) {
    withExtensible(pointer, [bytes](Pool& pool, Lane& lane, Extensible& block) {
        if (bytes > block.requested) {
            pool.untilThereIsRoom(bytes > pool.capacity_ ? bytes : bytes - block.requested,
                                  [&] { return pool.supplier_.extend(lane, block, bytes); });
            pool.context_.usage.watch(lane.account());
        }
    });
}

std::size_t Pool::shrink(void* pointer, std::size_t bytes) {
    std::size_t held = 0;
    withExtensible(pointer, [&](Pool& pool, Lane& lane, Extensible& block) {
        pool.supplier_.shrink(lane, block, std::min(bytes, block.requested));
        held = block.size;
    });
    return held;
}

void Pool::free(Lane::Free call) noexcept {
    if (call.key == 0) {
        return;
    }
    const auto frees = [&call](Pool& member) {
        Lane* likely = call.timeline != nullptr ? member.cachedLane(*call.timeline) : nullptr;
        return member.partitions_.findHome(call.key, likely, [&call](Lane& lane) { return lane.free(call); }) !=
               nullptr;
    };
    const auto wasLost = [&call](Pool& member) { return member.growth_->forgetLost(call.key); };
    if (findMember(frees) ? call.otherSize.has_value() : !findMember(wasLost)) {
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
    const auto records = [&](Lane& lane) { return lane.recordUse(toAddress(pointer), timeline, earlierWork); };
    if (!findMember([&](Pool& member) {
            return member.partitions_.findHome(toAddress(pointer), member.cachedLane(timeline), records) != nullptr;
        })) {
        throwNotLive(pointer);
    }
    return earlierWork;
}

void Pool::trim() {
    forEachMember([](Pool& member) { member.reclaimer_.trim(); });
    dropClosedRegions();
    if (reusesMemory()) {
        record(PoolEvent::trimmed);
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
    if (parent_ != nullptr && parent_->quota_.room() == quota_.room() && parent_->limit()) { // That limit binds.
        const MemoryStatistics all = parent_->statistics();
        throw OutOfMemory(fmt::format("{}, for region \"{}\"", parent_->name(), regionName()),
                          {bytes, all.liveBytes, all.heldBytes, source_->freeBytes(), parent_->limit()});
    }
    throw OutOfMemory(name(), {bytes, now.liveBytes, now.heldBytes, source_->freeBytes(), limit()});
}

std::optional<std::size_t> Pool::limit() const noexcept {
    const std::size_t bytes = quota_.limit();
    return bytes != unbounded ? std::optional(bytes) : std::nullopt;
}

void Pool::setOutOfMemoryHandler(OutOfMemoryHandler handler) {
    auto shared = handler ? std::make_shared<const OutOfMemoryHandler>(std::move(handler)) : nullptr;
    const Mutex::Guard guard(handlerMutex_);
    handler_.swap(shared);
}

void Pool::validate() {
    const std::size_t pageBytes = growth_->validate();
    std::size_t bytes = context_.extensibles.validate();
    partitions_.forEach([&bytes](Partition& partition) {
        partition.validate();
        bytes += partition.commons().bytes();
    });
    partitions_.forEachLane([&bytes](const Lane& lane) { bytes += lane.bytes(); });
    ensure(bytes == pageBytes, "every page is in a heap or an extensible block");
    std::size_t held = growth_->held();
    for (const auto& region : regions_->all()) {
        region->validate();
        held += region->heldBytes();
    }
    ensure(held == heldBytes(), "a pool's quota counts its own pages and its regions'");
}

void Pool::divert(Diversion reason, bool on) noexcept { on ? diverted_ |= reason : diverted_ &= ~unsigned{reason}; }

void Pool::checkAwake() const {
    if (asleep()) {
        throwAsleep(name());
    }
}

} // namespace Mila::Dnn::Compute
