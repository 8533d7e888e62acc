#pragma once

#include <Mila/Compute/Pool/Pool.hpp>
#include <Mila/Compute/Resources/Identity.hpp>
#include <Mila/Compute/Traits/MemoryResourceTraits.hpp>

#include <memory_resource>

namespace Mila::Dnn::Compute {

namespace Detail {

/// Of the blocks of `cudaMalloc`. Textures need it, though the traits promise less.
inline constexpr std::size_t cudaAlignment = 512;

} // namespace Detail

/// The settings that `R`'s traits ask of its pool.
template <class R> Pool::Settings poolSettings(std::string name) {
    using Traits = Detail::CheckedTraits<R>;
    const bool hostMayWrite = Traits::host_accessible && Traits::requires_host_synchronization;
    const std::size_t alignment =
        std::max<std::size_t>(Traits::preferred_alignment, Traits::is_cuda_resource ? Detail::cudaAlignment : 1);
    Pool::Settings settings{std::move(name), alignment, hostMayWrite ? Reuse::afterCompletion : Reuse::inOrder};
    settings.hostOnly = Traits::is_cpu_resource;
    return settings;
}

template <class R> class Region;

/// A cheap handle on a pool. Copies share it, and blocks outlive the handle that made them.
class PooledResource : public std::pmr::memory_resource {
public:
    /// Tells allocators to keep a copy, where they would keep a pointer to any other resource.
    using IsHandle = void;

    /// The pool's figures; `resetPeaks` starts their peaks from the present values.
    [[nodiscard]] MemoryStatistics statistics() const { return catchUp(), pool_->statistics(); }
    void resetPeaks() const { pool_->resetPeaks(); }

    /// The most that the pool may hold. It does not shrink the pool: `trim` does.
    void setLimit(std::optional<std::size_t> bytes) const noexcept { pool_->setLimit(bytes); }

    /// Replaces the handler; an empty one removes it.
    void setOutOfMemoryHandler(OutOfMemoryHandler handler) const { pool_->setOutOfMemoryHandler(std::move(handler)); }

    /// Waits for all queued work, saves the live bytes to the host, and gives back every page. Addresses stay.
    /// Until `wake`, allocating and copying throw `std::logic_error`. If it throws, all is as it was.
    void sleep(Contents contents = Contents::save, const Progress& progress = {}) const {
        prepareSleep();
        pool_->sleep(contents, progress);
    }

    /// Undoes `sleep`, and has ended on return. If it throws, the memory still sleeps and no byte is lost.
    void wake(HostCopy copy = HostCopy::release, const Progress& progress = {}) const {
        catchUp();
        pool_->wake(copy, progress);
    }

    [[nodiscard]] bool asleep() const { return catchUp(), pool_->asleep(); }

    /// Whether `allocateExtensible` works.
    [[nodiscard]] bool canExtend() const noexcept { return pool_->canExtend(); }

    /// Shortens such a block. Its pages beyond go back to the pool, after the work that is queued on it.
    /// Returns the memory that it still holds, which is all that it had while a graph uses it.
    std::size_t shrink(void* pointer, std::size_t /*oldBytes*/,
                       std::size_t bytes) const { // NOLINT(modernize-use-nodiscard)
        catchUp();
        return pool_->shrink(pointer, bytes);
    }

    /// The memory that such a block holds with so many bytes: whole pages.
    [[nodiscard]] std::size_t heldForExtensible(std::size_t bytes) const noexcept {
        return pool_->heldForExtensible(bytes);
    }

    /// The pool behind this handle.
    [[nodiscard]] Pool& pool() const noexcept { return *pool_; }

protected:
    explicit PooledResource(Pool& pool) noexcept : pool_(&pool) {}

private:
    /// Brings the pool up to date with what has happened to its source.
    virtual void catchUp() const {}

    /// Throws where this thread must not wait for all work.
    virtual void prepareSleep() const {}

    [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept final {
        return Detail::hasSameIdentity(*this, pool_, other);
    }

    Pool* pool_;
};

} // namespace Mila::Dnn::Compute
