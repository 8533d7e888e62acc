#include <Mila/Compute/Pool/Invariant.hpp>
#include <Mila/Compute/Pool/Pages/Extensibles.hpp>

#include <ranges>

namespace Mila::Dnn::Compute::Detail {

void Extensibles::update(Extensible& block, std::size_t size, std::size_t mappedBytes, bool live) noexcept {
    spareBytes_.subtract(spareOf(block));
    if (block.size != size) { // Its owner reads it without the mutex.
        blocksInUse_.set(blocksInUse() + (size != 0 ? 1 : 0) - (block.size != 0 ? 1 : 0));
        block.size = size;
    }
    block.mappedBytes = mappedBytes;
    spareBytes_.add(spareOf(block));
    auto& list = !live ? freed_ : spareOf(block) != 0 ? shrunk_ : full_;
    list.splice(list.end(), *std::exchange(block.list, &list), block.place);
    liveBlocks_.set(full_.size() + shrunk_.size());
}

Extensible* Extensibles::add(std::shared_ptr<Range> range) {
    std::list<Extensible> made(1);
    Extensible& block = made.front();
    block.lastWork.reserve(2);
    block.key = block.address = range->address;
    block.extensible = block.onLoan = true;
    block.range = std::move(range);
    block.list = &made;
    block.place = made.begin();
    const Mutex::Guard guard(mutex_);
    update(block, 0, 0, true);
    return &block;
}

Extensible* Extensibles::reuse(std::size_t rangeBytes, const Timeline* follower) noexcept {
    const auto passed = [follower](const Fence& fence) { // A graph's work may run again, after any other.
        return fence.reached() || fence.timeline.get() == follower ||
               (follower != nullptr && !fence.timeline->replays() && follower->follows(*fence.timeline, fence.ticket));
    };
    const Mutex::Guard guard(mutex_);
    for (Extensible& block : freed_ | std::views::reverse) {
        if (block.range->size >= rangeBytes && block.range->size / 2 <= rangeBytes &&
            std::ranges::all_of(block.lastWork, passed)) {
            block.freedAt = std::ranges::all_of(block.lastWork, &Fence::reached) ? 0 : follower->now();
            update(block, 0, block.mappedBytes, true);
            return &block;
        }
    }
    return nullptr;
}

std::size_t Extensibles::setSize(Extensible& block, std::size_t size, std::vector<Fence> work) noexcept {
    const Mutex::Guard guard(mutex_);
    if (size > block.mappedBytes) {
        return size - block.mappedBytes;
    }
    if (!work.empty()) {
        assert(work.capacity() >= 2);
        block.lastWork.swap(work);
    }
    update(block, size, block.mappedBytes, true);
    return 0;
}

void Extensibles::setMapped(Extensible& block, std::size_t bytes) noexcept {
    const Mutex::Guard guard(mutex_);
    update(block, block.size, bytes, true);
}

void Extensibles::takeBack(Extensible& block, FencePair work) noexcept {
    const Mutex::Guard guard(mutex_);
    block.lastWork.resize(work.size());
    std::ranges::swap_ranges(block.lastWork, work);
    update(block, 0, block.mappedBytes, false);
}

std::vector<Extensibles::Released> Extensibles::takeSpare(std::size_t bytes) {
    std::vector<Released> taken;
    const Mutex::Guard guard(mutex_);
    taken.reserve(freed_.size() + shrunk_.size());
    std::size_t sum = 0;
    for (auto* list : {&freed_, &shrunk_}) {
        for (auto next = list->begin(); next != list->end() && sum < bytes;) {
            Extensible& block = *next++;
            if ((spareOf(block) == 0 && bytes != unbounded) || !std::ranges::all_of(block.lastWork, &Fence::reached)) {
                continue;
            }
            sum += spareOf(block);
            taken.push_back({{block.address + block.size, spareOf(block)}, list == &freed_ ? block.range : nullptr});
            update(block, block.size, block.size, true);
            if (list == &freed_) {
                full_.erase(block.place);
            }
        }
    }
    liveBlocks_.set(full_.size() + shrunk_.size());
    return taken;
}

std::vector<Fence> Extensibles::fences() {
    std::vector<Fence> last;
    const Mutex::Guard guard(mutex_);
    for (const auto* list : {&freed_, &shrunk_}) {
        for (const Fence& fence : *list | std::views::transform(&Extensible::lastWork) | std::views::join) {
            if (const auto known = std::ranges::find(last, fence.timeline, &Fence::timeline); known != last.end()) {
                known->ticket = std::max(known->ticket, fence.ticket);
            } else if (!fence.reached()) {
                last.push_back(fence);
            }
        }
    }
    return last;
}

std::vector<Span> Extensibles::spans() {
    std::vector<Span> all;
    const Mutex::Guard guard(mutex_);
    for (const auto* list : {&full_, &shrunk_, &freed_}) {
        for (const Extensible& block : *list) {
            if (block.mappedBytes != 0) {
                all.push_back({block.address, block.mappedBytes});
            }
        }
    }
    return all;
}

std::size_t Extensibles::validate() {
    std::size_t mapped = 0;
    std::size_t spare = 0;
    const Mutex::Guard guard(mutex_);
    for (const auto* list : {&full_, &shrunk_, &freed_}) {
        for (const Extensible& block : *list) {
            ensure(block.list == list && block.size <= block.mappedBytes &&
                       block.range->top == block.address + block.mappedBytes,
                   "an extensible block has pages from the start of its range");
            ensure(list == &freed_ ? block.size == 0 : (list == &shrunk_) == (spareOf(block) != 0),
                   "an extensible block is in its list");
            mapped += block.mappedBytes;
            spare += spareOf(block);
        }
    }
    ensure(spare == spareBytes(), "spare pages are counted");
    return mapped;
}

std::size_t Extensibles::metadataBytes() noexcept {
    const Mutex::Guard guard(mutex_);
    return (full_.size() + shrunk_.size() + freed_.size()) * (sizeof(Extensible) + sizeof(Range));
}

} // namespace Mila::Dnn::Compute::Detail
