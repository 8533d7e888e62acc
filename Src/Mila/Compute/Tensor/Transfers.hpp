#pragma once

#include <Mila/Compute/Platform/System.hpp>
#include <Mila/Compute/Pool/Progress.hpp>
#include <Mila/Compute/Tensor/CopyPlan.hpp>

#include <functional>

namespace Mila::Dnn::Compute {

/// The moves of bytes that `copy`, `fill` and `load` choose among.
namespace Detail {

/// Of two that CUDA can copy between, the later one tells the device.
enum class Place : std::uint8_t {
    pageable, ///< The host's, and unknown to CUDA.
    pinned,
    managed,
    device,
    foreign ///< Reached only through its resource's `copyToHost` and `copyFromHost`.
};

template <class R> consteval Place placeOf() {
    using Traits = CheckedTraits<R>;
    if constexpr (!Traits::is_cuda_resource) {
        return Traits::host_accessible ? Place::pageable : Place::foreign;
    } else if constexpr (Traits::supports_unified_memory) {
        return Place::managed;
    } else {
        return Traits::host_accessible ? Place::pinned : Place::device;
    }
}

template <class R> inline constexpr bool onCuda = CheckedTraits<R>::is_cuda_resource;

template <class View> std::byte* startOf(const View& view) noexcept {
    return reinterpret_cast<std::byte*>(const_cast<typename View::value_type*>(view.data()));
}

/// One side of a copy.
struct Bytes {
    std::byte* start;
    Place place;
    bool pageLocked = false;

    Bytes operator+(std::size_t offset) const noexcept { return {start + offset, place, pageLocked}; }
};

inline constexpr std::size_t relayBytes = 4 * mebibyte;

// HostTransfers.cpp
void copyOnHost(const std::byte* from, std::byte* to, const CopyPlan& plan);
void fillOnHost(std::byte* to, const CopyPlan& plan, std::size_t elementBytes,
                const std::function<void(std::byte*, const CopyPlan&)>& fillPart);
void loadOnHost(const System::File& file, std::uint64_t offset, std::span<std::byte> to, const Progress& progress);

/// Throws `std::out_of_range` unless the file has the bytes.
System::File openRange(const std::string& path, std::uint64_t offset, std::size_t bytes);

// CudaTransfers.cpp
void copyWithCuda(Bytes from, Bytes to, const CopyPlan& plan, const StreamRef& stream);
void fillWithCuda(Bytes to, std::span<const std::byte> element, const CopyPlan& plan, const StreamRef& stream);
void loadWithCuda(const System::File& file, std::uint64_t offset, Bytes to, std::size_t bytes, const StreamRef& stream,
                  const Progress& progress);

} // namespace Detail
} // namespace Mila::Dnn::Compute
