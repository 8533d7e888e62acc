// The device pool, through the shared library of the C interface.
#include <Benchmarks/Workloads.hpp>

#include <mila_compute.h>

namespace {

struct FromC {
    explicit FromC(std::size_t count) : streams(count) {
        require(mila_resource_open(MILA_MEMORY_DEVICE, 0, &resource));
        std::ranges::for_each(streams, [](mila_stream*& stream) { require(mila_stream_create(0, &stream)); });
    }
    FromC(const FromC&) = delete;
    FromC& operator=(const FromC&) = delete;

    ~FromC() {
        std::ranges::for_each(streams, mila_stream_destroy);
        mila_trim(resource);
        mila_resource_close(resource);
    }

    void* allocate(std::size_t bytes, std::size_t stream) {
        void* block = nullptr;
        require(mila_allocate(resource, bytes, streams[stream], &block));
        return block;
    }

    void deallocate(void* block, std::size_t bytes, std::size_t stream) {
        require(mila_free(resource, block, bytes, streams[stream]));
    }

    mila_resource* resource = nullptr;
    std::vector<mila_stream*> streams;
};

} // namespace

int main(int argc, char** argv) { bench<FromC>("Mila C", readTraces(argc, argv), manyAllocations); }
