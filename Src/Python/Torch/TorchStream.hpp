#pragma once

#include "Names.hpp"

namespace Mila::Python {

/// A stream as PyTorch names it. Its own are never destroyed, so they are adopted. Others' stay raw.
class TorchStream {
public:
    explicit TorchStream(c10::cuda::CUDAStream stream);
    explicit TorchStream(cudaStream_t handle = nullptr) noexcept : handle_(handle) {}

    /// Returns `action(const StreamRef&)`.
    template <class Action> decltype(auto) use(const Action& action) const {
        return adopted_ != nullptr ? action(*adopted_) : action(StreamRef(handle_));
    }

    [[nodiscard]] cudaStream_t handle() const noexcept { return handle_; }
    [[nodiscard]] bool lasts() const noexcept { return adopted_ != nullptr; }
    [[nodiscard]] bool capturing() const;

    bool operator==(const TorchStream& other) const noexcept { return handle_ == other.handle_; }

private:
    cudaStream_t handle_ = nullptr;
    const StreamRef* adopted_ = nullptr;
};

} // namespace Mila::Python
