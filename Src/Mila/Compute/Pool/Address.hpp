#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <cstddef>
#include <cstdint>
#include <limits>

namespace Mila::Dnn::Compute {

/// Stands for a block's size in a free, where the caller does not know it.
inline constexpr std::size_t unknownSize = std::numeric_limits<std::size_t>::max();

/// An address as a number: the pool never reads or writes the memory that it manages.
using Address = std::uintptr_t;

namespace Detail {

/// For a count or a size that has no bound.
inline constexpr std::size_t unbounded = unknownSize;

inline constexpr std::size_t mebibyte = std::size_t{1} << 20;

struct Span {
    Address address = 0;
    std::size_t size = 0;

    [[nodiscard]] Address end() const noexcept { return address + size; }
    [[nodiscard]] bool contains(Span other) const noexcept { return address <= other.address && other.end() <= end(); }
    [[nodiscard]] bool overlaps(Span other) const noexcept { return address < other.end() && other.address < end(); }
};

/// `step` is a power of two.
constexpr std::size_t roundUp(std::size_t value, std::size_t step) noexcept { return (value + step - 1) & ~(step - 1); }

/// By how much `value` passes `mark`, or 0.
constexpr std::size_t beyond(std::size_t value, std::size_t mark) noexcept { return value > mark ? value - mark : 0; }

/// A hash whose low bits differ even for aligned addresses.
constexpr std::size_t scatter(Address address) noexcept { return address * 0x9E3779B97F4A7C15U >> 36; }

inline Address toAddress(const void* pointer) noexcept { return reinterpret_cast<Address>(pointer); }

inline void* toPointer(Address address) noexcept {
    return reinterpret_cast<void*>(address); // NOLINT(performance-no-int-to-ptr)
}

} // namespace Detail
} // namespace Mila::Dnn::Compute
