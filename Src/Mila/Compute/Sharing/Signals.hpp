#pragma once

#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Cuda/StreamRef.hpp>
#include <Mila/Compute/Platform/Mutex.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/Socket.hpp>

#include <array>
#include <map>

/// Stream order between processes. Each counts the signals that it has queued, and those that have passed, in memory
/// that its peers map. Unlike with CUDA's shared events, a survivor can end its waits for a process that has died.
namespace Mila::Dnn::Compute::Detail {

/// Each export and import counts on a line of its own. Lines are given out in a circle: two that share one only wait
/// for more than they need.
using SignalLine = std::uint32_t;
inline constexpr std::size_t signalLines = 16384;
inline constexpr std::size_t signalBytes = 16 * signalLines;

/// This process's signals.
class OwnSignals {
public:
    static constexpr const char* processName = "OwnSignals";

    OwnSignals();

    [[nodiscard]] SignalLine nextLine() noexcept { return lines_++ % signalLines; }

    /// With no stream, it waits for all work instead.
    void signal(SignalLine line, const StreamRef& stream, int device);

    [[nodiscard]] const System::Descriptor& file() const noexcept { return memory_.file(); }

private:
    struct Pending {
        std::uint32_t number;
        const Context* context;
    };

    void pass(std::uint64_t key) noexcept;
    void forgetDeadContexts();

    System::CommonMemory memory_{signalBytes};
    std::atomic<SignalLine> lines_{0};
    std::mutex queueing_; ///< Held over the driver's call, so `pass` cannot take it.
    Mutex mutex_;
    std::uint64_t signals_ MILA_GUARDED_BY(mutex_) = 0;
    std::map<std::uint64_t, Pending> pending_ MILA_GUARDED_BY(mutex_); ///< By line, and then by age.
};

/// The pinned signals of processes that have ended.
///
/// Unpinning waits for all work, and holds up every launch meanwhile. A process may end at any moment, so its signals
/// stay here until this one has to wait anyway, or there are too many.
class DepartedSignals {
public:
    static constexpr const char* processName = "DepartedSignals";
    static constexpr std::size_t most = 32;

    void add(std::shared_ptr<System::CommonMemory> memory, const Context& registeredIn) noexcept;

    /// Waits for all work, even if there is nothing to unpin.
    void awaitAllWorkAndUnpin() noexcept;

private:
    struct Pinned {
        std::shared_ptr<System::CommonMemory> memory;
        const Context* context = nullptr;
    };
    using All = std::array<Pinned, most>;

    static void unpinAfterAllWork(const All& all) noexcept;

    Mutex mutex_;
    All all_ MILA_GUARDED_BY(mutex_);
    std::size_t count_ MILA_GUARDED_BY(mutex_) = 0;
};

/// Another process's.
class PeerSignals {
public:
    explicit PeerSignals(System::Descriptor file)
        : memory_(std::make_shared<System::CommonMemory>(std::move(file), signalBytes)) {}
    PeerSignals(const PeerSignals&) = delete;
    PeerSignals& operator=(const PeerSignals&) = delete;
    ~PeerSignals();

    /// Makes the stream, or with none the host, wait for all that the process has queued on the line.
    void wait(SignalLine line, const StreamRef& stream, int device);

    /// Ends all waits, now and later. Call it when the process has hung up.
    void release() noexcept;

private:
    CUdeviceptr memoryOnDevice(const Context& context);

    std::shared_ptr<System::CommonMemory> memory_;
    DepartedSignals* departed_ = &processWide<DepartedSignals>(); ///< Made early, since the destructor cannot fail.
    std::atomic<bool> gone_{false};
    std::atomic<bool> awaited_{false};
    Mutex mutex_;
    const Context* registeredIn_ MILA_GUARDED_BY(mutex_) = nullptr;
};

/// One line of another process's.
struct PeerLine {
    void wait(const StreamRef& stream, int device) const { signals->wait(line, stream, device); }

    std::shared_ptr<PeerSignals> signals;
    SignalLine line = 0;
};

} // namespace Mila::Dnn::Compute::Detail
