// For files that nvcc compiles.
#pragma once

#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>
#include <Mila/Compute/Tensor/TensorAllocator.hpp>

#include <thrust/device_malloc_allocator.h>
#include <thrust/system/cuda/execution_policy.h>

namespace Mila::Dnn::Compute {

/// An allocator for `thrust::device_vector`. Thrust picks the vector's streams, so its memory is ordered with all of
/// them.
template <class T, IsDeviceMemoryResource R = CudaDeviceMemoryResource>
class ThrustAllocator : public thrust::device_malloc_allocator<T> {
public:
    using pointer = thrust::device_ptr<T>;
    using propagate_on_container_move_assignment = std::true_type;
    using propagate_on_container_swap = std::true_type;

    template <class U> struct rebind {
        using other = ThrustAllocator<U, R>;
    };

    explicit ThrustAllocator(const ResourceRef<R>& resource = {}) : allocator_(resource) {}
    template <class U> ThrustAllocator(const ThrustAllocator<U, R>& other) : allocator_(other.resource()) {}

    // Written out, because Thrust would otherwise make them device functions too.
    ThrustAllocator(const ThrustAllocator& other)
        : thrust::device_malloc_allocator<T>(), allocator_(other.allocator_) {}
    ThrustAllocator& operator=(const ThrustAllocator& other) { return allocator_ = other.allocator_, *this; }
    ~ThrustAllocator() {}

    pointer allocate(std::size_t count) { return pointer(allocator_.allocate(count)); }
    void deallocate(pointer block, std::size_t count) noexcept { allocator_.deallocate(block.get(), count); }

    [[nodiscard]] const ResourceRef<R>& resource() const noexcept { return allocator_.resource(); }
    bool operator==(const ThrustAllocator& other) const noexcept { return allocator_ == other.allocator_; }
    bool operator!=(const ThrustAllocator& other) const noexcept { return !(*this == other); }

private:
    TensorAllocator<T, R> allocator_;
};

namespace Detail {

/// Temporary storage lives within one call, so even a raw stream can order its free.
template <class R> struct ThrustTemporaries {
    using value_type = char;

    ThrustTemporaries(ResourceRef<R> source, StreamRef order) : resource(std::move(source)), stream(std::move(order)) {}
    char* allocate(std::size_t bytes) { return static_cast<char*>(resource.allocate(bytes, alignment, stream)); }
    void deallocate(char* block, std::size_t bytes) noexcept { resource.deallocate(block, bytes, alignment, stream); }

    static constexpr std::size_t alignment = CheckedTraits<R>::preferred_alignment;
    ResourceRef<R> resource;
    StreamRef stream;
};

} // namespace Detail

/// Runs an algorithm on the stream with temporary storage from the resource: `thrust::sort(thrustPolicy(stream), ...)`.
template <IsDeviceMemoryResource R = CudaDeviceMemoryResource>
auto thrustPolicy(const StreamRef& stream, std::type_identity_t<ResourceRef<R>> resource = {}) {
    return thrust::cuda::par(Detail::ThrustTemporaries<R>(resource.on(stream), stream)).on(stream.get());
}

} // namespace Mila::Dnn::Compute
