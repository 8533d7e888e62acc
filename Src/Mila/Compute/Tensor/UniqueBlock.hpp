#pragma once

#include <Mila/Compute/Tensor/TensorBuffer.hpp>

namespace Mila::Dnn::Compute {

/// Owns a raw block, and frees it after the work on the stream that it was made on. A block of no bytes is null.
template <class R> class UniqueBlock {
public:
    UniqueBlock() = default;

    explicit UniqueBlock(std::size_t bytes, const ResourceRef<R>& resource = {}, const StreamRef& stream = {},
                         std::size_t alignment = 1)
        : allocation_(resource, stream, bytes, alignment), bytes_(bytes) {}

    [[nodiscard]] void* get() const noexcept { return allocation_.get(); }
    [[nodiscard]] void* data() const noexcept { return get(); }
    [[nodiscard]] std::size_t bytes() const noexcept { return get() != nullptr ? bytes_ : 0; }
    explicit operator bool() const noexcept { return get() != nullptr; }

    /// Frees it now.
    void reset() noexcept { allocation_ = {}; }

    /// Marks the block as used by your own kernels on another stream.
    void recordUse(const StreamRef& stream) const { allocation_.recordUse(stream); }

private:
    Detail::Allocation<R> allocation_;
    std::size_t bytes_ = 0;
};

template <IsResourceHandle R, class... Rest> UniqueBlock(std::size_t, const R&, const Rest&...) -> UniqueBlock<R>;

} // namespace Mila::Dnn::Compute
