// Copies, fills and loads, for any pair of back ends.
#pragma once

#include <Support/UserResources.hpp>

#include <numeric>

template <class T, class Tensor> std::vector<T> contents(const Tensor& tensor, const StreamRef& stream = {}) {
    std::vector<T> seen(tensor.view().size());
    copy(tensor, TensorView<T, CpuMemoryResource>(seen.data(), seen.size()).reshaped(tensor.view().shape()), stream);
    return seen;
}

template <class R, class T, std::size_t Rank>
auto bufferOf(std::vector<T> values, const Shape<Rank>& shape, const StreamRef& stream = {}) {
    TensorBuffer<T, R, Rank> buffer(shape, {}, stream);
    copy(TensorView<T, CpuMemoryResource, Rank>(values.data(), shape), buffer, stream);
    return buffer;
}

inline std::vector<int> counting(std::size_t count, int first = 0) {
    std::vector<int> values(count);
    std::iota(values.begin(), values.end(), first);
    return values;
}

/// A 4 by 5 by 6 part of an 8 by 8 by 8 tensor, with its axes in any order.
struct RandomPart {
    explicit RandomPart(std::mt19937_64& random) : first(random() % 3), swapped{random() % 3, random() % 3} {}

    template <class View> View operator()(const View& whole) const {
        return whole.transposed(swapped[0], swapped[1]).slice(0, first, 4).slice(1, 2 - first, 5).slice(2, first, 6);
    }

    std::size_t first;
    std::array<std::size_t, 2> swapped;
};

template <class Action> void forEachIndex(Action action) {
    for (int index = 0; index < 4 * 5 * 6; ++index) {
        action(index / 30, index / 6 % 5, index % 6);
    }
}

template <class From, class To> void expectCopies(const StreamRef& stream) {
    SCOPED_TRACE(testing::internal::GetTypeName<From>() + " to " + testing::internal::GetTypeName<To>());
    for (const std::size_t count : {std::size_t{0}, std::size_t{1}, 4 * mebi + 5}) {
        TensorBuffer<int, To> target(count, {}, stream);
        copy(bufferOf<From>(counting(count), Shape(count), stream), target, stream);
        EXPECT_TRUE(contents<int>(target, stream) == counting(count)) << count;
    }
    std::mt19937_64 random(1);
    const Shape cube(8, 8, 8);
    for (int round = 0; round < 12; ++round) {
        const RandomPart in(random);
        const RandomPart out(random);
        auto source = counting(512);
        auto wanted = counting(512, 1000);
        auto target = bufferOf<To>(wanted, cube, stream);
        copy(in(bufferOf<From>(source, cube, stream).view()), out(target.view()), stream);
        using Host = TensorView<int, CpuMemoryResource, 3>;
        forEachIndex(
            [&](auto... index) { out(Host(wanted.data(), cube))(index...) = in(Host(source.data(), cube))(index...); });
        EXPECT_EQ(contents<int>(target, stream), wanted);
    }
}

template <class R, class T> void expectFills(T value, const StreamRef& stream) {
    std::mt19937_64 random(2);
    const Shape cube(8, 8, 8);
    for (int round = 0; round < 4; ++round) {
        const RandomPart part(random);
        std::vector<T> wanted(512);
        auto target = bufferOf<R>(wanted, cube, stream);
        fill(part(target.view()), value, stream);
        forEachIndex(
            [&](auto... index) { part(TensorView<T, CpuMemoryResource, 3>(wanted.data(), cube))(index...) = value; });
        EXPECT_TRUE(contents<T>(target, stream) == wanted);
    }
    TensorBuffer<T, R> large(mebi + 3, {}, stream);
    fill(large, value, stream);
    EXPECT_TRUE(contents<T>(large, stream) == std::vector<T>(mebi + 3, value));
}

template <class R> void expectLoads(const StreamRef& stream) {
    const auto values = counting(5 * mebi + 1);
    const TemporaryFile file("abc" +
                             std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(int)));
    TensorBuffer<int, R> buffer(values.size(), {}, stream);
    std::vector<std::size_t> seen;
    load(file.path, 3, buffer, stream, [&](std::size_t done, std::size_t total) { seen.push_back(total - done); });
    EXPECT_TRUE(std::ranges::is_sorted(seen, std::greater()) && seen.back() == 0);

    EXPECT_THAT([&] { load(file.path, 4, buffer, stream); }, ThrowsMessage<std::out_of_range>(HasSubstr("too short")));
    EXPECT_THAT([&] { load("/no/such/file", 0, buffer, stream); },
                ThrowsMessage<std::system_error>(HasSubstr("/no/such/file")));
    EXPECT_THAT([&] { load("/", 0, buffer, stream); }, ThrowsMessage<std::system_error>(HasSubstr("directory")));
    EXPECT_THROW(
        load(file.path, 3, buffer, stream, [](std::size_t, std::size_t) { throw std::range_error("cancelled"); }),
        std::range_error);
    EXPECT_TRUE(contents<int>(buffer, stream) == values);
}

/// Everything that ends in `To`, from each of `Froms`.
template <class To, class... Froms> void expectTransfers(const StreamRef& stream = {}) {
    (expectCopies<Froms, To>(stream), ...);
    expectFills<To>(Fp8E4M3{0x38}, stream);
    expectFills<To>(Half{0x3C00}, stream);
    expectFills<To>(1.5F, stream);
    expectFills<To>(0.1, stream);
    expectLoads<To>(stream);

    auto shifted = bufferOf<To>(counting(5000), Shape(5000), stream);
    copy(shifted.view().slice(0, 0, 4999), shifted.view().slice(0, 1, 4999), stream);
    EXPECT_TRUE(contents<int>(shifted.view().slice(0, 1, 4999), stream) == counting(4999));
    auto square = bufferOf<To>(counting(4), Shape(2, 2), stream);
    copy(square.view().transposed(), square, stream);
    EXPECT_THAT(contents<int>(square, stream), testing::ElementsAre(0, 2, 1, 3));
}
