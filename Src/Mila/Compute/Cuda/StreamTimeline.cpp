#include <Mila/Compute/Cuda/StreamTimeline.hpp>
#include <Mila/Compute/Platform/Compiler.hpp>

namespace Mila::Dnn::Compute::Detail {
namespace {

/// What all streams have learnt.
struct Lessons {
    static constexpr const char* processName = "StreamLessons";

    // An event takes longer than a pair, so a stream that nobody polls stops recording them. Each time that this
    // strands memory, all streams go on for longer.
    static constexpr int leastCalls = 512;
    static constexpr int mostCalls = leastCalls << 16;
    static constexpr int factor = 16;

    std::atomic<int> fencedCalls{leastCalls};
    std::atomic<bool> capturesRace{false}; ///< A capture has begun during a poll.
};

} // namespace

StreamTimeline::Visit::Visit(StreamTimeline* timeline) noexcept : timeline_(timeline) {
    if (timeline_ != nullptr) {
        const std::scoped_lock lock(timeline_->mutex_);
        timeline_->visitor_ = thisThread();
    }
}

StreamTimeline::Visit::~Visit() {
    if (timeline_ != nullptr) {
        const std::scoped_lock lock(timeline_->mutex_);
        timeline_->visitor_ = timeline_->visitor_ != thisThread() ? timeline_->visitor_ : nullptr;
    }
}

StreamTimeline::StreamTimeline(const Context& context, CUstream handle, CUcontext green)
    : handle_(handle), green_(green), keepers_(handle == CU_STREAM_LEGACY && green == nullptr ? 1 : 0),
      fences_(context) {
    fencesWanted_ = keepers_ == 0 ? processWide<Lessons>().fencedCalls.load() : 0;
}

void StreamTimeline::relax() noexcept { processWide<Lessons>().fencedCalls = Lessons::leastCalls; }

void StreamTimeline::keep() noexcept {
    const std::scoped_lock lock(mutex_);
    ++keepers_;
    fencesWanted_ = 0;
    reopen();
}

void StreamTimeline::letGo(bool destroying) noexcept {
    const std::scoped_lock lock(mutex_);
    if (keepers_ > 1) {
        --keepers_;
        return;
    }
    destroyed_ = destroying;
    try {
        if (weak_from_this().use_count() > 1 && context().alive()) { // Or nobody could ever ask for the fence.
            record(destroying ? lastTicket : cut());
        }
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): all work stands in.
    }
    keepers_ = 0;
    fencesWanted_ = processWide<Lessons>().fencedCalls.load();
    close();
}

void StreamTimeline::closeUnlessKept() noexcept {
    if (keepers_ == 0) {
        close();
    }
}

bool StreamTimeline::noteUser() noexcept {
    const void* const thread = thisThread();
    return lastUser_.load(std::memory_order_relaxed) != thread && lastUser_.exchange(thread) != thread;
}

bool StreamTimeline::ifCapturing(const std::function<void(CUstream)>& action) {
    if (lastUser_ != thisThread()) {
        return false;
    }
    const std::scoped_lock lock(mutex_);
    if (keepers_ == 0 || !context().notReset()) {
        lastUser_ = nullptr;
        return false;
    }
    // Another thread may be the one that captures. If so, it must not end that while `action` runs, so any capture
    // that ends by itself within a moment is left alone.
    const auto now = std::chrono::steady_clock::now;
    if (!capturing(handle_)) {
        return true;
    }
    captured_ = true;
    for (const auto until = now() + std::chrono::milliseconds(2); now() < until;) {
        if (!capturing(handle_)) {
            lastUser_ = nullptr;
            return false;
        }
    }
    action(handle_);
    return true;
}

bool StreamTimeline::mayTouch() const noexcept {
    const void* const thread = thisThread();
    if (keepers_ == 0 || visitor_ == thread) {
        return visitor_ == thread;
    }
    return handle_ == CU_STREAM_LEGACY || lastUser_ == thread || !(captured_ || processWide<Lessons>().capturesRace);
}

StreamTimeline::Recorded StreamTimeline::record(Ticket upTo) {
    const ContextScope scope(context());
    CUstream stream = handle_;
    if (handle_ == CU_STREAM_LEGACY && green_ == nullptr) {
        if (follower_ == nullptr) {
            check(scope->StreamCreateWithPriority(&follower_, CU_STREAM_DEFAULT, 0), "cuStreamCreate");
        }
        stream = follower_;
    } else if (capturing(stream)) {
        captured_ = true;
        return Recorded::cannot;
    }
    bool raced = false;
    const CUresult result = fences_.record(upTo, [&](CUevent event) {
        const CUresult recorded =
            green_ != nullptr ? ContextScope(green_)->EventRecord(event, stream) : scope->EventRecord(event, stream);
        CUstreamCaptureStatus status{};
        raced = !isDefaultStream(handle_) && scope->StreamIsCapturing(stream, &status) == CUDA_SUCCESS &&
                status != CU_STREAM_CAPTURE_STATUS_NONE;
        return raced ? CUDA_ERROR_CAPTURED_EVENT : recorded; // Asking about such an event would end the capture.
    });
    if (raced) {
        processWide<Lessons>().capturesRace = captured_ = true;
        lastUser_ = nullptr;
        return Recorded::cannot;
    }
    check(result, "cuEventRecord");
    missed_ = false;
    return Recorded::yes;
}

