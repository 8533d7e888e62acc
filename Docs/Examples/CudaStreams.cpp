// A block on two streams, and memory in a graph.
#include <Mila/Compute/Compute.hpp>

#include <cuda_runtime_api.h>

using namespace Mila::Dnn::Compute;

int main() {
    const CudaDeviceMemoryResource memory;
    const Stream compute;
    cudaStream_t yours = nullptr;
    cudaStreamCreateWithFlags(&yours, cudaStreamNonBlocking);
    {
        const Stream side = Stream::adopt(yours);
        void* block = memory.allocateAsync(1024, compute);
        Event allocated;
        allocated.record(compute);
        side.wait(allocated);
        memory.recordUse(block, side); // Your kernels on `side` may now use it.
        memory.deallocateAsync(block, 1024, compute);
    }
    cudaStreamDestroy(yours);

    TensorBuffer<int, CudaManagedMemoryResource> result(100);
    advise(result, Advice::preferredLocation, 0);
    cudaGraph_t graph = nullptr;
    cudaStreamBeginCapture(compute.get(), cudaStreamCaptureModeGlobal);
    {
        TensorBuffer<int, CudaDeviceMemoryResource> temporary(100, memory, compute);
        fill(temporary, 7, compute);
        copy(temporary, result, compute);
    } // The graph keeps the temporary's memory for as long as it lives.
    cudaStreamEndCapture(compute.get(), &graph);

    cudaGraphExec_t executable = nullptr;
    cudaGraphInstantiate(&executable, graph, 0);
    memory.trim();
    cudaGraphLaunch(executable, compute.get());
    prefetch(result, onHost, compute);
    compute.synchronize();
    cudaGraphExecDestroy(executable);
    cudaGraphDestroy(graph);
    return result(99) == 7 ? 0 : 1;
}
