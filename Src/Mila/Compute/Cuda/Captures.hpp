#pragma once

#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Pool/Timeline.hpp>

#include <list>
#include <map>
#include <mutex>
#include <set>
#include <shared_mutex>
#include <thread>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

inline bool isDefaultStream(CUstream stream) noexcept {
    return stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

/// The stream captures of the process, and the graphs that they made.
class Captures {
public:
    static constexpr const char* processName = "Captures";

    /// Holds off new captures. Fences are recorded under it, since one in a capture would spoil it.
    [[nodiscard]] std::shared_lock<std::shared_mutex> holdOff() { return std::shared_lock(gate_); }

    /// Whether any capture is known to be open. Call it under `holdOff`.
    [[nodiscard]] bool anyOpen() const noexcept { return count_ > 0 || anyAnnounced(); }

    /// Waits on the host. Throws `std::logic_error` if a capture stands in the way and does not end.
    void await(const Fence& fence);

    /// Runs `begin`, which returns whether it began a capture on `stream`.
    void begin(CUstream stream, const Context* context, const std::function<bool()>& begin);

    /// Notes that `stream` is not capturing any more.
    void end(CUstream stream) noexcept;

    /// Forgets the captures that a reset has ended.
    void afterReset() noexcept;

    /// Notes that a capture may begin unseen, on any stream, while the result lives.
    [[nodiscard]] std::shared_ptr<void> announce();

    /// As `announce`. The captures on streams for which `belongs` holds use `memory`, which is made if it is null.
    [[nodiscard]] std::shared_ptr<void> announceShared(std::shared_ptr<void>& memory,
                                                       std::function<bool(CUstream)> belongs);

    /// Whether a capture is announced. Call it under `holdOff`.
    [[nodiscard]] bool anyAnnounced() const noexcept { return announced_ > 0; }

    /// Counts a capture that someone else began, for as long as the result lives.
    [[nodiscard]] std::shared_ptr<void> noteForeign();

    /// What a capturing stream has queued. It is reached when the graph and all its copies and
    /// launches are gone. Null if the stream is not in a sound capture.
    std::shared_ptr<Timeline> timelineOf(CUstream stream);

    /// The timelines of the open captures that this thread began.
    std::vector<std::shared_ptr<Timeline>> begunByThisThread();

private:
    class GraphTimeline;
    struct GraphMemory;

    /// A handle, and the thread if the handle means another stream in each.
    using StreamKey = std::pair<CUstream, std::thread::id>;

    struct Open {
        std::thread::id thread;
        const Context* context;
    };

    struct Graph {
        cuuint64_t id;
        std::shared_ptr<GraphMemory> memory;
    };

    struct Sharer {
        std::shared_ptr<GraphMemory> memory;
        std::function<bool(CUstream)> belongs;
    };

    static StreamKey keyOf(CUstream stream) noexcept;
    std::shared_ptr<GraphMemory> memoryFor(CUstream stream);
    static Graph* watch(CUgraph graph, Graph record);
    static void graphDied(void* graph);

    std::shared_mutex gate_;
    std::atomic<int> count_{0};
    std::atomic<int> announced_{0};
    std::mutex mutex_;
    std::map<StreamKey, Open> open_;
    std::multiset<std::thread::id> announcers_;
    std::map<cuuint64_t, Graph*> graphs_;
    std::mutex sharersMutex_; ///< Held over driver calls, and so never taken by `graphDied`.
    std::list<Sharer> sharers_;
};

} // namespace Mila::Dnn::Compute::Detail
