// PyTorch's allocators, called from C++ so that Python's cost does not count. PYTORCH_CUDA_ALLOC_CONF picks the kind.
#include <Benchmarks/Workloads.hpp>
#include <Tool/Summary.hpp>

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <dlfcn.h>

namespace {

namespace Caching = c10::cuda::CUDACachingAllocator;

struct Torch : RawStreams {
    using RawStreams::RawStreams;
    Torch(const Torch&) = delete;
    Torch& operator=(const Torch&) = delete;
    ~Torch() { Caching::emptyCache(); }
    void* allocate(std::size_t bytes, std::size_t stream) {
        return Caching::raw_alloc_with_stream(bytes, streams[stream]);
    }
    static void deallocate(void* block, std::size_t /*bytes*/, std::size_t /*stream*/) { Caching::raw_delete(block); }
};

/// As tensors are made: on the current stream, which is one of PyTorch's.
struct OnTorchStreams : Torch {
    explicit OnTorchStreams(std::size_t count) : Torch(0) {
        std::generate_n(std::back_inserter(own), count, [] { return c10::cuda::getStreamFromPool(); });
    }
    void* allocate(std::size_t bytes, std::size_t stream) { return enter(stream), Caching::raw_alloc(bytes); }
    void deallocate(void* block, std::size_t /*bytes*/, std::size_t stream) {
        enter(stream), Caching::raw_delete(block);
    }
    void enter(std::size_t stream) {
        if (thread_local c10::StreamId current = 0; std::exchange(current, own[stream].id()) != own[stream].id()) {
            c10::cuda::setCurrentCUDAStream(own[stream]);
        }
    }
    std::vector<c10::cuda::CUDAStream> own;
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
        bench<OnTorchStreams>("Mila in PyTorch", readTraces(argc, argv), manyAllocations);
    } else if (std::getenv("PYTORCH_CUDA_ALLOC_CONF") != nullptr) {
        bench<Torch>("PyTorch expandable", readTraces(argc, argv));
    } else {
        bench<Torch>("PyTorch", readTraces(argc, argv));
        benchOther<WithHistory>("PyTorch history", "recorded ", fewAllocations);
        benchOther<Captured<InGraphPool>>("PyTorch", "captured ", graphAllocations);
        benchPinned();
    }
}
