// An optional guard against a fault of driver 580: launching an executable that holds a user object can fail or crash
// while another thread queries or synchronises that stream.
//
// The linker's --wrap options, which Mila::Compute passes on, send the program's calls through these functions. They
// take the user object off a graph while an executable is made, and hold the memory until that and its launches are
// gone. Nothing else in the library knows of them, and without the options nothing calls them.
#include <Mila/Compute/Cuda/Graphs.hpp>
#include <Mila/Compute/Cuda/HelperStream.hpp>
#include <Mila/Compute/Platform/Compiler.hpp>

#include <cuda_runtime_api.h>

#include <utility>

namespace Mila::Dnn::Compute::Detail {
namespace {

class GraphGuard {
public:
    static constexpr const char* processName = "GraphGuard";

    /// Notes a new graph and its user object, if any. An earlier graph may have had that handle.
    void noteGraph(CUgraph graph, const std::weak_ptr<GraphAnchor>& anchor) noexcept {
        const std::scoped_lock lock(mutex_);
        anchors_.erase(graph);
        try {
            if (!anchor.expired()) {
                anchors_.emplace(graph, anchor);
            }
        } catch (const std::bad_alloc&) { // NOLINT(bugprone-empty-catch): it goes unguarded.
        }
    }

    /// Runs `make`, which makes a graph or an executable from `graph`, or updates one, and returns that or null.
    void copy(CUgraph graph, bool makesGraph, const std::function<void*()>& make) noexcept {
        std::unique_lock lock(mutex_);
        Holds::node_type own = lift(graph);
        Holds::node_type copied = own ? noteOf(own.mapped()) : Holds::node_type();
        if (!copied) { // The copy gets whatever user objects the graph has.
            lower(graph, std::exchange(own, {}));
            lock.unlock();
        }
        void* made = make();
        if (!lock) {
            lock.lock();
        }
        if (made != nullptr) {
            held_.erase(made);
            anchors_.erase(made);
            if (copied && makesGraph) {
                lower(static_cast<CUgraph>(made), std::move(copied));
            } else if (copied) {
                copied.key() = made;
                held_.insert(std::move(copied));
            }
        }
        lower(graph, std::move(own));
    }

    /// Keeps the executable's memory until the launches that are queued now have ended.
    void outlastLaunches(CUgraphExec executable) noexcept {
        std::unique_lock lock(mutex_);
        const auto known = held_.find(executable);
        if (known == held_.end() || !known->second.context->alive()) {
            return;
        }
        const GraphAnchor hold = known->second;
        lock.unlock();
        try {
            const HelperStream stream(*hold.context);
            const ContextScope scope(*hold.context);
            auto owner = std::make_unique<GraphAnchor>(hold);
            check(scope->GraphUpload(executable, stream.get()), "cuGraphUpload"); // Which follows its launches.
            const auto destroy = [](void* pointer) { delete static_cast<GraphAnchor*>(pointer); };
            check(scope->LaunchHostFunc(stream.get(), destroy, owner.get()), "cuLaunchHostFunc");
            static_cast<void>(owner.release()); // NOLINT(bugprone-unused-return-value): the host function has it.
        } catch (const std::exception&) {
            hold.memory->outlivedByLaunches = true;
        }
    }

    /// Call it before a graph or an executable is destroyed.
    void forget(const void* handle) noexcept {
        const std::scoped_lock lock(mutex_);
        anchors_.erase(handle);
        held_.erase(handle);
    }

private:
    using Holds = std::map<const void*, GraphAnchor>;

    /// An entry for `held_`, made beforehand so that adding it cannot fail. Empty if there is no memory for it.
    static Holds::node_type noteOf(const GraphAnchor& anchor) noexcept {
        try {
            return Holds{{nullptr, anchor}}.extract(nullptr);
        } catch (const std::bad_alloc&) {
            return {};
        }
    }

    /// Takes the user object off the graph. The driver does not check that the graph has it.
    Holds::node_type lift(CUgraph graph) noexcept {
        if (const auto known = held_.find(graph); known != held_.end()) {
            return held_.extract(known);
        }
        const auto entry = anchors_.extract(graph);
        const auto anchor = entry ? entry.mapped().lock() : nullptr;
        auto hold = anchor && anchor->context->alive() ? noteOf(*anchor) : Holds::node_type();
        if (hold && driver().GraphReleaseUserObject(graph, anchor->object, 1) != CUDA_SUCCESS) {
            return {};
        }
        return hold;
    }

