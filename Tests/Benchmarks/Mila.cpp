// The device pool, through each way that users reach it.
#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#include <Benchmarks/SingleRun.hpp>
#include <Mila/Compute/Compute.hpp>
#include <Mila/Compute/Interop/Cccl.hpp>
#include <Tool/Replay.hpp>

#include <deque>

using namespace Mila::Dnn::Compute;

namespace {

template <class Resource = CudaDeviceMemoryResource> struct Pooled {
    Pooled() { resource.resetPeaks(); }
    Pooled(const Pooled&) = delete;
    Pooled& operator=(const Pooled&) = delete;
    ~Pooled() { trim(); }
    void trim() const { resource.trim(); }
    [[nodiscard]] std::uint64_t driverCalls() const { return resource.statistics().driverCalls; }
    [[nodiscard]] Busy::Held held() const {
        const MemoryStatistics figures = resource.statistics();
        return {figures.heldBytes, figures.peakHeldBytes};
    }
    Resource resource;
};

template <class Resource = CudaDeviceMemoryResource> struct OnStreams : Pooled<Resource> {
    using Event = Mila::Dnn::Compute::Event;
    using Pooled<Resource>::resource;
    explicit OnStreams(std::size_t count) : streams(count) {}
    [[gnu::always_inline]] void* allocate(std::size_t bytes, std::size_t stream) {
        return resource.allocateAsync(bytes, streams[stream]);
    }
    [[gnu::always_inline]] void deallocate(void* block, std::size_t bytes, std::size_t stream) {
        resource.deallocateAsync(block, bytes, streams[stream]);
    }
    std::vector<Stream> streams;
};

struct ByAllocator : OnStreams<> {
    explicit ByAllocator(std::size_t count) : OnStreams(count) {
        for (const Stream& stream : streams) {
            allocators.emplace_back(resource, stream);
        }
    }
    void* allocate(std::size_t bytes, std::size_t stream) { return allocators[stream].allocate(bytes); }
    void deallocate(void* block, std::size_t bytes, std::size_t stream) {
        allocators[stream].deallocate(static_cast<char*>(block), bytes);
    }
    std::vector<TensorAllocator<char, CudaDeviceMemoryResource>> allocators;
};

/// The pointer that it hands out is that of the buffer.
struct ByBuffer : OnStreams<> {
    using Buffer = std::optional<TensorBuffer<char, CudaDeviceMemoryResource>>;
    struct alignas(64) Places {
        std::deque<Buffer> all;
        std::vector<Buffer*> empty;
    };

