#include <Mila/Compute/Platform/Limits.hpp>
#include <Mila/Compute/Pool/OutOfMemory.hpp>
#include <Mila/Compute/Pool/Sleep/Sleeper.hpp>

#include <deque>

namespace Mila::Dnn::Compute::Detail {

/// One pool's part in a call. It holds the pool's turn, and at its end leaves the pool wholly asleep or wholly awake.
class Sleeper::Turn {
public:
    explicit Turn(Sleeper& sleeper) : pool(&sleeper) {
        if (pool->caller_ == std::this_thread::get_id()) {
            throw std::logic_error("a progress callback cannot wake, share or put to sleep " +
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
SleepPlan Sleeper::freeze() {
    reclaimer_->trim();
    growth_->setMode(Growth::Mode::frozen);
    std::vector<Span> holes;
    partitions_->main().forEachLane([&holes](Lane& lane) { lane.listHoles(holes); });
    partitions_->main().commons().listHoles(holes);
    // A gap under the granularity cannot hide a missing page.
    return SleepPlan::of(growth_->withPages([](const PageTable& pages) { return pages.runs(); }), std::move(holes),
                         std::min(Tuning::leastSkippedBytes, source_->shape().granularity));
}

void Sleeper::transfer(PageSource::Transfer transfer, const SleepPlan& plan, const Progress& progress,
                       std::size_t before, std::size_t total) {
    if (progress) {
        transfer.progress = [&](std::size_t done, std::size_t all) {
            const double share = static_cast<double>(done) / static_cast<double>(all);
            const auto bytes = before + static_cast<std::size_t>(share * static_cast<double>(plan.usedBytes));
            bytes < total ? progress(bytes, total) : void();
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
    sleepsWithParent_ = sleepsWithParent_ && asleep;
    asleep_ = asleep;
    divert_(asleep);
}

void Sleeper::sleep(std::span<Sleeper* const> pools, Contents contents, const Progress& progress) {
    std::deque<Turn> turns;
    for (Sleeper* pool : pools) {
        if (turns.emplace_back(*pool); pool->asleep_ || (pool != pools.front() && !pool->growth_->canExtend())) {
            pool == pools.front() && contents == Contents::discard ? pool->saved_.release() : void();
            turns.pop_back();
        } else {
            pool->checkCanSleep();
        }
    }
    for (Turn& turn : turns) {
        turn.begun = true;
        turn.pool->close();
    }
    pools.front()->context_->everything->finish();

    const auto saves = [contents](const Turn& turn) { return contents == Contents::save && turn.pool->hasContents(); };
    std::size_t total = 0;
    std::size_t missing = 0;
    for (Turn& turn : turns) {
        turn.plan = turn.pool->freeze();
        total += saves(turn) ? turn.plan.usedBytes : 0;
        missing += saves(turn) ? turn.pool->saved_.shortOf(turn.plan.usedBytes) : 0;
    }
    const auto room = missing != 0 ? System::availableMemory() : std::nullopt;
    const auto noRoom = [&] {
        return OutOfMemory("host memory for the sleep of " + pools.front()->context_->name.text,
                           {.requestedBytes = missing, .liveBytes = total, .freeBytes = room, .limitBytes = {}});
    };
    if (missing > room.value_or(unbounded)) { // The kernel would end the process instead of refusing.
        throw noRoom();
    }
    ScopeExit dropCopies([&] { std::ranges::for_each(turns, [](Turn& turn) { turn.pool->saved_.release(); }); });
    for (std::size_t before = 0; Turn& turn : turns) {
        if (SavedBytes& saved = turn.pool->saved_; saves(turn) && turn.plan.usedBytes != 0) {
            try {
                saved.prepareFor(turn.plan.used);
            } catch (const std::bad_alloc&) {
                throw noRoom();
            }
            turn.pool->transfer(
                {.spans = {}, .copy = [&saved](Span part, std::byte* bytes) { saved.save(part, bytes); }}, turn.plan,
                progress, before, total);
            before += turn.plan.usedBytes;
        }
    }
    progress ? progress(total, total) : void();
    dropCopies.cancel();

    for (Turn& turn : turns) {
        turn.pool->sleepsWithParent_ = turn.pool != pools.front();
        turn.pool->growth_->withPages([&turn](PageTable& pages) {
            pages.sleep();
            pages.joinPages(turn.plan.used);
        });
    }
}

std::size_t Sleeper::wake(std::span<Sleeper* const> pools, HostCopy copy, const Progress& progress) {
    std::deque<Turn> turns;
    for (Sleeper* pool : pools) {
        if (turns.emplace_back(*pool); pool == pools.front() ? !pool->asleep_ : !pool->sleepsWithParent_) {
            pool == pools.front() && copy == HostCopy::release ? pool->saved_.release() : void();
            turns.pop_back();
        }
    }
    std::size_t total = 0;
    std::size_t needed = 0;
    for (Turn& turn : turns) {
        turn.begun = true;
        turn.plan = turn.pool->freeze(); // What was freed meanwhile gets no memory.
        total += turn.pool->saved_.empty() ? 0 : turn.plan.usedBytes;
        needed += turn.pool->growth_->withPages([](const PageTable& pages) { return pages.sleepingBytes(); });
    }
    bool inProgress = false; // Its exceptions are the caller's own.
    const auto report = [&](std::size_t done, std::size_t all) {
        inProgress = true, progress(done, all), inProgress = false;
    };
    try {
        std::ignore = pools.front()->growth_->checkedGrowth(needed);
        for (std::size_t before = 0; Turn& turn : turns) {
            const SavedBytes& saved = turn.pool->saved_;
            const auto wakeBelow = [growth = turn.pool->growth_](Address end) {
                growth->withPages([end](PageTable& pages) { pages.wakePagesBelow(end); });
            };
            if (!saved.empty() && turn.plan.usedBytes != 0) {
                const auto restore = [&saved](Span part, std::byte* bytes) { saved.restore(part, bytes); };
                turn.pool->transfer({.toHost = false, .spans = {}, .copy = restore, .prepare = wakeBelow}, turn.plan,
                                    progress ? report : Progress(), before, total);
                before += turn.plan.usedBytes;
            }
            wakeBelow(unbounded);
            turn.pool->growth_->withPages([](PageTable& pages) { pages.wakeStitches(); });
        }
    } catch (const std::bad_alloc&) {
        if (inProgress || needed == 0) {
            throw;
        }
        return needed;
    }
    progress ? progress(total, total) : void();

    for (Turn& turn : turns) {
        turn.pool->growth_->withPages([](PageTable& pages) { pages.finishWaking(); });
        copy == HostCopy::keep ? turn.pool->saved_.clear() : turn.pool->saved_.release();
    }
    return 0;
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
