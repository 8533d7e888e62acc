#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>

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

} // namespace

const Context& Context::primary(int device) {
    checkOrdinal(device);
    auto& contexts = processWide<Contexts>();
    auto& latest = contexts.latest[static_cast<std::size_t>(device)];
    if (const Context* known = latest; known != nullptr && known->alive()) {
        return *known;
    }
    const std::scoped_lock lock(contexts.mutex);
    if (const Context* known = latest; known == nullptr || !known->alive()) {
        const RelaxedCapture relaxed;
        Context fresh{.device = device};
        check(driver().DevicePrimaryCtxRetain(&fresh.handle, device), "cuDevicePrimaryCtxRetain");
        check(driver().CtxGetId(fresh.handle, &fresh.id), "cuCtxGetId");
        latest = &contexts.all.emplace_back(fresh);
    }
    return *latest;
}

const Context* Context::find(CUstream stream) {
    CUcontext handle = nullptr;
    check(driver().StreamGetCtx(stream, &handle), "cuStreamGetCtx");
    CUdevice device = 0;
    check(ContextScope(handle)->CtxGetDevice(&device), "cuCtxGetDevice");
    return active(device) && primary(device).handle == handle ? &primary(device) : nullptr;
}

const Context& Context::of(CUstream stream) {
    const Context* context = find(stream);
    if (context == nullptr) {
        throw std::invalid_argument(
            "this stream belongs to a context other than its device's primary one, which the CUDA runtime uses");
    }
    return *context;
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

void Context::afterReset() {
    auto& contexts = processWide<Contexts>();
    std::unique_lock lock(contexts.mutex);
    const auto listeners = contexts.resetListeners;
    lock.unlock();
    for (const auto& listener : listeners) {
        listener();
    }
}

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

void Context::dispose(std::function<CUresult()> release) const noexcept {
    Detail::dispose([this, release = std::move(release)] {
        if (!alive()) {
            return CUDA_SUCCESS;
        }
        const ContextScope scope(*this);
        return release();
    });
}

} // namespace Mila::Dnn::Compute::Detail
