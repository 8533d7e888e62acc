// usage: bench-engine caches | conversions
#include <Benchmarks/Measure.hpp>
#include <Mila/Compute/Compute.hpp>
#include <Support/Gpu.hpp>

#include <list>
#include <random>

using namespace Mila::Dnn::Compute;

namespace {

using Device = CudaDeviceMemoryResource;

/// Each sequence's cache is made, grown in three steps to a random length, and dropped. The stream never ends its work.
void benchCaches(std::size_t live) {
    const Stream stream;
    std::list<GrowingBuffer<BFloat16, Device, 2>> caches;
    std::size_t most = 512;
    std::size_t step = 0;
    const auto sequence = [&] {
        auto& cache = caches.emplace_back(Shape(8192, 11520), stream);
        const std::size_t rows = most != 0 ? most : 3 + ++step * 7919 % 510;
        std::ranges::for_each(std::array{rows / 3, rows / 2, rows}, [&cache](std::size_t now) { cache.resize(now); });
        if (caches.size() >= live) {
            caches.pop_front();
        }
    };
    secondsEach(live, sequence);
    most = 0;
    const Gpu::Gate gate(stream.get());
    const auto calls = Device().statistics().driverCalls;
    const std::string row = fmt::format("{} live", live);
    report("a warm cache", row, "us", 1e6 * secondsEach(20000, sequence));
    report("a warm cache", row, "driver calls", static_cast<double>(Device().statistics().driverCalls - calls));
}

void benchConversions(MemoryKind kind) {
    const Stream stream;
    std::vector<float> weights(mebi);
    std::ranges::generate(weights, [random = std::mt19937(weights.size()),
                                    normal = std::normal_distribution<float>()]() mutable { return normal(random); });
    using enum ElementType;
    for (const std::size_t count : {4 * kibi, mebi, 256 * mebi}) {
        for (const auto& [fromType, toType] : {std::pair{float32, float16},
                                               {float32, bfloat16},
                                               {float16, float32},
                                               {bfloat16, float16},
                                               {bfloat16, fp8E4M3},
                                               {fp8E5M2, bfloat16}}) {
            AnyTensor from(fromType, count, kind, stream);
            AnyTensor to(toType, count, kind, stream);
            const auto some = std::span(weights).first(std::min(count, weights.size()));
            for (std::size_t at = 0; at < count; at += some.size()) {
                copy(some, from.slice(0, at, some.size()), stream);
            }
            const std::size_t calls =
                std::clamp<std::size_t>((kind == MemoryKind::cpu ? 256 : 4096) * mebi / count, 1, 2000);
            const double seconds = secondsEach(1, [&] {
                for (std::size_t call = 0; call < calls; ++call) {
                    copy(from, to, stream);
                }
                stream.synchronize();
            });
            report(kind == MemoryKind::cpu ? "converting on the host, us" : "converting on the device, us",
                   fmt::format("{} {} to {}", count, toString(fromType), toString(toType)), "Mila",
                   1e6 * seconds / static_cast<double>(calls));
        }
    }
}

} // namespace

int main(int argc, char** argv) {
    const std::string_view part = argc == 2 ? argv[1] : "";
    if (part == "caches") {
        std::ranges::for_each(std::array{1U, 2000U}, benchCaches);
    } else {
        require(part != "conversions");
        std::ranges::for_each(std::array{MemoryKind::cpu, MemoryKind::device}, benchConversions);
    }
}
