// A small network, written once for every kind of memory. It learns a wavy surface from points on it.
#pragma once

#include <Mila/Compute/Compute.hpp>

#include <cmath>
#include <numeric>
#include <random>

namespace Mila::Tool {

using namespace Dnn::Compute;

struct Training {
    std::vector<float> losses; ///< One for each step.
    BudgetStatistics weights;
    BudgetStatistics activations;
    MemoryStatistics pool;
};

/// One element of the matrix product of `a` and `b`, passed through `finish`.
template <class R, class Finish> struct Product {
    TensorView<float, R, 2> out, a, b;
    Finish finish;

    MILA_COMPUTE_ANYWHERE void operator()(std::size_t index) const {
        const std::size_t row = index / out.extent(1);
        const std::size_t column = index % out.extent(1);
        float sum = 0;
        for (std::size_t k = 0; k < a.extent(1); ++k) {
            sum += a(row, k) * b(k, column);
        }
        out(row, column) = finish(sum, row, column);
    }
};

/// Column 0 is held at one, which gives the next layer its bias.
struct Activate {
    MILA_COMPUTE_ANYWHERE float operator()(float sum, std::size_t /*row*/, std::size_t column) const {
        return column == 0 ? 1 : std::tanh(sum);
    }
};

template <class R> struct Miss {
    TensorView<float, R, 2> wanted;
    MILA_COMPUTE_ANYWHERE float operator()(float sum, std::size_t row, std::size_t column) const {
        return sum - wanted(row, column);
    }
};

template <class R> struct ThroughActivation {
    TensorView<float, R, 2> activation;
    MILA_COMPUTE_ANYWHERE float operator()(float sum, std::size_t row, std::size_t column) const {
        return sum * (1 - activation(row, column) * activation(row, column));
    }
};

/// Gradient descent with momentum: moves the weight, and returns its new velocity.
template <class R> struct Descend {
    TensorView<float, R, 2> weights, velocity;
    float rate;

    MILA_COMPUTE_ANYWHERE float operator()(float gradient, std::size_t row, std::size_t column) const {
        const float next = 0.9F * velocity(row, column) - rate * gradient;
        weights(row, column) += next;
        return next;
    }
};

/// `launch(count, work)` calls `work(index)` for each index, in the order of `stream`.
template <class R, class Launch> Training train(const R& resource, const StreamRef& stream, Launch launch) {
    using Matrix = TensorBuffer<float, Budget<R>, 2>;
    using HostMatrix = TensorBuffer<float, CpuMemoryResource, 2>;
    using View = TensorView<float, R, 2>;
    constexpr std::size_t batch = 256;
    constexpr std::array<std::size_t, 4> widths{3, 32, 32, 1};
    constexpr int steps = 601;
    constexpr std::size_t budgetBytes = 1 << 20;
    const Budget forWeights("weights", budgetBytes, resource);
    const Budget forActivations("activations", budgetBytes, resource);
    const auto multiply = [&](View out, View a, View b, auto finish) {
        launch(out.size(), Product<R, decltype(finish)>{out, a, b, finish});
    };

    std::mt19937 random(1);
    std::uniform_real_distribution<float> uniform(-1, 1);
    std::vector<Matrix> weights;
    std::vector<Matrix> velocities;
    for (std::size_t layer = 0; layer + 1 < widths.size(); ++layer) {
        HostMatrix start({widths[layer], widths[layer + 1]});
        std::generate_n(start.data(), start.size(),
                        [&] { return uniform(random) * std::sqrt(6.0F / static_cast<float>(widths[layer])); });
        copy(start, weights.emplace_back(start.shape(), forWeights, stream), stream);
        fill(velocities.emplace_back(start.shape(), forWeights, stream), 0, stream);
    }

    Training training;
    for (int step = 0; step < steps; ++step) {
        HostMatrix points({batch, widths.front() + 1}); // The inputs, then the answer.
        for (std::size_t row = 0; row < batch; ++row) {
            points(row, 0) = 1;
            points(row, 1) = uniform(random);
            points(row, 2) = uniform(random);
            points(row, 3) = std::sin(3 * points(row, 1)) * std::cos(3 * points(row, 2));
        }
        Scratch scratch(forActivations, stream);
        const auto take = [&](std::size_t width) { return scratch.template take<float>(batch, width); };
        const View data = take(widths.front() + 1);
        copy(points, data, stream);

        std::vector<View> inputs{data.slice(1, 0, widths.front())};
        for (std::size_t layer = 0; layer + 1 < weights.size(); ++layer) {
            inputs.push_back(take(widths[layer + 1]));
            multiply(inputs.back(), inputs[layer], weights[layer].view(), Activate{});
        }
        const View misses = take(1);
        multiply(misses, inputs.back(), weights.back().view(), Miss<R>{data.slice(1, widths.front(), 1)});

        View gradient = misses;
        for (std::size_t layer = weights.size(); layer-- > 0;) {
            const View below = take(widths[layer]);
            multiply(below, gradient, weights[layer].view().transposed(), ThroughActivation<R>{inputs[layer]});
            multiply(velocities[layer].view(), inputs[layer].transposed(), gradient,
                     Descend<R>{weights[layer].view(), velocities[layer].view(), 0.05F / batch});
            gradient = below;
        }

        std::vector<float, TensorAllocator<float, CpuMemoryResource>> seen(batch);
        copy(misses, TensorView<float, CpuMemoryResource, 2>(seen.data(), misses.shape()), stream);
        training.losses.push_back(std::inner_product(seen.begin(), seen.end(), seen.begin(), 0.0F) / batch);
    }
    training.weights = forWeights.statistics();
    training.activations = forActivations.statistics();
    training.pool = resource.statistics();
    return training;
}

Training trainOnGpu();

} // namespace Mila::Tool
