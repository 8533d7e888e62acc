#pragma once

#include <Mila/Compute/Cuda/AllWork.hpp>

#include <span>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// A stream's place in its capture. It holds until the next call on that stream.
struct CaptureInfo {
    explicit CaptureInfo(CUstream captured);

    CUstream stream;
    CUstreamCaptureStatus status{};
    cuuint64_t id = 0;
    CUgraph graph = nullptr;
    std::span<const CUgraphNode> ends; ///< The nodes that its next one will follow.
};

/// What one stream has put into a graph, or into several that share memory. Its work has ended when they and all their
/// copies and launches are gone.
class GraphTimeline final : public Timeline {
public:
    /// `earlier` holds what the stream had queued before.
    GraphTimeline(std::shared_ptr<Timeline> earlier, std::uint64_t partition, bool owned)
        : earlier_(std::move(earlier)), partition_(partition), owned_(owned) {}

    /// Notes how far the stream has come, and makes sure that it follows where it was at the last call. It may not, if
    /// its handle has passed to another stream or the program has set its dependencies.
    void noteCall(const CaptureInfo& capture);

    /// Makes another branch of the same capture follow all that was noted.
    void precede(const CaptureInfo& branch);

    /// No more launches can come. Those that CUDA has not waited for may be queued on any stream.
    /// CUDA may call it on a thread of its own, where no CUDA call is allowed.
    void end(bool launchesMayRun) noexcept;

    [[nodiscard]] std::uint64_t partition() const noexcept override { return partition_; }
    [[nodiscard]] bool keepsLayout() const noexcept override { return owned_; }
    [[nodiscard]] Timeline* continues() const noexcept override { return earlier_.get(); }

private:
    Progress query(Ticket ticket) override;

    std::shared_ptr<Timeline> earlier_;
    std::uint64_t partition_;
    bool owned_;
    std::atomic<Ticket> lastLaunch_{0}; ///< Of all work.
    std::mutex mutex_; ///< Guards the rest.
    cuuint64_t capture_ = 0;
    std::vector<CUgraphNode> ends_;
};

} // namespace Mila::Dnn::Compute::Detail
