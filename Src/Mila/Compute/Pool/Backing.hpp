#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <array>
#include <cstdint>

namespace Mila::Dnn::Compute {

/// What a region's memory is made of.
enum class Backing : std::uint8_t {
    pages,
    largePages, ///< A page for each large block, which another process opens sooner. For blocks that go all together.
    segments ///< Plain `cudaMalloc` memory, for consumers that take nothing else. It can neither sleep nor be exported.
};

namespace Detail {

/// Their words in a trace, in the same order.
inline constexpr std::array backingNames{"pages", "large-pages", "segments"};

} // namespace Detail
} // namespace Mila::Dnn::Compute
