// The calls of a pool that concern its regions too.
#include <Mila/Compute/Pool/Pool.hpp>
#include <Mila/Compute/Pool/Recorder.hpp>
#include <Mila/Compute/Pool/Regions.hpp>

#include <fmt/format.h>

namespace Mila::Dnn::Compute {

using namespace Detail;

Pool::Settings Pool::forRegion(std::string name) {
    constexpr std::size_t longestName = 4096; // A trace's line must hold it.
    if (name.empty() || name.size() > longestName) {
        throw std::invalid_argument(
            fmt::format("a region's name must have 1 to {} bytes, not {}", longestName, name.size()));
    }
    ensure(parent_ == nullptr, "a region has no regions");
    return {std::move(name),     alignment_,      context_.inOrder ? Reuse::inOrder : Reuse::afterCompletion,
            context_.everything, tinyBytes_ != 0, this};
}

void Pool::addRegion(const std::shared_ptr<Pool>& region) {
    ensure(region->parent_ == this, "a region is made for its parent");
    sleeper_.addRegion(region->sleeper_, [&] {
        if (const PageWatcher watcher = regions_->add(region)) {
            region->watchPages(watcher);
        }
    });
}

std::shared_ptr<Pool> Pool::openRegion(std::string name, std::unique_ptr<PageSource> source) {
    auto region = std::make_shared<Pool>(forRegion(std::move(name)), std::move(source));
    addRegion(region);
    return region;
}

void Pool::forEachMember(const std::function<void(Pool&)>& visit) {
    findMember([&visit](Pool& member) { return visit(member), false; });
}

void Pool::close() noexcept {
    try {
        if (!lost_) {
            reclaimer_.trim();
            sleeper_.leaveToParent();
            if (keepers_ > 1) {
                reclaimer_.fenceDeferredFrees();
                record(PoolEvent::trimmed);
            }
        }
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): its parent's next trim meets it, and can say so.
    }
    letClose(true);
}

void Pool::letClose(bool release) noexcept {
    if (--keepers_ != 0) {
        return;
    }
    try {
        const ScopeExit atEnd([this] { closed_.exchange(true) ? void() : record(PoolEvent::closed); });
        release && !lost_ ? reclaimer_.releaseIdle() : void();
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): the same.
    }
    try {
        lost_ ? void() : parent_->dropClosedRegions();
    } catch (const std::bad_alloc&) { // NOLINT(bugprone-empty-catch): the same.
    }
}

std::shared_ptr<Pool> Pool::share() {
    if (parent_ == nullptr) {
        return {std::shared_ptr<Pool>(), this};
    }
    const auto regions = parent_->regions_->all();
    const auto* own = std::ranges::find(regions, this, [](const auto& region) { return region.get(); });
    ensure(own != regions.end(), "a region that is in use is known to its parent");
    return *own;
}

void Pool::dropClosedRegions() {
    regions_->removeIf([](const Pool& region, MemoryStatistics& former) {
        const bool gone = region.closed_ && region.growth_->mappings() + region.heldBytes() == 0 &&
                          region.context_.extensibles.liveBlocks() == 0 && !region.growth_->hasLost();
        if (gone) {
            region.addCounts(former);
        }
        return gone;
    });
}

bool Pool::trimRelatives(std::size_t bytes) {
    if (parent_ != nullptr && context_.usage.statistics(false).liveBytes + bytes > quota_.limit() && !asleep()) {
        return false;
    }
    bool released = false;
    (parent_ != nullptr ? *parent_ : *this).forEachMember([&](Pool& member) {
        const std::size_t held = member.growth_->held();
        if (&member != this &&
            held >= member.context_.usage.statistics(false).liveBytes + member.source_->shape().granularity) {
            member.reclaimer_.trim();
            released = released || member.growth_->held() < held;
        }
    });
    return released;
}

void Pool::trim(std::uint64_t partition) {
    forEachMember([partition](Pool& member) { member.reclaimer_.trim(partition); });
}

void Pool::abandon() {
    forEachMember([](Pool& member) {
        member.reclaimer_.releaseAll(true);
        member.sleeper_.forget();
    });
}

/// A pool's regions, as its sleeper asks for them. They live as long as this does.
struct Pool::SleepingRegions {
    std::vector<Sleeper*> operator()() {
        std::vector<Sleeper*> sleepers;
        regions = pool.regions_->all();
        std::ranges::transform(regions, std::back_inserter(sleepers),
                               [](const auto& region) { return &region->sleeper_; });
        return sleepers;
    }

    Pool& owner(const Sleeper* sleeper) const {
        const auto region = std::ranges::find(regions, sleeper, [](const auto& each) { return &each->sleeper_; });
        return region != regions.end() ? **region : pool;
    }

    Pool& pool;
    Regions::Snapshot regions{nullptr};
};

void Pool::sleep(Contents contents, const Progress& progress) {
    SleepingRegions regions{*this};
    sleeper_.sleep(std::ref(regions), contents, progress);
    record(PoolEvent::slept);
}

