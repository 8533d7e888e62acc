#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/PairGuard.hpp>
#include <Mila/Compute/Pool/Lanes/Commons.hpp>

namespace Mila::Dnn::Compute::Detail {

void Commons::claim(Span span, const Timeline* timeline, Claim& claim) noexcept {
    busy_.unmark(span, [&](const BusySpans::Entry& entry) {
        for (const BusySpans::Work& work : entry.work) {
            if (timeline != nullptr && !work.reached()) {
                claim.ticket = std::max(claim.ticket, work.timeline == timeline ? work.ticket : timeline->now());
                claim.followsAnother = claim.followsAnother || work.timeline != timeline;
            }
        }
    });
}

// Small blocks may live long. In the gaps between large ones they would keep those from merging.
Run Commons::findAmongSmall(const Arena::Search& search) {
    Run found;
    arena().heap().findIf(search.size, Tuning::holesInThoroughSearch, [&](Block& hole) MILA_UNCHECKED_LOCKS {
        const auto isSmall = [this](const Block* block)
                                 MILA_UNCHECKED_LOCKS { return block->size < Tuning::smallBytes || block == pocket_; };
        if (hole.size >= search.size && hole.size < Tuning::pocketBytes && isSmall(hole.before) &&
            isSmall(hole.after)) {
            const Span run = search.filter->tightestRun(hole, search.size);
            found = {run, run.size != 0 ? &hole : nullptr};
        }
        return found.hole != nullptr || hole.size >= Tuning::pocketBytes;
    });
    return found;
}

void Commons::publishPolicy() noexcept {
    if (keptSize_.get() != policy_.keptSize() ||
        largestInOwnHoles_.get() != policy_.largestInOwnHoles()) { // Or all threads would lose the line.
        keptSize_.set(policy_.keptSize());
        largestInOwnHoles_.set(policy_.largestInOwnHoles());
    }
}

// All that a stream touches is lost to others until its work ends, so it first reuses what it has touched already.
Run Commons::findOnOwn(const Arena::Search& search, const Timeline& timeline) {
    const Span own = busy_.bestOwnSpan(timeline, search.size);
    Block* hole = own.size != 0 ? arena().heap().holeAround(own, Tuning::holesInThoroughSearch, search.size) : nullptr;
    if (hole == nullptr || own.size >= search.size) {
        return {own, hole};
    }
    const Span after = search.filter->firstRun({own.address, hole->end() - own.address});
    const Span placed{std::min(own.address, after.end() - search.size), search.size};
    return {placed, hole->contains(placed) && search.filter->allows(placed) ? hole : nullptr};
}

Block* Commons::take(const Arena::Search& search, const Timeline* timeline) {
    if (search.size >= Tuning::smallBytes || search.effort == Arena::Effort::exhaustive) {
        // Which work has been seen to end differs from step to step, so the best fit would too, and ask for new
        // stitches.
        const Address earlier = policy_.repeatsPlaces() ? places_.find(search.moment + recentSizes_, search.size) : 0;
        const Arena::Fit fit =
            earlier != 0 ? arena().findAt(earlier, search)
            : timeline != nullptr && policy_.overlapsFreely() && search.size > bytes() / Tuning::weightyShare
                ? Arena::Fit{findOnOwn(search, *timeline)}
                : Arena::Fit();
        return fit ? arena_->take(fit, search) : arena().take(search);
    }
    if (const Run run = findAmongSmall(search); run.hole != nullptr) {
        return arena_->take({run}, search);
    }
    if (pocket_ == nullptr || pocket_->size < search.size) {
        dropPocket();
        const Run run = arena_->findLowest(Tuning::smallBytes, filterFor(nullptr));
        if (run.hole == nullptr) {
            return arena_->take(search);
        }
        if (run.hole->size == Tuning::pocketBytes) { // As it was placed when the hole was new, so that it comes back.
            return arena_->take({run}, search);
        }
        pocket_ = arena_->heap().take(run.hole, Span{run.address, std::min(run.size, Tuning::pocketBytes)});
    }
    Block* block = pocket_->size == search.size ? std::exchange(pocket_, nullptr)
                                                : arena_->heap().splitFront(pocket_, search.size);
    block->key = block->address;
    return block;
}

Run Commons::findPiece(const Arena::Search& search, std::size_t wanted) {
    const bool exhaustive = search.effort == Arena::Effort::exhaustive;
    Run run = search.size < Tuning::smallBytes ? findAmongSmall(search) : Run();
    if (run.hole == nullptr) {
        run = exhaustive         ? arena().findRun(search.size, *search.filter, unbounded)
              : policy_.shares() ? arena().findLowest(wanted, *search.filter)
                                 : arena().findRun(wanted, *search.filter, Tuning::holesInThoroughSearch);
    }
    if (run.hole == nullptr && pocket_ != nullptr && pocket_->size >= search.size) {
        Block* hole = arena_->heap().give(std::exchange(pocket_, nullptr));
        run = {search.filter->tightestRun(*hole, search.size), hole};
        run.hole = run.size != 0 ? hole : nullptr;
    }
    run.size = std::min(run.size, wanted);
    return run;
}

void Commons::dropPocket() noexcept {
    if (pocket_ != nullptr) {
        arena_->give(std::exchange(pocket_, nullptr));
    }
}

void Commons::releasePocket() noexcept {
    const Guard guard(lock);
    dropPocket();
}

void Commons::lend(Block* block, const Timeline* timeline, SharingPolicy::Loan loan) noexcept {
    Claim earlier;
    std::size_t size = 0;
    forEachPiece(block, [&](const Block* piece) MILA_UNCHECKED_LOCKS {
        claim(*piece, timeline, earlier);
        size += piece->size;
    });
    block->onLoan = true;
    block->freedAt = earlier.ticket;
    if (size >= Tuning::smallBytes) {
        if (policy_.repeatsPlaces()) {
            places_.remember(lentBytes() + recentSizes_, size, block->key);
        }
        recentSizes_ = (recentSizes_ << 2) + scatter(size);
    }
    lentBytes_.add(size);
    if (size > policy_.keptSize()) {
        loan.followsAnother = earlier.followsAnother;
        policy_.noteLoan(loan);
        publishPolicy();
    }
}

bool Commons::takeBack(Block* block, const BusySpans::WorkPair& work) noexcept {
    assert(block->onLoan);
    const Guard guard(lock);
    std::size_t size = 0;
    try {
        forEachPiece(block, [&](const Block* piece) MILA_UNCHECKED_LOCKS {
            busy_.mark(*piece, work);
            size += piece->size;
        });
    } catch (const std::bad_alloc&) {
        return false;
    }
    if (block->stitch != nullptr) {
        block->stitch->lastWork = {work[0].fence(), work[1].fence()};
    }
    if (size > policy_.keptSize()) {
        policy_.noteReturn(thisThread());
    }
    lentBytes_.subtract(size);
    block->onLoan = false;
    arena_->give(block);
    return true;
}

void Commons::receive(Arena& from, const Run& run, BusySpans::Work work) {
    const Guard guard(lock);
    busy_.mark(run, {work});
    from.hand(run, arena());
    recount();
}

// One fence for each extent, since there may be very many holes. A loan in it comes back with a later one.
void Commons::absorb(Arena& from, BusySpans::Work work) {
    const Guard guard(lock);
    Arena& own = arena();
    if (!work.reached()) {
        from.heap().forEachExtent([&](Span extent) MILA_UNCHECKED_LOCKS { busy_.mark(extent, {work}); });
    }
    std::size_t used = from.heap().bytes();
    from.heap().visitLargest([&used](const Block& hole) { return used -= hole.size, true; });
    lentBytes_.add(used);
    own.absorb(from);
    recount();
}

void Commons::absorb(Commons& other) {
    const PairGuard guard(lock, other.lock);
    if (!other.arena_) {
        return;
    }
    Arena& own = arena();
    other.dropPocket();
    for (const BusySpans::Entry& entry : other.busy_.all()) {
        busy_.mark({entry.start, entry.end - entry.start}, entry.work);
    }
    own.absorb(*other.arena_);
    lentBytes_.add(other.lentBytes());
    recount();
    other.arena_.reset();
}

std::vector<Fence> Commons::fences(const Timeline* timeline, std::size_t most) {
    const Guard guard(lock);
    return busy_.toAsk(filterFor(timeline), most);
}

// Asking them all at once makes the rounds rare. At the limit they cannot be, and each round is kept short.
// Even with nothing to ask, another thread may have seen work end since the last attempt.
bool Commons::pollUntil(const Timeline* timeline, const std::function<bool()>& attempt) {
    if (freeBytes() == 0) {
        return false;
    }
    bool crowded = false;
    bool oneByOne = false;
    std::vector<Fence> asked;
    {
        const Guard guard(lock);
        crowded = busy_.wantsPolling();
        oneByOne = policy_.atLimit() && !crowded;
        asked = busy_.toAsk(filterFor(crowded ? nullptr : timeline), crowded ? unbounded : Tuning::mostPollsInRound);
    }
    if (asked.empty()) {
        return attempt();
    }
    bool anyBusy = false;
    bool served = false;
    std::size_t count = 0;
    while (count < asked.size() && !served) {
        anyBusy = asked[count++].poll() == Timeline::Progress::pending || anyBusy;
        if (crowded && count == asked.size()) {
            const Guard guard(lock);
            busy_.dropReached();
        }
        served = (oneByOne || count == asked.size()) && attempt();
    }
    withPolicy([&](SharingPolicy& policy) { policy.notePolls(anyBusy); });
    return served;
}

std::vector<std::pair<std::uint64_t, std::size_t>> Commons::agesFor(const Timeline& timeline) {
    std::vector<std::pair<std::uint64_t, std::size_t>> ages;
    const Guard guard(lock);
    for (const auto filter = filterFor(&timeline); const BusySpans::Entry& entry : busy_.all()) {
        if (!filter.passes(entry)) {
            ages.emplace_back(entry.age, entry.end - entry.start);
        }
    }
    std::ranges::sort(ages);
    return ages;
}

std::vector<Fence> Commons::fencesOn(Block* block, const Timeline& timeline) {
    std::vector<Fence> found;
    const Guard guard(lock);
    forEachPiece(block, [&](const Block* piece) MILA_UNCHECKED_LOCKS {
        for (const auto filter = filterFor(&timeline); const BusySpans::Entry& entry : busy_.within(*piece)) {
            for (const BusySpans::Work& work : entry.work) {
                if (!filter.passes(work)) {
                    found.push_back(work.fence());
                }
            }
        }
    });
    return found;
}

void Commons::shrinkRecords() noexcept {
    const Guard guard(lock);
    busy_.shrink();
    places_ = {};
    if (arena_) {
        arena_->shrinkRecords();
    }
}

void Commons::clear(Stitches& removed) noexcept {
    const Guard guard(lock);
    dropArena(removed);
    pocket_ = nullptr;
    busy_ = {};
    lentBytes_.set(0);
}

std::size_t Commons::metadataBytes() {
    const Guard guard(lock);
    return (arena_ ? arena_->metadataBytes() : 0) + busy_.all().size() * sizeof(BusySpans::Entry) + places_.bytes();
}

std::size_t Commons::validate() {
    const Guard guard(lock);
    busy_.validate();
    const std::size_t used = (arena_ ? arena_->validate() : 0) - (pocket_ != nullptr ? pocket_->size : 0);
    ensure(used == lentBytes(), "what the commons uses is on loan");
    return used;
}

} // namespace Mila::Dnn::Compute::Detail
