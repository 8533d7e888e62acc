// The allocators that come with CUDA.
#include <Benchmarks/SingleRun.hpp>
#include <Benchmarks/Sorting.cuh>
#include <Mila/Compute/Interop/Thrust.hpp>

#include <cub/util_allocator.cuh>

namespace {

/// Set to keep its memory, as PyTorch and RMM set it.
struct MallocAsync : RawStreams {
    explicit MallocAsync(std::size_t count, bool ownPool = false) : RawStreams(count) {
        std::uint64_t keepAll = UINT64_MAX;
        cudaMemPoolProps props{};
        props.allocType = cudaMemAllocationTypePinned;
        props.location = {cudaMemLocationTypeDevice, 0};
        require(ownPool ? cudaMemPoolCreate(&pool, &props) : cudaDeviceGetDefaultMemPool(&pool, 0));
        require(cudaDeviceSetMemPool(0, pool));
        require(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keepAll));
    }

    ~MallocAsync() { trim(); }

    void trim() const {
        cudaDeviceSynchronize();
        cudaMemPoolTrimTo(pool, 0);
    }

    void* allocate(std::size_t bytes, std::size_t stream) {
        void* block = nullptr;
        const cudaError_t status = cudaMallocAsync(&block, bytes, streams[stream].get());
        if (status == cudaErrorMemoryAllocation) {
            throw std::bad_alloc();
        }
        require(status);
        return block;
    }

    void deallocate(void* block, std::size_t /*bytes*/, std::size_t stream) {
        require(cudaFreeAsync(block, streams[stream].get()));
    }

    [[nodiscard]] Busy::Held held() const {
        Busy::Held bytes;
        require(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemCurrent, &bytes.now));
        require(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemHigh, &bytes.peak));
        return bytes;
    }

    cudaMemPool_t pool = nullptr;
};

struct OwnPool : MallocAsync {
    explicit OwnPool(std::size_t count) : MallocAsync(count, true) {}
};

/// With bins that double, and no limit on what it caches.
struct Cub : RawStreams {
    using RawStreams::RawStreams;

    void* allocate(std::size_t bytes, std::size_t stream) {
        void* block = nullptr;
        require(cache.DeviceAllocate(0, &block, bytes, streams[stream].get()));
        return block;
    }

    void deallocate(void* block, std::size_t /*bytes*/, std::size_t /*stream*/) { require(cache.DeviceFree(0, block)); }
    cub::CachingDeviceAllocator cache{2U, 8U};
};

} // namespace

int main(int argc, char** argv) {
    const SingleRun single(argc, argv);
    single.offer<MallocAsync>("cudaMallocAsync");
    single.offer<OwnPool>("CUDA pool");
    single.offer<Cub>("CUB");
    single.refuseUnserved();

    benchOnThreads<MallocAsync>("cudaMallocAsync");
    benchOnThreads<Cub>("CUB");
    benchOther<Captured<MallocAsync>>("cudaMallocAsync", "captured ", graphAllocations);
    const Mila::Dnn::Compute::Stream stream;
    benchSorts(std::pair{"Thrust", [&] { return thrust::cuda::par.on(stream.get()); }},
               std::pair{"Mila", [&] { return Mila::Dnn::Compute::thrustPolicy(stream); }});
}
