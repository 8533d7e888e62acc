// Budgets, scratch memory and a growing cache, written once. A dry run gives their footprint with no GPU.
#include <Mila/Compute/Compute.hpp>

#include <cstdio>

using namespace Mila::Dnn::Compute;

namespace {

constexpr std::size_t gibibyte = 1 << 30;

template <class R> void generate(const R& memory, const StreamRef& stream = {}) {
    const Budget forWeights("weights", 4 * gibibyte, memory);
    const Budget forCache("cache", gibibyte, memory);

    const TensorBuffer<Int4, Budget<R>, 3> weights({32, 4096, 49152}, forWeights, stream);
    GrowingBuffer<BFloat16, Budget<R>, 2> cache({131072, 65536}, forCache, stream);
    for (std::size_t tokens = 1; tokens <= 2048; ++tokens) {
        cache.resize(tokens); // Never moves, and never copies.
        Scratch scratch(memory, stream);
        fill(scratch.template take<float>(32, tokens), 0, stream);
    }
    std::printf("%s: %zu bytes\n", forCache.name().c_str(), forCache.statistics().peakLiveBytes);
}

} // namespace

int main() {
    const DryRunMemoryResource dryRun;
    generate(dryRun);
    const std::size_t needed = dryRun.statistics().peakHeldBytes;
    std::printf("a GPU would hold %zu bytes\n", needed);
    return needed > 3 * gibibyte && needed < 4 * gibibyte ? 0 : 1;
}
