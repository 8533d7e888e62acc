// The device pool, through the module and none of the headers.
#include <Benchmarks/Workloads.hpp>

import Compute.CudaDeviceMemoryResourceTraits;

using namespace Mila::Dnn::Compute;

namespace {

struct Imported {
    explicit Imported(std::size_t count) : streams(count) {}
    Imported(const Imported&) = delete;
    Imported& operator=(const Imported&) = delete;
    ~Imported() { resource.trim(); }

    void* allocate(std::size_t bytes, std::size_t stream) { return resource.allocateAsync(bytes, streams[stream]); }
    void deallocate(void* block, std::size_t bytes, std::size_t stream) {
        resource.deallocateAsync(block, bytes, streams[stream]);
    }

    CudaDeviceMemoryResource resource;
    std::vector<Stream> streams;
};

} // namespace

int main(int argc, char** argv) { bench<Imported>("Mila module", readTraces(argc, argv), manyAllocations); }
