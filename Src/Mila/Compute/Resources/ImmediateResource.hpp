#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Resources/HostResource.hpp>
#include <Mila/Compute/Resources/UseRecorder.hpp>

namespace Mila::Dnn::Compute {

/// Memory that no stream's work touches after its call has returned. It has the stream-ordered calls, so that generic
/// code needs no branch, and they take effect at once.
class ImmediateResource : public HostResource {
public:
    [[nodiscard, MILA_COMPUTE_INLINE]] void* allocateAsync(std::size_t bytes, const StreamRef& /*stream*/,
                                                           std::size_t alignment = 1) const {
        return allocate(bytes, alignment);
    }

    [[MILA_COMPUTE_INLINE]] void deallocateAsync(void* pointer, std::size_t bytes, const StreamRef& /*stream*/,
                                                 std::size_t /*alignment*/ = 1) const noexcept {
        deallocate(pointer, bytes);
    }

    static void recordUse(const void* /*pointer*/, const StreamRef& /*stream*/) noexcept {}
    [[nodiscard]] static UseRecorder useRecorder() noexcept { return {}; }

    /// There is one such pool for all devices, so this is 0.
    [[nodiscard]] static int device() noexcept { return 0; }

protected:
    explicit ImmediateResource(Pool& pool) noexcept : HostResource(pool) {}
};

} // namespace Mila::Dnn::Compute
