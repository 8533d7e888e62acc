#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Cuda/Stream.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Platform/System.hpp>
#include <Mila/Compute/Sharing/Signals.hpp>

#include <thread>

namespace Mila::Dnn::Compute::Detail {
namespace {

constexpr int ageBits = 48; // Of a pending signal's key.

/// One line's counts. They wrap around, as the device's comparison does.
struct alignas(signalBytes / signalLines) SignalCounts {
    static std::span<SignalCounts> in(const System::CommonMemory& memory) noexcept {
        return {static_cast<SignalCounts*>(memory.start()), signalLines};
    }

    [[nodiscard]] bool hasPassed(std::uint32_t number) const noexcept {
        return static_cast<std::int32_t>(passed - number) >= 0;
    }

    std::atomic<std::uint32_t> passed; ///< This signal has, and all before it. The device reads it.
    std::atomic<std::uint32_t> queued;
    std::uint32_t begun; ///< For the owner, under its mutex.
};

static_assert(sizeof(SignalCounts) * signalLines == signalBytes);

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

    /// `cuStreamQuery` would miss the legacy stream's work, and can trigger the fault of driver 580.
    [[nodiscard]] bool hasNothingToFollow() const noexcept {
        CUevent event = nullptr;
        if (scope->EventCreate(&event, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS) {
            return false;
        }
        const ScopeExit atEnd([&] { context->dispose([event] { return driver().EventDestroy(event); }); });
        return scope->EventRecord(event, handle) == CUDA_SUCCESS && scope->EventQuery(event) == CUDA_SUCCESS;
    }

    CUstream handle;
    const Context* context;
    ContextScope scope;
};

} // namespace

OwnSignals::OwnSignals() {
    Context::onReset([this] { forgetDeadContexts(); });
}

// A signal is published only once it is queued, so every wait is for earlier work. Unlike a host function, a callback
// runs after a fault too.
void OwnSignals::signal(SignalLine line, const StreamRef& stream, int device) {
    if (!stream.usable()) {
        return synchronize({}, device);
    }
    const SignalQueue queue(stream, device);
    if (queue.hasNothingToFollow()) {
        return;
    }
    SignalCounts& counts = SignalCounts::in(memory_)[line];
    const std::scoped_lock lock(queueing_);
    std::uint64_t key = 0;
    {
        const Mutex::Guard guard(mutex_);
        key = std::uint64_t{line} << ageBits | ++signals_;
        pending_.emplace(key, Pending{counts.begun + 1, queue.context});
        ++counts.begun;
    }
    ScopeExit rollback([&] { pass(key); });
    const auto passes = [](CUstream /*stream*/, CUresult /*status*/, void* own) {
        processWide<OwnSignals>().pass(toAddress(own));
    };
    check(queue.scope->StreamAddCallback(queue.handle, passes, toPointer(key), 0), "cuStreamAddCallback");
    rollback.cancel();
    counts.queued = counts.begun;
}

void OwnSignals::pass(std::uint64_t key) noexcept {
    const std::uint64_t line = key >> ageBits;
    SignalCounts& counts = SignalCounts::in(memory_)[line];
    const Mutex::Guard guard(mutex_);
    pending_.erase(key);
    const auto oldest = pending_.lower_bound(line << ageBits);
    counts.passed =
        oldest != pending_.end() && oldest->first >> ageBits == line ? oldest->second.number - 1 : counts.begun;
}

void OwnSignals::forgetDeadContexts() {
    for (const auto& [key, signal] : (Mutex::Guard(mutex_), std::map(pending_))) {
        signal.context->alive() ? void() : pass(key);
    }
}

void DepartedSignals::add(std::shared_ptr<System::CommonMemory> memory, const Context& registeredIn) noexcept {
    All full;
    {
        const Mutex::Guard guard(mutex_);
        all_[count_] = {std::move(memory), &registeredIn};
        if (count_ = (count_ + 1) % most; count_ != 0) {
            return;
        }
        full.swap(all_);
    }
    unpinAfterAllWork(full);
}

void DepartedSignals::awaitAllWorkAndUnpin() noexcept {
    All some;
    {
        const Mutex::Guard guard(mutex_);
        some.swap(all_);
        count_ = 0;
    }
    unpinAfterAllWork(some);
}

void DepartedSignals::unpinAfterAllWork(const All& all) noexcept {
    awaitAllWork(); // A stream may have yet to come to its wait.
    for (const Pinned& pinned : all) {
        if (pinned.memory) {
            pinned.context->dispose([memory = pinned.memory] { return driver().MemHostUnregister(memory->start()); });
        }
    }
}

PeerSignals::~PeerSignals() {
    if (registeredIn_ != nullptr && !forked()) {
        departed_->add(std::move(memory_), *registeredIn_);
    }
}

CUdeviceptr PeerSignals::memoryOnDevice(const Context& context) {
    const Mutex::Guard guard(mutex_);
    if (registeredIn_ == nullptr || !registeredIn_->alive()) {
        check(driver().MemHostRegister(memory_->start(), signalBytes,
                                       CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
              "cuMemHostRegister");
        registeredIn_ = &context;
    }
    CUdeviceptr address = 0;
    check(driver().MemHostGetDevicePointer(&address, memory_->start(), 0), "cuMemHostGetDevicePointer");
    return address;
}

void PeerSignals::wait(SignalLine line, const StreamRef& stream, int device) {
    const SignalCounts& counts = SignalCounts::in(*memory_)[line % signalLines];
    awaited_ = true;
    const std::uint32_t wanted = counts.queued;
    const auto over = [&] { return gone_ || counts.hasPassed(wanted); };
    if (stream.usable()) {
        const SignalQueue queue(stream, device);
        if (!over() && CudaDeviceProps::of(device).hostRegisterSupported != 0) {
            const CUdeviceptr passed =
                memoryOnDevice(*queue.context) + (toAddress(&counts.passed) - toAddress(memory_->start()));
            return check(queue.scope->StreamWaitValue32(queue.handle, passed, wanted, CU_STREAM_WAIT_VALUE_GEQ),
                         "cuStreamWaitValue32");
        }
    }
    while (!over()) {
        System::sleepFor(std::chrono::microseconds(50));
    }
}

// A process that has shared nothing with this one may hang up and live on, and others may be waiting for it.
void PeerSignals::release() noexcept {
    if (gone_ = true; awaited_) {
        for (SignalCounts& counts : SignalCounts::in(*memory_)) {
            counts.passed = counts.queued.load();
        }
    }
}

} // namespace Mila::Dnn::Compute::Detail
