#include <Mila/Compute/Cuda/AllWork.hpp>
#include <Mila/Compute/Cuda/StreamTimeline.hpp>
#include <Mila/Compute/Platform/BriefLock.hpp>
#include <Mila/Compute/Platform/PerThread.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>

#include <algorithm>
#include <utility>

namespace Mila::Dnn::Compute::Detail {
namespace {

constexpr Timeline::Ticket lastTicket = std::numeric_limits<Timeline::Ticket>::max();

// Nobody says when a raw stream is destroyed, so the oldest are forgotten beyond this many.
constexpr std::size_t mostRawStreams = 128;

/// A stream's id, unlike its handle, is never given to another.
struct Streams {
    static constexpr const char* processName = "Streams";
    std::mutex mutex;
    std::map<unsigned long long, std::shared_ptr<StreamTimeline>> raw;
    std::multimap<CUstream, std::shared_ptr<StreamTimeline>> attached;
};

/// The raw streams that one thread has used lately. It finds them without a lock.
class RecentStreams {
public:
    static StreamTimeline* find(unsigned long long id) noexcept {
        const Slot* slot = slotFor(id);
        return slot != nullptr && slot->id == id && slot->timeline && !slot->timeline->closed() ? slot->timeline.get()
                                                                                                : nullptr;
    }

    static void note(unsigned long long id, const std::shared_ptr<StreamTimeline>& timeline) noexcept {
        if (Slot* slot = slotFor(id)) {
            *slot = {id, timeline};
        }
    }

private:
    struct Slot {
        unsigned long long id = 0;
        std::shared_ptr<StreamTimeline> timeline;
    };

