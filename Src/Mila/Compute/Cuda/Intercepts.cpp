// The fast path makes no CUDA call, so it cannot see a capture begin or a device being reset. The
// linker (--wrap, which Mila::Compute passes on) sends the program's calls through these functions.
// In a program that is linked without that, the fast path stays off. Graphs.hpp says why graphs' calls are here.
#include <Mila/Compute/Cuda/Stream.hpp>
#include <Mila/Compute/Cuda/StreamTimeline.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>

#include <driver_types.h>

namespace Mila::Dnn::Compute::Detail {
namespace {

template <class Result, class... Arguments>
Result beginCapture(Result (*real)(CUstream, Arguments...), CUstream nullMeans, CUstream stream,
                    Arguments... arguments) {
    CUstream meant = stream != nullptr ? stream : nullMeans;
    const Context* context = nullptr;
    try {
        StreamTimeline::beforeCapture(meant);
        context = isDefaultStream(meant) ? &Context::primary(currentDevice()) : &Context::of(meant);
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): CUDA's own call reports what is wrong.
    }
    Result result{};
    processWide<Captures>().begin(meant, context, [&] {
        result = real(stream, arguments...);
        return result == Result{};
    });
    return result;
}

template <class Result>
Result endCapture(Result (*real)(CUstream, CUgraph*), CUstream nullMeans, CUstream stream, CUgraph* graph) {
    CUstream meant = stream != nullptr ? stream : nullMeans;
    Result result{};
    processWide<Graphs>().endCapture(meant, [&] {
        result = real(stream, graph);
        return result == Result{} && graph != nullptr ? *graph : nullptr;
    });
    // These two errors, which the runtime numbers as the driver does, leave the capture open.
    if (const int code = result;
        code != CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD && code != CUDA_ERROR_STREAM_CAPTURE_UNMATCHED) {
        processWide<Captures>().end(meant);
    }
    return result;
}

/// Makes an executable if `target` is where to put it, and updates one if it is the executable itself.
template <class Result, class Target, class Options>
Result buildExecutable(Result (*real)(Target, CUgraph, Options), Target target, CUgraph graph, Options options) {
    Result result{};
    processWide<Graphs>().buildExecutable(graph, [&]() -> CUgraphExec {
        result = real(target, graph, options);
        if constexpr (std::is_same_v<Target, CUgraphExec>) {
            return result == Result{} ? target : nullptr;
        } else {
            return result == Result{} ? *target : nullptr;
        }
    });
    return result;
}

template <class Result> Result destroyStream(Result (*real)(CUstream), CUstream stream) {
    if (auto& captures = processWide<Captures>(); captures.anyOpen()) {
        captures.end(stream);
    }
    return real(stream);
}

template <class Result> Result afterReset(Result result) {
    if (result == Result{}) {
        processWide<Captures>().afterReset();
        processWide<Graphs>().afterReset();
        StreamTimeline::afterReset();
        Context::afterReset();
    }
    return result;
}

} // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the linker sets these names.
#define MILA_COMPUTE_WRAP_CAPTURE(Result, Mode, Edge, begin, beginToGraph, end, nullMeans)                        \
    [[gnu::weak]] Result __real_##begin(CUstream, Mode);                                                          \
    Result __wrap_##begin(CUstream stream, Mode mode) {                                                           \
        return beginCapture(__real_##begin, nullMeans, stream, mode);                                             \
    }                                                                                                             \
    [[gnu::weak]] Result __real_##beginToGraph(CUstream, CUgraph, const CUgraphNode*, const Edge*, size_t, Mode); \
    Result __wrap_##beginToGraph(CUstream stream, CUgraph graph, const CUgraphNode* nodes, const Edge* edges,     \
                                 size_t count, Mode mode) {                                                       \
        return beginCapture(__real_##beginToGraph, nullMeans, stream, graph, nodes, edges, count, mode);          \
    }                                                                                                             \
    [[gnu::weak]] Result __real_##end(CUstream, CUgraph*);                                                        \
    Result __wrap_##end(CUstream stream, CUgraph* graph) { return endCapture(__real_##end, nullMeans, stream, graph); }

// NOLINTBEGIN(bugprone-macro-parentheses): these are types.
#define MILA_COMPUTE_WRAP_BUILD(Result, name, Target, Options)            \
    [[gnu::weak]] Result __real_##name(Target, CUgraph, Options);         \
    Result __wrap_##name(Target target, CUgraph graph, Options options) { \
        return buildExecutable(__real_##name, target, graph, options);    \
    }

#define MILA_COMPUTE_WRAP_DESTROY(Result, name, Handle) \
    [[gnu::weak]] Result __real_##name(Handle);         \
    Result __wrap_##name(Handle handle) { return processWide<Graphs>().forget(handle), __real_##name(handle); }
// NOLINTEND(bugprone-macro-parentheses)

extern "C" {
MILA_COMPUTE_WRAP_CAPTURE(cudaError_t, cudaStreamCaptureMode, cudaGraphEdgeData, cudaStreamBeginCapture,
                          cudaStreamBeginCaptureToGraph, cudaStreamEndCapture, CU_STREAM_LEGACY)
MILA_COMPUTE_WRAP_CAPTURE(cudaError_t, cudaStreamCaptureMode, cudaGraphEdgeData, cudaStreamBeginCapture_ptsz,
                          cudaStreamBeginCaptureToGraph_ptsz, cudaStreamEndCapture_ptsz, CU_STREAM_PER_THREAD)
MILA_COMPUTE_WRAP_CAPTURE(CUresult, CUstreamCaptureMode, CUgraphEdgeData, cuStreamBeginCapture_v2,
                          cuStreamBeginCaptureToGraph, cuStreamEndCapture, CU_STREAM_LEGACY)
MILA_COMPUTE_WRAP_CAPTURE(CUresult, CUstreamCaptureMode, CUgraphEdgeData, cuStreamBeginCapture_v2_ptsz,
                          cuStreamBeginCaptureToGraph_ptsz, cuStreamEndCapture_ptsz, CU_STREAM_PER_THREAD)

MILA_COMPUTE_WRAP_BUILD(cudaError_t, cudaGraphInstantiate, CUgraphExec*, unsigned long long)
MILA_COMPUTE_WRAP_BUILD(cudaError_t, cudaGraphInstantiateWithFlags, CUgraphExec*, unsigned long long)
MILA_COMPUTE_WRAP_BUILD(cudaError_t, cudaGraphInstantiateWithParams, CUgraphExec*, cudaGraphInstantiateParams*)
MILA_COMPUTE_WRAP_BUILD(cudaError_t, cudaGraphInstantiateWithParams_ptsz, CUgraphExec*, cudaGraphInstantiateParams*)
MILA_COMPUTE_WRAP_BUILD(cudaError_t, cudaGraphExecUpdate, CUgraphExec, cudaGraphExecUpdateResultInfo*)
MILA_COMPUTE_WRAP_BUILD(CUresult, cuGraphInstantiateWithFlags, CUgraphExec*, unsigned long long)
MILA_COMPUTE_WRAP_BUILD(CUresult, cuGraphInstantiateWithParams, CUgraphExec*, CUDA_GRAPH_INSTANTIATE_PARAMS*)
MILA_COMPUTE_WRAP_BUILD(CUresult, cuGraphInstantiateWithParams_ptsz, CUgraphExec*, CUDA_GRAPH_INSTANTIATE_PARAMS*)
MILA_COMPUTE_WRAP_BUILD(CUresult, cuGraphExecUpdate_v2, CUgraphExec, CUgraphExecUpdateResultInfo*)
MILA_COMPUTE_WRAP_DESTROY(cudaError_t, cudaGraphDestroy, CUgraph)
MILA_COMPUTE_WRAP_DESTROY(cudaError_t, cudaGraphExecDestroy, CUgraphExec)
MILA_COMPUTE_WRAP_DESTROY(CUresult, cuGraphDestroy, CUgraph)
MILA_COMPUTE_WRAP_DESTROY(CUresult, cuGraphExecDestroy, CUgraphExec)

[[gnu::weak]] cudaError_t __real_cudaStreamDestroy(CUstream);
cudaError_t __wrap_cudaStreamDestroy(CUstream stream) { return destroyStream(__real_cudaStreamDestroy, stream); }
[[gnu::weak]] CUresult __real_cuStreamDestroy_v2(CUstream);
CUresult __wrap_cuStreamDestroy_v2(CUstream stream) { return destroyStream(__real_cuStreamDestroy_v2, stream); }

[[gnu::weak]] cudaError_t __real_cudaDeviceReset();
cudaError_t __wrap_cudaDeviceReset() { return afterReset(__real_cudaDeviceReset()); }
[[gnu::weak]] CUresult __real_cuDevicePrimaryCtxReset_v2(CUdevice);
CUresult __wrap_cuDevicePrimaryCtxReset_v2(CUdevice device) {
    return afterReset(__real_cuDevicePrimaryCtxReset_v2(device));
}
}
// NOLINTEND(bugprone-reserved-identifier)

bool callsAreIntercepted() noexcept { return __real_cudaStreamBeginCapture != nullptr; }

} // namespace Mila::Dnn::Compute::Detail
