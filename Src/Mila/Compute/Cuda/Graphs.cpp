#include <Mila/Compute/Cuda/AllWork.hpp>
#include <Mila/Compute/Cuda/Graphs.hpp>
#include <Mila/Compute/Cuda/Stream.hpp>

#include <algorithm>
#include <optional>

namespace Mila::Dnn::Compute::Detail {

class GraphTimeline final : public Timeline {
public:
    /// No more launches can come, but some may be queued on any stream.
    void finish() noexcept {
        lastLaunch_ = AllWork::instance().now();
        close();
    }

    [[nodiscard]] bool replays() const noexcept override { return true; }

private:
    Progress query(Ticket /*ticket*/) override {
        const Progress progress = closed() ? AllWork::instance().poll(lastLaunch_) : Progress::blocked;
        if (progress == Progress::reached) {
            advance();
        }
        return progress;
    }

    Ticket lastLaunch_ = 0;
};

namespace {

struct CaptureInfo {
    explicit CaptureInfo(CUstream stream)
        : result(driver().StreamGetCaptureInfo(stream, &status, &id, &graph, nullptr, nullptr, nullptr)) {}

    [[nodiscard]] bool active() const noexcept {
        return result == CUDA_SUCCESS && status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
    }

    CUstreamCaptureStatus status{};
    cuuint64_t id = 0;
    CUgraph graph = nullptr;
    CUresult result;
};

} // namespace

/// The timelines of one graph, or of several that share memory. CUDA may destroy it on a thread of its own,
/// where no CUDA call is allowed.
struct Graphs::Memory {
    Memory() = default;
    Memory(const Memory&) = delete;
    Memory& operator=(const Memory&) = delete;

    ~Memory() {
        for (const auto& [stream, timeline] : streams) {
            timeline->finish();
        }
    }

    std::map<StreamKey, std::shared_ptr<GraphTimeline>> streams;
};

std::shared_ptr<Timeline> Graphs::timelineOf(CUstream stream) {
    const CaptureInfo capture(stream);
    check(capture.result, "cuStreamGetCaptureInfo");
    if (!capture.active()) {
        return nullptr;
    }
    const std::scoped_lock lock(mutex_);
    const auto loan = std::ranges::find_if(loans_, [stream](const Loan& known) { return known.belongs(stream); });
    auto anchored = loan == loans_.end() ? captures_[capture.id].lock() : nullptr;
    if (loan == loans_.end() && !anchored) {
        std::erase_if(captures_, [](const auto& entry) { return entry.second.expired(); });
        captures_[capture.id] = anchored = anchor(capture.graph, std::make_shared<Memory>());
    }
    auto& timeline = (anchored ? anchored->memory : loan->memory)->streams[keyOf(stream)];
    return timeline = timeline ? timeline : std::make_shared<GraphTimeline>();
}

std::shared_ptr<Graphs::Anchor> Graphs::anchor(CUgraph graph, std::shared_ptr<Memory> memory) {
    using Owner = std::shared_ptr<Anchor>;
    const RelaxedCapture relaxed;
    const Owner made = std::make_shared<Anchor>(Anchor{std::move(memory)});
    auto owner = std::make_unique<Owner>(made);
    const auto destroy = [](void* pointer) { delete static_cast<Owner*>(pointer); };
    check(driver().UserObjectCreate(&made->object, owner.get(), destroy, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
          "cuUserObjectCreate");
    static_cast<void>(owner.release()); // NOLINT(bugprone-unused-return-value): the object has it.
    if (const CUresult result = driver().GraphRetainUserObject(graph, made->object, 1, CU_GRAPH_USER_OBJECT_MOVE);
        result != CUDA_SUCCESS) {
        made->memory.reset();
        dispose([object = made->object] { return driver().UserObjectRelease(object, 1); });
        fail(result, "cuGraphRetainUserObject");
    }
    return made;
}

std::shared_ptr<void> Graphs::lend(std::shared_ptr<void>& memory, std::function<bool(CUstream)> belongs) {
    memory = memory ? memory : std::make_shared<Memory>();
    const std::scoped_lock lock(mutex_);
    const auto loan = loans_.insert(loans_.end(), {std::static_pointer_cast<Memory>(memory), std::move(belongs)});
    return {nullptr, [this, loan](void* /*nothing*/) {
                const std::scoped_lock relock(mutex_);
                loans_.erase(loan);
            }};
}

void Graphs::endCapture(CUstream stream, const std::function<CUgraph()>& end) {
    std::weak_ptr<Anchor> anchored;
    if (!forked()) { // Where a lost thread may hold the mutexes.
        const std::scoped_lock lock(mutex_);
        if (const auto capture = captures_.empty() ? std::nullopt : std::optional(CaptureInfo(stream));
            capture && capture->active() && captures_.contains(capture->id)) {
            anchored = captures_[capture->id];
        }
    }
    if (CUgraph graph = end(); graph != nullptr && !anchored.expired()) {
        const std::scoped_lock lock(handlesMutex_);
        anchors_[graph] = anchored;
    }
}

// Takes the user object off the graph, and holds its memory instead.
bool Graphs::lift(CUgraph graph) noexcept {
    const auto entry = anchors_.extract(graph);
    const auto anchored = entry ? entry.mapped().lock() : nullptr;
    try {
        if (!anchored || !held_.try_emplace(graph, Hold{anchored->memory, &Context::primary(currentDevice())}).second) {
            return false;
        }
    } catch (const std::exception&) { // The user object still keeps it safe.
        return false;
    }
    return driver().GraphReleaseUserObject(graph, anchored->object, 1) == CUDA_SUCCESS;
}

void Graphs::buildExecutable(CUgraph graph, const std::function<CUgraphExec()>& build) {
    if (forked()) {
        build();
        return;
    }
    std::unique_lock lock(handlesMutex_);
    const bool lifted = lift(graph);
    if (!lifted) { // The executable gets whatever user objects the graph has.
        lock.unlock();
    }
    CUgraphExec executable = build();
    if (!lifted) {
        lock.lock();
    }
    held_.erase(executable);
    if (executable != nullptr && held_.contains(graph)) {
        held_.emplace(executable, held_.at(graph));
    }
    try {
        if (lifted) {
            anchors_[graph] = anchor(graph, held_.at(graph).memory);
            held_.erase(graph);
        }
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): it stays held until the graph is destroyed.
    }
}

void Graphs::afterReset() noexcept {
    const std::scoped_lock lock(handlesMutex_);
    std::erase_if(held_, [](const auto& entry) { return !entry.second.context->alive(); });
}

void Graphs::forget(const void* handle) noexcept {
    if (forked()) {
        return;
    }
    const std::scoped_lock lock(handlesMutex_);
    anchors_.erase(handle);
    held_.erase(handle);
}

} // namespace Mila::Dnn::Compute::Detail
