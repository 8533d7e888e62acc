#include <Benchmarks/SingleRun.hpp>
#include <Benchmarks/Sorting.cuh>
#include <Mila/Compute/Interop/Thrust.hpp>

#include <rmm/exec_policy.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/logging_resource_adaptor.hpp>
#include <rmm/mr/managed_memory_resource.hpp>
#include <rmm/mr/pinned_host_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

namespace {

template <class Resource> struct OnResource : RawStreams {
    OnResource(std::size_t count, Resource&& made) : RawStreams(count), resource(std::move(made)) {}
    void* allocate(std::size_t bytes, std::size_t stream) {
        return resource.allocate(streams[stream].get(), bytes, 256);
    }
    void deallocate(void* block, std::size_t bytes, std::size_t stream) {
        resource.deallocate(streams[stream].get(), block, bytes, 256);
    }
    Resource resource;
};

using Pool = rmm::mr::pool_memory_resource;

template <class Resource, int FirstPercent, class Upstream = rmm::mr::cuda_memory_resource>
struct Rmm : OnResource<Resource> {
    explicit Rmm(std::size_t count)
        : OnResource<Resource>(count, Resource(Upstream(), rmm::percent_of_free_device_memory(FirstPercent))) {}
};

/// It starts empty, and never gives memory back.
struct GrowingPool : Rmm<Pool, 0> {
    explicit GrowingPool(std::size_t count) : Rmm<Pool, 0>(count) {}
    [[nodiscard]] Busy::Held held() const { return {resource.pool_size(), resource.pool_size()}; }
    static void trim() {}
};

using Arena = Rmm<rmm::mr::arena_memory_resource, 90>; // It cannot grow.

/// Only a log that is flushed survives a crash, as our trace does.
template <bool Flushed> struct Logged : LogFile, OnResource<rmm::mr::logging_resource_adaptor> {
    explicit Logged(std::size_t count)
        : OnResource(count,
                     rmm::mr::logging_resource_adaptor(Pool(rmm::mr::cuda_memory_resource(), 0), path, Flushed)) {}
};

} // namespace

int main(int argc, char** argv) {
    const SingleRun single(argc, argv);
    single.offer<GrowingPool>("RMM pool");
    single.offer<Arena>("RMM arena");
    single.refuseUnserved();

    benchOnThreads<GrowingPool>("RMM pool");
    benchOnThreads<Arena>("RMM arena");
    benchOther<Rmm<Pool, 0, rmm::mr::pinned_host_memory_resource>>("RMM pool", "pinned ", fewAllocations);
    benchOther<Rmm<Pool, 0, rmm::mr::managed_memory_resource>>("RMM pool", "managed ", fewAllocations);
    benchOther<Logged<false>>("RMM log", "recorded ", fewAllocations);
    benchOther<Logged<true>>("RMM log, flushed", "recorded ", fewAllocations);

    // This Thrust is RMM's, so ours is timed with it too.
    const Mila::Dnn::Compute::Stream stream;
    const rmm::mr::pool_memory_resource pool(rmm::mr::cuda_memory_resource(), 0);
    benchSorts(std::pair{"RMM pool", [&] { return rmm::exec_policy(stream.get(), pool); }},
               std::pair{"Mila, RMM's Thrust", [&] { return Mila::Dnn::Compute::thrustPolicy(stream); }});
}
