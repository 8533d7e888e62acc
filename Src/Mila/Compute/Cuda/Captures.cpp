#include <Mila/Compute/Cuda/Captures.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Pool/Diversions.hpp>

#include <algorithm>

namespace Mila::Dnn::Compute::Detail {

void Captures::await(Timeline& timeline, Timeline::Ticket ticket) {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::seconds patience{10};
    auto until = Clock::time_point::max();
    for (auto progress = timeline.poll(ticket); progress != Timeline::Progress::reached;
         progress = timeline.poll(ticket)) {
        if (progress == Timeline::Progress::blocked) {
            const std::scoped_lock lock(mutex_);
            const auto thread = std::this_thread::get_id();
            until = std::min(until, Clock::now() + patience);
            if (Clock::now() > until || announcers_.contains(thread) ||
                std::ranges::any_of(open_, [thread](const auto& entry) { return entry.second.thread == thread; })) {
                throw std::logic_error(
                    "this call would have to wait for all streams, which an open capture forbids: pass a stream, and a buffer made on a Stream");
            }
        }
        std::this_thread::yield();
    }
}

void Captures::afterReset() noexcept {
    const std::scoped_lock lock(mutex_);
    const auto gone = static_cast<int>(std::erase_if(
        open_, [](const auto& entry) { return entry.second.context != nullptr && !entry.second.context->alive(); }));
    count_ -= gone;
    processWide<Diversions>().count -= gone;
}

void Captures::begin(CUstream stream, const Context* context, const std::function<bool()>& begin) {
    const std::unique_lock gate(gate_);
    if (begin()) {
        const std::scoped_lock lock(mutex_);
        if (open_.insert_or_assign(keyOf(stream), Open{std::this_thread::get_id(), context}).second) {
            ++count_;
            ++processWide<Diversions>().count;
        }
    }
}

void Captures::end(CUstream stream) noexcept {
    const std::scoped_lock lock(mutex_);
    if (open_.erase(keyOf(stream)) != 0) {
        --count_;
        --processWide<Diversions>().count;
    }
}

std::shared_ptr<void> Captures::announce() {
    const std::unique_lock gate(gate_);
    const std::scoped_lock lock(mutex_);
    const auto entry = announcers_.insert(std::this_thread::get_id());
    ++announced_;
    ++processWide<Diversions>().count;
    return {nullptr, [this, entry](void* /*nothing*/) {
                const std::scoped_lock relock(mutex_);
                announcers_.erase(entry);
                --announced_;
                --processWide<Diversions>().count;
            }};
}

std::vector<std::shared_ptr<Timeline>> Captures::begunByThisThread() {
    std::vector<CUstream> streams;
    if (anyOpen()) {
        const std::scoped_lock lock(mutex_);
        for (const auto& [key, open] : open_) {
            if (open.thread == std::this_thread::get_id()) {
                streams.push_back(key.first);
            }
        }
    }
    std::vector<std::shared_ptr<Timeline>> timelines;
    for (CUstream stream : streams) {
        if (auto timeline = processWide<Graphs>().timelineOf(stream)) {
            timelines.push_back(std::move(timeline));
        }
    }
    return timelines;
}

} // namespace Mila::Dnn::Compute::Detail
