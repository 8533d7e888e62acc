#include <Mila/Compute/Cuda/Captures.hpp>
#include <Mila/Compute/Platform/System.hpp>
#include <Mila/Compute/Pool/Diversions.hpp>

#include <algorithm>

namespace Mila::Dnn::Compute::Detail {

class Captures::GraphTimeline final : public Timeline {
public:
    void finish() noexcept {
        advance();
        close();
    }

private:
    Progress query(Ticket /*ticket*/) override { return Progress::blocked; }
};

/// The timelines of one graph, or of several that share memory. They end with it.
struct Captures::GraphMemory {
    GraphMemory() = default;
    GraphMemory(const GraphMemory&) = delete;
    GraphMemory& operator=(const GraphMemory&) = delete;

    ~GraphMemory() {
        for (const auto& [stream, timeline] : streams) {
            timeline->finish();
        }
    }

    std::map<StreamKey, std::shared_ptr<GraphTimeline>> streams;
};

Captures::StreamKey Captures::keyOf(CUstream stream) noexcept {
    return {stream, stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id()};
}

void Captures::await(const Fence& fence) {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::seconds patience{10};
    const auto start = Clock::now();
    for (auto progress = fence.poll(); progress != Timeline::Progress::reached; progress = fence.poll()) {
        if (progress == Timeline::Progress::blocked) {
            const std::scoped_lock lock(mutex_);
            const auto thread = std::this_thread::get_id();
            if (Clock::now() > start + patience || announcers_.contains(thread) ||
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

std::shared_ptr<void> Captures::announceShared(std::shared_ptr<void>& memory, std::function<bool(CUstream)> belongs) {
    auto notice = announce();
    memory = memory ? memory : std::make_shared<GraphMemory>();
    const std::scoped_lock lock(sharersMutex_);
    const auto entry =
        sharers_.insert(sharers_.end(), {std::static_pointer_cast<GraphMemory>(memory), std::move(belongs)});
    return {nullptr, [this, entry, notice](void* /*nothing*/) {
                const std::scoped_lock relock(sharersMutex_);
                sharers_.erase(entry);
            }};
}

std::shared_ptr<Captures::GraphMemory> Captures::memoryFor(CUstream stream) {
    const std::scoped_lock lock(sharersMutex_);
    const auto sharer = std::ranges::find_if(sharers_, [stream](const Sharer& known) { return known.belongs(stream); });
    return sharer != sharers_.end() ? sharer->memory : std::make_shared<GraphMemory>();
}

std::shared_ptr<void> Captures::noteForeign() {
    ++count_;
    return {nullptr, [this](void* /*nothing*/) { --count_; }};
}

std::shared_ptr<Timeline> Captures::timelineOf(CUstream stream) {
    CUstreamCaptureStatus status{};
    cuuint64_t id = 0;
    CUgraph graph = nullptr;
    check(driver().StreamGetCaptureInfo(stream, &status, &id, &graph, nullptr, nullptr, nullptr),
          "cuStreamGetCaptureInfo");
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
        return nullptr;
    }
    std::unique_lock lock(mutex_);
    if (!graphs_.contains(id)) {
        lock.unlock(); // The driver may run `graphDied` for another graph under a lock of its own.
        Graph* watched = watch(graph, {id, memoryFor(stream)});
        lock.lock();
        graphs_.try_emplace(id, watched);
    }
    auto& timeline = graphs_[id]->memory->streams[keyOf(stream)];
    return timeline = timeline ? timeline : std::make_shared<GraphTimeline>();
}

Captures::Graph* Captures::watch(CUgraph graph, Graph record) {
    auto owned = std::make_unique<Graph>(std::move(record));
    CUuserObject object = nullptr;
    check(driver().UserObjectCreate(&object, owned.get(), graphDied, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
          "cuUserObjectCreate");
    Graph* ownedByObject = owned.release();
    if (const CUresult result = driver().GraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
        result != CUDA_SUCCESS) {
        dispose([object] { return driver().UserObjectRelease(object, 1); });
        fail(result, "cuGraphRetainUserObject");
    }
    return ownedByObject;
}

// CUDA calls this on a thread of its own, where no CUDA call is allowed.
void Captures::graphDied(void* graph) {
    auto& captures = processWide<Captures>();
    const std::scoped_lock lock(captures.mutex_);
    const std::unique_ptr<Graph> dead(static_cast<Graph*>(graph));
    if (const auto known = captures.graphs_.find(dead->id); known != captures.graphs_.end() && known->second == graph) {
        captures.graphs_.erase(known);
    }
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
        if (auto timeline = timelineOf(stream)) {
            timelines.push_back(std::move(timeline));
        }
    }
    return timelines;
}

} // namespace Mila::Dnn::Compute::Detail
