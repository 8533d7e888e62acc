// PyTorch's allocators, called from C++ so that Python's cost does not count. PYTORCH_CUDA_ALLOC_CONF picks the kind.
#include <Benchmarks/SingleRun.hpp>
#include <Tool/Summary.hpp>

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <dlfcn.h>

namespace {

namespace Caching = c10::cuda::CUDACachingAllocator;

/// One of the 32 that PyTorch hands out in turn. Its allocators count on a stream never being destroyed.
struct TorchStream {
    [[nodiscard]] cudaStream_t get() const { return handle; }
    c10::cuda::CUDAStream own = c10::cuda::getStreamFromPool();
    cudaStream_t handle = own.stream();
};

template <class Stream> struct TorchOn {
    explicit TorchOn(std::size_t count) : streams(count) {}
    TorchOn(const TorchOn&) = delete;
    TorchOn& operator=(const TorchOn&) = delete;
    ~TorchOn() { trim(); }

    void* allocate(std::size_t bytes, std::size_t stream) {
        try {
            return Caching::raw_alloc_with_stream(bytes, streams[stream].get());
        } catch (const c10::OutOfMemoryError&) {
            throw std::bad_alloc();
        }
    }

    static void deallocate(void* block, std::size_t /*bytes*/, std::size_t /*stream*/) { Caching::raw_delete(block); }
    static void trim() { Caching::emptyCache(); }

    std::vector<Stream> streams;
};

using Torch = TorchOn<RawStream>;

struct BusyTorch : TorchOn<TorchStream> {
    using Event = RawEvent;
    using TorchOn::TorchOn;

    /// As a tensor is dropped after `record_stream`.
    void deallocateAfterUse(void* block, std::size_t user) {
        const c10::DataPtr owner(block, block, Caching::get()->raw_deleter(), c10::Device(c10::kCUDA, 0));
        Caching::recordStream(owner, streams[user].own);
    }

    static Busy::Held held() {
        const auto all = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
        const auto reserved = Caching::getDeviceStats(0).reserved_bytes[all];
        return {static_cast<std::size_t>(reserved.current), static_cast<std::size_t>(reserved.peak)};
    }
};

/// As tensors are made: on the current stream, which is one of PyTorch's.
struct OnCurrentStream : TorchOn<TorchStream> {
    using TorchOn::TorchOn;
    void* allocate(std::size_t bytes, std::size_t stream) { return enter(stream), Caching::raw_alloc(bytes); }
    void deallocate(void* block, std::size_t /*bytes*/, std::size_t stream) {
        enter(stream), Caching::raw_delete(block);
    }
    void enter(std::size_t stream) {
        const c10::cuda::CUDAStream& own = streams[stream].own;
        if (thread_local c10::StreamId current = 0; std::exchange(current, own.id()) != own.id()) {
            c10::cuda::setCurrentCUDAStream(own);
        }
    }
};

/// The history is kept in memory, and without stacks.
struct WithHistory : Torch {
    explicit WithHistory(std::size_t count) : Torch(count) { record(true); }
    WithHistory(const WithHistory&) = delete;
    WithHistory& operator=(const WithHistory&) = delete;
    ~WithHistory() { record(false); }
    static void record(bool on) {
        Caching::recordHistory(on, nullptr, 1 << 20, Caching::RecordContext::NEVER, true, {});
    }
};

/// With a private pool, as `torch.cuda.graph` has.
struct InGraphPool : Torch {
    explicit InGraphPool(std::size_t count) : Torch(count) {
        Caching::beginAllocateToPool(0, pool, [](cudaStream_t stream) {
            cudaStreamCaptureStatus status{};
            return cudaStreamGetCaptureInfo(stream, &status) == cudaSuccess && status == cudaStreamCaptureStatusActive;
        });
    }
    InGraphPool(const InGraphPool&) = delete;
    InGraphPool& operator=(const InGraphPool&) = delete;
    ~InGraphPool() {
        Caching::endAllocateToPool(0, pool);
        Caching::releasePool(0, pool);
    }
    c10::MempoolId_t pool{0, streams.size()};
};

void benchPinned() {
    at::HostAllocator* pinned = at::getHostAllocator(at::kCUDA);
    for (const std::size_t bytes : {4U << 10, 64U << 20}) {
        report("pinned pair, ns", Mila::Tool::bytesAsText(bytes), "PyTorch",
               1e9 * secondsEach(20'000, [&] { keep(pinned->allocate(bytes)); }));
        // As safe as ours, and what a non-blocking copy does.
        report("pinned pair, ns", Mila::Tool::bytesAsText(bytes), "PyTorch, stream recorded",
               1e9 * secondsEach(2000, [&] {
                   const c10::DataPtr block = pinned->allocate(bytes);
                   pinned->record_event(block.get(), block.get_context(), c10::cuda::getCurrentCUDAStream());
               }));
    }
}

std::string_view nameOfKind() {
    if (Caching::name() == "cudaMallocAsync") {
        return "PyTorch async";
    }
    return std::getenv("PYTORCH_CUDA_ALLOC_CONF") != nullptr ? "PyTorch expandable" : "PyTorch";
}

} // namespace

int main(int argc, char** argv) {
    require(dlopen("libtorch_cuda.so", RTLD_NOW) == nullptr); // Streams and the pinned allocator need it.
    const bool plugged = std::getenv("MILA_PLUGIN") != nullptr;
    if (plugged) {
        void* plugin = dlopen(std::getenv("MILA_PLUGIN"), RTLD_NOW);
        require(plugin == nullptr ||
                reinterpret_cast<const char* (*)()>(dlsym(plugin, "milaUseInPyTorch"))() != nullptr);
    }
    Caching::init(1);
    if (plugged) {
        bench<OnCurrentStream>("Mila in PyTorch", readTraces(argc, argv), manyAllocations);
        return 0;
    }
    const std::string_view name = nameOfKind();
    const SingleRun single(argc, argv);
    single.offer<Torch, BusyTorch>(name);
    single.refuseUnserved();

    benchOnThreads<Torch>(name);
    if (name == "PyTorch") {
        benchOther<WithHistory>("PyTorch history", "recorded ", fewAllocations);
        benchOther<Captured<InGraphPool>>("PyTorch", "captured ", graphAllocations);
        benchPinned();
    }
}
