#pragma once

#include <Mila/Compute/Cuda/Driver.hpp>

namespace Mila::Dnn::Compute::Detail {

/// One life of a device's primary context; a reset starts another. Never destroyed.
struct Context {
    /// The device's living context, which is made if there is none.
    static const Context& primary(int device);

    /// The context of a stream; of a default one, the current context. Null unless it is a primary context.
    static const Context* find(CUstream stream);

    /// The same, but it throws in place of null.
    static const Context& of(CUstream stream);

    static bool active(int device);

    /// The context that the default streams mean on this thread, or null if there is none yet.
    static CUcontext current();

    /// Registers what `afterReset` calls, for the life of the process.
    static void onReset(std::function<void()> listener);
    static void afterReset();

    /// False after a reset, a fork or the driver's shutdown: its streams and events must not be touched.
    [[nodiscard]] bool alive() const noexcept;

    /// As the free `dispose`, for something that dies with this context.
    void dispose(std::function<CUresult()> release) const noexcept;

    CUcontext handle = nullptr;
    unsigned long long id = 0;
    int device = 0;
};

/// The context of a stream or event that is about to be used. Throws if either is gone.
const Context& living(const Context* context, const void* handle);

/// Lets this thread call the driver without spoiling any capture.
class RelaxedCapture {
public:
    RelaxedCapture() : driver_(&driver()) { driver_->ThreadExchangeStreamCaptureMode(&mode_); }
    RelaxedCapture(const RelaxedCapture&) = delete;
    RelaxedCapture& operator=(const RelaxedCapture&) = delete;
    ~RelaxedCapture() { driver_->ThreadExchangeStreamCaptureMode(&mode_); }

protected:
    const Driver* driver_;

private:
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// As `RelaxedCapture`, with a context current. `scope->Function(...)` calls the driver.
class ContextScope : RelaxedCapture {
public:
    explicit ContextScope(const Context& context) : ContextScope(context.handle) {}

    explicit ContextScope(CUcontext context) {
        CUcontext current = nullptr;
        driver_->CtxGetCurrent(&current);
        pushed_ = current != context && driver_->CtxPushCurrent(context) == CUDA_SUCCESS;
    }

    ContextScope(const ContextScope&) = delete;
    ContextScope& operator=(const ContextScope&) = delete;

    ~ContextScope() {
        if (CUcontext popped = nullptr; pushed_) {
            driver_->CtxPopCurrent(&popped);
        }
    }

    const Driver* operator->() const noexcept { return driver_; }

private:
    bool pushed_ = false;
};

} // namespace Mila::Dnn::Compute::Detail
