#pragma once

#include <Mila/Compute/Cuda/Stream.hpp>

#include <functional>

struct CUgraphExec_st;

namespace Mila::Dnn::Compute {

/// Owns a captured step, ready to launch. It may be destroyed while its launches run.
class CudaGraph {
public:
    CudaGraph() = default;

    /// Captures the work that `step` queues on the stream. Other threads may go on using CUDA meanwhile.
    /// If `step` throws, the capture ends, its memory goes back, and the stream is usable as before.
    /// Throws `std::logic_error` for no stream or one that is capturing already, and else `CudaError`.
    CudaGraph(const StreamRef& stream, const std::function<void()>& step);

    /// Queues the step. Throws `std::logic_error` if there is none, or no stream.
    void launch(const StreamRef& stream) const;

    /// The `cudaGraphExec_t`; null if there is none.
    [[nodiscard]] CUgraphExec_st* get() const noexcept { return executable_.get(); }
    explicit operator bool() const noexcept { return get() != nullptr; }

private:
    struct Destroy {
        void operator()(CUgraphExec_st* executable) const noexcept;
        const Detail::Context* context;
    };

    std::unique_ptr<CUgraphExec_st, Destroy> executable_{nullptr, {nullptr}};
};

} // namespace Mila::Dnn::Compute
