#pragma once

#include <Mila/Compute/Cuda/Graphs.hpp>

#include <set>
#include <shared_mutex>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

inline bool isDefaultStream(CUstream stream) noexcept {
    return stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

/// The stream captures of the process.
class Captures {
public:
    static constexpr const char* processName = "Captures";

    struct Uncount {
        void operator()(Captures* captures) const noexcept { --captures->count_; }
    };
    using Note = std::unique_ptr<Captures, Uncount>;

    /// Holds off new captures. Fences are recorded under it, since one in a capture would spoil it.
    [[nodiscard]] std::shared_lock<std::shared_mutex> holdOff() { return std::shared_lock(gate_); }

    /// Whether any capture is known to be open. Call it under `holdOff`.
    [[nodiscard]] bool anyOpen() const noexcept { return count_ > 0 || anyAnnounced(); }

    /// Waits on the host. Throws `std::logic_error` if a capture stands in the way and does not end.
    void await(Timeline& timeline, Timeline::Ticket ticket);

    /// Runs `begin`, which returns whether it began a capture on `stream`.
    void begin(CUstream stream, const Context* context, const std::function<bool()>& begin);

    /// Notes that `stream` is not capturing any more.
    void end(CUstream stream) noexcept;

    /// Forgets the captures that a reset has ended.
    void afterReset() noexcept;

    /// Notes that a capture may begin unseen, on any stream, while the result lives.
    [[nodiscard]] std::shared_ptr<void> announce();

    /// Whether a capture is announced. Call it under `holdOff`.
    [[nodiscard]] bool anyAnnounced() const noexcept { return announced_ > 0; }

    /// Counts a capture that someone else began, for as long as the result lives.
    [[nodiscard]] Note noteForeign() noexcept { return ++count_, Note(this); }

    /// The timelines of the open captures that this thread began.
    std::vector<std::shared_ptr<Timeline>> begunByThisThread();

private:
    struct Open {
        std::thread::id thread;
        const Context* context;
    };

    std::shared_mutex gate_;
    std::atomic<int> count_{0};
    std::atomic<int> announced_{0};
    std::mutex mutex_;
    std::map<StreamKey, Open> open_;
    std::multiset<std::thread::id> announcers_;
};

} // namespace Mila::Dnn::Compute::Detail
