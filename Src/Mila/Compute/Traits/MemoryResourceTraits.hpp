#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <bit>
#include <concepts>
#include <cstddef>

namespace Mila::Dnn::Compute {

/// What a back end's memory can do. Specialise it for each resource type.
template <class Resource> struct MemoryResourceTraits {
    using Unspecialised = void;
};

/// Every trait, switched off. A specialisation derives from this and names what differs.
struct DefaultMemoryResourceTraits {
    static constexpr bool is_cpu_resource = false;
    static constexpr bool is_cuda_resource = false;
    static constexpr bool is_metal_resource = false;
    static constexpr bool is_opencl_resource = false;
    static constexpr bool is_vulkan_resource = false;
    static constexpr bool host_accessible = false;
    static constexpr bool device_accessible = false;
    static constexpr std::size_t preferred_alignment = 64;
    static constexpr std::size_t warp_size = 1;
    static constexpr bool high_bandwidth = false;
    static constexpr bool low_latency_access = false;
    /// The resource's calls must run with its device current.
    static constexpr bool requires_context_binding = false;
    /// The host must wait for queued device work before it reads a result or reuses the memory.
    static constexpr bool requires_host_synchronization = false;
    static constexpr bool supports_async_operations = false;
    static constexpr bool supports_concurrent_kernels = false;
    static constexpr bool supports_atomic_operations = false;
    static constexpr bool supports_constant_memory = false;
    static constexpr bool supports_shared_memory = false;
    static constexpr bool supports_texture_memory = false;
    static constexpr bool supports_peer_access = false;
    static constexpr bool supports_unified_memory = false;
    static constexpr bool supports_zero_copy = false;
    static constexpr bool is_page_locked = false;
    static constexpr bool supports_prefetching = false;
    static constexpr bool supports_memory_advise = false;
};

#define MILA_COMPUTE_TRAITS(X)       \
    X(is_cpu_resource)               \
    X(is_cuda_resource)              \
    X(is_metal_resource)             \
    X(is_opencl_resource)            \
    X(is_vulkan_resource)            \
    X(host_accessible)               \
    X(device_accessible)             \
    X(preferred_alignment)           \
    X(warp_size)                     \
    X(high_bandwidth)                \
    X(low_latency_access)            \
    X(requires_context_binding)      \
    X(requires_host_synchronization) \
    X(supports_async_operations)     \
    X(supports_concurrent_kernels)   \
    X(supports_atomic_operations)    \
    X(supports_constant_memory)      \
    X(supports_shared_memory)        \
    X(supports_texture_memory)       \
    X(supports_peer_access)          \
    X(supports_unified_memory)       \
    X(supports_zero_copy)            \
    X(is_page_locked)                \
    X(supports_prefetching)          \
    X(supports_memory_advise)

/// `MemoryResourceTraits` is specialised for `R`, with every member.
template <class R>
concept HasMemoryResourceTraits = requires {
#define MILA_COMPUTE_REQUIRE(name) MemoryResourceTraits<R>::name;
    MILA_COMPUTE_TRAITS(MILA_COMPUTE_REQUIRE)
#undef MILA_COMPUTE_REQUIRE
};

/// Calls `visit(name, value)` for every trait of `R`.
template <HasMemoryResourceTraits R, class Visitor> constexpr void forEachTrait(Visitor visit) {
#define MILA_COMPUTE_VISIT(name) visit(#name, MemoryResourceTraits<R>::name);
    MILA_COMPUTE_TRAITS(MILA_COMPUTE_VISIT)
#undef MILA_COMPUTE_VISIT
}
#undef MILA_COMPUTE_TRAITS

/// The host may read and write the memory.
template <class R>
concept IsHostMemoryResource = HasMemoryResourceTraits<R> && MemoryResourceTraits<R>::host_accessible;

/// Kernels may read and write the memory.
template <class R>
concept IsDeviceMemoryResource = HasMemoryResourceTraits<R> && MemoryResourceTraits<R>::device_accessible;

/// The memory migrates between the host and the device.
template <class R>
concept SupportsUnifiedMemory = HasMemoryResourceTraits<R> && MemoryResourceTraits<R>::supports_unified_memory;

/// Other devices can be given access to the memory.
template <class R>
concept SupportsPeerAccess = HasMemoryResourceTraits<R> && MemoryResourceTraits<R>::supports_peer_access;

/// Kernels reach the memory at the speed of device memory.
template <class R>
concept IsHighBandwidth = HasMemoryResourceTraits<R> && MemoryResourceTraits<R>::high_bandwidth;

/// The resource's calls must run with its device current.
template <class R>
concept RequiresContextBinding = HasMemoryResourceTraits<R> && MemoryResourceTraits<R>::requires_context_binding;

/// The memory can back textures.
template <class R>
concept SupportsTextureMemory = HasMemoryResourceTraits<R> && MemoryResourceTraits<R>::supports_texture_memory;

/// Several kernels may use the memory at once.
template <class R>
concept SupportsConcurrentKernels = HasMemoryResourceTraits<R> && MemoryResourceTraits<R>::supports_concurrent_kernels;

/// True, or stops the compilation with one message that says what is wrong with `R`'s traits.
template <class R> consteval bool checkMemoryResource() {
    using T = MemoryResourceTraits<R>;
    constexpr bool sound = !std::same_as<R, R>; // False, but only once R is known.
    if constexpr (requires { typename T::Unspecialised; }) {
        static_assert(sound, "This type is not a memory resource: specialise MemoryResourceTraits for it");
    } else if constexpr (!HasMemoryResourceTraits<R>) {
        static_assert(sound, "A trait is missing: derive the specialisation from DefaultMemoryResourceTraits");
    } else if constexpr (T::is_cpu_resource + T::is_cuda_resource + T::is_metal_resource + T::is_opencl_resource +
                             T::is_vulkan_resource >
                         1) {
        static_assert(sound, "Contradictory traits: more than one is_..._resource is set");
    } else if constexpr (!T::host_accessible && !T::device_accessible) {
        static_assert(sound, "Contradictory traits: neither host_accessible nor device_accessible is set");
    } else if constexpr (!T::host_accessible && (T::is_cpu_resource || T::is_page_locked)) {
        static_assert(sound, "Contradictory traits: CPU and page-locked memory must be host_accessible");
    } else if constexpr ((T::supports_unified_memory || T::supports_zero_copy) &&
                         !(T::host_accessible && T::device_accessible)) {
        static_assert(
            sound, "Contradictory traits: unified and zero-copy memory must be host_accessible and device_accessible");
    } else if constexpr (!T::device_accessible &&
                         (T::is_cuda_resource || T::supports_peer_access || T::requires_context_binding)) {
        static_assert(sound, "Contradictory traits: CUDA, peer and context-bound memory must be device_accessible");
    } else if constexpr (T::device_accessible && T::supports_async_operations && !T::requires_host_synchronization) {
        static_assert(sound, "Contradictory traits: asynchronous device work needs requires_host_synchronization");
    } else if constexpr ((T::supports_prefetching || T::supports_memory_advise) && !T::supports_unified_memory) {
        static_assert(sound, "Contradictory traits: prefetching and advice need supports_unified_memory");
    } else if constexpr (!std::has_single_bit(std::size_t{T::preferred_alignment}) || T::warp_size == 0) {
        static_assert(sound,
                      "Contradictory traits: preferred_alignment must be a power of two, and warp_size at least 1");
    }
    return true;
}

/// True, or stops the compilation because the host would touch memory that it cannot reach.
template <class R> consteval bool checkHostAccess() {
    static_assert(IsHostMemoryResource<R> || !HasMemoryResourceTraits<R>,
                  "The host cannot access this resource's memory: copy it to a host-accessible resource first");
    return true;
}

namespace Detail {

/// `R`'s traits once checked. Defaults stand in for missing ones, so that no second error follows.
template <class R, bool = checkMemoryResource<R>() && HasMemoryResourceTraits<R>>
struct CheckedTraits : MemoryResourceTraits<R> {};
template <class R> struct CheckedTraits<R, false> : DefaultMemoryResourceTraits {};

} // namespace Detail
} // namespace Mila::Dnn::Compute
