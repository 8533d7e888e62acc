#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Cuda/Stream.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Platform/System.hpp>
#include <Mila/Compute/Sharing/Signals.hpp>

#include <thread>

namespace Mila::Dnn::Compute::Detail {
namespace {

/// The counts wrap around, as the device's comparison does.
struct SignalCounts {
    static SignalCounts& in(const System::CommonPage& page) noexcept {
        return *static_cast<SignalCounts*>(page.start());
    }

    [[nodiscard]] bool hasPassed(std::uint32_t number) const noexcept {
        return static_cast<std::int32_t>(passed - number) >= 0;
    }

    std::atomic<std::uint32_t> passed; ///< This signal has, and all before it. The device reads it at the page's start.
    std::atomic<std::uint32_t> queued;
};

/// A stream that is not capturing, with its context current.
struct SignalQueue {
    SignalQueue(const StreamRef& stream, int device)
        : handle(queueOf(stream)),
          context(stream.link() != nullptr ? &living(&stream.link()->context(), handle) : &Context::primary(device)),
          scope(context->forStream(handle)) {
        if (capturing(handle)) {
            throw std::logic_error("a graph cannot hold a signal to another process, or a wait for one");
        }
    }

    CUstream handle;
    const Context* context;
    ContextScope scope;
};

} // namespace

OwnSignals::OwnSignals() {
    Context::onReset([this] { forgetDeadContexts(); });
}

// A signal is published only once it is queued. So every wait is for earlier work, and no two processes can wait for
// each other.
void OwnSignals::signal(const StreamRef& stream, int device) {
    if (!stream.usable()) {
        return synchronize({}, device);
    }
    const SignalQueue queue(stream, device);
    const std::scoped_lock lock(queueing_);
    std::uint64_t number = 0;
    {
        const Mutex::Guard guard(mutex_);
        pending_.emplace(last_ + 1, queue.context);
        number = ++last_;
    }
    ScopeExit rollback([&] { pass(number); });
    const auto passes = [](void* own) { processWide<OwnSignals>().pass(toAddress(own)); };
    check(queue.scope->LaunchHostFunc(queue.handle, passes, toPointer(number)), "cuLaunchHostFunc");
    rollback.cancel();
    SignalCounts::in(page_).queued = static_cast<std::uint32_t>(number);
}

void OwnSignals::pass(std::uint64_t number) noexcept {
    const Mutex::Guard guard(mutex_);
    pending_.erase(number);
    SignalCounts::in(page_).passed = static_cast<std::uint32_t>(pending_.empty() ? last_ : pending_.begin()->first - 1);
}

void OwnSignals::forgetDeadContexts() {
    for (const auto& [number, context] : (Mutex::Guard(mutex_), std::map(pending_))) {
        context->alive() ? void() : pass(number);
    }
}

PeerSignals::~PeerSignals() {
    if (registeredIn_ != nullptr) {
        awaitAllWork(); // A stream may have yet to come to its wait.
        registeredIn_->dispose([page = page_] { return driver().MemHostUnregister(page->start()); });
    }
}

CUdeviceptr PeerSignals::pageOnDevice(const Context& context) {
    const Mutex::Guard guard(mutex_);
    if (registeredIn_ == nullptr || !registeredIn_->alive()) {
        check(driver().MemHostRegister(page_->start(), System::pageBytes,
                                       CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
              "cuMemHostRegister");
        registeredIn_ = &context;
    }
    CUdeviceptr address = 0;
    check(driver().MemHostGetDevicePointer(&address, page_->start(), 0), "cuMemHostGetDevicePointer");
    return address;
}

void PeerSignals::wait(const StreamRef& stream, int device) {
    const SignalCounts& counts = SignalCounts::in(*page_);
    const std::uint32_t wanted = counts.queued;
    if (stream.usable()) {
        const SignalQueue queue(stream, device);
        if (!counts.hasPassed(wanted) && CudaDeviceProps::of(device).hostRegisterSupported != 0) {
            return check(queue.scope->StreamWaitValue32(queue.handle, pageOnDevice(*queue.context), wanted,
                                                        CU_STREAM_WAIT_VALUE_GEQ),
                         "cuStreamWaitValue32");
        }
    }
    while (!counts.hasPassed(wanted)) {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
}

void PeerSignals::release() const noexcept {
    SignalCounts& counts = SignalCounts::in(*page_);
    counts.passed = counts.queued.load();
}

} // namespace Mila::Dnn::Compute::Detail
