// For RMM 26.06 and later.
#pragma once

#include <Mila/Compute/Interop/Cccl.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>

#include <rmm/error.hpp>
#include <rmm/mr/per_device_resource.hpp>

namespace Mila::Dnn::Compute {

/// A device's pool, by RMM's rules: a free belongs to the stream that it names. It throws RMM's exceptions, gives null
/// for no bytes, and is open to the peers that `cudaDeviceEnablePeerAccess` could name.
class RmmResource {
    static constexpr std::size_t usual = MemoryResourceTraits<CudaDeviceMemoryResource>::preferred_alignment;

public:
    explicit RmmResource(int device = currentDevice()) : memory_(device) { memory_.enablePeerAccess(); }

    void* allocate(cuda::stream_ref stream, std::size_t bytes, std::size_t alignment = usual) {
        return take(bytes, alignment, stream.get());
    }
    void* allocate_sync(std::size_t bytes, std::size_t alignment = usual) { return take(bytes, alignment, {}); }

    void deallocate(cuda::stream_ref stream, void* pointer, std::size_t bytes,
                    std::size_t /*alignment*/ = usual) noexcept {
        memory_.deallocateOnStreamAlone(pointer, bytes, stream.get());
    }
    void deallocate_sync(void* pointer, std::size_t bytes, std::size_t /*alignment*/ = usual) noexcept {
        memory_.deallocate(pointer, bytes);
    }

    bool operator==(const RmmResource& other) const noexcept { return memory_ == other.memory_; }
    friend constexpr void get_property(const RmmResource& /*resource*/,
                                       cuda::mr::device_accessible /*property*/) noexcept {}

private:
    [[nodiscard]] void* take(std::size_t bytes, std::size_t alignment, const StreamRef& stream) const {
        try {
            return bytes != 0 ? memory_.allocateAsync(bytes, stream, alignment) : nullptr;
        } catch (const OutOfMemory& error) {
            throw rmm::out_of_memory(error.what());
        } catch (const CudaError& error) {
            throw rmm::bad_alloc(error.what());
        } catch (const std::logic_error& error) {
            throw rmm::bad_alloc(error.what());
        }
    }

    CudaDeviceMemoryResource memory_;
};

/// Makes the device's pool RMM's current resource for that device, and returns the earlier one.
inline auto useInRmm(int device = currentDevice()) {
    return rmm::mr::set_per_device_resource(rmm::cuda_device_id(device), RmmResource(device));
}

} // namespace Mila::Dnn::Compute
