#include <Mila/Compute/Cuda/GraphTimeline.hpp>

#include <algorithm>
#include <deque>
#include <unordered_set>

namespace Mila::Dnn::Compute::Detail {
namespace {

std::vector<CUgraphNode> dependenciesOf(CUgraphNode node) {
    std::size_t count = 0;
    check(driver().GraphNodeGetDependencies(node, nullptr, nullptr, &count), "cuGraphNodeGetDependencies");
    std::vector<CUgraphNode> nodes(count);
    if (std::vector<CUgraphEdgeData> edges(count); count != 0) {
        check(driver().GraphNodeGetDependencies(node, nodes.data(), edges.data(), &count),
              "cuGraphNodeGetDependencies");
    }
    return nodes;
}

void dropThoseIn(std::vector<CUgraphNode>& nodes, std::span<const CUgraphNode> dropped) {
    std::erase_if(nodes, [dropped](CUgraphNode node) { return std::ranges::find(dropped, node) != dropped.end(); });
}

/// Drops the nodes that any of `ends` follows. It looks back no further than it must.
void dropAncestors(std::vector<CUgraphNode>& nodes, std::span<const CUgraphNode> ends) {
    std::unordered_set<CUgraphNode> seen;
    for (std::deque open(ends.begin(), ends.end()); !open.empty() && !nodes.empty(); open.pop_front()) {
        const auto earlier = dependenciesOf(open.front());
        dropThoseIn(nodes, earlier);
        std::ranges::copy_if(earlier, std::back_inserter(open),
                             [&](CUgraphNode node) { return seen.insert(node).second; });
    }
}

void follow(CUstream stream, std::vector<CUgraphNode>& nodes) {
    if (!nodes.empty()) {
        check(driver().StreamUpdateCaptureDependencies(stream, nodes.data(), nullptr, nodes.size(),
                                                       CU_STREAM_ADD_CAPTURE_DEPENDENCIES),
              "cuStreamUpdateCaptureDependencies");
    }
}

} // namespace

CaptureInfo::CaptureInfo(CUstream captured) : stream(captured) {
    const CUgraphNode* nodes = nullptr;
    const CUgraphEdgeData* edges = nullptr; // The call fails if there are any, unless they are asked for.
    std::size_t count = 0;
    check(driver().StreamGetCaptureInfo(stream, &status, &id, &graph, &nodes, &edges, &count),
          "cuStreamGetCaptureInfo");
    ends = {nodes, status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? count : 0};
}

void GraphTimeline::noteCall(const CaptureInfo& capture) {
    const std::scoped_lock lock(mutex_);
    std::vector<CUgraphNode> missing;
    if (capture.id == capture_ && !std::ranges::equal(ends_, capture.ends)) {
        dropThoseIn(missing = ends_, capture.ends);
        dropAncestors(missing, capture.ends);
    }
    ends_.reserve(capture.ends.size() + missing.size());
    ends_.assign(capture.ends.begin(), capture.ends.end());
    ends_.insert(ends_.end(), missing.begin(), missing.end());
    capture_ = capture.id;
    follow(capture.stream, missing);
}

void GraphTimeline::precede(const CaptureInfo& branch) {
    const std::scoped_lock lock(mutex_);
    if (branch.status == CU_STREAM_CAPTURE_STATUS_ACTIVE && branch.id == capture_) {
        auto missing = ends_;
        dropThoseIn(missing, branch.ends);
        follow(branch.stream, missing);
    }
}

void GraphTimeline::end(bool launchesMayRun) noexcept {
    if (launchesMayRun) {
        lastLaunch_ = AllWork::instance().now();
    } else {
        noteEnded(lastTicket);
    }
    close();
}

Timeline::Progress GraphTimeline::query(Ticket /*ticket*/) {
    const Progress progress = closed() ? AllWork::instance().poll(lastLaunch_) : Progress::blocked;
    if (progress == Progress::reached) {
        advance();
    }
    return progress;
}

} // namespace Mila::Dnn::Compute::Detail
