// PyTorch's allocators, called from C++ so that Python's cost does not count. PYTORCH_CUDA_ALLOC_CONF picks the kind.
#include <Benchmarks/Workloads.hpp>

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

void benchPinned() {
    require(dlopen("libtorch_cuda.so", RTLD_NOW) == nullptr); // It registers the pinned allocator.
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
    const bool plugged = std::getenv("MILA_PLUGIN") != nullptr;
    if (plugged) {
        void* plugin = dlopen(std::getenv("MILA_PLUGIN"), RTLD_NOW);
        require(plugin == nullptr ||
                reinterpret_cast<const char* (*)()>(dlsym(plugin, "milaUseInPyTorch"))() != nullptr);
    }
    Caching::init(1);
    if (plugged) {
        struct OnTorchStreams : Torch {
            using Torch::Torch;
            static void* allocate(std::size_t bytes, std::size_t /*stream*/) { return Caching::raw_alloc(bytes); }
        };
        for (const auto& [name, trace] : readTraces(argc, argv)) {
            benchTrace<OnTorchStreams>("Mila in PyTorch", name, trace);
        }
    } else if (std::getenv("PYTORCH_CUDA_ALLOC_CONF") != nullptr) {
        bench<Torch>("PyTorch expandable", readTraces(argc, argv));
    } else {
        bench<Torch>("PyTorch", readTraces(argc, argv));
        benchPinned();
    }
}
