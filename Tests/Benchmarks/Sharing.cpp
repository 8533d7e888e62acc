// Sharing single blocks with another process, beside CUDA's IPC calls. The program starts that process itself.
// bench-sharing-module is the same program, through the module.
#include <Benchmarks/Race.hpp>

#include <cuda_runtime_api.h>

#include <array>
#include <bit>
#include <iostream>

#include <Benchmarks/Interface.hpp>

using namespace Mila::Dnn::Compute;
using std::pair;

namespace {

using Device = CudaDeviceMemoryResource;
using HandleWords = std::array<std::uint64_t, sizeof(cudaIpcMemHandle_t) / sizeof(std::uint64_t)>;

constexpr std::array sizes{5 * kibi, 70 * mebi};
constexpr char mark = 'm';

/// The same bytes from our pool and from `cudaMalloc`.
struct Blocks {
    explicit Blocks(std::size_t bytes) : ours(bytes, Device()) {
        void* block = nullptr;
        require(cudaMalloc(&block, bytes));
        theirs.reset(block);
        require(cudaMemset(ours.get(), mark, bytes));
        require(cudaMemset(block, mark, bytes));
    }

    [[nodiscard]] cudaIpcMemHandle_t handle() const {
        cudaIpcMemHandle_t made{};
        require(cudaIpcGetMemHandle(&made, theirs.get()));
        return made;
    }

    UniqueBlock<Device> ours;
    std::unique_ptr<void, decltype(&cudaFree)> theirs{nullptr, cudaFree};
};

/// What the other process is told of such blocks.
struct Names {
    std::string token;
    HandleWords handle{};
};

// An export orders the importer after its stream, for which CUDA needs an event.
void benchExporting(int /*threads*/) {
    require(cudaSetDevice(0));
    const Stream stream;
    cudaEvent_t event = nullptr;
    require(cudaEventCreateWithFlags(&event, cudaEventInterprocess | cudaEventDisableTiming));
    const auto record = [&] { require(cudaEventRecord(event, stream.get())); };
    const auto settle = [&] { stream.synchronize(); };
    for (const std::size_t bytes : sizes) {
        const Blocks blocks(bytes);
        const auto offer = [&] { return Export(Device(), blocks.ours.get(), Access::readOnly, stream); };
        race("sharing a block", fmt::format("exporting {} KiB on an idle stream", bytes / kibi), 5, settle,
             pair{column, [&] { keep(offer().token()); }}, pair{"CUDA", [&] { keep(blocks.handle()), record(); }});
        if (const Export shared = offer(); bytes == sizes[0]) {
            const auto work = [&] { require(cudaMemsetAsync(blocks.ours.get(), mark, bytes, stream.get())); };
            race("sharing a block", "a fill and a signal", 5, settle,
                 pair{column, [&] { work(), shared.signal(stream); }}, pair{"CUDA", [&] { work(), record(); }});
        }
    }
    require(cudaEventDestroy(event));
}

void benchOpening(const Names& names, std::size_t bytes) {
    const auto ours = [&](const auto& use) { use(Import(names.token, Access::readOnly).blocks()[0].data); };
    const auto theirs = [&](const auto& use) {
        void* block = nullptr;
        require(cudaIpcOpenMemHandle(&block, std::bit_cast<cudaIpcMemHandle_t>(names.handle),
                                     cudaIpcMemLazyEnablePeerAccess));
        use(block);
        require(cudaIpcCloseMemHandle(block));
    };
    const auto check = [bytes](const void* block) {
        std::vector<char> seen(bytes);
        require(cudaMemcpy(seen.data(), block, bytes, cudaMemcpyDeviceToHost));
        require(seen != std::vector<char>(bytes, mark));
    };
    ours(check);
    theirs(check);
    race("sharing a block", fmt::format("opening and closing {} KiB", bytes / kibi), 1, nothing,
         pair{column, [&] { ours(keep<void*>); }}, pair{"CUDA", [&] { theirs(keep<void*>); }});
}

void openWhatArrives(std::size_t bytes) {
    std::array<Names, largestTeam> all;
    for (auto& [token, handle] : all) {
        std::cin >> token;
        std::ranges::for_each(handle, [](std::uint64_t& word) { std::cin >> word; });
    }
    std::atomic<std::size_t> next{0};
    onTeams([&](int /*threads*/) {
        require(cudaSetDevice(0));
        benchOpening(all[next++ % all.size()], bytes);
    });
}

void offerToAnother(const char* program, std::size_t bytes) {
    FILE* other = popen(fmt::format("'{}' {}", program, bytes).c_str(), "w"); // NOLINT(bugprone-command-processor)
    require(other == nullptr);
    std::vector<Blocks> all;
    std::vector<Export> exports;
    while (all.size() < largestTeam) {
        const Blocks& blocks = all.emplace_back(bytes);
        fmt::print(other, "{}\n", exports.emplace_back(Device(), blocks.ours.get(), Access::readOnly).token());
        for (const std::uint64_t word : std::bit_cast<HandleWords>(blocks.handle())) {
            fmt::print(other, "{}\n", word);
        }
    }
    require(pclose(other));
}

} // namespace

int main(int argc, char** argv) {
    if (argc == 2) {
        openWhatArrives(std::stoul(argv[1]));
        return 0;
    }
    onTeams(benchExporting);
    for (const std::size_t bytes : sizes) {
        offerToAnother(argv[0], bytes);
    }
}
