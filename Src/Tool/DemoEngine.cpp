#include <Mila/Compute/Compute.hpp>
#include <Tool/DemoEngine.hpp>
#include <Tool/Listing.hpp>

#include <fmt/format.h>

#include <list>
#include <random>

namespace Mila::Tool {
namespace {

using namespace Dnn::Compute;

constexpr std::size_t width = 256;
constexpr std::size_t mebibyte = 1 << 20;

TensorMap makeWeights() {
    TensorMap weights;
    std::minstd_rand random; // NOLINT(bugprone-random-generator-seed): each run shows the same.
    for (const auto& [name, rows] : {std::pair{"embedding", 4096}, {"layer.0.up", 1024}, {"layer.1.up", 1024}}) {
        TensorBuffer<float, CpuMemoryResource, 2> tensor({rows, width});
        for (float& weight : tensor) {
            weight = static_cast<float>(random() % 257) / 128 - 1;
        }
        weights.emplace(name, std::move(tensor));
    }
    return weights;
}

template <class R> void keepCaches(const R& memory, const AnyView& embedding, const StreamRef& stream) {
    const Budget budget("caches", 256 * mebibyte, memory);
    std::list<GrowingBuffer<BFloat16, Budget<R>, 2>> caches;
    for (int sequence = 0; sequence < 1920; ++sequence) {
        caches.emplace_back(Shape(32768, width), budget, stream);
    }
    fmt::print("{} empty caches: {}\n", caches.size(), toString(budget.statistics()));
    caches.front().resize(30000);
    copy(embedding.select(0, 7), caches.front().select(0, 29999), stream);
    fmt::print("one of 30000 tokens: {}\n", toString(budget.statistics()));
    caches.front().resize(100);
    fmt::print("cut back to 100: {}\n", toString(budget.statistics()));
}

template <class R> bool serve(const R& memory, const std::filesystem::path& folder, const StreamRef& stream) {
    const TensorMap original = makeWeights();
    saveCheckpoint(folder, original, {.shardBytes = 4 * mebibyte});
    const Checkpoint checkpoint(folder);
    fmt::print("{}", checkpointAsText(checkpoint));
    const TensorMap weights = checkpoint.load(memory, {.convertTo = ElementType::bfloat16, .stream = stream});
    fmt::print("loaded, a corner of the embedding is {}\n",
               toString(weights.at("embedding").slice(0, 0, 2).slice(1, 0, 4)));
    keepCaches(memory, weights.at("embedding"), stream);
    return std::ranges::all_of(weights, [&](const auto& entry) { // Each of those weights is a bfloat16 exactly.
        return toVector<float>(entry.second, stream) == toVector<float>(original.at(entry.first));
    });
}

} // namespace

bool serveSmallModel() {
    const auto folder =
        std::filesystem::temp_directory_path() / fmt::format("mila-demo-{:08x}", std::random_device()());
    const Detail::ScopeExit atEnd([&folder] {
        std::error_code ignored;
        std::filesystem::remove_all(folder, ignored);
    });
    fmt::print("\n== Saving a model, and serving it on the {}\n", cudaIsAvailable() ? "GPU" : "CPU");
    if constexpr (MILA_COMPUTE_HAS_CUDA) {
        if (cudaIsAvailable()) {
            return serve(CudaDeviceMemoryResource(), folder, Stream());
        }
    }
    return serve(CpuMemoryResource(), folder, {});
}

} // namespace Mila::Tool
