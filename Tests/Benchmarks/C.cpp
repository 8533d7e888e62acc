// usage: bench-c [TRACE...]. The device pool through the C interface; with no trace, copies, regions and sleep.
#include <Benchmarks/FromC.hpp>
#include <Benchmarks/Race.hpp>
#include <Benchmarks/Workloads.hpp>

namespace {

using std::pair;
using Device = FromC<MILA_MEMORY_DEVICE>;

void benchCopies(const Device& device, std::size_t bytes) {
    const mila_stream* stream = device.streams[0];
    std::vector<char> host(bytes);
    const std::array blocks{device.allocate(bytes, 0), device.allocate(bytes, 0)};
    using Side = pair<void*, const mila_resource*>;
    const auto copying = [&](const char* way, Side from, Side to) {
        race(
            "copies from C", fmt::format("{} KiB {}", bytes / kibi, way), bytes < mebi ? 20 : 1,
            [&] { require(mila_stream_synchronize(stream)); },
            pair{"Mila C", [&] { require(mila_copy(to.first, to.second, from.first, from.second, bytes, stream)); }},
            pair{"CUDA",
                 [&] {
                     require(
                         cudaMemcpyAsync(to.first, from.first, bytes, cudaMemcpyDefault, mila_stream_handle(stream)));
                 }});
    };
    copying("to the device", {host.data(), nullptr}, {blocks[0], device.resource});
    copying("to the host", {blocks[0], device.resource}, {host.data(), nullptr});
    copying("on the device", {blocks[0], device.resource}, {blocks[1], device.resource});
    std::ranges::for_each(blocks, [&](void* block) { device.deallocate(block, bytes, 0); });
}

void benchPairs(const mila_resource* region, const mila_stream* stream, std::size_t bytes) {
    void* block = nullptr;
    race("a region from C", fmt::format("a pair of {} KiB", bytes / kibi), 200, nothing,
         pair{"Mila C",
              [&] {
                  require(mila_allocate(region, bytes, stream, &block)),
                      require(mila_free(region, block, bytes, stream));
              }},
         pair{"cudaMallocAsync", [&, handle = mila_stream_handle(stream)] {
                  require(cudaMallocAsync(&block, bytes, handle)), require(cudaFreeAsync(block, handle));
              }});
}

/// The peers move a block through pinned or pageable memory, and do not even keep its address.
void benchSleep(const mila_resource* region, const mila_stream* stream, std::size_t bytes) {
    void* ours = nullptr;
    void* theirs = nullptr;
    require(mila_allocate(region, bytes, stream, &ours));
    require(cudaMalloc(&theirs, bytes));
    const std::vector<char> before(bytes, 'm');
    require(mila_copy(ours, region, before.data(), nullptr, bytes, stream));
    const auto through = [&](void* saved) {
        require(cudaMemcpy(saved, theirs, bytes, cudaMemcpyDeviceToHost));
        require(cudaFree(theirs));
        require(cudaMalloc(&theirs, bytes));
        require(cudaMemcpy(theirs, saved, bytes, cudaMemcpyHostToDevice));
    };
    const auto pinned = [&] {
        void* saved = nullptr;
        require(cudaHostAlloc(&saved, bytes, cudaHostAllocDefault));
        through(saved);
        require(cudaFreeHost(saved));
    };
    const auto pageable = [&] {
        void* saved = ::operator new(bytes);
        through(saved);
        ::operator delete(saved);
    };
    race("sleep and wake", fmt::format("{} KiB", bytes / kibi), 1, nothing,
         pair{"Mila C",
              [&] {
                  require(mila_sleep(region, 0, nullptr, nullptr)), require(mila_wake(region, 0, nullptr, nullptr));
              }},
         pair{"CUDA, pinned", pinned}, pair{"CUDA, pageable", pageable});
    std::vector<char> after(bytes);
    require(mila_copy(after.data(), nullptr, ours, region, bytes, stream));
    require(mila_stream_synchronize(stream));
    require(after != before);
    require(cudaFree(theirs));
    require(mila_free(region, ours, bytes, stream));
}

void benchCalls(int /*threads*/) {
    require(cudaSetDevice(0));
    const Device device(1);
    const mila_stream* stream = device.streams[0];
    for (const std::size_t bytes : {3 * kibi, 48 * mebi}) {
        benchCopies(device, bytes);
        mila_resource* region = nullptr;
        require(mila_region_open(device.resource, fmt::format("{}", fmt::ptr(stream)).c_str(), &region));
        benchPairs(region, stream, bytes);
        benchSleep(region, stream, bytes);
        mila_resource_close(region);
    }
}

} // namespace

int main(int argc, char** argv) {
    argc == 1 ? onTeams(benchCalls) : bench<Device>("Mila C", readTraces(argc, argv), manyAllocations);
}
