// The fast path makes no CUDA call, so it cannot see a capture begin or a device being reset. The
// linker (--wrap, which Mila::Compute passes on) sends the program's calls through these functions.
// In a program that is linked without that, the fast path stays off.
#include <Mila/Compute/Cuda/Stream.hpp>
#include <Mila/Compute/Cuda/StreamTimeline.hpp>
#include <Mila/Compute/Platform/System.hpp>

namespace Mila::Dnn::Compute::Detail {
namespace {

// The runtime and the driver number their errors alike.
template <class... Arguments>
int beginCapture(int (*real)(CUstream, Arguments...), CUstream nullMeans, CUstream stream, Arguments... arguments) {
    CUstream meant = stream != nullptr ? stream : nullMeans;
    const Context* context = nullptr;
    try {
        StreamTimeline::beforeCapture(meant);
        context = isDefaultStream(meant) ? &Context::primary(currentDevice()) : &Context::of(meant);
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): CUDA's own call reports what is wrong.
    }
    int result = CUDA_SUCCESS;
    processWide<Captures>().begin(meant, context, [&] {
        result = real(stream, arguments...);
        return result == CUDA_SUCCESS;
    });
    return result;
}

int endCapture(int (*real)(CUstream, CUgraph*), CUstream nullMeans, CUstream stream, CUgraph* graph) {
    const int result = real(stream, graph);
    // These two errors leave the capture open.
    if (result != CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD && result != CUDA_ERROR_STREAM_CAPTURE_UNMATCHED) {
        processWide<Captures>().end(stream != nullptr ? stream : nullMeans);
    }
    return result;
}

int destroyStream(int (*real)(CUstream), CUstream stream) {
    if (auto& captures = processWide<Captures>(); captures.anyOpen()) {
        captures.end(stream);
    }
    return real(stream);
}

int afterReset(int result) {
    if (result == CUDA_SUCCESS) {
        processWide<Captures>().afterReset();
        StreamTimeline::afterReset();
        Context::afterReset();
    }
    return result;
}

} // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the linker sets these names.
#define MILA_COMPUTE_WRAP_CAPTURE(begin, beginToGraph, end, nullMeans)                                              \
    [[gnu::weak]] int __real_##begin(CUstream, int);                                                                \
    int __wrap_##begin(CUstream stream, int mode) { return beginCapture(__real_##begin, nullMeans, stream, mode); } \
    [[gnu::weak]] int __real_##beginToGraph(CUstream, CUgraph, const void*, const void*, size_t, int);              \
    int __wrap_##beginToGraph(CUstream stream, CUgraph graph, const void* nodes, const void* edges, size_t count,   \
                              int mode) {                                                                           \
        return beginCapture(__real_##beginToGraph, nullMeans, stream, graph, nodes, edges, count, mode);            \
    }                                                                                                               \
    [[gnu::weak]] int __real_##end(CUstream, CUgraph*);                                                             \
    int __wrap_##end(CUstream stream, CUgraph* graph) { return endCapture(__real_##end, nullMeans, stream, graph); }

extern "C" {
MILA_COMPUTE_WRAP_CAPTURE(cudaStreamBeginCapture, cudaStreamBeginCaptureToGraph, cudaStreamEndCapture, CU_STREAM_LEGACY)
MILA_COMPUTE_WRAP_CAPTURE(cudaStreamBeginCapture_ptsz, cudaStreamBeginCaptureToGraph_ptsz, cudaStreamEndCapture_ptsz,
                          CU_STREAM_PER_THREAD)
MILA_COMPUTE_WRAP_CAPTURE(cuStreamBeginCapture_v2, cuStreamBeginCaptureToGraph, cuStreamEndCapture, CU_STREAM_LEGACY)
MILA_COMPUTE_WRAP_CAPTURE(cuStreamBeginCapture_v2_ptsz, cuStreamBeginCaptureToGraph_ptsz, cuStreamEndCapture_ptsz,
                          CU_STREAM_PER_THREAD)

[[gnu::weak]] int __real_cudaStreamDestroy(CUstream);
int __wrap_cudaStreamDestroy(CUstream stream) { return destroyStream(__real_cudaStreamDestroy, stream); }
[[gnu::weak]] int __real_cuStreamDestroy_v2(CUstream);
int __wrap_cuStreamDestroy_v2(CUstream stream) { return destroyStream(__real_cuStreamDestroy_v2, stream); }

[[gnu::weak]] int __real_cudaDeviceReset();
int __wrap_cudaDeviceReset() { return afterReset(__real_cudaDeviceReset()); }
[[gnu::weak]] int __real_cuDevicePrimaryCtxReset_v2(int);
int __wrap_cuDevicePrimaryCtxReset_v2(int device) { return afterReset(__real_cuDevicePrimaryCtxReset_v2(device)); }
}
// NOLINTEND(bugprone-reserved-identifier)

bool callsAreIntercepted() noexcept { return __real_cudaStreamBeginCapture != nullptr; }

} // namespace Mila::Dnn::Compute::Detail
