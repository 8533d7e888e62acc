#pragma once

#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Cuda/StreamRef.hpp>
#include <Mila/Compute/Platform/Mutex.hpp>
#include <Mila/Compute/Platform/Socket.hpp>

#include <map>

/// Stream order between processes. Each counts the signals that it has queued, and those that have passed, in a page
/// that its peers map. Unlike with CUDA's shared events, a survivor can end its waits for a process that has died.
namespace Mila::Dnn::Compute::Detail {

/// This process's signals.
class OwnSignals {
public:
    static constexpr const char* processName = "OwnSignals";

    OwnSignals();

    /// With no stream, it waits for all work instead.
    void signal(const StreamRef& stream, int device);

    [[nodiscard]] const System::Descriptor& file() const noexcept { return page_.file(); }

private:
    void pass(std::uint64_t number) noexcept;
    void forgetDeadContexts();

    System::CommonPage page_;
    std::mutex queueing_; ///< Held over the driver's call, so `pass` cannot take it.
    Mutex mutex_;
    std::uint64_t last_ MILA_GUARDED_BY(mutex_) = 0;
    std::map<std::uint64_t, const Context*> pending_ MILA_GUARDED_BY(mutex_);
};

/// Another process's.
class PeerSignals {
public:
    explicit PeerSignals(System::Descriptor file) : page_(std::make_shared<System::CommonPage>(std::move(file))) {}
    PeerSignals(const PeerSignals&) = delete;
    PeerSignals& operator=(const PeerSignals&) = delete;
    ~PeerSignals();

    /// Makes the stream, or with none the host, wait for all that the process has queued.
    void wait(const StreamRef& stream, int device);

    /// Ends all waits. Call it when the process has gone.
    void release() const noexcept;

private:
    CUdeviceptr pageOnDevice(const Context& context);

    std::shared_ptr<System::CommonPage> page_;
    Mutex mutex_;
    const Context* registeredIn_ MILA_GUARDED_BY(mutex_) = nullptr;
};

} // namespace Mila::Dnn::Compute::Detail
