#include <Tool/Demo.hpp>
#include <Tool/DemoEngine.hpp>
#include <Tool/Network.hpp>
#include <Tool/Summary.hpp>

#include <fmt/format.h>

namespace Mila::Tool {
namespace {

void listDevices() {
    try {
        for (const CudaDeviceProps& props : allDevices()) {
            fmt::print("{}\n", props.summary());
        }
    } catch (const CudaError& error) {
        fmt::print("No GPU: {}\n", error.what());
    }
}

template <class... Resources> void listTraits() {
    std::vector<std::string> rows;
    const auto addColumn = [&rows]<class R>(R* /*resource*/) {
        std::size_t row = 0;
        forEachTrait<R>([&](const char* name, auto value) {
            std::string& text = row < rows.size() ? rows[row] : rows.emplace_back(fmt::format("{:<30}", name));
            text += fmt::format("{:>9}", std::same_as<decltype(value), bool> ? (value != 0 ? "yes" : "-")
                                                                             : fmt::to_string(value));
            ++row;
        });
    };
    (addColumn(static_cast<Resources*>(nullptr)), ...);
    for (const std::string& row : rows) {
        fmt::print("{}\n", row);
    }
}

Training trainSomewhere() {
    if constexpr (MILA_COMPUTE_HAS_KERNELS) {
        if (cudaIsAvailable()) {
            fmt::print("\n== Training on the GPU\n");
            return trainOnGpu();
        }
    }
    fmt::print("\n== Training on the CPU\n");
    return train(CpuMemoryResource(), {}, [](std::size_t count, const auto& work) {
        for (std::size_t index = 0; index < count; ++index) {
            work(index);
        }
    });
}

} // namespace

bool demo(const Trace& trace) {
    fmt::print("== Devices\n");
    listDevices();
    fmt::print("\n{:<30}{:>9}{:>9}{:>9}{:>9}\n", "== Traits", "CPU", "device", "pinned", "managed");
    listTraits<CpuMemoryResource, CudaDeviceMemoryResource, CudaPinnedMemoryResource, CudaManagedMemoryResource>();

    const Training training = trainSomewhere();
    for (std::size_t step = 0; step < training.losses.size(); step += 100) {
        fmt::print("step {:>3}  loss {:.5f}\n", step, training.losses[step]);
    }
    fmt::print("{} allocations, {} driver calls; at the peak, {} of weights and {} of activations\n",
               training.pool.allocations, training.pool.driverCalls, bytesAsText(training.weights.peakLiveBytes),
               bytesAsText(training.activations.peakLiveBytes));

    const bool served = serveSmallModel();

    ReplayOptions options;
    options.dryRun = !cudaIsAvailable();
    ReplayResult result = replay(trace, options);
    if (result.refusal) { // This GPU is too small for the model.
        options.dryRun = true;
        result = replay(trace, options);
    }
    fmt::print("\n== Replaying a model's allocations\n{}", replayAsText(trace, result));
    return served && training.losses.back() < training.losses.front() / 10;
}

} // namespace Mila::Tool
