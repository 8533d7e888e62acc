// What a freed block waits for, and where it goes then.
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Pool/Lanes/Lane.hpp>
#include <Mila/Compute/Pool/Recorder.hpp>

namespace Mila::Dnn::Compute::Detail {

Lane::FormerLane* Lane::formerLaneOf(const Block& block) noexcept {
    const auto former = kind_ == Kind::orphans ? formerLanes_.find(block.formerLane) : formerLanes_.end();
    return former != formerLanes_.end() ? &former->second : nullptr;
}

Timeline& Lane::timelineOf(const Block& block) noexcept {
    const FormerLane* former = formerLaneOf(block);
    return former != nullptr ? *former->timeline : *timeline_;
}

bool Lane::free(Free& call) noexcept {
    const Guard guard(lock);
    Block** link = live_.find(call.key);
    const Slabs::Slot slot = *link == nullptr ? slabs_.find(call.key) : Slabs::Slot();
    if (*link == nullptr && slot.slab == nullptr) {
        return false;
    }
    if (const std::size_t bytes = *link != nullptr ? (*link)->requested : slot.requested();
        !hasSize(bytes, call.bytes)) {
        call.otherSize = bytes;
        return true;
    }
    if (context_->recorded) {
        const Timeline& own = *link != nullptr ? timelineOf(**link) : *timeline_;
        processWide<Recorder>().freed(context_->name, toPointer(call.key),
                                      call.timeline != nullptr ? *call.timeline : own, call.afterOwn);
    }
    *link != nullptr ? releaseAfterUsers(endLife(link), call.timeline, call.afterOwn) : freeSlot(slot);
    return true;
}

void Lane::releaseAfterUsers(Block* block, Timeline* freeing, bool afterOwn) noexcept {
    Timeline& own = timelineOf(*block);
    afterOwn = afterOwn || !inOrder_ || freeing == &own || own.replays();
    block->freedAt = !inOrder_ ? 0 : afterOwn ? own.now() : block->freedAt;
    if (block->onLoan && block->fences == 0 && returnAtOnce(block, freeing)) {
        return;
    }
    ++block->fences; // So that the waits noted so far cannot release it.
    try {
        noteWaits(block, freeing, afterOwn);
    } catch (const std::bad_alloc&) {
        return park(block, freeing);
    }
    if (block->usedElsewhere) {
        block->usedElsewhere = false;
        otherUsers_.erase(block);
    }
    if (--block->fences == 0) {
        release(block);
    }
}

// The commons notes two fences, so a loan that only one other stream has used need not wait here.
bool Lane::returnAtOnce(Block* block, Timeline* freeing) noexcept {
    const Timeline& own = timelineOf(*block);
    Timeline* other = freeing != &own ? freeing : nullptr;
    if (block->usedElsewhere) {
        const auto& users = otherUsers_.find(block)->second;
        if (users.size() != 1 || (other != nullptr && other != users.front().get())) {
            return false;
        }
        other = users.front().get();
    }
    if (!inOrder_ || own.replays() || (other != nullptr && (other->replays() || other == context_->everything.get()))) {
        return false;
    }
    const bool shared = block->usedElsewhere;
    block->usedElsewhere = false;
    if (!endLoan(block, {other, other != nullptr ? other->now() : 0})) {
        block->usedElsewhere = shared;
        return false;
    }
    if (shared) {
        otherUsers_.erase(block);
    }
    return true;
}

bool Lane::endLoan(Block* block, BusySpans::Work other) noexcept {
    const std::size_t bytes = block->requested;
    const std::uint64_t number = block->formerLane;
    FormerLane* former = formerLaneOf(*block);
    const BusySpans::Work own{&timelineOf(*block), block->freedAt};
    if (block->extensible) [[unlikely]] {
        context_->extensibles.takeBack(static_cast<Extensible&>(*block), {own.fence(), other.fence()});
    } else if (!commons_->takeBack(block, {own, other})) {
        return false;
    }
    borrowedBytes_.subtract(bytes);
    if (former != nullptr && --former->blocks == 0) {
        formerLanes_.erase(number);
    }
    return true;
}

// After a failure it is called again, and a wait that is noted twice does no harm.
void Lane::noteWaits(Block* block, Timeline* freeing, bool afterOwn) {
    Timeline& own = timelineOf(*block);
    const auto await = [&](Timeline& user) MILA_UNCHECKED_LOCKS {
        if (&user != &own || !inOrder_) {
            deferred_.await(block, user, user.now());
        }
    };
    if (freeing != nullptr) {
        await(*freeing);
        if (Timeline* earlier = freeing->continues(); earlier != nullptr && !own.replays()) {
            await(*earlier);
        }
    }
    if (Timeline* stream = own.continues();
        stream != nullptr && afterOwn && (freeing != nullptr ? !freeing->replays() : own.closed())) {
        await(*stream); // It has gone on since the capture.
    }
    if (block->usedElsewhere) {
        if (own.replays()) { // Its other user may have joined the capture since.
            deferred_.await(block, own, own.now());
        }
        for (const auto& user : otherUsers_.at(block)) {
            await(*user);
        }
    }
    if (freeing == nullptr || (afterOwn && kind_ != Kind::streamless && freeing != &own)) {
        await(own);
    }
}

void Lane::park(Block* block, Timeline* freeing) noexcept {
    assert(block->fences > 0);
    block->freedOn = freeing != nullptr ? freeing->shared_from_this() : nullptr;
    block->next = std::exchange(parked_, block);
}

void Lane::release(Block* block) noexcept {
    assert(block->fences == 0 && !block->usedElsewhere);
    if (!block->onLoan) {
        lastFree_ = std::max(lastFree_, block->freedAt);
        if (block->stitch != nullptr) {
            block->stitch->lastWork = {Fence{timeline_, lastFree_}};
        }
        arena_->give(block);
    } else if (!endLoan(block, {})) {
        block->fences = 1;
        park(block, nullptr);
    }
}

bool Lane::recordUse(Address key, Timeline& user, std::optional<Fence>& earlierWork) {
    const Guard guard(lock);
    Block* block = *live_.find(key);
    if (block == nullptr) {
        return slabs_.find(key).slab != nullptr; // No queued work touches such memory.
    }
    Timeline& own = timelineOf(*block);
    if (&user == &own && kind_ != Kind::streamless) {
        return true;
    }
    auto& users = otherUsers_[block];
    block->usedElsewhere = true;
    const auto add = [&](Timeline& added) {
        if (std::ranges::none_of(users, [&added](const auto& known) { return known.get() == &added; })) {
            users.push_back(added.shared_from_this());
            if (context_->recorded) {
                processWide<Recorder>().used(context_->name, toPointer(key), added);
            }
        }
    };
    std::erase_if(users, [](const auto& known) { return known->ended(); });
    const auto closed = [](const auto& known) { return known->closed(); };
    if (std::cmp_greater(std::ranges::count_if(users, closed), Tuning::mostClosedUsers)) {
        add(*context_->everything);
        std::erase_if(users, closed);
    }
    add(user);
    if (!user.follows(own, block->freedAt)) {
        earlierWork = {own.shared_from_this(), block->freedAt};
    }
    return true;
}

std::vector<Fence> Lane::workOn(const Block& block) {
    std::vector<Fence> work;
    work.reserve(2);
    const auto add = [&work](Timeline& user) { work.push_back({user.shared_from_this(), user.now()}); };
    const Guard guard(lock);
    add(timelineOf(block));
    if (Timeline* stream = timelineOf(block).continues()) {
        add(*stream);
    }
    if (block.usedElsewhere) {
        std::ranges::for_each(otherUsers_.at(&block), [&add](const auto& user) { add(*user); });
    }
    return work;
}

bool Lane::collect() {
    std::vector<Fence> fences;
    const auto drain = [this]() MILA_UNCHECKED_LOCKS {
        deferred_.drain(follower(), [this](Block* block) MILA_UNCHECKED_LOCKS { release(block); });
    };
    {
        const Guard guard(lock);
        for (Block* next = std::exchange(parked_, nullptr); next != nullptr;) {
            Block* block = std::exchange(next, next->next);
            --block->fences;
            releaseAfterUsers(block, std::exchange(block->freedOn, nullptr).get(), true);
        }
        drain();
        fences = deferred_.fences();
    }
    if (fences.empty()) {
        return false;
    }
    const bool pending = anyPending(fences);
    const Guard guard(lock);
    drain();
    return pending;
}

void Lane::collectAfter(std::size_t bytes) noexcept {
    const Guard guard(lock);
    collectAbove_ = deferred_.bytes() + bytes;
}

Fence Lane::freeFence() noexcept {
    const Guard guard(lock);
    return {timeline_, lastFree_};
}

std::vector<Fence> Lane::deferredFences(bool first) {
    const Guard guard(lock);
    return deferred_.fences(first);
}

std::size_t Lane::deferredBytes() noexcept {
    const Guard guard(lock);
    return deferred_.bytes();
}

} // namespace Mila::Dnn::Compute::Detail
