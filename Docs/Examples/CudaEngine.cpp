// The memory side of an inference engine. usage: CudaEngine MODEL [OUTPUT]
// MODEL is a folder such as that of openai-community/gpt2 or HuggingFaceTB/SmolLM2-135M-Instruct.
#include <Mila/Compute/Compute.hpp>

#include <iostream>
#include <list>

using namespace Mila::Dnn::Compute;
using Device = CudaDeviceMemoryResource;

int main(int argc, char** argv) try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    const Checkpoint checkpoint(arguments.at(0));
    const Stream stream;
    const auto showProgress = [](std::size_t done, std::size_t total) { std::cerr << '\r' << done << " of " << total; };
    const TensorMap weights =
        checkpoint.load(Device(), {.convertTo = ElementType::bfloat16, .stream = stream, .progress = showProgress});
    std::cout << '\n' << weights.size() << " tensors: " << Device().statistics() << '\n';

    // The largest matrix is the embedding. Kernels take a static view of it.
    const auto bytesOfMatrix = [](const StoredTensor& each) {
        return each.shape.size() == 2 && isConvertible(each.type) ? each.bytes : 0;
    };
    const std::string name = std::ranges::max(checkpoint.tensors(), {}, bytesOfMatrix).name;
    const auto embedding = weights.at(name).as<BFloat16, Device, 2>();
    const std::size_t width = embedding.extent(1);

    // A step, captured once. An engine would launch its kernels where this only converts.
    TensorBuffer<BFloat16, Device> input(width, stream);
    TensorBuffer<Half, Device> output(width, stream);
    const CudaGraph step(stream, [&] {
        TensorBuffer<float, Device> hidden(width, stream);
        copy(input, hidden, stream);
        copy(hidden, output, stream);
    });

    // Sequences come and go. Each cache holds only the pages of its rows.
    const Budget forCaches("caches", 256 << 20, Device());
    std::list<GrowingBuffer<Half, Budget<Device>, 2>> caches;
    for (std::size_t turn = 0; turn < 200; ++turn) {
        if (turn % 10 == 0) {
            caches.emplace_back(Shape(8192, width), forCaches, stream);
        }
        caches.remove_if([](const auto& cache) { return cache.rows() == 45; });
        for (auto& cache : caches) {
            copy(embedding.select(0, cache.rows() % embedding.extent(0)), input, stream);
            step.launch(stream);
            cache.resize(cache.rows() + 1);
            copy(output, cache.select(0, cache.rows() - 1), stream);
        }
    }
    std::cout << caches.size() << " caches: " << forCaches.statistics() << '\n' << caches.back().slice(1, 0, 2) << '\n';

    if (arguments.size() > 1) {
        saveCheckpoint(arguments[1], weights, {.shardBytes = 100 << 20, .stream = stream});
    }
    return toVector<Half>(caches.back().select(0, 0), stream) == toVector<Half>(embedding.select(0, 0), stream) ? 0 : 1;
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
}
