#include <Mila/Compute/Platform/Limits.hpp>
#include <Mila/Compute/Pool/OutOfMemory.hpp>
#include <Mila/Compute/Pool/Sleep/Sleeper.hpp>

namespace Mila::Dnn::Compute::Detail {

namespace {

/// Turns are taken parent first, so a callback that took any could close a circle with another thread.
bool& inCallback() noexcept {
    thread_local constinit bool inside = false;
    return inside;
}

void report(const Progress& progress, std::size_t done, std::size_t total) {
    if (progress) {
        inCallback() = true;
        const ScopeExit atEnd([] { inCallback() = false; });
        progress(done, total);
    }
}

} // namespace

/// One pool's part in a call. It holds the pool's turn, and at its end leaves the pool wholly asleep or wholly awake.
class Sleeper::Turn {
public:
    explicit Turn(Sleeper& sleeper) : pool(&sleeper) {
        if (pool->caller_ == std::this_thread::get_id() || inCallback()) {
            throw std::logic_error(
                "a progress callback cannot make, wake or put to sleep a region or a pool, such as " +
                pool->context_->name.text);
        }
        pool->turn_.lock();
        pool->caller_ = std::this_thread::get_id();
    }

    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

    ~Turn() {
        if (begun) {
            pool->settle();
        }
        pool->caller_ = std::thread::id();
        pool->turn_.unlock();
    }

