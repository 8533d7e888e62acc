#pragma once

#include <Mila/Compute/Cuda/StreamRef.hpp>
#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Resources/PooledResource.hpp>

namespace Mila::Dnn::Compute {

/// A pooled resource whose memory no queued work touches. Each thread has a lane of its own.
class HostResource : public PooledResource {
public:
    /// Throws `OutOfMemory`, or `std::invalid_argument` for an alignment that is no power of two.
    [[nodiscard, MILA_COMPUTE_INLINE]] void* allocate(std::size_t bytes,
                                                      std::size_t alignment = alignof(std::max_align_t)) const {
        void* pointer = threadTimeline != nullptr ? pool().tryAllocate(bytes, alignment, *threadTimeline) : nullptr;
        return pointer != nullptr ? pointer : pool().allocate(bytes, alignment, timeline());
    }

    /// Any thread may free a block.
    [[MILA_COMPUTE_INLINE]] void deallocate(void* pointer, std::size_t bytes,
                                            std::size_t /*alignment*/ = 1) const noexcept {
        if (threadTimeline == nullptr || !pool().tryDeallocate(pointer, bytes, *threadTimeline)) [[unlikely]] {
            deallocateSlowly(pointer, bytes);
        }
    }

    /// A block that `extend` can lengthen in place, up to `capacity`.
    [[nodiscard]] void* allocateExtensible(std::size_t bytes, std::size_t capacity,
                                           const StreamRef& /*stream*/ = {}) const {
        return pool().allocateExtensible(bytes, capacity, timeline());
    }
    void extend(void* pointer, std::size_t /*oldBytes*/, std::size_t bytes) const { pool().extend(pointer, bytes); }

    /// Gives all unused memory back.
    void trim() const { pool().trim(); }

protected:
    explicit HostResource(Pool& pool) noexcept : PooledResource(pool) {}

private:
    void* do_allocate(std::size_t bytes, std::size_t alignment) final { return allocate(bytes, alignment); }
    void do_deallocate(void* pointer, std::size_t bytes, std::size_t /*alignment*/) final {
        deallocate(pointer, bytes);
    }

    [[nodiscard]] Timeline& timeline() const;
    void deallocateSlowly(void* pointer, std::size_t bytes) const noexcept;

    static constinit thread_local Timeline* threadTimeline; ///< Null before the first use, and as the thread ends.
};

} // namespace Mila::Dnn::Compute
