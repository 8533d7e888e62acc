// usage: bench-engine caches | conversions | load ROW PATH THREADS | save ROW PATH OUTPUT
#include <Benchmarks/Link.hpp>
#include <Mila/Compute/Compute.hpp>
#include <Support/Gpu.hpp>

#include <list>
#include <random>
#include <thread>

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

/// The first load of a process, with its allocations. Each thread opens the checkpoint, and loads its share of the
/// tensors. pytorch_checkpoints.py checks the bytes of the same calls.
void benchLoading(const std::string& row, const std::string& path, std::size_t threads) {
    const std::vector<Stream> streams(threads);
    std::vector<TensorMap> shares(threads);
    const auto load = [&](std::size_t thread) {
        const Checkpoint checkpoint(path);
        const auto own = [&](const StoredTensor& tensor) {
            return static_cast<std::size_t>(&tensor - checkpoint.tensors().data()) % threads == thread;
        };
        shares[thread] = checkpoint.load(Device(0), {.select = own, .stream = streams[thread]});
    };
    const double seconds = secondsOf([&] {
        std::vector<std::jthread> others;
        for (std::size_t thread = 1; thread < threads; ++thread) {
            others.emplace_back(load, thread);
        }
        load(0);
    });
    report("loading a checkpoint, GB/s", row, "Mila", static_cast<double>(Checkpoint(path).bytes()) / 1e9 / seconds);
    report("loading a checkpoint, GB/s", row, "the link", linkRates().toDevice);
}

void benchSaving(const std::string& row, const Checkpoint& checkpoint, const std::string& output) {
    const Stream stream;
    const TensorMap weights = checkpoint.load(Device(), {.stream = stream});
    const double seconds =
        secondsOf([&] { saveCheckpoint(output, weights, {.shardBytes = 4 * gibi, .stream = stream}); });
    report("saving a checkpoint, GB/s", row, "Mila", static_cast<double>(checkpoint.bytes()) / 1e9 / seconds);
}

} // namespace

int main(int argc, char** argv) {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    if (arguments.at(0) == "caches") {
        std::ranges::for_each(std::array{1U, 2000U}, benchCaches);
    } else if (arguments[0] == "conversions") {
        std::ranges::for_each(std::array{MemoryKind::cpu, MemoryKind::device}, benchConversions);
    } else if (arguments[0] == "load") {
        benchLoading(arguments.at(1), arguments.at(2), std::stoul(arguments.at(3)));
    } else {
        benchSaving(arguments.at(1), Checkpoint(arguments.at(2)), arguments.at(3));
    }
}
