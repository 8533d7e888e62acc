// The tests' kernels, as work for the simulated streams.
#include <SimulatedCuda/Machine.hpp>

using namespace Simulated;

namespace Gpu {
namespace {

void launch(cudaStream_t stream, Work work) {
    if (runtime([&] { return reliably([&] { return awaitFrees(), machine().enqueue(stream, std::move(work)); }); }) !=
        cudaSuccess) {
        throw std::runtime_error("a kernel was launched into a spoiled capture");
    }
}

/// For speed it samples: a word in every 64 bytes near the ends, and in every page between them.
template <class Action>
void pattern(const void* block, std::size_t bytes, std::uint64_t seed, cudaStream_t stream, Action action) {
    launch(stream, {[=] {
                        auto* words = static_cast<std::uint64_t*>(const_cast<void*>(block));
                        constexpr std::size_t denseWords = 8192;
                        for (std::size_t i = 0; i < bytes / 8;
                             i += i < denseWords || bytes / 8 - i < denseWords
                                      ? 8
                                      : 512 - (reinterpret_cast<std::uintptr_t>(words + i) / 8 % 512)) {
                            action(words[i], seed * 0x9E3779B97F4A7C15U + i);
                        }
                    },
                    {},
                    nullptr});
}

} // namespace

void write(void* block, std::size_t bytes, std::uint64_t seed, cudaStream_t stream) {
    pattern(block, bytes, seed, stream, [](std::uint64_t& word, std::uint64_t value) { word = value; });
}

void check(const void* block, std::size_t bytes, std::uint64_t seed, cudaStream_t stream) {
    pattern(block, bytes, seed, stream,
            [](std::uint64_t word, std::uint64_t value) { machine().wrongWords += word != value ? 1 : 0; });
}

std::uint64_t wrongWords() {
    std::uint64_t count = 0;
    reliably([&] {
        machine().reach(machine().allWork(0), 0);
        machine().reach(machine().allWork(1), 1);
        count = std::exchange(machine().wrongWords, 0);
        return CUDA_SUCCESS;
    });
    return count;
}

void fault(cudaStream_t stream) {
    launch(stream, {[] { machine().devices[0].sticky = CUDA_ERROR_LAUNCH_FAILED; }, {}, nullptr});
}

Gate::Gate(cudaStream_t stream) : state_(std::make_shared<std::atomic<int>>(0)) {
    launch(stream, {nullptr, {}, state_});
}

bool Gate::open() {
    const Unobserved unobserved;
    const std::scoped_lock lock(machine().mutex);
    *state_ = 1;
    machine().gateOpened.notify_all();
    return true; // A wait for the kernel would have ended the process.
}

Simulation* simulation() { return &machine(); }

} // namespace Gpu
