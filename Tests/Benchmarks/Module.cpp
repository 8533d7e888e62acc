// usage: bench-module [TRACE...]. The device pool through the module; with no trace, some rows of bench-tensors.
#include <Benchmarks/Race.hpp>
#include <Benchmarks/Workloads.hpp>

import Compute;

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

void benchTensors(int threads) {
    require(cudaSetDevice(0));
    const Stream stream;
    const auto time = [&stream](const char* table, const std::string& row, std::size_t batch, const auto& call) {
        race(table, row, batch, [&] { stream.synchronize(); }, std::pair{"Mila module", call});
    };
    for (const std::size_t side : threads == 1 ? std::array{32U, 4000U} : std::array{32U, 1000U}) {
        for (const auto& [table, kind] :
             {std::pair{"on the host", MemoryKind::cpu}, {"on the device", MemoryKind::device}}) {
            AnyTensor wide(ElementType::float32, {side, side}, kind, stream);
            AnyTensor narrow(ElementType::bfloat16, {side, side}, kind, stream);
            fill(wide, 0.3F, stream);
            time(table, fmt::format("to bfloat16, {} squared", side), side < 1000 ? 20 : 1,
                 [&] { copy(wide, narrow, stream); });
        }
    }
    for (const std::size_t rows : {30U, 3000U}) {
        time("a growing cache", fmt::format("{} rows", rows), 20, [&] {
            GrowingBuffer<float, CudaDeviceMemoryResource, 2> cache(Shape(8192, 1024), stream);
            std::ranges::for_each(std::array{rows / 3, rows / 2, rows}, [&](std::size_t now) { cache.resize(now); });
        });
    }
}

} // namespace

int main(int argc, char** argv) {
    argc == 1 ? onTeams(benchTensors) : bench<Imported>("Mila module", readTraces(argc, argv), manyAllocations);
}
