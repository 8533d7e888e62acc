// The CPU resource: on a trace, with sizes divided by 32 and one byte written in every page; on a load; or on threads.
#include <Benchmarks/CpuLoads.hpp>
#include <Benchmarks/FromC.hpp>
#include <Benchmarks/Workloads.hpp>
#include <Mila/Compute/Resources/CpuMemoryResource.hpp>

#include <dlfcn.h>
#include <malloc.h>

namespace {

struct Glibc {
    explicit Glibc(std::size_t /*streams*/) {}
    static void* allocate(std::size_t bytes, std::size_t /*stream*/) { return std::aligned_alloc(64, bytes); }
    static void deallocate(void* block, std::size_t /*bytes*/, std::size_t /*stream*/) { std::free(block); }
};

/// Without our alignment, which would make glibc's small blocks larger than its users' are.
struct Malloc : Glibc {
    using Glibc::Glibc;
    static void* allocate(std::size_t bytes, std::size_t /*stream*/) { return std::malloc(bytes); }
    static void trim() { malloc_trim(0); }
};

struct Mimalloc {
    explicit Mimalloc(std::size_t /*streams*/) { require(library == nullptr); }
    [[nodiscard]] void* allocate(std::size_t bytes, std::size_t /*stream*/) const { return take(bytes, 64); }
    void deallocate(void* block, std::size_t /*bytes*/, std::size_t /*stream*/) const { give(block); }

    void* library = dlopen("libmimalloc.so.3", RTLD_NOW | RTLD_LOCAL); // Linking it would replace malloc.
    void* (*take)(std::size_t, std::size_t) = reinterpret_cast<decltype(take)>(dlsym(library, "mi_malloc_aligned"));
    void (*give)(void*) = reinterpret_cast<decltype(give)>(dlsym(library, "mi_free"));
};

struct Ours {
    explicit Ours(std::size_t /*streams*/) {}
    [[nodiscard]] void* allocate(std::size_t bytes, std::size_t /*stream*/) const { return resource.allocate(bytes); }
    void deallocate(void* block, std::size_t bytes, std::size_t /*stream*/) const { resource.deallocate(block, bytes); }
    void trim() const { resource.trim(); }
    Mila::Dnn::Compute::CpuMemoryResource resource;
};

template <class Allocator> struct Touching {
    static constexpr std::size_t scale = 32;

    [[nodiscard]] void* allocate(std::size_t bytes, std::size_t stream) const {
        return touch(allocator.allocate(bytes / scale + 1, stream), bytes / scale + 1);
    }

    void deallocate(void* block, std::size_t bytes, std::size_t stream) const {
        allocator.deallocate(block, bytes / scale + 1, stream);
    }

    Allocator allocator{1};
};

/// On a trace, the mean of three passes, the first included.
template <class Allocator> void benchCpu(std::string_view name, const NamedTraces& traces) {
    if (traces.empty()) {
        benchOther<Allocator>(name, "CPU ", manyAllocations);
    }
    for (const auto& [traceName, trace] : traces) {
        Touching<Allocator> allocator;
        std::vector<void*> pointers(trace.blocks());
        double nanoseconds = 0;
        for (int pass = 0; pass < 3; ++pass) {
            nanoseconds += Mila::Tool::play(trace.events, pointers, allocator);
        }
        report("CPU pass, ms", traceName, name, nanoseconds / 3e6);
    }
}

} // namespace

/// Takes `ALLOCATOR [TRACE]`, `load ALLOCATOR LOAD` or `--list`. In one process, the first allocator would pay more for
/// its page faults.
int main(int argc, char** argv) {
    const std::vector<std::string_view> words(argv + 1, argv + argc);
    if (words.size() == 1 && words[0] == "--list") {
        printNames(Cpu::loads<Ours>());
        return 0;
    }
    if (words.size() == 3 && words[0] == "load") {
        require(words[1] != "glibc" && words[1] != "Mila");
        (words[1] == "glibc" ? Cpu::benchLoad<Malloc> : Cpu::benchLoad<Ours>)(words[1], words[2]);
        return 0;
    }
    require(argc != 2 && argc != 3);
    const std::string_view name = argv[1];
    const auto chosen = name == "glibc"      ? benchCpu<Glibc>
                        : name == "mimalloc" ? benchCpu<Mimalloc>
                        : name == "Mila C"   ? benchCpu<FromC<MILA_MEMORY_CPU>>
                                             : benchCpu<Ours>;
    chosen(name, readTraces(argc - 1, argv + 1));
}
