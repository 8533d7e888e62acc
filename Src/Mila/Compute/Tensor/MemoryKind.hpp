#pragma once

#include <Mila/Compute/Traits/MemoryResourceTraits.hpp>

#include <cstdint>

namespace Mila::Dnn::Compute {

/// Where a tensor's elements lie. Of two kinds that CUDA can copy between, the later one tells the device.
enum class MemoryKind : std::uint8_t {
    cpu, ///< The host's, and pageable.
    pinned,
    managed,
    device,
    foreign ///< Reached only through its resource's `copyToHost` and `copyFromHost`, as a dry run's is.
};

/// The kind that `R`'s traits describe.
template <class R>
inline constexpr MemoryKind memoryKindOf = [] {
    using Traits = Detail::CheckedTraits<R>;
    if constexpr (!Traits::is_cuda_resource) {
        return Traits::host_accessible ? MemoryKind::cpu : MemoryKind::foreign;
    } else if constexpr (Traits::supports_unified_memory) {
        return MemoryKind::managed;
    } else {
        return Traits::host_accessible ? MemoryKind::pinned : MemoryKind::device;
    }
}();

namespace Detail {

template <class R> inline constexpr bool onCuda = CheckedTraits<R>::is_cuda_resource;

/// A foreign resource's ways in and out. One that it lacks is null.
struct ForeignCalls {
    using Call = void (*)(std::byte* to, std::byte* from, std::size_t bytes);
    Call copyFromHost = nullptr;
    Call copyToHost = nullptr;
};

template <class R>
concept CopiesFromHost = requires(std::byte* bytes) { R::copyFromHost(bytes, bytes, 1); };
template <class R>
concept CopiesToHost = requires(std::byte* bytes) { R::copyToHost(bytes, bytes, 1); };

template <class R>
inline constexpr ForeignCalls foreignCallsOf = [] {
    ForeignCalls calls;
    if constexpr (CopiesFromHost<R>) {
        calls.copyFromHost = [](std::byte* to, std::byte* from, std::size_t bytes) {
            R::copyFromHost(to, from, bytes);
        };
    }
    if constexpr (CopiesToHost<R>) {
        calls.copyToHost = [](std::byte* to, std::byte* from, std::size_t bytes) { R::copyToHost(to, from, bytes); };
    }
    return calls;
}();

/// One side of a copy: an address, with all that the copy needs of its resource's traits.
struct Bytes {
    template <class R> static Bytes of(const void* start) noexcept {
        return {static_cast<std::byte*>(const_cast<void*>(start)), memoryKindOf<R>, CheckedTraits<R>::is_page_locked,
                memoryKindOf<R> == MemoryKind::foreign ? &foreignCallsOf<R> : nullptr};
    }

    Bytes operator+(std::size_t offset) const noexcept { return {start + offset, kind, pageLocked, foreign}; }
    [[nodiscard]] bool onCuda() const noexcept { return kind != MemoryKind::cpu && kind != MemoryKind::foreign; }

    std::byte* start = nullptr;
    MemoryKind kind = MemoryKind::cpu;
    bool pageLocked = false;
    const ForeignCalls* foreign = nullptr;
};

} // namespace Detail
} // namespace Mila::Dnn::Compute
