#pragma once

#include <Mila/Compute/Cuda/GraphTimeline.hpp>

#include <functional>
#include <list>
#include <thread>

namespace Mila::Dnn::Compute::Detail {

/// The timelines of one graph, or of several that share memory. They end with it.
/// CUDA may destroy it on a thread of its own, where no CUDA call is allowed.
class GraphMemory {
public:
    /// If `owned`, the program decides when it ends, not CUDA. Launches may then still run, and its layout is kept.
    explicit GraphMemory(bool owned = false) noexcept : outlivedByLaunches(owned), owned_(owned) {}
    GraphMemory(const GraphMemory&) = delete;
    GraphMemory& operator=(const GraphMemory&) = delete;
    ~GraphMemory();

    /// `own` is the timeline of a `Stream`, and null for a raw handle.
    std::shared_ptr<GraphTimeline> timelineOf(CUstream stream, Timeline* own);

    /// An event that lives as long as the graph. Needs the context current.
    CUevent makeEvent(const Context& context);

    /// The number of its partition in each pool.
    [[nodiscard]] std::uint64_t partition() const noexcept { return partition_; }

    /// Ends the timelines early.
    void end() noexcept;

    /// Whether launches may still run when the last owner lets go.
    std::atomic<bool> outlivedByLaunches;

private:
    /// A handle, with its `Stream`'s timeline, and the thread if it means another stream in each.
    using Key = std::tuple<CUstream, const Timeline*, std::thread::id>;

    std::uint64_t partition_ = Timeline::uniqueNumber();
    bool owned_;
    std::mutex mutex_;
    std::map<Key, std::shared_ptr<GraphTimeline>> timelines_;
    std::list<std::pair<const Context*, CUevent>> events_;
};

/// A CUDA user object that holds a graph's memory. CUDA passes it on to every copy and executable, and destroys it
/// after the last of their launches.
struct GraphAnchor {
    /// Puts a new one on the graph.
    static std::shared_ptr<GraphAnchor> attach(CUgraph graph, std::shared_ptr<GraphMemory> memory,
                                               const Context& context);

    std::shared_ptr<GraphMemory> memory;
    const Context* context = nullptr;
    CUuserObject object = nullptr;
};

/// Which memory each capture uses.
class Graphs {
    struct Offer {
        std::shared_ptr<GraphMemory> memory;
        std::function<bool(CUstream)> belongs;
    };

public:
    static constexpr const char* processName = "Graphs";

    /// While it lives, a capture on a stream for which `belongs` holds uses `memory`, and its graph gets no user
    /// object: the caller keeps `memory` for as long as that can be launched.
    class Loan {
    public:
        Loan(std::shared_ptr<GraphMemory> memory, std::function<bool(CUstream)> belongs);
        Loan(const Loan&) = delete;
        Loan& operator=(const Loan&) = delete;
        ~Loan();

    private:
        std::list<Offer>::iterator offer_;
    };

    Graphs();

    /// The capture must be active.
    std::shared_ptr<GraphMemory> memoryOf(const CaptureInfo& capture);

    /// What `memoryOf` has put on the graph of the stream's capture, if anything.
    std::weak_ptr<GraphAnchor> anchorOf(CUstream stream);

private:
    struct Capture {
        std::weak_ptr<GraphMemory> memory;
        std::weak_ptr<GraphAnchor> anchor;
        const Context* context;
    };

    void endThoseReset();

    std::mutex mutex_;
    std::map<cuuint64_t, Capture> captures_;
    std::list<Offer> offers_; ///< Newest first.
};

} // namespace Mila::Dnn::Compute::Detail