    static Slot* slotFor(unsigned long long id) noexcept {
        auto* slots = perThread<std::array<Slot, 32>>();
        return slots != nullptr ? &(*slots)[id % slots->size()] : nullptr;
    }
};

std::shared_ptr<StreamTimeline> rawTimeline(CUstream handle, unsigned long long id, const Context& context) {
    auto& streams = processWide<Streams>();
    {
        const auto lock = lockBriefly(streams.mutex);
        if (const auto known = streams.raw.find(id); known != streams.raw.end() && !known->second->closed()) {
            return known->second;
        }
    }
    auto fresh = std::make_shared<StreamTimeline>(nullptr, isDefaultStream(handle) ? context : Context::of(handle));
    const auto lock = lockBriefly(streams.mutex);
    if (streams.raw.size() >= mostRawStreams) {
        streams.raw.extract(streams.raw.begin()).mapped()->close();
    }
    auto& slot = streams.raw[id];
    return slot = slot && !slot->closed() ? slot : fresh;
}

} // namespace

bool capturing(CUstream handle) {
    CUstreamCaptureStatus status{};
    const CUresult result = driver().StreamIsCapturing(handle, &status);
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) { // The legacy stream, while one that it joins captures.
        return true;
    }
    check(result, "cuStreamIsCapturing");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

std::optional<StreamTimeline::Resolved> StreamTimeline::resolveCapture(CUstream handle) {
    if (!capturing(handle)) {
        return std::nullopt;
    }
    return Resolved{handle == CU_STREAM_LEGACY ? nullptr : processWide<Graphs>().timelineOf(handle), nullptr,
                    processWide<Captures>().noteForeign()};
}

StreamTimeline::Resolved StreamTimeline::resolve(const StreamRef& stream, const Context& context) {
    if (stream.timeline() != nullptr) {
        auto& known = *of(stream);
        const std::scoped_lock lock(known.mutex_);
        if (known.handle_ == nullptr || !known.context().alive()) {
            return {};
        }
        std::optional<ContextScope> scope;
        if (Context::current() != known.context().handle) {
            scope.emplace(known.context());
        }
        auto capture = resolveCapture(known.handle_);
        return capture ? std::move(*capture) : Resolved{known.shared_from_this(), nullptr, nullptr};
    }
    if (stream.get() == nullptr) {
        return {};
    }
    std::optional<ContextScope> scope;
    if (CUcontext current = Context::current(); current != context.handle) {
        // A default stream could mean the current device's, or this one's.
        if (isDefaultStream(stream.get()) && (current != nullptr || context.device != 0)) {
            return {};
        }
        scope.emplace(context);
    }
    if (auto capture = resolveCapture(stream.get())) { // First: asking for its id would spoil a capture.
        return std::move(*capture);
    }
    unsigned long long id = 0;
    check(driver().StreamGetId(stream.get(), &id), "cuStreamGetId");
    if (StreamTimeline* known = RecentStreams::find(id)) {
        return {known->shared_from_this(), known, nullptr};
    }
    auto raw = rawTimeline(stream.get(), id, context);
    RecentStreams::note(id, raw);
    StreamTimeline* pointer = raw.get();
    return {std::move(raw), pointer, nullptr};
}

StreamTimeline* StreamTimeline::recent(CUstream handle, const Context& context) noexcept {
    CUstreamCaptureStatus status{};
    unsigned long long id = 0;
    if (!context.alive() || (isDefaultStream(handle) && Context::current() != context.handle) ||
        driver().StreamIsCapturing(handle, &status) != CUDA_SUCCESS || status != CU_STREAM_CAPTURE_STATUS_NONE ||
        driver().StreamGetId(handle, &id) != CUDA_SUCCESS) {
        return nullptr;
    }
    return RecentStreams::find(id);
}

std::shared_ptr<StreamTimeline> StreamTimeline::attach(CUstream handle, const Context& context) {
    auto& streams = processWide<Streams>();
    const auto lock = lockBriefly(streams.mutex);
    return streams.attached.emplace(handle, std::make_shared<StreamTimeline>(handle, context))->second;
}

void StreamTimeline::detach() noexcept {
    close();
    if (forked()) {
        return;
    }
    auto& streams = processWide<Streams>();
    CUstream handle = nullptr;
    {
        const auto noNewCapture = processWide<Captures>().holdOff();
        const std::scoped_lock lock(mutex_);
        handle = std::exchange(handle_, nullptr);
        // The `Stream` and the list of streams hold this. Only a third owner could ever ask for the fence.
        if (weak_from_this().use_count() > 2 && context().alive()) {
            record(handle, lastTicket);
        }
    }
    const auto lock = lockBriefly(streams.mutex);
    const auto [first, last] = streams.attached.equal_range(handle);
    streams.attached.erase(std::find_if(first, last, [this](const auto& entry) { return entry.second.get() == this; }));
}

void StreamTimeline::beforeCapture(CUstream handle) {
    auto& streams = processWide<Streams>();
    std::vector<std::shared_ptr<Timeline>> timelines;
    {
        const std::scoped_lock lock(streams.mutex);
        for (const auto& [known, timeline] : streams.attached) {
            if (handle == nullptr || known == handle) {
                timelines.push_back(timeline);
            }
        }
        for (const auto& [id, timeline] : streams.raw) {
            timelines.push_back(timeline);
        }
    }
    timelines.push_back(AllWork::instance().shared_from_this());
    for (const auto& timeline : timelines) {
        timeline->poll(timeline->now());
    }
}

void StreamTimeline::afterReset() noexcept {
    auto& streams = processWide<Streams>();
    const std::scoped_lock lock(streams.mutex);
    const auto closeDead = [](const auto& entry) {
        if (!entry.second->context().alive()) {
            entry.second->close();
        }
    };
    std::ranges::for_each(streams.attached, closeDead);
    std::ranges::for_each(streams.raw, closeDead);
}

void StreamTimeline::order(const Fence& earlier, CUstream later, const Context& context) {
    auto* stream = dynamic_cast<StreamTimeline*>(earlier.timeline.get());
    if (stream == nullptr || earlier.passed()) { // A graph's work is ordered by its launches.
        return;
    }
    {
        const std::scoped_lock lock(stream->mutex_);
        const ContextScope scope(Context::current() != nullptr ? Context::current() : context.handle);
        if (CUevent event = stream->fences_.eventFor(earlier.ticket); event != nullptr && !capturing(later)) {
            check(scope->StreamWaitEvent(later, event, 0), "cuStreamWaitEvent");
            return;
        }
    }
    processWide<Captures>().await(*stream, earlier.ticket);
}

bool StreamTimeline::wantsFence() const noexcept {
    return fencesWanted_.load(std::memory_order_relaxed) > 0 || processWide<Captures>().anyOpen();
}

void StreamTimeline::fence(CUstream handle) noexcept {
    if (wantsFence()) {
        const std::scoped_lock lock(mutex_);
        --fencesWanted_;
        record(handle, cut());
    }
}

CUresult StreamTimeline::record(CUstream handle, Ticket ticket) {
    const ContextScope scope(context());
    CUstreamCaptureStatus status{};
    const CUresult result = scope->StreamIsCapturing(handle, &status);
    if (result != CUDA_SUCCESS || status != CU_STREAM_CAPTURE_STATUS_NONE) {
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    }
    return fences_.record(ticket, [&](CUevent event) { return scope->EventRecord(event, handle); });
}

Timeline::Progress StreamTimeline::query(Ticket ticket) {
    fencesWanted_ = fencesAfterInterest;
    if (!context().alive()) {
        advance();
        close();
        return Progress::reached;
    }
    {
        const auto noNewCapture = processWide<Captures>().holdOff();
        const std::scoped_lock lock(mutex_);
        const ContextScope scope(context());
        if (ticket > fences_.recorded() && handle_ != nullptr && !processWide<Captures>().anyAnnounced()) {
            // cuStreamQuery would be quicker, but can break a launch on that stream: see `Graphs`.
            if (const CUresult result = record(handle_, cut()); result != CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
                check(result, "cuEventRecord");
            }
        }
        advance(fences_.poll());
        if (reached(ticket)) {
            return Progress::reached;
        }
        if (ticket <= fences_.recorded() || handle_ != nullptr) {
            return ticket <= fences_.recorded() ? Progress::pending : Progress::blocked;
        }
    }
    return pollStandIn(ticket);
}

Timeline::Progress StreamTimeline::pollStandIn(Ticket ticket) {
    AllWork& all = AllWork::instance();
    std::unique_lock lock(mutex_);
    if (standIn_ && all.reached(standIn_->second)) {
        advance(standIn_->first);
        standIn_.reset();
    }
    if (reached(ticket)) {
        return Progress::reached;
    }
    const auto standIn = standIn_ ? *standIn_ : standIn_.emplace(closed() ? lastTicket : cut(), all.now());
    lock.unlock();
    if (const Progress progress = all.poll(standIn.second); progress != Progress::reached) {
        return progress;
    }
    advance(standIn.first);
    lock.lock();
    standIn_.reset();
    return reached(ticket) ? Progress::reached : Progress::pending;
}

} // namespace Mila::Dnn::Compute::Detail
