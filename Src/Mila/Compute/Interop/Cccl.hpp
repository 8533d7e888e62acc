// The resources as CCCL's `cuda::mr` resources. Up to CCCL 3.0, define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE.
#pragma once

#include <Mila/Compute/Resources/ResourceRef.hpp>

#include <cuda/memory_resource>

namespace Mila::Dnn::Compute {

/// `R`, with the properties of its traits. It has the calls of CCCL 3.0 and those of 3.1 and later.
template <class R> class CcclResource {
    static constexpr std::size_t usual = Detail::CheckedTraits<R>::preferred_alignment;

public:
    explicit CcclResource(ResourceRef<R> resource = {}) : resource_(std::move(resource)) {}

    void* allocate(cuda::stream_ref stream, std::size_t bytes, std::size_t alignment = usual) {
        return resource_.allocate(bytes, alignment, stream.get());
    }
    void deallocate(cuda::stream_ref stream, void* pointer, std::size_t bytes, std::size_t alignment = usual) noexcept {
        resource_.deallocate(pointer, bytes, alignment, stream.get());
    }
    void* allocate_sync(std::size_t bytes, std::size_t alignment = usual) {
        return resource_.allocate(bytes, alignment, {});
    }
    void deallocate_sync(void* pointer, std::size_t bytes, std::size_t alignment = usual) noexcept {
        resource_.deallocate(pointer, bytes, alignment, {});
    }

    void* allocate_async(std::size_t bytes, std::size_t alignment, cuda::stream_ref stream) {
        return allocate(stream, bytes, alignment);
    }
    void deallocate_async(void* pointer, std::size_t bytes, std::size_t alignment, cuda::stream_ref stream) noexcept {
        deallocate(stream, pointer, bytes, alignment);
    }
    void* allocate(std::size_t bytes, std::size_t alignment = usual) { return allocate_sync(bytes, alignment); }
    void deallocate(void* pointer, std::size_t bytes, std::size_t alignment = usual) noexcept {
        deallocate_sync(pointer, bytes, alignment);
    }

    bool operator==(const CcclResource& other) const noexcept { return resource_ == other.resource_; }

private:
    ResourceRef<R> resource_;
};

template <IsResourceHandle R> CcclResource(const R&) -> CcclResource<R>;

template <IsHostMemoryResource R>
constexpr void get_property(const CcclResource<R>& /*resource*/, cuda::mr::host_accessible /*property*/) noexcept {}
template <IsDeviceMemoryResource R>
constexpr void get_property(const CcclResource<R>& /*resource*/, cuda::mr::device_accessible /*property*/) noexcept {}

} // namespace Mila::Dnn::Compute
