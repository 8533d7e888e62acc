#pragma once

#include <Mila/Compute/Cuda/Driver.hpp>

#include <atomic>

namespace Mila::Dnn::Compute::Detail {

inline bool isDefaultStream(CUstream stream) noexcept {
    return stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

/// One life of a device's primary context; a reset starts another. Never destroyed.
struct Context {
    /// The device's living context, which is made if there is none.
    static const Context& primary(int device);

    /// The primary context of a stream; for a default stream, of the current context. A green context counts as its
    /// device's primary one. Throws `std::invalid_argument` for any other.
    static const Context& of(CUstream stream);

    static bool active(int device);

    /// The context that the default streams mean on this thread, or null if there is none yet.
    static CUcontext current();

    /// Registers what runs, for the life of the process, when `primary` finds that a device was reset.
    static void onReset(std::function<void()> listener);

    /// Names what runs when `primary` has itself created a context, on which no work can be running yet.
    static void onCreation(void (*listener)(const Context&)) noexcept;

    /// False after a reset, a fork or the driver's shutdown: its streams and events must not be touched.
    [[nodiscard]] bool alive() const noexcept;

    /// The same, without a call where a watcher will tell. It does not notice a fork or the driver's shutdown.
    [[nodiscard]] bool notReset() const noexcept { return watched.load(std::memory_order_relaxed) || alive(); }

    /// The context that must be current for a call on `stream`: this one, unless a default stream means that of one of
    /// its green contexts.
    [[nodiscard]] CUcontext forStream(CUstream stream) const;

    /// As the free `dispose`, for something that dies with this context.
    template <class Release> void dispose(const Release& release) const noexcept;

    CUcontext handle = nullptr;
    unsigned long long id = 0;
    int device = 0;
    std::atomic<bool> watched{false}; ///< It falls before a reset returns.
    mutable bool keepsPinnedPage = false; ///< For `AllWork`, under its lock.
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

template <class Release> void Context::dispose(const Release& release) const noexcept {
    Detail::dispose([this, release] { return alive() ? (ContextScope(*this), release()) : CUDA_SUCCESS; });
}

/// Whether work that is queued on the stream now would go into a graph.
bool capturing(CUstream stream);

} // namespace Mila::Dnn::Compute::Detail
