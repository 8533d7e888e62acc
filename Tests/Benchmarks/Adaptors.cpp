// Scratch, and the pool under RMM's containers and cuBLAS, beside RMM's own pool.
#include <Benchmarks/Race.hpp>
#include <Mila/Compute/Compute.hpp>
#include <Mila/Compute/Interop/Cublas.hpp>
#include <Mila/Compute/Interop/Rmm.hpp>
#include <Tool/Summary.hpp>

#include <rmm/device_buffer.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

using namespace Mila::Dnn::Compute;
using std::pair;

namespace {

using RmmPool = rmm::mr::pool_memory_resource;
using Device = CudaDeviceMemoryResource;

void benchScratch(std::size_t count, RmmPool& pool, const Stream& stream) {
    const auto sizeOf = [](std::size_t index) { return std::size_t{1000} << index % 12; };
    race("a scope of temporaries", fmt::format("{} tensors", count), 100, nothing,
         pair{"Mila",
              [&] {
                  Scratch<Device> scratch({}, stream);
                  for (std::size_t i = 0; i < count; ++i) {
                      keep(scratch.take<char>(sizeOf(i)));
                  }
              }},
         pair{"RMM pool", [&] {
                  std::vector<rmm::device_buffer> buffers;
                  buffers.reserve(count);
                  for (std::size_t i = 0; i < count; ++i) {
                      buffers.emplace_back(sizeOf(i), stream.get(), pool);
                  }
              }});
}

void benchContainer(std::size_t bytes, RmmPool& pool, const Stream& stream) {
    const auto on = [&](const rmm::device_async_resource_ref& resource) {
        return [&, resource] { keep(rmm::device_buffer(bytes, stream.get(), resource)); };
    };
    race("rmm::device_buffer", Mila::Tool::bytesAsText(bytes), 1000, nothing,
         pair{"Mila", on(rmm::mr::get_current_device_resource_ref())}, pair{"RMM pool", on(pool)});
}

void benchWorkspace(int side, RmmPool& pool, const Stream& stream) {
    TensorBuffer<float, Device, 3> matrices({2, side, side}, {}, stream);
    fill(matrices, 1, stream);
    cublasHandle_t handle = nullptr;
    require(cublasCreate(&handle));
    const auto multiply = [&, one = 1.0F, zero = 0.0F] {
        require(cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, side, side, side, &one, matrices.data(), side,
                            matrices.data(), side, &zero, matrices.view().slice(0, 1, 1).data(), side));
    };
    race(
        "a product with its workspace", fmt::format("{0} by {0}", side), side < 1000 ? 200 : 5,
        [&] { stream.synchronize(); },
        pair{"Mila",
             [&] {
                 const CublasWorkspace workspace(handle, stream);
                 multiply();
             }},
        pair{"RMM pool",
             [&] {
                 rmm::device_buffer workspace(32 << 20, stream.get(), pool);
                 require(cublasSetStream(handle, stream.get()));
                 require(cublasSetWorkspace(handle, workspace.data(), workspace.size()));
                 multiply();
                 require(cublasSetStream(handle, stream.get()));
             }});
    require(cublasDestroy(handle));
}

} // namespace

int main() {
    const std::array<Stream, 1 + 8 + 16> streams; // One for each thread. They outlive RMM's pool.
    std::atomic<std::size_t> taken{0};
    RmmPool pool(rmm::mr::cuda_memory_resource(), 0);
    useInRmm(0);
    onTeams([&](int /*threads*/) {
        require(cudaSetDevice(0));
        const Stream& stream = streams.at(taken++);
        benchScratch(4, pool, stream);
        benchScratch(256, pool, stream);
        benchContainer(4 << 10, pool, stream);
        benchContainer(1 << 30, pool, stream);
        benchWorkspace(64, pool, stream);
        benchWorkspace(2048, pool, stream);
    });
    rmm::mr::reset_current_device_resource();
}
