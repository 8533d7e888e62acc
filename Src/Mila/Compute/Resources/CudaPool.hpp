#pragma once

#include <Mila/Compute/Cuda/StreamRef.hpp>
#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Pool/Pool.hpp>

namespace Mila::Dnn::Compute {

class CudaDeviceProps;

namespace Detail {

class CudaSource;
class StreamTimeline;
struct Context;

/// A device's pool of one kind of memory, with the slow paths that turn a stream into a timeline.
class CudaPool {
public:
    enum class Kind : std::uint8_t { device, pinned, managed };

    struct Recipe {
        Pool::Settings settings;
        std::unique_ptr<CudaSource> source;
    };

    /// The process's one pool of this kind on the device. It makes no context before it allocates.
    static CudaPool& of(Kind kind, int device, Recipe (*recipe)(const CudaDeviceProps&));

    /// `parent` is null, unless it is a region.
    CudaPool(int device, Recipe recipe, CudaPool* parent = nullptr);

    [[nodiscard]] std::shared_ptr<CudaPool> openRegion(std::string name, std::unique_ptr<CudaSource> source);

    /// As `Pool::close`.
    void close() noexcept;

    void* allocate(std::size_t bytes, std::size_t alignment, const StreamRef& stream);
    void* allocateExtensible(std::size_t bytes, std::size_t capacity, const StreamRef& stream);
    void extend(void* pointer, std::size_t bytes);
    void deallocate(void* pointer, std::size_t bytes, const StreamRef& stream, bool afterOwn = true) noexcept;

    /// Frees a block after the work on the stream that it was made on, and on those that were recorded.
    void deallocateOnOwnStream(void* pointer, std::size_t bytes) noexcept;

    /// The fast paths for a `Stream`. They fail for any other.
    [[nodiscard, MILA_COMPUTE_INLINE]] void* tryAllocate(std::size_t bytes, std::size_t alignment,
                                                         const StreamRef& stream) {
        if (stream.link() == nullptr || pool_.diverted()) {
            return nullptr;
        }
        const StreamLink::Question direct(*stream.link(), context());
        return pool_.tryAllocate(bytes, alignment, stream.link()->timeline(), std::cref(direct));
    }

    [[nodiscard, MILA_COMPUTE_INLINE]] bool tryDeallocate(void* pointer, std::size_t bytes,
                                                          const StreamRef& stream) noexcept {
        if (stream.link() == nullptr || pool_.diverted()) {
            return false;
        }
        const StreamLink::Question direct(*stream.link(), context());
        return pool_.tryDeallocate(pointer, bytes, stream.link()->timeline(), std::cref(direct));
    }

    /// The fast paths for a raw handle. They fail where a lock of the driver's would be needed.
    void* tryAllocateRaw(std::size_t bytes, std::size_t alignment, const StreamRef& stream);
    bool tryDeallocateRaw(void* pointer, std::size_t bytes, const StreamRef& stream) noexcept;

    /// If `order`, later work on the stream also waits for what the block's earlier life left queued.
    void recordUse(const void* pointer, const StreamRef& stream, bool order);

    void trim();

    /// This and the next call cover a pool and all its regions, whichever of them is called.
    void allowPeer(int peer);

    /// For code that turns peer access on with CUDA's own call, which does not reach virtual memory.
    void allowPeersAsCudaMallocWould();

    /// Empties the pool if its device has been reset.
    void forgetDeadMemory();

    /// For a call that may wait as `cudaFree` does: `Pool::clearBacklog` on every pool.
    static void clearBacklogs() noexcept;

    [[nodiscard]] Pool& pool() noexcept { return pool_; }
    [[nodiscard]] Pool& startedPool() { return enter(), pool_; }
    [[nodiscard]] int device() const noexcept { return device_; }

private:
    [[nodiscard]] const Context* context() const noexcept { return context_->load(std::memory_order_acquire); }
    const Context& enter();
    template <class Take> void* allocateBy(const StreamRef& stream, const Take& take);
    void clearBacklog() noexcept;
    void admit(int peer, bool toSegments);
    [[nodiscard]] StreamTimeline* recentRaw(const StreamRef& stream) const noexcept;

    int device_;
    CudaPool* head_; ///< Itself, or for a region its parent.
    CudaSource* source_;
    const std::atomic<const Context*>* context_; ///< The source's.
    Pool pool_;
    std::mutex bindingMutex_;
    std::mutex peersMutex_;
    std::map<int, bool> peers_; ///< For regions to come: each peer, and whether it may reach segments.
};

} // namespace Detail
} // namespace Mila::Dnn::Compute
