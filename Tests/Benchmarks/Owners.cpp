// Owned blocks and graphs beside CUDA's own calls, and a region's sleep, whose peers bench-c times.
// bench-owners-module is the same program, through the module.
#include <Benchmarks/Race.hpp>

#include <cuda_runtime_api.h>

#include <functional>

#include <Benchmarks/Interface.hpp>

using namespace Mila::Dnn::Compute;
using std::pair;

namespace {

using Device = CudaDeviceMemoryResource;

void benchBlock(const Stream& stream, std::size_t bytes) {
    void* block = nullptr;
    race("an owned block", fmt::format("{} KiB", bytes / kibi), 200, nothing,
         pair{column, [&] { keep(UniqueBlock(bytes, Device(), stream)); }},
         pair{"cudaMallocAsync", [&] {
                  require(cudaMallocAsync(&block, bytes, stream.get())), require(cudaFreeAsync(block, stream.get()));
              }});
}

cudaGraphExec_t captureWithCuda(cudaStream_t stream, const std::function<void()>& step) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    require(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    step();
    require(cudaStreamEndCapture(stream, &graph));
    require(cudaGraphInstantiate(&executable, graph));
    require(cudaGraphDestroy(graph));
    return executable;
}

void benchGraph(const Stream& stream, std::size_t nodes) {
    const UniqueBlock block(kibi, Device(), stream);
    const auto step = [&] {
        for (std::size_t node = 0; node < nodes; ++node) {
            require(cudaMemsetAsync(block.get(), 0, kibi, stream.get()));
        }
    };
    race("a graph", fmt::format("capturing {} nodes", nodes), 1, nothing,
         pair{column, [&] { keep(CudaGraph(stream, step)); }},
         pair{"CUDA", [&] { require(cudaGraphExecDestroy(captureWithCuda(stream.get(), step))); }});
    const CudaGraph ours(stream, step);
    cudaGraphExec_t theirs = captureWithCuda(stream.get(), step);
    race(
        "a graph", fmt::format("launching {} nodes", nodes), 5, [&] { stream.synchronize(); },
        pair{column, [&] { ours.launch(stream); }},
        pair{"CUDA", [&] { require(cudaGraphLaunch(theirs, stream.get())); }});
    require(cudaGraphExecDestroy(theirs));
}

void benchSleep(const Stream& stream, std::size_t bytes) {
    const Region region(fmt::format("{}", fmt::ptr(&stream)), Device());
    TensorBuffer<char, Region<Device>> tensor(bytes, region, stream);
    fill(tensor, 'm', stream);
    race("sleep and wake", fmt::format("{} KiB", bytes / kibi), 1, nothing,
         pair{column, [&] { region.sleep(), region.wake(); }});
    require(toVector<char>(tensor) != std::vector<char>(bytes, 'm'));
}

void benchOwners(int /*threads*/) {
    require(cudaSetDevice(0));
    const Stream stream;
    for (const std::size_t nodes : {2U, 200U}) {
        benchGraph(stream, nodes);
    }
    for (const std::size_t bytes : {3 * kibi, 48 * mebi}) {
        benchBlock(stream, bytes);
        benchSleep(stream, bytes);
    }
}

} // namespace

int main() { onTeams(benchOwners); }
