// The CPU resource on the traces, with sizes divided by 32 and one byte written in every page.
#include <Benchmarks/Measure.hpp>
#include <Mila/Compute/Resources/CpuMemoryResource.hpp>
#include <Tool/Replay.hpp>

#include <dlfcn.h>

namespace {

constexpr std::size_t scale = 32;

template <class Allocate, class Free> struct Touching {
    [[nodiscard]] void* allocate(std::size_t bytes, std::size_t /*stream*/) const {
        auto* block = static_cast<volatile char*>(take(bytes / scale + 1));
        for (std::size_t at = 0; at <= bytes / scale; at += 4096) {
            block[at] = 1;
        }
        return const_cast<char*>(block);
    }

    void deallocate(void* block, std::size_t bytes, std::size_t /*stream*/) const { give(block, bytes / scale + 1); }

    Allocate take;
    Free give;
};

/// The mean of three passes, the first included.
template <class Allocate, class Free>
void bench(std::string_view name, const std::filesystem::path& path, Allocate take, Free give) {
    const auto trace = Mila::Tool::readTrace(path);
    Touching<Allocate, Free> allocator{take, give};
    std::vector<void*> pointers(trace.allocations());
    double nanoseconds = 0;
    for (int pass = 0; pass < 3; ++pass) {
        nanoseconds += Mila::Tool::play(trace.events, pointers, allocator);
    }
    report("CPU pass, ms", path.stem().string(), name, nanoseconds / 3e6);
}

} // namespace

/// Takes one trace, so that every allocator starts cold.
int main(int argc, char** argv) {
    require(argc != 2);
    void* mimalloc = dlopen("libmimalloc.so.3", RTLD_NOW | RTLD_LOCAL); // Linking it would replace malloc.
    require(mimalloc == nullptr);
    const auto miAllocate = reinterpret_cast<void* (*)(std::size_t, std::size_t)>(dlsym(mimalloc, "mi_malloc_aligned"));
    const auto miFree = reinterpret_cast<void (*)(void*)>(dlsym(mimalloc, "mi_free"));
    const Mila::Dnn::Compute::CpuMemoryResource ours;
    bench(
        "glibc", argv[1], [](std::size_t bytes) { return std::aligned_alloc(64, bytes); },
        [](void* block, std::size_t /*bytes*/) { std::free(block); });
    bench(
        "Mila", argv[1], [&](std::size_t bytes) { return ours.allocate(bytes); },
        [&](void* block, std::size_t bytes) { ours.deallocate(block, bytes); });
    ours.trim();
    bench(
        "mimalloc", argv[1], [=](std::size_t bytes) { return miAllocate(bytes, 64); },
        [=](void* block, std::size_t /*bytes*/) { miFree(block); });
}
