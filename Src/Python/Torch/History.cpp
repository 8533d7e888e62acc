#include "History.hpp"

#include <Mila/Compute/Platform/PerThread.hpp>

#include <cstdio>

namespace Mila::Python {
namespace {

thread_local constinit const History::Call* presentCall = nullptr;

} // namespace

void History::Call::begin(const History& history, Level level) {
    if (const auto gather = history.gather_.load(); gather != nullptr && history.level_ >= level) {
        stack_ = gather();
    }
    outer_ = std::exchange(presentCall, this);
}

void History::Call::end() noexcept { presentCall = outer_.value_or(nullptr); }

History::Labels* History::labels() noexcept { return Detail::perThread<Labels>(); }

void History::configure(const Settings& settings, bool clear, const std::vector<std::string>& skippedActions) {
    TORCH_CHECK(settings.level == Level::NEVER || settings.gather != nullptr, "recording stacks needs a recorder");
    decltype(skipped_) skipped;
    for (const std::string& action : skippedActions) {
        skipped.set(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
    }
    const std::scoped_lock lock(mutex_);
    skipped_ = skipped;
    mostEntries_ = std::max<std::size_t>(settings.mostEntries, 1);
    gather_ = settings.enabled ? settings.gather : nullptr;
    level_ = settings.enabled ? settings.level : Level::NEVER;
    enabled_ = settings.enabled;
    watched_ = settings.enabled || !trackers_.empty();
    if (clear || !settings.enabled) {
        entries_.clear();
        annotations_.clear();
    }
}

void History::attach(Torch::AllocatorTraceTracker tracker) {
    const std::scoped_lock lock(mutex_);
    trackers_.push_back(std::move(tracker));
    watched_ = true;
}

template <class Event> void History::keep(std::deque<Event>& events, Event event) {
    events.push_back(std::move(event));
    while (events.size() > mostEntries_) {
        events.pop_front();
    }
}

void History::add(Entry::Action action, DeviceIndex device, Detail::Span span, cudaStream_t stream, MempoolId_t pool,
                  const std::string* note) noexcept {
    if (!watched()) {
        return;
    }
    try {
        const Labels none;
        const Labels* known = labels();
        const Labels& own = known != nullptr ? *known : none;
        const std::scoped_lock lock(mutex_);
        Entry entry(action, device, span.address, span.size, stream, std::move(pool), c10::getApproximateTime(),
                    presentCall != nullptr && level_ >= Level::ALLOC ? presentCall->stack() : nullptr,
                    own.compiling.empty() ? "N/A" : own.compiling.back(), note != nullptr ? *note : own.note);
        for (const auto& tracker : trackers_) {
            tracker(entry);
        }
        if (enabled_ && !skipped_.test(action)) {
            keep(entries_[device], std::move(entry));
        }
    } catch (const std::exception& error) {
        std::fprintf(stderr, "MilaCompute: an event is missing from the memory history: %s\n", error.what());
    }
}

void History::annotate(DeviceIndex device, const std::vector<std::pair<std::string, std::string>>& metadata) {
    Annotation annotation(device, c10::getApproximateTime());
    for (const auto& [name, value] : metadata) {
        annotation.recordUserMetadata(name, value);
    }
    const std::scoped_lock lock(mutex_);
    keep(annotations_, std::move(annotation));
}

template <class Event> std::vector<Event> History::withTimes(const std::deque<Event>& events) {
    std::vector<Event> copies(events.begin(), events.end());
    if (!copies.empty()) {
        const auto nanoseconds = clock_.makeConverter();
        for (Event& event : copies) {
            event.time_.t_ = nanoseconds(event.time_.approx_t_) / 1000;
        }
    }
    return copies;
}

std::vector<History::Entry> History::entries(DeviceIndex device) {
    const std::scoped_lock lock(mutex_);
    return withTimes(entries_[device]);
}

std::vector<History::Annotation> History::annotations() {
    const std::scoped_lock lock(mutex_);
    return withTimes(annotations_);
}

} // namespace Mila::Python
