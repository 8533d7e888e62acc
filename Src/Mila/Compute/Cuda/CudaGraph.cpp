// It calls CUDA's runtime, as a program would, so that GraphGuard.cpp sees the calls.
#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Cuda/CudaGraph.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>

#include <cuda_runtime_api.h>

namespace Mila::Dnn::Compute {

using namespace Detail;

namespace {

/// The errors of graphs have the same numbers in the runtime and the driver. The exception takes the place of the
/// runtime's last error.
void checkGraphCall(cudaError_t result, const char* call) {
    if (result != cudaSuccess) {
        cudaGetLastError();
        fail(static_cast<CUresult>(result), call);
    }
}

CUstream queueOfGraph(const StreamRef& stream) {
    if (driver(); !stream.usable()) {
        throw std::logic_error("a graph is captured and launched on a stream, and none was given");
    }
    return queueOf(stream);
}

} // namespace

CudaGraph::CudaGraph(const StreamRef& stream, const std::function<void()>& step) {
    CUstream handle = queueOfGraph(stream);
    const Context& context = stream.link() != nullptr ? stream.link()->context() : Context::of(handle);
    const auto inContext = [&](const auto& call) { return ContextScope(context.forStream(handle)), call(); };
    if (inContext([&] { return capturing(handle); })) {
        throw std::logic_error("this stream is capturing already");
    }
    // The scope of a context changes this thread's mode of capture, and so lasts only for each call.
    checkGraphCall(inContext([&] { return cudaStreamBeginCapture(handle, cudaStreamCaptureModeThreadLocal); }),
                   "cudaStreamBeginCapture");
    cudaGraph_t graph = nullptr;
    const ScopeExit atEnd(
        [&] { graph != nullptr ? void(inContext([&] { return cudaGraphDestroy(graph); })) : void(); });
    const auto end = [&] { return inContext([&] { return cudaStreamEndCapture(handle, &graph); }); };
    ScopeExit abandon([&] { end() != cudaSuccess ? void(cudaGetLastError()) : void(); });
    step();
    abandon.cancel();
    checkGraphCall(end(), "cudaStreamEndCapture");
    cudaGraphExec_t executable = nullptr;
    checkGraphCall(inContext([&] { return cudaGraphInstantiateWithFlags(&executable, graph, 0); }),
                   "cudaGraphInstantiate");
    executable_ = {executable, {&context}};
}

void CudaGraph::launch(const StreamRef& stream) const {
    if (!executable_) {
        throw std::logic_error("this CudaGraph has captured nothing, or has been moved from");
    }
    CUstream handle = queueOfGraph(stream);
    const ContextScope scope(living(executable_.get_deleter().context, get()).forStream(handle));
    checkGraphCall(cudaGraphLaunch(get(), handle), "cudaGraphLaunch");
}

void CudaGraph::Destroy::operator()(CUgraphExec_st* executable) const noexcept {
    context->dispose([executable] { return static_cast<CUresult>(cudaGraphExecDestroy(executable)); });
}

} // namespace Mila::Dnn::Compute
