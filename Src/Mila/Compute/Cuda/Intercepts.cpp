// The fast path makes no CUDA call, so it cannot see a capture begin or a device being reset. The
// linker (--wrap, which Mila::Compute passes on) sends the program's calls through these functions.
#include <Mila/Compute/Cuda/StreamTimeline.hpp>
#include <Mila/Compute/Platform/System.hpp>

#include <driver_types.h>

namespace Mila::Dnn::Compute::Detail {
namespace {

template <class... Arguments>
cudaError_t beginCapture(cudaError_t (*real)(CUstream, Arguments...), CUstream nullMeans, CUstream stream, Arguments... arguments) {
    CUstream meant = stream != nullptr ? stream : nullMeans;
    StreamTimeline::beforeCapture(meant);
    cudaError_t result = cudaSuccess;
    processWide<Captures>().begin(meant, [&] { return (result = real(stream, arguments...)) == cudaSuccess; });
    return result;
}

cudaError_t endCapture(cudaError_t (*real)(CUstream, CUgraph*), CUstream nullMeans, CUstream stream, CUgraph* graph) {
    const cudaError_t result = real(stream, graph);
    // These two errors leave the capture open.
    if (result != cudaErrorStreamCaptureWrongThread && result != cudaErrorStreamCaptureUnmatched) {
        processWide<Captures>().end(stream != nullptr ? stream : nullMeans);
    }
    return result;
}

} // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker sets these names.
#define MILA_COMPUTE_WRAP_CAPTURE(suffix, nullMeans)                                               \
    cudaError_t __real_cudaStreamBeginCapture##suffix(CUstream, cudaStreamCaptureMode);            \
    cudaError_t __wrap_cudaStreamBeginCapture##suffix(CUstream stream, cudaStreamCaptureMode mode) { \
        return beginCapture(__real_cudaStreamBeginCapture##suffix, nullMeans, stream, mode);       \
    }                                                                                              \
    cudaError_t __real_cudaStreamBeginCaptureToGraph##suffix(CUstream, CUgraph, const CUgraphNode*, const cudaGraphEdgeData*, size_t, cudaStreamCaptureMode); \
    cudaError_t __wrap_cudaStreamBeginCaptureToGraph##suffix(CUstream stream, CUgraph graph, const CUgraphNode* nodes, const cudaGraphEdgeData* edges, size_t count, cudaStreamCaptureMode mode) { \
        return beginCapture(__real_cudaStreamBeginCaptureToGraph##suffix, nullMeans, stream, graph, nodes, edges, count, mode); \
    }                                                                                              \
    cudaError_t __real_cudaStreamEndCapture##suffix(CUstream, CUgraph*);                           \
    cudaError_t __wrap_cudaStreamEndCapture##suffix(CUstream stream, CUgraph* graph) {             \
        return endCapture(__real_cudaStreamEndCapture##suffix, nullMeans, stream, graph);          \
    }

extern "C" {
MILA_COMPUTE_WRAP_CAPTURE(, CU_STREAM_LEGACY)
MILA_COMPUTE_WRAP_CAPTURE(_ptsz, CU_STREAM_PER_THREAD)

cudaError_t __real_cudaDeviceReset();
cudaError_t __wrap_cudaDeviceReset() {
    const cudaError_t result = __real_cudaDeviceReset();
    StreamTimeline::afterReset();
    return result;
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

} // namespace Mila::Dnn::Compute::Detail
