#include <Mila/Compute/Pool/Lane.hpp>

#include <cassert>

namespace Mila::Dnn::Compute::Detail {

void Lane::free(Block* block, Timeline* freeing, bool afterOwn) noexcept {
    afterOwn = afterOwn || !inOrder || freeing == timeline.get() || timeline->replays() || block->tenure != tenure;
    ++block->fences; // So that the waits noted so far cannot release it.
    try {
        noteWaits(block, freeing, afterOwn);
    } catch (const std::bad_alloc&) {
        return park(block, freeing);
    }
    if (std::exchange(block->shared, false)) {
        otherUsers_.erase(block);
    }
    block->tenure = tenure;
    block->freedAt = !inOrder ? 0 : afterOwn ? timeline->now() : block->freedAt;
    lastDeferred_ = std::max(lastDeferred_, block->freedAt);
    if (--block->fences == 0) {
        release(block);
    }
}

// After a failure it is called again, and a wait that is noted twice does no harm.
void Lane::noteWaits(Block* block, Timeline* freeing, bool afterOwn) {
    const auto await = [&](Timeline& user) {
        if (&user != timeline.get() || !inOrder) {
            deferred.await(block, user, user.now());
        }
    };
    if (freeing != nullptr) {
        await(*freeing);
        if (Timeline* earlier = freeing->continues(); earlier != nullptr && !timeline->replays()) {
            await(*earlier);
        }
    }
    if (Timeline* own = timeline->continues();
        own != nullptr && afterOwn && (freeing != nullptr ? !freeing->replays() : timeline->closed())) {
        await(*own); // Its stream has gone on since the capture.
    }
    if (block->shared) {
        if (timeline->replays()) { // Its other user may have joined the capture since.
            deferred.await(block, *timeline, timeline->now());
        }
        std::ranges::for_each(otherUsers_.at(block), [&](const auto& user) { await(*user); });
    }
    if (block->tenure == tenure) {
        if (freeing == nullptr || (afterOwn && !streamless && freeing != timeline.get())) {
            await(*timeline);
        }
        return;
    }
    if (const auto home = predecessors_.find(block->tenure); home != predecessors_.end()) {
        deferred.await(block, *home->second.timeline, home->second.timeline->now());
        if (--home->second.blocks == 0) {
            predecessors_.erase(home);
        }
    }
    assert(inherited_ > 0);
    --inherited_;
}

void Lane::park(Block* block, Timeline* freeing) noexcept {
    block->freedOn = freeing != nullptr ? freeing->shared_from_this() : nullptr;
    block->next = std::exchange(parked_, block);
}

void Lane::receiveAfter(Extent extent, const Fence& fence) noexcept {
    Block* block = arena.heap().add(extent);
    block->requested = block->size;
    block->tenure = tenure;
    block->freedAt = 0;
    try {
        deferred.await(block, *fence.timeline, fence.ticket);
    } catch (const std::bad_alloc&) {
        block->fences = 1;
        return park(block, fence.timeline.get());
    }
    if (block->fences == 0) {
        release(block);
    }
}

// The ticket of an earlier tenure was reached before the lane passed on.
void Lane::release(Block* block) noexcept {
    assert(block->fences == 0 && !block->shared);
    lastFree = std::max(lastFree, block->tenure == tenure ? block->freedAt : 0);
    arena.give(block);
}

std::optional<Fence> Lane::share(Block* block, Timeline& user) {
    constexpr std::size_t mostClosedUsers = 16;
    const bool inherited = block->tenure != tenure;
    if (&user == timeline.get() && !streamless && !inherited) {
        return std::nullopt;
    }
    auto& users = otherUsers_[block];
    block->shared = true;
    const auto add = [&users](Timeline& added) {
        if (std::ranges::none_of(users, [&added](const auto& known) { return known.get() == &added; })) {
            users.push_back(added.shared_from_this());
        }
    };
    std::erase_if(users, [](const auto& known) { return known->ended(); });
    const auto closed = [](const auto& known) { return known->closed(); };
    if (std::cmp_greater(std::ranges::count_if(users, closed), mostClosedUsers)) {
        add(*everything_);
        std::erase_if(users, closed);
    }
    add(user);
    return inherited || timeline->reached(block->freedAt) ? std::nullopt
                                                          : std::optional(Fence{timeline, block->freedAt});
}

bool Lane::passOn(const Timeline& closed, Timeline& heir) {
    if (timeline.get() != &closed || !closed.closed() || threadsInNeed != 0 || parked_ != nullptr ||
        (closed.replays() && arena.live().size() != 0) || !closed.reached(std::max(lastFree, lastDeferred_))) {
        return false;
    }
    if (const std::size_t own = arena.live().size() - inherited_; own != 0 && !closed.ended()) {
        predecessors_.emplace(tenure, Predecessor{timeline, own});
    }
    inherited_ = arena.live().size();
    ++tenure;
    timeline = heir.shared_from_this();
    lastFree = lastDeferred_ = 0; // Tickets start anew.
    mostNeeded.set(0);
    return true;
}

void Lane::clear() noexcept {
    deferred.clear();
    otherUsers_.clear();
    predecessors_.clear();
    inherited_ = 0;
    parked_ = nullptr;
    liveBytes.set(0);
    std::destroy_at(&arena);
    std::construct_at(&arena);
}

void Lane::collect() {
    std::vector<Fence> fences;
    {
        const Guard guard(lock);
        for (Block* next = std::exchange(parked_, nullptr); next != nullptr;) {
            Block* block = std::exchange(next, next->next);
            --block->fences;
            free(block, std::exchange(block->freedOn, nullptr).get());
        }
        fences = deferred.fences();
    }
    if (!fences.empty()) {
        anyPending(fences);
        const Guard guard(lock);
        deferred.drain([this](Block* block) { release(block); });
    }
}

} // namespace Mila::Dnn::Compute::Detail