    /// Gives the graph a new user object, or else holds its memory until it is destroyed.
    void lower(CUgraph graph, Holds::node_type hold) noexcept {
        if (!hold) {
            return;
        }
        try {
            anchors_[graph] = GraphAnchor::attach(graph, hold.mapped().memory, *hold.mapped().context);
        } catch (const std::exception&) {
            hold.key() = graph;
            held_.insert(std::move(hold));
        }
    }

    std::mutex mutex_;
    std::map<const void*, std::weak_ptr<GraphAnchor>> anchors_; ///< Of graphs that were seen to be made.
    Holds held_; ///< For handles that have no user object.
};

/// Null where there is nothing to guard, or a lost thread may hold its mutex.
GraphGuard* guard() noexcept {
    try {
        return driverIsInUse() ? &processWide<GraphGuard>() : nullptr;
    } catch (const std::bad_alloc&) {
        return nullptr;
    }
}

template <class Result, class Real> Result endCapture(Real real, CUstream stream, CUstream meant, CUgraph* graph) {
    GraphGuard* guarding = guard();
    std::weak_ptr<GraphAnchor> anchor;
    try {
        anchor = guarding != nullptr ? processWide<Graphs>().anchorOf(meant) : anchor;
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): CUDA's own call reports what is wrong.
    }
    const Result result = real(stream, graph);
    if (guarding != nullptr && result == Result{} && graph != nullptr) {
        guarding->noteGraph(*graph, anchor);
    }
    return result;
}

template <class Result, class Real> Result create(Real real, CUgraph* graph, unsigned flags) {
    const Result result = real(graph, flags);
    if (GraphGuard* guarding = guard(); guarding != nullptr && result == Result{}) {
        guarding->forget(*graph);
    }
    return result;
}

/// Updates `target` if that is an executable, and else puts a new graph or executable there.
template <class Result, class Real, class Target, class... Options>
Result copy(Real real, Target target, CUgraph graph, Options... options) {
    GraphGuard* guarding = guard();
    if (guarding == nullptr) {
        return real(target, graph, options...);
    }
    Result result{};
    const auto make = [&]() -> void* {
        result = real(target, graph, options...);
        if constexpr (std::is_same_v<Target, CUgraphExec>) {
            return result == Result{} ? target : nullptr;
        } else {
            return result == Result{} ? *target : nullptr;
        }
    };
    if constexpr (std::is_same_v<Target, CUgraphExec>) {
        guarding->outlastLaunches(target);
    }
    guarding->copy(graph, std::is_same_v<Target, CUgraph*>, std::cref(make));
    return result;
}

template <class Result, class Real, class Handle> Result destroy(Real real, Handle handle) {
    if (GraphGuard* guarding = guard()) {
        if constexpr (std::is_same_v<Handle, CUgraphExec>) {
            guarding->outlastLaunches(handle);
        }
        guarding->forget(handle);
    }
    return real(handle);
}

/// A function of the driver's. The linker may have dropped its library, since the program no longer names any.
struct DriverEntry {
    template <class... Arguments> CUresult operator()(Arguments... arguments) const {
        void* address = nullptr;
        cudaGetDriverEntryPointByVersion(name, &address, 12000, streams, nullptr);
        return address != nullptr ? reinterpret_cast<CUresult (*)(Arguments...)>(address)(arguments...)
                                  : CUDA_ERROR_NOT_INITIALIZED;
    }

    const char* name;
    unsigned long long streams = cudaEnableLegacyStream;
};

} // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the linker sets these names.
#define MILA_COMPUTE_RUNTIME(name, parameters, how, ...)        \
    [[MILA_COMPUTE_WEAK]] cudaError_t __real_##name parameters; \
    cudaError_t __wrap_##name parameters { return how<cudaError_t>(__real_##name, __VA_ARGS__); }
#define MILA_COMPUTE_DRIVER(name, entry, parameters, how, ...) \
    CUresult __wrap_##name parameters { return how<CUresult>(DriverEntry entry, __VA_ARGS__); }

