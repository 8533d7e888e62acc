#pragma once

#include <Mila/Compute/Cuda/Stream.hpp>
#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Resources/CudaPool.hpp>
#include <Mila/Compute/Resources/PooledResource.hpp>
#include <Mila/Compute/Resources/UseRecorder.hpp>

namespace Mila::Dnn::Compute {

/// What the CUDA resources share. Calls leave CUDA's current device and last error as they are.
class CudaResource : public PooledResource {
public:
    /// A block for work on `stream`. While the card has room, a call for device memory waits for no work.
    [[nodiscard, MILA_COMPUTE_INLINE]] void* allocateAsync(std::size_t bytes, const StreamRef& stream,
                                                           std::size_t alignment = 1) const {
        void* pointer = cuda_->tryAllocate(bytes, alignment, stream);
        return pointer != nullptr ? pointer : cuda_->allocate(bytes, alignment, stream);
    }

    /// Frees a block after the work that is queued on `stream` and on the block's own. It waits for neither.
    [[MILA_COMPUTE_INLINE]] void deallocateAsync(void* pointer, std::size_t bytes, const StreamRef& stream,
                                                 std::size_t /*alignment*/ = 1) const noexcept {
        if (!cuda_->tryDeallocate(pointer, bytes, stream)) [[unlikely]] {
            cuda_->deallocate(pointer, bytes, stream);
        }
    }

    /// Frees a block as RMM and `cudaFreeAsync` do: `stream` must already follow its work on the stream that it was
    /// made on.
    void deallocateOnStreamAlone(void* pointer, std::size_t bytes, const StreamRef& stream) const noexcept {
        cuda_->deallocate(pointer, bytes, stream, false);
    }

    /// Frees a block as PyTorch and CuPy do: after the work on the stream that it was made on, and on those that were
    /// recorded. No handle is used, so that stream may be gone. `likely` only makes a right guess faster.
    void deallocateOnOwnStream(void* pointer, std::size_t bytes, const StreamRef& likely = {}) const noexcept {
        if (likely.timeline() == nullptr || !pool().tryDeallocate(pointer, bytes, *likely.timeline())) {
            cuda_->deallocateOnOwnStream(pointer, bytes);
        }
    }

    /// As `allocateAsync`, but null where that might wait for the device or the driver. It is for callers that hold
    /// a lock which the device's callbacks need, such as Python's.
    [[nodiscard]] void* tryAllocateAsync(std::size_t bytes, const StreamRef& stream, std::size_t alignment = 1) const {
        return stream.link() != nullptr ? cuda_->tryAllocate(bytes, alignment, stream)
                                        : cuda_->tryAllocateRaw(bytes, alignment, stream);
    }

    /// The same for `deallocateAsync`. After false, the block is still live.
    [[nodiscard]] bool tryDeallocateAsync(void* pointer, std::size_t bytes, const StreamRef& stream) const noexcept {
        return stream.link() != nullptr ? cuda_->tryDeallocate(pointer, bytes, stream)
                                        : cuda_->tryDeallocateRaw(pointer, bytes, stream);
    }

    /// As `cudaMalloc`: the block is good on any stream at once.
    [[nodiscard]] void* allocate(std::size_t bytes, std::size_t alignment = alignof(std::max_align_t)) const {
        return cuda_->allocate(bytes, alignment, {});
    }

    /// As `cudaFree`: the block is not reused before the work now queued on any stream has ended. It seldom waits for
    /// that.
    void deallocate(void* pointer, std::size_t bytes, std::size_t /*alignment*/ = 1) const noexcept {
        cuda_->deallocate(pointer, bytes, {});
    }

    /// Call it before another stream uses a block. That stream then waits for what the memory's earlier
    /// life left queued, and the block's free waits for that stream.
    void recordUse(const void* pointer, const StreamRef& stream) const { cuda_->recordUse(pointer, stream, true); }

    /// The second half of `recordUse` alone, for a stream that is already ordered after the allocation.
    void delayFree(const void* pointer, const StreamRef& stream) const { cuda_->recordUse(pointer, stream, false); }

    /// How the library's own calls mark the blocks that they use.
    [[nodiscard]] UseRecorder useRecorder() const noexcept {
        return {cuda_,
                [](void* cuda, const void* block, const StreamRef& stream) {
                    static_cast<Detail::CudaPool*>(cuda)->recordUse(block, stream, true);
                },
                device()};
    }

    /// A block that `extend` can lengthen in place, up to `capacity`.
    [[nodiscard]] void* allocateExtensible(std::size_t bytes, std::size_t capacity,
                                           const StreamRef& stream = {}) const {
        return cuda_->allocateExtensible(bytes, capacity, stream);
    }
    void extend(void* pointer, std::size_t /*oldBytes*/, std::size_t bytes) const { cuda_->extend(pointer, bytes); }

    /// Waits for the work on freed blocks, and gives all unused memory back.
    void trim() const { cuda_->trim(); }

    /// Lets kernels on device `peer` reach all of this pool's memory, now and later.
    void enablePeerAccess(int peer) const { cuda_->allowPeer(peer); }

    /// The same for every device that can, where `cudaDeviceEnablePeerAccess` alone would not do.
    void enablePeerAccess() const { cuda_->allowPeersAsCudaMallocWould(); }

    /// As `pool`, with the device's context made, so that it can allocate on a timeline of the caller's own.
    [[nodiscard]] Pool& startedPool() const { return cuda_->startedPool(); }

    /// The ordinal of the device whose pool this is.
    [[nodiscard]] int device() const noexcept { return cuda_->device(); }

protected:
    explicit CudaResource(Detail::CudaPool& cuda) noexcept : PooledResource(cuda.pool()), cuda_(&cuda) {}

    [[nodiscard]] Detail::CudaPool& cuda() const noexcept { return *cuda_; }

private:
    void prepareSleep() const final { catchUp(), Detail::synchronize({}, device()); }
    void catchUp() const final { cuda_->forgetDeadMemory(); }
    void* do_allocate(std::size_t bytes, std::size_t alignment) final { return allocate(bytes, alignment); }
    void do_deallocate(void* pointer, std::size_t bytes, std::size_t /*alignment*/) final {
        deallocate(pointer, bytes);
    }

    Detail::CudaPool* cuda_;
};

namespace Detail {

/// The traits that all CUDA memory has.
struct CudaTraits : DefaultMemoryResourceTraits {
    static constexpr bool is_cuda_resource = true;
    static constexpr bool device_accessible = true;
    static constexpr std::size_t warp_size = 32;
    static constexpr bool requires_host_synchronization = true;
    static constexpr bool supports_async_operations = true;
    static constexpr bool supports_concurrent_kernels = true;
    static constexpr bool supports_atomic_operations = true;
};

/// Those of CUDA memory that can lie on the device.
struct CudaResidentTraits : CudaTraits {
    static constexpr std::size_t preferred_alignment = 256;
    static constexpr bool high_bandwidth = true;
    static constexpr bool requires_context_binding = true;
    static constexpr bool supports_constant_memory = true;
    static constexpr bool supports_shared_memory = true;
    static constexpr bool supports_texture_memory = true;
    static constexpr bool supports_peer_access = true;
};

} // namespace Detail
} // namespace Mila::Dnn::Compute
