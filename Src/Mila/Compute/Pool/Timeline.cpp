#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Pool/Recorder.hpp>
#include <Mila/Compute/Pool/Timeline.hpp>

namespace Mila::Dnn::Compute {

using namespace Detail;

namespace {

struct UniqueNumbers {
    static constexpr const char* processName = "UniqueNumbers";
    std::atomic<std::uint64_t> last{0};
};

} // namespace

Lane* LaneSlots::findAnywhere(const Pool* pool) const noexcept {
    for (std::size_t slot = 0; slot < count; ++slot) {
        if (Lane* lane = find(pool, slot)) {
            return lane;
        }
    }
    return nullptr;
}

void LaneSlots::set(const Pool* pool, std::size_t usual, Lane* lane) noexcept {
    const auto empty = [](const Slot& slot) { return slot.lane == nullptr; };
    const auto other = empty(slots_[usual]) ? slots_.end() : std::ranges::find_if(slots_, empty);
    Slot& slot = other != slots_.end() ? *other : slots_[usual];
    slot.lane = lane;
    slot.pool = pool;
}

void LaneSlots::forget(const Lane* lane) noexcept {
    for (Slot& slot : slots_) {
        if (Lane* known = slot.lane; known == lane) {
            slot.lane.compare_exchange_strong(known, nullptr);
        }
    }
}

void LaneSlots::clear() noexcept {
    for (Slot& slot : slots_) {
        slot.lane = nullptr;
    }
}

Timeline::Timeline() : number_(uniqueNumber()) {
    processWide<Recorder>(); // The calls that tell it cannot throw.
}

std::uint64_t Timeline::uniqueNumber() { return ++processWide<UniqueNumbers>().last; }

Timeline::Ticket Timeline::cut() noexcept {
    const Ticket ticket = next_.fetch_add(1);
    processWide<Recorder>().cut(*this, ticket);
    return ticket;
}

Timeline::Progress Timeline::ask(Ticket ticket, bool forPool) {
    const Ticket before = done_;
    const Progress progress = query(ticket);
    if (const Ticket done = done_; done != before) {
        processWide<Recorder>().ended(*this, done, forPool);
    }
    return progress;
}

void Timeline::noteEnded(Ticket ticket) noexcept {
    if (!reached(ticket)) {
        advance(ticket);
        processWide<Recorder>().ended(*this, ticket, false);
    }
}

Timeline::Mark Timeline::markOf(Ticket ticket, const Horizon& followed) noexcept {
    Mark made{weak_from_this(), ticket, followed};
    made.horizon.add(number_, ticket);
    return made;
}

Timeline::Mark Timeline::mark() noexcept {
    const Ticket ticket = cut();
    const std::scoped_lock lock(horizonLock_);
    return markOf(ticket, horizon_);
}

void Timeline::noteWait(const Mark& mark) noexcept {
    {
        const std::scoped_lock lock(horizonLock_);
        horizon_.add(mark.horizon);
        waited_ = true;
    }
    processWide<Recorder>().waited(*this, mark);
}

bool Timeline::covers(const Timeline& other, Ticket ticket) const noexcept {
    const std::scoped_lock lock(horizonLock_);
    return horizon_.covers(other.number_, ticket);
}

void Timeline::close() noexcept {
    if (!closed_.exchange(true)) {
        processWide<Recorder>().closed(*this);
    }
    lanes_.clear();
}

} // namespace Mila::Dnn::Compute
