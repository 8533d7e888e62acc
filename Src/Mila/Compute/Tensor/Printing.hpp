// Shapes, statistics and tensors as text.
#pragma once

#include <Mila/Compute/Resources/Budget.hpp>
#include <Mila/Compute/Tensor/AnyView.hpp>

#include <iosfwd>
#include <string>

namespace Mila::Dnn::Compute {
namespace Detail {

/// Such as "1.50 GiB".
std::string bytesAsText(std::size_t bytes);

/// Such as "float32[2, 3] in device memory".
std::string describe(const AnyView& view);

std::string tensorAsText(const AnyView& view);

} // namespace Detail

[[nodiscard]] std::string toString(ElementType type);
[[nodiscard]] std::string toString(MemoryKind kind);
[[nodiscard]] std::string toString(const AnyShape& shape);
template <std::size_t Rank> [[nodiscard]] std::string toString(const Shape<Rank>& shape) {
    return toString(AnyShape(shape));
}
[[nodiscard]] std::string toString(const MemoryStatistics& statistics);
[[nodiscard]] std::string toString(const BudgetStatistics& statistics);

/// A tensor's type, shape and elements; of a large one, those near its edges. For CUDA's memory it waits for all work.
template <IsTensor Tensor> [[nodiscard]] std::string toString(const Tensor& tensor) {
    return Detail::tensorAsText(tensor.view());
}

namespace Detail {

template <class T>
concept HasElementTypeAtRunTime =
    !IsStaticTensor<T> ||
    numberOfElementType<typename std::remove_cvref_t<decltype(std::declval<T&>().view())>::value_type>() >= 0;

template <class T>
concept IsPrintable =
    (IsTensor<T> && HasElementTypeAtRunTime<T>) || std::same_as<T, ElementType> || std::same_as<T, MemoryKind> ||
    std::same_as<T, AnyShape> || std::same_as<T, MemoryStatistics> || std::same_as<T, BudgetStatistics> ||
    requires(const T& shape) { requires std::same_as<T, Shape<decltype(countOf(shape))::value>>; };

} // namespace Detail

/// Writes `toString(value)`.
template <class Traits, Detail::IsPrintable T>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& out, const T& value) {
    const std::string text = toString(value);
    return out.write(text.data(), static_cast<std::streamsize>(text.size()));
}

} // namespace Mila::Dnn::Compute
