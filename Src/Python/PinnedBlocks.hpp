#pragma once

#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Resources/CudaPinnedMemoryResource.hpp>

namespace Mila::Python {

/// Pinned memory as PyTorch and CuPy mean it: a block belongs to no stream, so its free waits only for those that were
/// recorded. Every device can reach it.
class PinnedBlocks {
public:
    /// The first allocation makes the device's context.
    explicit PinnedBlocks(int device) : resource_(device) {}

    /// Null where `allocate` is needed.
    [[nodiscard]] void* tryAllocate(std::size_t bytes) const { return resource_.pool().tryAllocate(bytes, 1, host()); }
    [[nodiscard]] void* allocate(std::size_t bytes) const { return resource_.startedPool().allocate(bytes, 1, host()); }

    /// It never waits.
    void deallocate(void* pointer) const noexcept {
        if (!resource_.pool().tryDeallocate(pointer, Dnn::Compute::unknownSize, host())) {
            resource_.deallocateOnOwnStream(pointer, Dnn::Compute::unknownSize);
        }
    }

    [[nodiscard]] const Dnn::Compute::CudaPinnedMemoryResource& resource() const noexcept { return resource_; }

private:
    struct Host {
        static constexpr const char* processName = "PinnedBlocksHost";
        std::shared_ptr<Dnn::Compute::Timeline> timeline = std::make_shared<Dnn::Compute::HostTimeline>();
    };

    static Dnn::Compute::Timeline& host() { return *Dnn::Compute::Detail::processWide<Host>().timeline; }

    Dnn::Compute::CudaPinnedMemoryResource resource_;
};

} // namespace Mila::Python
