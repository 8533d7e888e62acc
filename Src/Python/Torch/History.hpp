#pragma once

#include "Names.hpp"

#include <Mila/Compute/Pool/Address.hpp>

#include <bitset>
#include <deque>
#include <map>

namespace Mila::Python {

/// What `_record_memory_history` keeps, and the trackers that are told of each event. Thread-safe.
class History {
public:
    using Entry = Torch::TraceEntry;
    using Annotation = c10::CachingDeviceAllocator::AnnotationEntry;
    using Level = Torch::RecordContext;

    struct Settings {
        bool enabled = false;
        Torch::CreateContextFn gather = nullptr;
        std::size_t mostEntries = 1; ///< For each device.
        Level level = Level::NEVER;
    };

    /// One call of the program's, for all the events that it causes on its thread.
    class Call {
    public:
        /// Gathers the stack if the history is kept at that level. That may take Python's lock, so no other may be
        /// held.
        Call(const History& history, Level level) {
            if (history.watched()) [[unlikely]] {
                begin(history, level);
            }
        }

        Call(const Call&) = delete;
        Call& operator=(const Call&) = delete;

        ~Call() {
            if (outer_) [[unlikely]] {
                end();
            }
        }

        [[nodiscard]] const Stack& stack() const noexcept { return stack_; }

    private:
        friend class History;
        void begin(const History& history, Level level);
        void end() noexcept;

        Stack stack_;
        std::optional<const Call*> outer_;
    };

    void configure(const Settings& settings, bool clear, const std::vector<std::string>& skippedActions = {});
    void attach(Torch::AllocatorTraceTracker tracker);

    [[nodiscard]] bool enabled() const noexcept { return enabled_; }

    /// Whether anyone wants the events.
    [[nodiscard]] bool watched() const noexcept { return watched_.load(std::memory_order_relaxed); }

    /// Adds an event of this thread's present call. `note` replaces the thread's own. Trackers that throw are reported.
    void add(Entry::Action action, DeviceIndex device, Detail::Span span, cudaStream_t stream = nullptr,
             MempoolId_t pool = defaultPool, const std::string* note = nullptr) noexcept;
    void annotate(DeviceIndex device, const std::vector<std::pair<std::string, std::string>>& metadata);

    /// Oldest first, with times in microseconds since the epoch.
    [[nodiscard]] std::vector<Entry> entries(DeviceIndex device);
    [[nodiscard]] std::vector<Annotation> annotations();

    /// What this thread's events carry.
    struct Labels {
        std::vector<std::string> compiling; ///< A stack.
        std::string note;
    };

    /// Null as the thread ends.
    static Labels* labels() noexcept;

private:
    template <class Event> void keep(std::deque<Event>& events, Event event);
    template <class Event> std::vector<Event> withTimes(const std::deque<Event>& events);

    std::atomic<bool> enabled_{false};
    std::atomic<bool> watched_{false};
    std::atomic<Torch::CreateContextFn> gather_{nullptr};
    std::atomic<Level> level_{Level::NEVER};

    std::recursive_mutex mutex_; ///< Guards the rest, and is held while trackers run.
    std::size_t mostEntries_ = 1;
    std::bitset<32> skipped_; ///< By action.
    std::vector<Torch::AllocatorTraceTracker> trackers_;
    std::map<DeviceIndex, std::deque<Entry>> entries_;
    std::deque<Annotation> annotations_;
    c10::ApproximateClockToUnixTimeConverter clock_;
};

} // namespace Mila::Python
