#include <Mila/Compute/Cuda/Captures.hpp>
#include <Mila/Compute/Cuda/KnownStreams.hpp>
#include <Mila/Compute/Cuda/Stream.hpp>

#include <Mila/Compute/Platform/PerThread.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>

namespace Mila::Dnn::Compute {

using namespace Detail;

namespace {

CUstream createStream(int device, int priority) {
    CUstream handle = nullptr;
    check(ContextScope(Context::primary(device))->StreamCreateWithPriority(&handle, CU_STREAM_NON_BLOCKING, priority),
          "cuStreamCreate");
    return handle;
}

/// This thread's event for ordering: making one takes a lock of the driver's that all threads share.
/// Null in a capture, which the event would outlive.
Event* keptEvent(const Context& context, CUstream stream) {
    auto* events = perThread<std::map<const Context*, Event>>();
    const ContextScope scope(context.forStream(stream));
    return events == nullptr || capturing(stream) ? nullptr
                                                  : &events->try_emplace(&context, context.device).first->second;
}

} // namespace

void Detail::synchronize(const StreamRef& stream, int device) {
    if (!stream.usable()) {
        driver();
        if (processWide<Captures>().namedByThisThread() || Captures::failOwn()) {
            throw std::logic_error(
                "this call would have to wait for all streams, which an open capture forbids: pass a stream, and a buffer made on a Stream");
        }
        return AllWork::instance().finish();
    }
    CUstream queue = queueOf(stream);
    const Context& context =
        stream.link() != nullptr ? living(&stream.link()->context(), queue) : Context::primary(device);
    CUcontext own = context.forStream(queue);
    const auto wait = [own, queue] { check(ContextScope(own)->StreamSynchronize(queue), "cuStreamSynchronize"); };
    if (stream.link() != nullptr && own == context.handle) {
        static_cast<StreamTimeline*>(stream.timeline())->finishBy(wait);
    } else {
        wait();
    }
}

void Detail::awaitAllWork() noexcept {
    try {
        AllWork::instance().finish();
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch)
        // A faulted device runs nothing more, and its next call says so.
    }
}

void Detail::orderStreams(const StreamRef& first, const StreamRef& second, int device) {
    const auto contextOf = [device](const StreamRef& stream) -> const Context& {
        return stream.link() != nullptr        ? stream.link()->context()
               : isDefaultStream(stream.get()) ? Context::primary(device)
                                               : Context::of(stream.get());
    };
    const Context& from = contextOf(first);
    const Context& to = contextOf(second);
    if (queueOf(first) == queueOf(second) && &from == &to) {
        return;
    }
    std::optional<Event> fresh;
    Event* kept = keptEvent(from, queueOf(first));
    Event& queued = kept != nullptr ? *kept : fresh.emplace(from.device);
    queued.record(first);
    waitForEvent(second, to, queued);
}

int Detail::deviceOfStream(const StreamRef& stream) {
    return stream.link() != nullptr ? stream.link()->context().device : currentDevice();
}

Stream::Stream(int device, int priority) : Stream({}, Context::primary(device), true) {
    ref_ = createStream(device, priority);
    link();
}

Stream Stream::adopt(const StreamRef& handle, int device) {
    if (!handle.usable()) {
        throw std::invalid_argument("only a stream that exists can be adopted");
    }
    Stream adopted(handle.link() != nullptr ? handle.get() : handle,
                   isDefaultStream(handle.get()) ? Context::primary(device) : Context::of(handle.get()), false);
    if (handle.get() != CU_STREAM_PER_THREAD && !handle.eitherDefault()) { // Another stream in each thread stays raw.
        adopted.link();
    }
    return adopted;
}

void Stream::link() {
    auto timeline = processWide<KnownStreams>().forKeeping(get(), *context_);
    StreamTimeline& kept = *timeline;
    ref_.link_ = std::make_shared<StreamLink>(get(), *context_, std::move(timeline));
    kept.keep();
    if (get() != CU_STREAM_LEGACY) {
        Captures::noteUser(kept);
    }
}

Stream::~Stream() {
    if (StreamLink* link = ref_.link()) {
        if (link->close(); !forked()) {
            // A reference to the stream may still free a block on it, so each counts as an owner of the timeline.
            const auto owner = ref_.link_.use_count() > 1 ? link->timeline().shared_from_this() : nullptr;
            static_cast<StreamTimeline&>(link->timeline()).letGo(owned_);
        }
    }
    if (owned_ && get() != nullptr) {
        context_->dispose([handle = get()] { return driver().StreamDestroy(handle); });
    }
}

int Stream::device() const noexcept { return context_->device; }

void Stream::wait(const Event& event) const { waitForEvent(ref_, living(context_, get()), event); }

} // namespace Mila::Dnn::Compute
