#include <Mila/Compute/Cuda/Captures.hpp>
#include <Mila/Compute/Platform/PerThread.hpp>

namespace Mila::Dnn::Compute::Detail {
namespace {

using UsedStreams = std::vector<std::weak_ptr<StreamTimeline>>;

} // namespace

std::shared_ptr<Timeline> Captures::enter(CUstream stream, StreamTimeline* own, bool guessed) {
    if (own != nullptr) {
        own->noteCapture();
    }
    const CaptureInfo capture(stream);
    if (capture.status == CU_STREAM_CAPTURE_STATUS_ACTIVE) {
        const auto timeline = processWide<Graphs>().memoryOf(capture)->timelineOf(
            stream, own != nullptr && !own->nameless ? own : nullptr);
        timeline->noteCall(capture);
        witness(capture, timeline, guessed);
        return timeline;
    }
    const std::scoped_lock lock(mutex_);
    dismissWitnesses();
    const auto known = std::ranges::find_if(open_, [stream](const Witness& each) {
        return each.named == stream && each.thread == std::this_thread::get_id();
    });
    return known != open_.end() ? known->timeline.lock() : nullptr;
}

void Captures::witness(const CaptureInfo& capture, const std::shared_ptr<Timeline>& timeline, bool guessed) {
    const auto thread = std::this_thread::get_id();
    std::unique_lock lock(mutex_);
    const auto same = [&](const Witness& each) { return each.capture == capture.id && each.thread == thread; };
    if (const auto known = std::ranges::find_if(open_, same); known != open_.end()) {
        known->guessed = known->guessed && guessed;
        return;
    }
    lock.unlock();
    const Context& context = Context::of(capture.stream);

    std::list<Witness> taken;
    lock.lock();
    dismissWitnesses();
    if (const auto idle =
            std::ranges::find(idle_, &context, [](const Witness& each) { return &each.stream.context(); });
        idle != idle_.end()) {
        taken.splice(taken.end(), idle_, idle);
    }
    lock.unlock();
    Witness& joining = taken.empty() ? taken.emplace_back(context) : taken.front();
    const ContextScope scope(context);
    check(scope->EventRecord(joining.joined.get(), capture.stream), "cuEventRecord");
    check(scope->StreamWaitEvent(joining.stream.get(), joining.joined.get(), 0), "cuStreamWaitEvent");
    joining.thread = thread;
    joining.guessed = guessed;
    joining.capture = capture.id;
    joining.named = capture.stream;
    joining.timeline = timeline;
    lock.lock();
    open_.splice(open_.end(), taken);
    anyOpen_ = true;
}

void Captures::dismissWitnesses() {
    const auto wasReset = [](const Witness& each) { return !each.stream.context().notReset(); };
    open_.remove_if(wasReset);
    idle_.remove_if(wasReset);
    for (auto next = open_.begin(); next != open_.end();) {
        if (const auto each = next++; !capturing(each->stream.get())) {
            idle_.splice(idle_.end(), open_, each);
        }
    }
    anyOpen_ = !open_.empty();
}

void Captures::noteUser(StreamTimeline& timeline) noexcept {
    auto* used = timeline.noteUser() ? perThread<UsedStreams>() : nullptr;
    if (used == nullptr) {
        return;
    }
    try {
        if (used->size() == used->capacity()) {
            std::erase_if(*used, [](const auto& known) { return known.expired(); });
        }
        const auto self = std::static_pointer_cast<StreamTimeline>(timeline.shared_from_this());
        if (std::ranges::none_of(
                *used, [&](const auto& known) { return !known.owner_before(self) && !self.owner_before(known); })) {
            used->push_back(self);
        }
    } catch (const std::bad_alloc&) { // NOLINT(bugprone-empty-catch): `failOwn` covers a stream that is not listed.
    }
}

std::vector<std::shared_ptr<Timeline>> Captures::ofThisThread() {
    std::vector<std::shared_ptr<Timeline>> graphs;
    if (anyOpen_) {
        const std::scoped_lock lock(mutex_);
        dismissWitnesses();
        for (const Witness& each : open_) {
            if (auto timeline = each.thread == std::this_thread::get_id() ? each.timeline.lock() : nullptr) {
                graphs.push_back(std::move(timeline));
            }
        }
    }
    auto* used = graphs.empty() ? perThread<UsedStreams>() : nullptr;
    for (std::size_t index = used != nullptr ? used->size() : 0; index-- > 0;) {
        const auto stream = (*used)[index].lock();
        const auto enterIt = [&](CUstream handle) {
            if (auto timeline = enter(handle, stream.get(), true)) {
                graphs.push_back(std::move(timeline));
            }
        };
        if (!stream || !stream->ifCapturing(std::cref(enterIt))) {
            (*used)[index].swap(used->back());
            used->pop_back();
        }
    }
    return graphs;
}

bool Captures::namedByThisThread() {
    if (!anyOpen_) {
        return false;
    }
    const std::scoped_lock lock(mutex_);
    dismissWitnesses();
    return std::ranges::any_of(
        open_, [](const Witness& each) { return each.thread == std::this_thread::get_id() && !each.guessed; });
}

bool Captures::failOwn() noexcept {
    const Driver& cu = driver();
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    cu.ThreadExchangeStreamCaptureMode(&mode);
    const bool failed = mode != CU_STREAM_CAPTURE_MODE_RELAXED && Context::current() != nullptr &&
                        cu.MemFree(0) == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    cu.ThreadExchangeStreamCaptureMode(&mode);
    return failed;
}

void Captures::fail(CUstream stream) noexcept {
    unsigned long long id = 0;
    if (stream != CU_STREAM_LEGACY) {
        driver().StreamGetId(stream, &id); // Which a capture forbids.
    }
}

} // namespace Mila::Dnn::Compute::Detail
