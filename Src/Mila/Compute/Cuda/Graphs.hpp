#pragma once

#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Pool/Timeline.hpp>

#include <list>
#include <map>
#include <mutex>
#include <thread>

namespace Mila::Dnn::Compute::Detail {

/// A handle, and the thread if the handle means another stream in each.
using StreamKey = std::pair<CUstream, std::thread::id>;

inline StreamKey keyOf(CUstream stream) noexcept {
    return {stream, stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id()};
}

/// How long the memory of each captured graph lives.
///
/// A user object in the graph holds it, and CUDA passes that on to every copy. But with driver 580, an
/// executable that holds one can fail or crash at launch while another thread queries or synchronises the
/// stream. So wherever the library sees an executable made, it holds the memory for that itself.
class Graphs {
public:
    static constexpr const char* processName = "Graphs";

    /// What a capturing stream has queued. It is reached when the graph and all its copies and
    /// launches are gone. Null if the stream is not in a sound capture.
    std::shared_ptr<Timeline> timelineOf(CUstream stream);

    /// While the result lives, captures on streams for which `belongs` holds use `memory`, which is made if it
    /// is null. Their graphs get no user object: the caller keeps `memory` for as long as they can be launched.
    [[nodiscard]] std::shared_ptr<void> lend(std::shared_ptr<void>& memory, std::function<bool(CUstream)> belongs);

    /// Runs `end`, which ends the capture on `stream` and returns its graph, or null.
    void endCapture(CUstream stream, const std::function<CUgraph()>& end);

    /// Runs `build`, which makes or updates an executable from `graph` and returns it, or null.
    void buildExecutable(CUgraph graph, const std::function<CUgraphExec()>& build);

    /// Call it before a graph or an executable is destroyed.
    void forget(const void* handle) noexcept;

    /// Forgets the executables that a reset has destroyed.
    void afterReset() noexcept;

private:
    struct Memory;

    /// What a user object owns.
    struct Anchor {
        std::shared_ptr<Memory> memory;
        CUuserObject object = nullptr;
    };

    struct Hold {
        std::shared_ptr<Memory> memory;
        const Context* context;
    };

    struct Loan {
        std::shared_ptr<Memory> memory;
        std::function<bool(CUstream)> belongs;
    };

    bool lift(CUgraph graph) noexcept;
    static std::shared_ptr<Anchor> anchor(CUgraph graph, std::shared_ptr<Memory> memory);

    std::mutex mutex_; ///< Guards the next two, and the timelines of each `Memory`.
    std::map<cuuint64_t, std::weak_ptr<Anchor>> captures_;
    std::list<Loan> loans_;

    std::mutex handlesMutex_; ///< Guards the next two.
    std::map<const void*, std::weak_ptr<Anchor>> anchors_; ///< Of graphs whose capture was seen to end.
    std::map<const void*, Hold> held_; ///< For handles that have no user object.
};

} // namespace Mila::Dnn::Compute::Detail