    explicit ByBuffer(std::size_t count) : OnStreams(count), places(count) {}
    void* allocate(std::size_t bytes, std::size_t stream) {
        auto& [all, empty] = places[stream];
        if (empty.empty()) {
            empty.push_back(&all.emplace_back());
        }
        Buffer* buffer = empty.back();
        empty.pop_back();
        buffer->emplace(bytes, ResourceRef<CudaDeviceMemoryResource>(), streams[stream]);
        return buffer;
    }
    void deallocate(void* buffer, std::size_t /*bytes*/, std::size_t stream) {
        places[stream].empty.emplace_back(static_cast<Buffer*>(buffer))->reset();
    }
    std::vector<Places> places;
};

struct ByBudget : OnStreams<> {
    using OnStreams::OnStreams;
    void* allocate(std::size_t bytes, std::size_t stream) { return budget.allocateAsync(bytes, streams[stream]); }
    void deallocate(void* block, std::size_t bytes, std::size_t stream) {
        budget.deallocateAsync(block, bytes, streams[stream]);
    }
    Budget<CudaDeviceMemoryResource> budget{"all", std::numeric_limits<std::size_t>::max(), resource};
};

struct OnRawStreams : Pooled<>, RawStreams {
    using RawStreams::RawStreams;
    void* allocate(std::size_t bytes, std::size_t stream) {
        return resource.allocateAsync(bytes, streams[stream].get());
    }
    void deallocate(void* block, std::size_t bytes, std::size_t stream) {
        resource.deallocateAsync(block, bytes, streams[stream].get());
    }
};

struct Recorded : OnStreams<> {
    explicit Recorded(std::size_t count) : OnStreams(count) { startRecording(file.path); }
    Recorded(const Recorded&) = delete;
    Recorded& operator=(const Recorded&) = delete;
    ~Recorded() { stopRecording(); }
    LogFile file;
};

struct ByCccl : Pooled<>, RawStreams {
    using RawStreams::RawStreams;
    void* allocate(std::size_t bytes, std::size_t stream) { return adaptor.allocate(streams[stream].get(), bytes); }
    void deallocate(void* block, std::size_t bytes, std::size_t stream) {
        adaptor.deallocate(streams[stream].get(), block, bytes);
    }
    CcclResource<CudaDeviceMemoryResource> adaptor{resource};
};

struct ByPmr : Pooled<> {
    explicit ByPmr(std::size_t /*streams*/) {}
    void* allocate(std::size_t bytes, std::size_t /*stream*/) const { return standard->allocate(bytes); }
    void deallocate(void* block, std::size_t bytes, std::size_t /*stream*/) const {
        standard->deallocate(block, bytes);
    }
    std::pmr::memory_resource* standard = &resource;
};

void compareWithDryRun(const NamedTraces& traces) {
    for (const auto& [name, trace] : traces) {
        const auto real = Mila::Tool::replay(trace, {.dryRun = false, .limit = {}});
        const auto dry = Mila::Tool::replay(trace, {});
        report(
            "footprint", name, "dry run over cudaMemGetInfo, %",
            (static_cast<double>(dry.statistics.peakHeldBytes) / static_cast<double>(real.measuredBytes.value_or(0)) -
             1) *
                100);
        for (std::size_t pass = 0; pass < real.passes.size(); ++pass) {
            report("footprint", name, fmt::format("driver calls, pass {}", pass + 1),
                   static_cast<double>(real.passes[pass].driverCalls));
        }
        report("warm pair, ns", name, "Mila command", real.passes.back().nanosecondsPerPair);
    }
}

/// A trace's waste owes much to chance. This shows how much, with its larger blocks from 0.75 to 1.8 times the size.
void scaleInDryRuns(const NamedTraces& traces) {
    for (const auto& [name, trace] : traces) {
        std::vector<double> wastes;
        for (int step = 0; step < 16; ++step) {
            Trace scaled = trace;
            for (Trace::Event& event : scaled.events) {
                const double factor = event.bytes > 100'000 ? 0.75 * std::pow(1.06, step) : 1;
                event.bytes = static_cast<std::uint64_t>(static_cast<double>(event.bytes) * factor);
            }
            wastes.push_back(100 * Mila::Tool::replay(scaled, {}).statistics.waste());
        }
        report("waste at other sizes, %", name, "median", median(wastes));
        report("waste at other sizes, %", name, "worst", std::ranges::max(wastes));
    }
}

void benchProps() {
    int value = 0;
    report("property read, ns", "multiprocessors", "Mila",
           1e9 * secondsEach(100'000, [] { keep(int{CudaDeviceProps::of(0).multiProcessorCount}); }));
    report("property read, ns", "multiprocessors", "cudaDeviceGetAttribute",
           1e9 * secondsEach(100'000, [&] { cudaDeviceGetAttribute(&value, cudaDevAttrMultiProcessorCount, 0); }));
}

} // namespace

int main(int argc, char** argv) {
    const SingleRun single(argc, argv);
    single.offer<OnStreams<>>("Mila");
    single.offer<OnRawStreams>("Mila raw");
    single.refuseUnserved();

    const NamedTraces traces = readTraces(argc, argv);
    benchOnThreads<OnStreams<>>("Mila", manyAllocations);
    bench<ByAllocator>("Mila allocator", traces, manyAllocations);
    bench<ByBuffer>("Mila buffer", traces, manyAllocations);
    bench<ByBudget>("Mila budget", traces);
    benchOnThreads<OnRawStreams>("Mila raw");
    bench<ByCccl>("Mila CCCL", traces);
    bench<ByPmr>("Mila pmr", traces);
    benchOther<OnStreams<CudaPinnedMemoryResource>>("Mila", "pinned ", fewAllocations);
    benchOther<OnStreams<CudaManagedMemoryResource>>("Mila", "managed ", fewAllocations);
    benchOther<Recorded>("Mila", "recorded ", fewAllocations);
    benchOther<Captured<OnStreams<>>>("Mila", "captured ", graphAllocations);
    benchOther<Captured<OnRawStreams>>("Mila raw", "captured ", graphAllocations);
    compareWithDryRun(traces);
    scaleInDryRuns(traces);
    benchProps();
}
