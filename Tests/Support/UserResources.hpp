// Back ends as a user would add them.
#pragma once

#include <Support/Basics.hpp>

#include <cstring>

/// Host memory that counts its calls.
struct CountingResource {
    void* allocate(std::size_t bytes, std::size_t alignment) {
        live += bytes;
        return ::operator new(bytes, std::align_val_t{alignment});
    }

    void deallocate(void* pointer, std::size_t bytes, std::size_t alignment) {
        live -= bytes;
        ::operator delete(pointer, std::align_val_t{alignment});
    }

    std::size_t live = 0;
};

template <> struct Mila::Dnn::Compute::MemoryResourceTraits<CountingResource> : DefaultMemoryResourceTraits {
    static constexpr bool host_accessible = true;
    static constexpr std::size_t preferred_alignment = 512;
};

/// Another maker's device. It stores bytes inverted, so any access that goes around its hooks shows.
struct ForeignResource : CountingResource {
    static void copyFromHost(void* to, const void* from, std::size_t bytes) {
        std::transform(static_cast<const std::byte*>(from), static_cast<const std::byte*>(from) + bytes,
                       static_cast<std::byte*>(to), std::bit_not());
    }

    static void copyToHost(void* to, const void* from, std::size_t bytes) { copyFromHost(to, from, bytes); }
    void synchronize() { ++waits; }

    int waits = 0;
};

template <> struct Mila::Dnn::Compute::MemoryResourceTraits<ForeignResource> : DefaultMemoryResourceTraits {
    static constexpr bool is_vulkan_resource = true;
    static constexpr bool device_accessible = true;
    static constexpr bool requires_host_synchronization = true;
};
