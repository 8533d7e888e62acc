#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/System.hpp>

#include <atomic>
#include <deque>
#include <mutex>
#include <vector>

namespace Mila::Dnn::Compute::Detail {
namespace {

struct Contexts {
    static constexpr const char* processName = "Contexts";
    std::mutex mutex;
    std::deque<Context> all;
    std::vector<std::function<void()>> resetListeners;
    std::vector<std::atomic<const Context*>> latest =
        std::vector<std::atomic<const Context*>>(static_cast<std::size_t>(driver().deviceCount));
};

struct CreationListener {
    static constexpr const char* processName = "CreationListener";
    std::atomic<void (*)(const Context&)> call{nullptr};
};

/// Lives on the driver's thread for one context's host functions.
class Watcher {
public:
    Watcher() = default;
    Watcher(const Watcher&) = delete;
    Watcher& operator=(const Watcher&) = delete;
    ~Watcher() { context_->watched = false; }

    void watch(Context& context) noexcept {
        context_ = context_ != nullptr ? context_ : &context;
        context_->watched = context_ == &context; // A thread that serves two would outlive a reset of either.
    }

private:
    Context* context_ = nullptr;
};

// A reset frees the handles of streams, so the fast path must rule one out before it asks about a capture. CUDA tells
// nobody of a reset, but ends that thread first. Where that has not been seen to hold, each call asks for the context.
void startWatcher(Context& context) {
    constexpr int driverSeen = 13000;
    const ContextScope scope(context);
    CUstream stream = nullptr;
    if (!System::isWindows && scope->version == driverSeen &&
        scope->StreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0) == CUDA_SUCCESS) {
        const auto watch = [](void* watched) {
            thread_local Watcher watcher;
            watcher.watch(*static_cast<Context*>(watched));
        };
        scope->LaunchHostFunc(stream, watch, &context);
        context.dispose([stream] { return driver().StreamDestroy(stream); });
    }
}

/// The device's living primary context, if that is `handle`.
const Context* knownAs(CUcontext handle) {
    for (const Context* known : processWide<Contexts>().latest) {
        if (known != nullptr && known->handle == handle && known->notReset()) {
            return known;
        }
    }
    return nullptr;
}

} // namespace

const Context& Context::primary(int device) {
    checkOrdinal(device);
    auto& contexts = processWide<Contexts>();
    auto& latest = contexts.latest[static_cast<std::size_t>(device)];
    if (const Context* known = latest; known != nullptr && known->notReset()) {
        return *known;
    }
    std::unique_lock lock(contexts.mutex);
    const Context* earlier = latest;
    if (earlier != nullptr && earlier->alive()) {
        return *earlier;
    }
    const auto listeners = earlier != nullptr ? contexts.resetListeners : std::vector<std::function<void()>>();
    const bool created = !active(device);
    const RelaxedCapture relaxed;
    Context& fresh = contexts.all.emplace_back();
    fresh.device = device;
    check(driver().DevicePrimaryCtxRetain(&fresh.handle, device), "cuDevicePrimaryCtxRetain");
    check(driver().CtxGetId(fresh.handle, &fresh.id), "cuCtxGetId");
    startWatcher(fresh);
    if (const auto listener = processWide<CreationListener>().call.load(); created && listener != nullptr) {
        listener(fresh);
    }
    latest = &fresh;
    lock.unlock();
    for (const auto& listener : listeners) {
        listener();
    }
    return fresh;
}

// Asking the legacy stream anything would end a capture on any stream that it joins.
const Context& Context::of(CUstream stream) {
    CUcontext handle = current();
    if (!isDefaultStream(stream)) {
        check(driver().StreamGetCtx(stream, &handle), "cuStreamGetCtx");
    } else if (handle == nullptr) {
        return primary(0);
    }
    if (const Context* known = knownAs(handle)) {
        return *known;
    }
    CUdevice device = 0;
    const CUresult result = ContextScope(handle)->CtxGetDevice(&device);
    if (result == CUDA_ERROR_CONTEXT_IS_DESTROYED) { // A thread keeps a primary context current through a reset.
        for (const Context* known : processWide<Contexts>().latest) {
            if (known != nullptr && known->handle == handle) {
                return primary(known->device);
            }
        }
    }
    check(result, "cuCtxGetDevice");
    CUgreenCtx green = nullptr;
    if ((active(device) && primary(device).handle == handle) ||
        (driver().StreamGetGreenCtx(stream, &green) == CUDA_SUCCESS && green != nullptr)) {
        return primary(device);
    }
    throw std::invalid_argument(
        "only a device's primary context, which the CUDA runtime uses, and its green contexts can use the pools");
}

CUcontext Context::forStream(CUstream stream) const {
    CUcontext now = isDefaultStream(stream) ? current() : nullptr;
    return now != nullptr && now != handle && &of(stream) == this ? now : handle;
}

bool Context::active(int device) {
    unsigned flags = 0;
    int isActive = 0;
    check(driver().DevicePrimaryCtxGetState(device, &flags, &isActive), "cuDevicePrimaryCtxGetState");
    return isActive != 0;
}

CUcontext Context::current() {
    CUcontext handle = nullptr;
    driver().CtxGetCurrent(&handle);
    return handle;
}

void Context::onReset(std::function<void()> listener) {
    auto& contexts = processWide<Contexts>();
    const std::scoped_lock lock(contexts.mutex);
    contexts.resetListeners.push_back(std::move(listener));
}

void Context::onCreation(void (*listener)(const Context&)) noexcept { processWide<CreationListener>().call = listener; }

bool Context::alive() const noexcept {
    if (forked()) {
        return false;
    }
    unsigned long long now = id; // Another error, such as a kernel's fault, is not the context's end.
    const CUresult result = driver().CtxGetId(handle, &now);
    return now == id && result != CUDA_ERROR_CONTEXT_IS_DESTROYED && result != CUDA_ERROR_INVALID_CONTEXT &&
           result != CUDA_ERROR_DEINITIALIZED;
}

const Context& living(const Context* context, const void* handle) {
    driver();
    if (handle == nullptr || !context->alive()) {
        throw CudaError(CudaError::Cause::call, "this stream or event was moved from, or its device was reset",
                        CUDA_ERROR_INVALID_HANDLE);
    }
    return *context;
}

bool capturing(CUstream stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    if (stream != CU_STREAM_LEGACY) { // Which cannot be captured.
        check(driver().StreamIsCapturing(stream, &status), "cuStreamIsCapturing");
    }
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

} // namespace Mila::Dnn::Compute::Detail
