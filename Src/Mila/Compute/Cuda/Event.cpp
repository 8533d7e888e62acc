#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Cuda/Event.hpp>
#include <Mila/Compute/Cuda/KnownStreams.hpp>

namespace Mila::Dnn::Compute {

using namespace Detail;

namespace {

/// The timeline that work goes to on that stream. Null in a capture, and where the stream is not certain. Needs the
/// stream's context current.
std::shared_ptr<Timeline> timelineOf(const StreamRef& stream) {
    if (stream.eitherDefault() || (stream.get() != CU_STREAM_LEGACY && capturing(stream.get()))) {
        return nullptr;
    }
    if (stream.link() == nullptr || stream.get() == CU_STREAM_LEGACY) {
        return processWide<KnownStreams>().find(stream.get());
    }
    return stream.timeline()->shared_from_this();
}

} // namespace

void Detail::waitForEvent(const StreamRef& stream, const Context& context, const Event& event) {
    CUstream queue = queueOf(stream);
    const ContextScope scope(context.forStream(queue));
    const auto lock = event.meaning_ ? std::unique_lock(event.meaning_->mutex) : std::unique_lock<std::mutex>();
    check(scope->StreamWaitEvent(queue, event.handle_, 0), "cuStreamWaitEvent");
    if (lock && event.meaning_->mark && !event.meaning_->handleIsOut) {
        if (const auto waiting = timelineOf(stream)) {
            waiting->noteWait(*event.meaning_->mark);
        }
    }
}

void Detail::recordFence(CUstream stream) {
    if (!capturing(stream)) {
        const auto timeline = processWide<KnownStreams>().find(stream);
        const StreamTimeline::Visit visit(timeline.get());
        timeline->fence();
    }
}

Event::Event(int device, bool timed) : context_(&Context::primary(device)) {
    check(ContextScope(*context_)->EventCreate(&handle_, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING),
          "cuEventCreate");
}

Event::~Event() {
    if (handle_ != nullptr) {
        context_->dispose([handle = handle_] { return driver().EventDestroy(handle); });
    }
}

void Event::record(const StreamRef& stream) {
    if (!stream.usable()) {
        throw std::invalid_argument("an event needs a stream that exists");
    }
    const Context& context = living(context_, handle_);
    CUstream queue = queueOf(stream);
    const ContextScope scope(context.forStream(queue));
    const auto timeline = !meaning_->handleIsOut ? timelineOf(stream) : nullptr;
    const std::scoped_lock lock(meaning_->mutex);
    ++meaning_->records;
    meaning_->mark = timeline ? std::optional(timeline->mark()) : std::nullopt;
    if (const CUresult result = scope->EventRecord(handle_, queue); result != CUDA_SUCCESS) {
        meaning_->mark.reset();
        fail(result, "cuEventRecord");
    }
}

// A record that comes meanwhile may be the one that the call sees.
template <class Call> bool Event::learnFrom(const Call& call) const {
    const ContextScope scope(living(context_, handle_));
    std::unique_lock lock(meaning_->mutex);
    const std::uint64_t records = meaning_->records;
    lock.unlock();
    if (!call(scope)) {
        return false;
    }
    lock.lock();
    if (const auto& mark = meaning_->mark; mark && records == meaning_->records && !meaning_->handleIsOut) {
        if (const auto timeline = mark->timeline.lock()) {
            timeline->noteEnded(mark->ticket);
        }
    }
    return true;
}

bool Event::ready() const {
    return learnFrom([this](const ContextScope& scope) {
        const CUresult result = scope->EventQuery(handle_);
        check(result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result, "cuEventQuery");
        return result == CUDA_SUCCESS;
    });
}

void Event::synchronize() const {
    learnFrom([this](const ContextScope& scope) {
        return check(scope->EventSynchronize(handle_), "cuEventSynchronize"), true;
    });
}

float Event::millisecondsSince(const Event& start) const {
    float milliseconds = 0;
    living(start.context_, start.handle_);
    check(ContextScope(living(context_, handle_))->EventElapsedTime(&milliseconds, start.handle_, handle_),
          "cuEventElapsedTime");
    return milliseconds;
}

} // namespace Mila::Dnn::Compute