StreamTimeline::Recorded StreamTimeline::recordUnlessHeldUp() {
    const AllWork::Pause pause;
    return pause ? record(cut()) : Recorded::notNow;
}

// A program that launches work between its frees hardly notices an event for each. Only a long run of frees with no
// time for a launch between them goes without.
bool StreamTimeline::pauseEarnsFence() noexcept {
    constexpr std::uint64_t ticksForEach = 3000; // Less than any launch takes, and several times an event.
    constexpr std::uint64_t mostSaved = 128;
    const std::uint64_t now = System::ticks();
    const std::uint64_t pause = now - lastFreeAt_.load(std::memory_order_relaxed);
    const std::uint64_t earned = std::min(earned_.load(std::memory_order_relaxed) + pause / ticksForEach, mostSaved);
    lastFreeAt_.store(now, std::memory_order_relaxed);
    earned_.store(earned != 0 ? earned - 1 : 0, std::memory_order_relaxed);
    return earned != 0;
}

void StreamTimeline::afterCall(bool raw, bool freed) noexcept {
    if (wantsFences()) {
        --fencesWanted_;
    } else if (!raw || !freed || keepers_ != 0 || !pauseEarnsFence()) {
        return;
    }
    try {
        if (freed || missed_) {
            const std::scoped_lock lock(mutex_);
            if (raw || keepers_ != 0) {
                recordUnlessHeldUp();
            }
            lastFreeAt_.store(System::ticks(), std::memory_order_relaxed);
        }
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): all work stands in.
    }
}

void StreamTimeline::miss() noexcept {
    auto& calls = processWide<Lessons>().fencedCalls;
    if (!missed_.exchange(true) && !wantsFences() && keepers_ == 0) {
        calls = std::min(calls * Lessons::factor, Lessons::mostCalls);
    }
    standIns_.add(destroyed_ ? lastTicket : cut());
}

Timeline::Progress StreamTimeline::progressTo(Ticket ticket, bool urgent) {
    const ContextScope scope(context());
    const bool touchable = mayTouch();
    Recorded recorded = Recorded::cannot;
    advance(standIns_.served());
    if (touchable && !reached(ticket) && ticket > fences_.recorded()) {
        recorded = urgent ? record(cut()) : recordUnlessHeldUp();
    }
    advance(fences_.poll());
    const bool fenced = reached(ticket) || ticket <= fences_.recorded() || recorded != Recorded::cannot;
    if (!fenced) {
        miss();
    }
    if (!touchable || keepers_ == 0) {
        fencesWanted_ = processWide<Lessons>().fencedCalls.load();
    }
    return reached(ticket) ? Progress::reached : fenced ? Progress::pending : Progress::unfenced;
}

Timeline::Progress StreamTimeline::query(Ticket ticket) {
    if (!context().alive()) {
        advance();
        close();
        return Progress::reached;
    }
    const std::scoped_lock lock(mutex_);
    return progressTo(ticket, false);
}

bool StreamTimeline::mayBe(CUstream handle) {
    const std::scoped_lock lock(mutex_);
    return handle_ == handle && !destroyed_;
}

void StreamTimeline::withEvent(Ticket ticket, const std::function<void(CUevent)>& action) {
    if (!context().alive()) {
        return;
    }
    {
        const std::scoped_lock lock(mutex_);
        if (progressTo(ticket, true) == Progress::reached) {
            return;
        }
        if (const auto* fence = fences_.serving(ticket)) {
            return action(fence->event);
        }
    }
    AllWork::instance().finish();
    noteEnded(ticket);
}

bool StreamTimeline::waitFor(const Fence& fence) {
    auto* other = dynamic_cast<StreamTimeline*>(fence.timeline.get());
    if (other == nullptr || other == this || fence.passed()) {
        return fence.reached();
    }
    const std::scoped_lock lock(mutex_, other->mutex_);
    if (other->progressTo(fence.ticket, true) == Progress::reached) {
        return true;
    }
    const ContextScope scope(green_ != nullptr ? green_ : context().handle);
    const auto* awaited = other->fences_.serving(fence.ticket);
    if (awaited == nullptr || !mayTouch() || capturing(handle_)) {
        return false;
    }
    check(scope->StreamWaitEvent(handle_, awaited->event, 0), "cuStreamWaitEvent");
    noteWait(other->markOf(awaited->ticket));
    return true;
}

void StreamTimeline::finishBy(const std::function<void()>& wait) {
    const Ticket ticket = cut();
    wait();
    noteEnded(ticket);
}

} // namespace Mila::Dnn::Compute::Detail