void Pool::wake(HostCopy hostCopy, const Progress& progress) {
    SleepingRegions regions{*this};
    for (bool relativesTrimmed = false; const auto shortage = sleeper_.wake(std::ref(regions), hostCopy, progress);) {
        if (Pool& member = regions.owner(shortage->pool); !member.makeRoom(shortage->bytes, relativesTrimmed)) {
            member.throwOutOfMemory(shortage->bytes);
        }
    }
    record(PoolEvent::woke);
}

std::vector<Mapping> Pool::mappingsOf(std::span<const Span> blocks) {
    std::map<Address, Mapping> byAddress;
    growth_->withPages([&](const PageTable& pages) {
        for (const Span block : blocks) {
            for (const Mapping& mapping : pages.mappingsOf({block.address, std::max<std::size_t>(block.size, 1)})) {
                byAddress.try_emplace(mapping.address, mapping);
            }
        }
    });
    std::vector<Mapping> mappings;
    std::ranges::transform(byAddress, std::back_inserter(mappings), [](const auto& entry) { return entry.second; });
    return mappings;
}

std::pair<std::shared_ptr<Pool>, std::size_t> Pool::findBlock(const void* pointer) {
    std::size_t bytes = 0;
    const auto inLane = [&](Lane& lane) {
        const Block* block = lane.enterAt(toAddress(pointer));
        return block != nullptr && (bytes = block->requested, lane.leave(), true);
    };
    const auto holds = [&](Pool& pool) {
        return pool.partitions_.findHome(toAddress(pointer), nullptr, inLane) != nullptr;
    };
    Pool& head = parent_ != nullptr ? *parent_ : *this;
    if (holds(head)) {
        return {head.share(), bytes};
    }
    for (const auto& region : head.regions_->all()) {
        if (holds(*region)) {
            return {region, bytes};
        }
    }
    throwNotLive(pointer);
}

void Pool::addCounts(MemoryStatistics& sum) const noexcept {
    sum.driverCalls += source_->driverCalls();
    sum.invalidFrees += invalidFrees_;
    sum.timesAtLimit += supplier_.timesAtLimit();
}

MemoryStatistics Pool::statistics() {
    const MemoryStatistics former = regions_->former();
    MemoryStatistics result = context_.usage.statistics(true);
    result.heldBytes = quota_.held();
    result.peakHeldBytes = std::max(quota_.peak(), result.heldBytes);
    result.driverCalls = former.driverCalls;
    result.invalidFrees = former.invalidFrees;
    result.timesAtLimit = former.timesAtLimit;
    forEachMember([&result](const Pool& member) {
        member.addCounts(result);
        result.mappings += member.growth_->mappings();
        result.savedBytes += member.sleeper_.savedBytes();
    });
    return result;
}

void Pool::resetPeaks() {
    context_.usage.resetPeak();
    quota_.resetPeak();
}

std::size_t Pool::heldBytes(std::uint64_t partition) {
    std::size_t bytes = 0;
    forEachMember([&](Pool& member) { bytes += member.partitions_.bytesOf(partition); });
    return bytes;
}

std::size_t Pool::metadataBytes() {
    std::size_t bytes = 0;
    forEachMember([&bytes](Pool& member) {
        bytes += sizeof(Pool) + member.growth_->mappings() * sizeof(Page) +
                 (member.lost_ ? 0 : member.partitions_.metadataBytes() + member.context_.extensibles.metadataBytes());
    });
    return bytes;
}

void Pool::forEachLiveBlock(const std::function<void(void*, std::size_t)>& visit) {
    const auto inLane = [&visit](Lane& lane) {
        lane.forEachLive(
            [&](void* pointer, std::size_t bytes, const Timeline& /*timeline*/) { visit(pointer, bytes); });
    };
    forEachMember([&](Pool& member) { member.lost_ ? void() : member.partitions_.forEachLane(inLane); });
}

std::map<std::uint64_t, std::vector<Span>> Pool::survey() {
    std::map<std::uint64_t, std::vector<Span>> all{{0, {}}};
    forEachMember([&all](Pool& member) {
        if (member.asleep()) {
            return;
        }
        std::ranges::copy(member.context_.extensibles.spans(), std::back_inserter(all[0]));
        for (const auto& [number, spans] : member.partitions_.survey()) {
            std::ranges::copy(spans, std::back_inserter(all[number]));
        }
    });
    for (auto& [number, spans] : all) {
        std::ranges::sort(spans, {}, &Span::address);
    }
    return all;
}

std::vector<Span> Pool::piecesOf(const void* pointer) {
    std::vector<Span> pieces;
    const auto holds = [&](Lane& lane) { return !(pieces = lane.piecesAt(toAddress(pointer))).empty(); };
    findMember(
        [&](Pool& member) { return member.partitions_.findHome(toAddress(pointer), nullptr, holds) != nullptr; });
    return pieces;
}

void Pool::watchPages(const PageWatcher& watcher) {
    regions_->setWatcher(watcher);
    forEachMember(
        [&watcher](Pool& member) { member.growth_->withPages([&](PageTable& pages) { pages.watch(watcher); }); });
}

} // namespace Mila::Dnn::Compute
