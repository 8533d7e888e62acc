#include <Mila/Compute/Cuda/AllWork.hpp>
#include <Mila/Compute/Cuda/Stream.hpp>
#include <Mila/Compute/Cuda/StreamTimeline.hpp>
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
    const ContextScope scope(context);
    return events == nullptr || capturing(stream) ? nullptr
                                                  : &events->try_emplace(&context, context.device).first->second;
}

} // namespace

void Detail::synchronize(const StreamRef& stream, int device) {
    if (stream.usable()) {
        const auto* known = StreamTimeline::of(stream);
        const ContextScope scope(known != nullptr ? living(&known->context(), stream.get()) : Context::primary(device));
        check(scope->StreamSynchronize(stream.get()), "cuStreamSynchronize");
        return;
    }
    AllWork& all = AllWork::instance();
    processWide<Captures>().await(all, all.now());
}

void Detail::awaitAllWork() noexcept {
    try {
        synchronize({}, 0);
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch)
        // A faulted device runs nothing more, and its next call says so.
    }
}

void Detail::orderStreams(const StreamRef& first, const StreamRef& second, int device) {
    const auto deviceFor = [device](const StreamRef& stream) {
        return stream.timeline() != nullptr ? deviceOfStream(stream) : device;
    };
    const bool firstIsKnown = first.timeline() != nullptr || isDefaultStream(first.get());
    const int firstDevice = firstIsKnown ? deviceFor(first) : Context::of(first.get()).device;
    const int secondDevice = deviceFor(second);
    if (first.get() == second.get() && (firstDevice == secondDevice || !isDefaultStream(first.get()))) {
        return;
    }
    std::optional<Event> fresh;
    Event* kept = keptEvent(Context::primary(firstDevice), first.get());
    Event& queued = kept != nullptr ? *kept : fresh.emplace(firstDevice);
    queued.record(first);
    check(ContextScope(Context::primary(secondDevice))->StreamWaitEvent(second.get(), queued.get(), 0),
          "cuStreamWaitEvent");
}

int Detail::deviceOfStream(const StreamRef& stream) {
    return stream.timeline() != nullptr ? StreamTimeline::of(stream)->context().device : currentDevice();
}

Stream::Stream(int device, int priority) : Stream(createStream(device, priority), Context::primary(device)) {
    owned_ = true;
}

Stream::Stream(CUstream_st* handle, const Context& context) : ref_(handle), context_(&context) {
    if (handle != CU_STREAM_PER_THREAD) { // Which is another stream in each thread, and so stays raw.
        ref_.timeline_ = StreamTimeline::attach(handle, context);
    }
}

Stream Stream::adopt(const StreamRef& handle, int device) {
    if (!handle.usable()) {
        throw std::invalid_argument("only a stream that exists can be adopted");
    }
    return {handle.get(), isDefaultStream(handle.get()) ? Context::primary(device) : Context::of(handle.get())};
}

Stream::~Stream() {
    if (ref_.timeline() != nullptr) {
        StreamTimeline::of(ref_)->detach();
    }
    if (owned_ && context_->alive()) {
        processWide<Captures>().end(get());
        context_->dispose([handle = get()] { return driver().StreamDestroy(handle); });
    }
}

int Stream::device() const noexcept { return context_->device; }

void Stream::wait(const Event& event) const {
    check(ContextScope(living(context_, get()))->StreamWaitEvent(get(), event.get(), 0), "cuStreamWaitEvent");
}

} // namespace Mila::Dnn::Compute
