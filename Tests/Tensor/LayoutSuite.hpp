// Seeded property tests of strided copies and fills.
#pragma once

#include <Tensor/CopySuite.hpp>

/// A view whose axes lie in any order, some with gaps.
struct RandomLayout {
    RandomLayout(std::mt19937_64& random, const Shape<4>& sizes) : shape(sizes) {
        std::array<std::size_t, 4> order{3, 2, 1, 0};
        std::shuffle(order.begin() + static_cast<int>(random() % 3), order.end(), random);
        for (const std::size_t axis : order) {
            strides[axis] = span * (random() % 8 == 0 ? 2 : 1);
            span = strides[axis] * (shape[axis] + (random() % 4 == 0 ? random() % 5 : 0));
        }
        span += start = random() % 2 * (random() % 5);
    }

    template <class T, class R> TensorView<T, R, 4> of(const TensorView<T, R>& whole) const {
        return {whole.data() + start, shape, strides, whole.owner()};
    }

    [[nodiscard]] std::size_t offsetOf(std::size_t index) const {
        std::size_t offset = start;
        for (std::size_t axis = 0; axis < 4; index /= shape[axis++]) {
            offset += index % shape[axis] * strides[axis];
        }
        return offset;
    }

    Shape<4> shape;
    Shape<4> strides;
    std::size_t start = 0;
    std::size_t span = 1;
};

/// Copies and fills of random layouts with up to `most` positions on an axis, against a plain loop.
template <class From, class To, std::size_t Bytes>
void expectLayouts(const StreamRef& stream, int rounds, std::size_t most, std::size_t least = 1) {
    SCOPED_TRACE(testing::internal::GetTypeName<From>() + " to " + testing::internal::GetTypeName<To>());
    using T = std::array<std::uint8_t, Bytes>;
    std::mt19937_64 random(Bytes);
    const auto noise = [&](std::size_t count) {
        std::vector<T> values(count);
        std::generate_n(values[0].data(), count * Bytes, [&] { return static_cast<std::uint8_t>(random()); });
        return values;
    };
    const auto size = [&] { return least + random() % (most - least + 1); };
    for (int round = 0; round < rounds; ++round) {
        const Shape<4> shape(size(), size(), size(), size());
        const RandomLayout in(random, shape);
        const RandomLayout out(random, shape);
        const auto source = noise(in.span);
        auto wanted = noise(out.span);
        auto target = bufferOf<To>(wanted, Shape(out.span), stream);
        const auto expectEach = [&](auto valueAt) {
            for (std::size_t index = 0, count = shape[0] * shape[1] * shape[2] * shape[3]; index < count; ++index) {
                wanted[out.offsetOf(index)] = valueAt(index);
            }
            EXPECT_TRUE(contents<T>(target, stream) == wanted) << Bytes << " bytes, round " << round;
        };
        copy(in.of(bufferOf<From>(source, Shape(in.span), stream).view()), out.of(target.view()), stream);
        expectEach([&](std::size_t index) { return source[in.offsetOf(index)]; });
        fill(out.of(target.view()), source[0], stream);
        expectEach([&](std::size_t /*index*/) { return source[0]; });
    }
}

template <class From, class To> void expectLayoutsOfAllWords(const StreamRef& stream, int rounds, std::size_t most) {
    expectLayouts<From, To, 1>(stream, rounds, most);
    expectLayouts<From, To, 2>(stream, rounds, most);
    expectLayouts<From, To, 12>(stream, rounds, most);
    expectLayouts<From, To, 16>(stream, rounds, most);
}
