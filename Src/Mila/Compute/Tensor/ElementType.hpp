// The element types that can be chosen at run time.
#pragma once

#include <Mila/Compute/Tensor/Elements.hpp>

#include <string_view>

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's own types, which have the layouts of ours.
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
// NOLINTEND(bugprone-reserved-identifier)

namespace Mila::Dnn::Compute {

// The enumerator, the C++ type, and safetensors' name.
#define MILA_COMPUTE_ELEMENT_TYPES(X) \
    X(boolean, bool, "BOOL")          \
    X(uint8, std::uint8_t, "U8")      \
    X(int8, std::int8_t, "I8")        \
    X(uint16, std::uint16_t, "U16")   \
    X(int16, std::int16_t, "I16")     \
    X(uint32, std::uint32_t, "U32")   \
    X(int32, std::int32_t, "I32")     \
    X(uint64, std::uint64_t, "U64")   \
    X(int64, std::int64_t, "I64")     \
    X(float64, double, "F64")         \
    X(float32, float, "F32")          \
    X(float16, Half, "F16")           \
    X(bfloat16, BFloat16, "BF16")     \
    X(fp8E4M3, Fp8E4M3, "F8_E4M3")    \
    X(fp8E5M2, Fp8E5M2, "F8_E5M2")    \
    X(fp8E8M0, Fp8E8M0, "F8_E8M0")    \
    X(fp4E2M1, Fp4E2M1, "F4")         \
    X(int4, Int4, "")                 \
    X(uint4, UInt4, "")

/// The type of an `AnyView`'s elements.
enum class ElementType : std::uint8_t {
#define MILA_COMPUTE_ENUMERATOR(name, Type, stored) name,
    MILA_COMPUTE_ELEMENT_TYPES(MILA_COMPUTE_ENUMERATOR)
#undef MILA_COMPUTE_ENUMERATOR
};

namespace Detail {

struct ElementInfo {
    ElementType type;
    std::size_t bits;
    std::string_view name;
    std::string_view safetensorsName; ///< Empty if that format has none.
};

/// Calls `visit(std::type_identity<T>(), info)` for each type, until that returns true.
template <class Visitor> constexpr bool findElementType(Visitor&& visit) {
#define MILA_COMPUTE_VISIT(name, Type, stored) \
    visit(std::type_identity<Type>(), ElementInfo{ElementType::name, elementBits<Type>, #name, stored}) ||
    return MILA_COMPUTE_ELEMENT_TYPES(MILA_COMPUTE_VISIT) false;
#undef MILA_COMPUTE_VISIT
}
#undef MILA_COMPUTE_ELEMENT_TYPES

/// Throws `std::invalid_argument` for a value that is no enumerator.
const ElementInfo& infoOf(ElementType type);

/// Calls `visit(std::type_identity<T>())` for the C++ type.
template <class Visitor> void withElementType(ElementType type, Visitor&& visit) {
    findElementType([&](auto known, const ElementInfo& info) { return info.type == type && (visit(known), true); });
}

template <class T> struct StandIn : std::type_identity<T> {};
template <> struct StandIn<std::byte> : std::type_identity<std::uint8_t> {};
template <> struct StandIn<__half> : std::type_identity<Half> {};
template <> struct StandIn<__nv_bfloat16> : std::type_identity<BFloat16> {};
template <> struct StandIn<__nv_fp8_e4m3> : std::type_identity<Fp8E4M3> {};
template <> struct StandIn<__nv_fp8_e5m2> : std::type_identity<Fp8E5M2> {};

/// `char` and `long long` are stored as the integers of their size and sign.
template <class T, class Known>
concept IsStoredAs =
    std::same_as<typename StandIn<T>::type, Known> ||
    (std::integral<T> && std::integral<Known> && !std::same_as<T, bool> && !std::same_as<Known, bool> &&
     sizeof(T) == sizeof(Known) && std::is_signed_v<T> == std::is_signed_v<Known>);

template <class T> consteval int numberOfElementType() {
    int number = -1;
    findElementType([&]<class Known>(std::type_identity<Known>, const ElementInfo& info) {
        return IsStoredAs<T, Known> && (number = static_cast<int>(info.type), true);
    });
    return number;
}

template <class T> consteval ElementType checkedElementType() {
    static_assert(numberOfElementType<T>() >= 0, "This element has no ElementType, so only static views can hold it");
    return static_cast<ElementType>(numberOfElementType<T>());
}

} // namespace Detail

/// The enumerator for a C++ type.
template <class T> inline constexpr ElementType elementTypeOf = Detail::checkedElementType<std::remove_cv_t<T>>();

/// How many bits an element takes.
inline std::size_t bitsOf(ElementType type) { return Detail::infoOf(type).bits; }

/// Whether `copy` and loading convert it: float, half, bfloat16 and the two FP8 types with a sign.
constexpr bool isConvertible(ElementType type) noexcept {
    return type >= ElementType::float32 && type <= ElementType::fp8E5M2;
}

namespace Detail {

inline std::size_t bytesOfElements(ElementType type, std::size_t count) {
    const std::size_t bits = bitsOf(type);
    return bits < CHAR_BIT ? bytesFor<Int4>(count) : count * (bits / CHAR_BIT);
}

template <class T>
concept IsConvertible =
    numberOfElementType<T>() >= 0 && isConvertible(static_cast<ElementType>(numberOfElementType<T>()));

} // namespace Detail
} // namespace Mila::Dnn::Compute
