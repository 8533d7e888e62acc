#include <Mila/Compute/Cuda/AllWork.hpp>
#include <Mila/Compute/Cuda/Stream.hpp>
#include <Mila/Compute/Cuda/StreamTimeline.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>

namespace Mila::Dnn::Compute {

using namespace Detail;

namespace {

/// The context of a stream or event that is about to be used.
const Context& living(const Context* context, const void* handle) {
    driver();
    if (handle == nullptr || !context->alive()) {
        throw CudaError(CudaError::Cause::call, "this stream or event was moved from, or its device was reset",
                        CUDA_ERROR_INVALID_HANDLE);
    }
    return *context;
}

CUstream createStream(int device, int priority) {
    CUstream handle = nullptr;
    check(ContextScope(Context::primary(device))->StreamCreateWithPriority(&handle, CU_STREAM_NON_BLOCKING, priority),
          "cuStreamCreate");
    return handle;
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
    processWide<Captures>().await({all.shared_from_this(), all.now()});
}

void Detail::awaitAllWork() noexcept {
    try {
        synchronize({}, 0);
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch)
        // A faulted device runs nothing more, and its next call says so.
    }
}

void Detail::orderStreams(const StreamRef& first, const StreamRef& second, int device) {
    Event queued(isDefaultStream(first.get()) ? device : Context::of(first.get()).device);
    queued.record(first);
    check(ContextScope(Context::primary(device))->StreamWaitEvent(second.get(), queued.get(), 0), "cuStreamWaitEvent");
}

std::shared_ptr<void> Detail::bindDevice(int device) {
    return std::make_shared<ContextScope>(Context::primary(device));
}

int currentDevice() {
    CUdevice device = 0;
    if (Context::current() != nullptr) {
        driver().CtxGetDevice(&device); // After a reset it may have no answer.
    }
    return device;
}

int Detail::deviceOf(const void* pointer) {
    int device = 0;
    if (driver().deviceCount > 1) {
        check(driver().PointerGetAttribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, toAddress(pointer)),
              "cuPointerGetAttribute");
    }
    return device;
}

int Detail::deviceOfStream(const StreamRef& stream) {
    return stream.timeline() != nullptr ? StreamTimeline::of(stream)->context().device : currentDevice();
}

std::shared_ptr<void> announceCapture() {
    StreamTimeline::beforeCapture(nullptr);
    return processWide<Captures>().announce();
}

std::shared_ptr<void> Detail::announceSharedCapture(std::shared_ptr<void>& memory,
                                                    std::function<bool(CUstream)> belongs) {
    return std::make_shared<std::array<std::shared_ptr<void>, 2>>(
        std::array{announceCapture(), processWide<Graphs>().lend(memory, std::move(belongs))});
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
    check(ContextScope(living(context_, handle_))->EventRecord(handle_, stream.get()), "cuEventRecord");
}

bool Event::ready() const {
    const CUresult result = ContextScope(living(context_, handle_))->EventQuery(handle_);
    check(result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result, "cuEventQuery");
    return result == CUDA_SUCCESS;
}

void Event::synchronize() const {
    check(ContextScope(living(context_, handle_))->EventSynchronize(handle_), "cuEventSynchronize");
}

float Event::millisecondsSince(const Event& start) const {
    float milliseconds = 0;
    living(start.context_, start.handle_);
    check(ContextScope(living(context_, handle_))->EventElapsedTime(&milliseconds, start.handle_, handle_),
          "cuEventElapsedTime");
    return milliseconds;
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