    Sleeper* pool;
    bool begun = false;
    SleepPlan plan;
};

void Sleeper::checkCanSleep() const {
    const std::string& name = context_->name.text;
    if (!growth_->reusesMemory()) {
        throw std::logic_error(name + " cannot sleep under MILA_COMPUTE_CHECK, which makes each block an allocation");
    }
    if (!growth_->canExtend()) {
        throw std::logic_error(name +
                               " cannot sleep: it is made of plain segments, whose addresses go with their memory");
    }
    if (source_->shape().sleep == PageSource::Sleep::never) {
        throw std::logic_error(name + " cannot sleep: its source does not offer that");
    }
    if (guests_ != 0) {
        throw std::logic_error(name + " cannot sleep while it is shared: close every Import of it first");
    }
}

void Sleeper::close() {
    asleep_ = true;
    divert_(true);
    growth_->setMode(Growth::Mode::closed);
    growth_->withPages([this](PageTable& pages) { pages.listAsSleeping(context_->name.text); });
}

// The holes of graphs' partitions are saved too: a graph's blocks are free once it is captured, and still in use.
SleepPlan Sleeper::plan() const {
    std::vector<Span> holes;
    partitions_->main().forEachLane([&holes](Lane& lane) { lane.listHoles(holes); });
    partitions_->main().commons().listHoles(holes);
    // A gap under the granularity cannot hide a missing page.
    return SleepPlan::of(growth_->withPages([](const PageTable& pages) { return pages.runs(); }), std::move(holes),
                         std::min(Tuning::leastSkippedBytes, source_->shape().granularity));
}

SleepPlan Sleeper::freeze() {
    reclaimer_->trim();
    growth_->setMode(Growth::Mode::frozen);
    return plan();
}

void Sleeper::transfer(PageSource::Transfer transfer, const SleepPlan& plan, const Progress& progress,
                       std::size_t before, std::size_t total) {
    if (progress) {
        transfer.progress = [&](std::size_t done, std::size_t all) {
            const double share = static_cast<double>(done) / static_cast<double>(all);
            const auto bytes = before + static_cast<std::size_t>(share * static_cast<double>(plan.usedBytes));
            bytes < total ? report(progress, bytes, total) : void();
        };
    }
    transfer.spans = plan.carried;
    source_->transfer(transfer);
}

void Sleeper::settle() noexcept {
    const bool asleep = growth_->withPages([](PageTable& pages) {
        pages.asleep() ? pages.sleep() : pages.unlistAsSleeping();
        return pages.asleep();
    });
    source_->tidy();
    growth_->setMode(asleep ? Growth::Mode::closed : Growth::Mode::open);
    asleep_ = asleep;
    divert_(asleep);
}

Sleeper::Turns Sleeper::takeTurns(const Regions& regions, const std::function<bool(Sleeper&)>& chosen) {
    Turns turns;
    turns.emplace_back(*this);
    for (Sleeper* region : regions()) {
        if (turns.emplace_back(*region); !chosen(*region)) {
            turns.pop_back();
        }
    }
    return turns;
}

void Sleeper::sleep(const Regions& regions, Contents contents, const Progress& progress) {
    Turns turns = takeTurns(regions, [](const Sleeper& region) { return !region.asleep_ || region.withParent_; });
    Turns passedOver;
    for (auto next = turns.begin(); next != turns.end();) {
        if (const auto turn = next++;
            turn->pool->asleep_ || (turn->pool != this && !turn->pool->growth_->canExtend())) {
            passedOver.splice(passedOver.end(), turns, turn);
        } else {
            turn->pool->checkCanSleep();
        }
    }
    for (Turn& turn : turns) {
        turn.begun = true;
        turn.pool->close();
    }
    context_->everything->finish();
    std::ranges::for_each(passedOver, [](Turn& turn) { turn.pool->reclaimer_->trim(); });
    std::ranges::for_each(turns, [](Turn& turn) { turn.plan = turn.pool->freeze(); });
    contents == Contents::save ? save(turns, progress) : report(progress, 0, 0);

    for (Turn& turn : passedOver) {
        contents == Contents::discard ? turn.pool->saved_.release() : void();
    }
    for (Turn& turn : turns) {
        turn.pool->withParent_ = turn.pool != this;
        turn.pool->growth_->withPages([](PageTable& pages) { pages.sleep(); });
    }
}

void Sleeper::save(Turns& turns, const Progress& progress) const {
    const auto bytesOf = [](const Turn& turn) { return turn.pool->hasContents() ? turn.plan.usedBytes : 0; };
    std::size_t total = 0;
    std::size_t missing = 0;
    for (const Turn& turn : turns) {
        total += bytesOf(turn);
        missing += turn.pool->saved_.shortOf(bytesOf(turn));
    }
    const auto room = missing != 0 ? System::availableMemory() : std::nullopt;
    const auto noRoom = [&] {
        return OutOfMemory("host memory for the sleep of " + context_->name.text,
                           {.requestedBytes = missing, .liveBytes = total, .freeBytes = room, .limitBytes = {}});
    };
    if (missing > room.value_or(unbounded)) { // The kernel would end the process instead of refusing.
        throw noRoom();
    }
    ScopeExit rollback([&] { std::ranges::for_each(turns, [](Turn& turn) { turn.pool->saved_.release(); }); });
    for (std::size_t before = 0; Turn& turn : turns) {
        if (SavedBytes& saved = turn.pool->saved_; bytesOf(turn) != 0) {
            const bool toNewPages = saved.shortOf(bytesOf(turn)) > bytesOf(turn) / 2;
            try {
                saved.prepareFor(turn.plan.used);
            } catch (const std::bad_alloc&) {
                throw noRoom();
            }
            const auto keep = [&saved](std::size_t /*span*/, Span part, std::byte* bytes, std::size_t /*following*/) {
                saved.save(part, bytes);
            };
            turn.pool->transfer({.spans = {}, .copy = keep, .toNewPages = toNewPages}, turn.plan, progress, before,
                                total);
            before += bytesOf(turn);
        }
    }
    report(progress, total, total);
    rollback.cancel();
}

std::optional<Sleeper::Shortage> Sleeper::wake(const Regions& regions, HostCopy copy, const Progress& progress) {
    Turns turns = takeTurns(regions, [](const Sleeper& region) { return region.withParent_; });
    for (Turn& turn : turns) {
        if (Sleeper& pool = *turn.pool; pool.asleep_) { // Holes get no memory, those made during the sleep included.
            turn.begun = true;
            pool.growth_->withPages([now = pool.plan()](PageTable& pages) { pages.cutPagesAround(now.carried); });
            turn.plan = pool.freeze();
            pool.growth_->withPages([&turn](PageTable& pages) { pages.joinPages(turn.plan.carried); });
        }
    }
    if (const auto shortage = restore(turns, progress)) {
        return shortage;
    }
    for (Turn& turn : turns) {
        if (turn.begun) {
            turn.pool->growth_->withPages([](PageTable& pages) { pages.finishWaking(); });
        }
        copy == HostCopy::keep ? turn.pool->saved_.clear() : turn.pool->saved_.release();
    }
    return std::nullopt;
}

std::size_t Sleeper::sleepingBytes() const {
    return growth_->withPages([](const PageTable& pages) { return pages.sleepingBytes(); });
}

// The host gives pages that it does not have, and ends the process when they are touched.
void Sleeper::checkRoomFor(std::size_t bytes) const {
    if (growth_->checkedGrowth(bytes) != 0 && !growth_->stitches() &&
        bytes > source_->freeBytes().value_or(unbounded)) {
        throw std::bad_alloc();
    }
}

std::optional<Sleeper::Shortage> Sleeper::restore(Turns& turns, const Progress& progress) {
    const auto bytesOf = [](const Turn& turn) { return turn.pool->saved_.empty() ? 0 : turn.plan.usedBytes; };
    std::size_t total = 0;
    Shortage shortage{this, 0};
    for (const Turn& turn : turns) {
        total += bytesOf(turn);
        shortage.bytes += turn.pool->sleepingBytes();
    }
    bool callbackThrew = false;
    const auto watched = [&](std::size_t done, std::size_t all) {
        callbackThrew = true, progress(done, all), callbackThrew = false;
    };
    try {
        checkRoomFor(shortage.bytes);
        for (std::size_t before = 0; Turn& turn : turns) {
            Sleeper& pool = *turn.pool;
            if (!turn.begun) {
                continue;
            }
            shortage = {&pool, pool.sleepingBytes()};
            const auto wakeBelow = [&pool](Address end) {
                pool.growth_->withPages([end](PageTable& pages) { pages.wakePagesBelow(end); });
            };
            if (bytesOf(turn) != 0) {
                const auto write = [&pool](std::size_t /*span*/, Span part, std::byte* bytes,
                                           std::size_t /*following*/) { pool.saved_.restore(part, bytes); };
                pool.transfer({.toHost = false, .spans = {}, .copy = write, .prepare = wakeBelow}, turn.plan,
                              progress ? watched : Progress(), before, total);
                before += bytesOf(turn);
            }
            wakeBelow(unbounded);
            pool.growth_->withPages([](PageTable& pages) { pages.wakeStitches(); });
        }
    } catch (const std::bad_alloc&) {
        if (callbackThrew) {
            throw;
        }
        return shortage;
    }
    report(progress, total, total);
    return std::nullopt;
}

void Sleeper::addRegion(Sleeper& region, const std::function<void()>& enlist) {
    const Turn turn(*this);
    if (asleep_ && region.growth_->canExtend()) {
        region.growth_->withPages([](PageTable& pages) { pages.sleep(); });
        region.withParent_ = true;
        region.settle();
    }
    enlist();
}

void Sleeper::leaveToParent() {
    const Turn turn(*this);
    withParent_ = true;
    asleep_ ? void() : saved_.release();
}

void Sleeper::addGuest() {
    if (const Turn turn(*this); asleep_) {
        throwAsleep(context_->name.text);
    } else {
        ++guests_;
    }
}

// A call that is under way fails by itself, and then settles the pool.
void Sleeper::forget() noexcept {
    if (caller_ == std::this_thread::get_id()) {
        return;
    }
    if (const std::unique_lock lock(turn_, std::try_to_lock); lock) {
        growth_->withPages([](PageTable& pages) { pages.finishWaking(); });
        saved_.release();
        settle();
    }
}

void Sleeper::forgetOtherThreads() noexcept {
    if (caller_ != std::this_thread::get_id()) {
        std::construct_at(&turn_);
        if (caller_.exchange(std::thread::id()) != std::thread::id()) {
            settle();
            asleep_ ? void() : void(std::construct_at(&saved_)); // It may be half-written.
        }
    }
}

} // namespace Mila::Dnn::Compute::Detail