// clang-format off
extern "C" {
MILA_COMPUTE_RUNTIME(cudaStreamEndCapture, (CUstream s, CUgraph* g), endCapture, s, s != nullptr ? s : CU_STREAM_LEGACY, g)
MILA_COMPUTE_RUNTIME(cudaStreamEndCapture_ptsz, (CUstream s, CUgraph* g), endCapture, s, s != nullptr ? s : CU_STREAM_PER_THREAD, g)
MILA_COMPUTE_RUNTIME(cudaGraphCreate, (CUgraph* g, unsigned flags), create, g, flags)
MILA_COMPUTE_RUNTIME(cudaGraphClone, (CUgraph* to, CUgraph g), copy, to, g)
MILA_COMPUTE_RUNTIME(cudaGraphInstantiate, (CUgraphExec* to, CUgraph g, unsigned long long flags), copy, to, g, flags)
MILA_COMPUTE_RUNTIME(cudaGraphInstantiateWithFlags, (CUgraphExec* to, CUgraph g, unsigned long long flags), copy, to, g, flags)
MILA_COMPUTE_RUNTIME(cudaGraphInstantiateWithParams, (CUgraphExec* to, CUgraph g, cudaGraphInstantiateParams* p), copy, to, g, p)
MILA_COMPUTE_RUNTIME(cudaGraphInstantiateWithParams_ptsz, (CUgraphExec* to, CUgraph g, cudaGraphInstantiateParams* p), copy, to, g, p)
MILA_COMPUTE_RUNTIME(cudaGraphExecUpdate, (CUgraphExec e, CUgraph g, cudaGraphExecUpdateResultInfo* info), copy, e, g, info)
MILA_COMPUTE_RUNTIME(cudaGraphDestroy, (CUgraph g), destroy, g)
MILA_COMPUTE_RUNTIME(cudaGraphExecDestroy, (CUgraphExec e), destroy, e)

MILA_COMPUTE_DRIVER(cuStreamEndCapture, ("cuStreamEndCapture"), (CUstream s, CUgraph* g), endCapture, s, s != nullptr ? s : CU_STREAM_LEGACY, g)
MILA_COMPUTE_DRIVER(cuStreamEndCapture_ptsz, ("cuStreamEndCapture", cudaEnablePerThreadDefaultStream), (CUstream s, CUgraph* g), endCapture, s, s != nullptr ? s : CU_STREAM_PER_THREAD, g)
MILA_COMPUTE_DRIVER(cuGraphCreate, ("cuGraphCreate"), (CUgraph* g, unsigned flags), create, g, flags)
MILA_COMPUTE_DRIVER(cuGraphClone, ("cuGraphClone"), (CUgraph* to, CUgraph g), copy, to, g)
MILA_COMPUTE_DRIVER(cuGraphInstantiateWithFlags, ("cuGraphInstantiateWithFlags"), (CUgraphExec* to, CUgraph g, unsigned long long flags), copy, to, g, flags)
MILA_COMPUTE_DRIVER(cuGraphInstantiateWithParams, ("cuGraphInstantiateWithParams"), (CUgraphExec* to, CUgraph g, CUDA_GRAPH_INSTANTIATE_PARAMS* p), copy, to, g, p)
MILA_COMPUTE_DRIVER(cuGraphInstantiateWithParams_ptsz, ("cuGraphInstantiateWithParams", cudaEnablePerThreadDefaultStream), (CUgraphExec* to, CUgraph g, CUDA_GRAPH_INSTANTIATE_PARAMS* p), copy, to, g, p)
MILA_COMPUTE_DRIVER(cuGraphExecUpdate_v2, ("cuGraphExecUpdate"), (CUgraphExec e, CUgraph g, CUgraphExecUpdateResultInfo* info), copy, e, g, info)
MILA_COMPUTE_DRIVER(cuGraphDestroy, ("cuGraphDestroy"), (CUgraph g), destroy, g)
MILA_COMPUTE_DRIVER(cuGraphExecDestroy, ("cuGraphExecDestroy"), (CUgraphExec e), destroy, e)
}
// clang-format on
// NOLINTEND(bugprone-reserved-identifier)

} // namespace Mila::Dnn::Compute::Detail
