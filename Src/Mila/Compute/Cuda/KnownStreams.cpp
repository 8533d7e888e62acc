#include <Mila/Compute/Cuda/KnownStreams.hpp>
#include <Mila/Compute/Platform/BriefLock.hpp>
#include <Mila/Compute/Platform/PerThread.hpp>

namespace Mila::Dnn::Compute::Detail {
namespace {

// Nobody says when a raw stream is destroyed, so beyond this many the oldest are closed until their next call.
constexpr std::size_t mostRawStreams = 128;

// Asking the legacy stream for its id would end a capture on any stream that it joins.
constexpr unsigned long long legacyId(unsigned long long contextId) noexcept { return ~contextId; }

struct RecentStream {
    /// This thread's; null as it ends.
    static std::array<RecentStream, 32>* all() noexcept { return perThread<std::array<RecentStream, 32>>(); }

    static RecentStream* placeFor(unsigned long long id) noexcept {
        auto* places = all();
        return places != nullptr ? &(*places)[id % places->size()] : nullptr;
    }

    static StreamTimeline* find(unsigned long long id) noexcept {
        const RecentStream* known = placeFor(id);
        return known != nullptr && known->id == id && known->timeline && !known->timeline->closed()
                   ? known->timeline.get()
                   : nullptr;
    }

    unsigned long long id = 0;
    std::shared_ptr<StreamTimeline> timeline;
};

} // namespace

KnownStreams::KnownStreams() {
    Context::onReset([this] { closeDead(); });
}

void KnownStreams::closeDead() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, known] : all_) {
        if (const auto timeline = known.lock(); timeline && !timeline->context().alive()) {
            timeline->close();
        }
    }
}

std::shared_ptr<StreamTimeline> KnownStreams::withId(Id id, CUstream handle, const Context* context, CUcontext green) {
    const auto lock = lockBriefly(mutex_);
    if (all_.size() >= pruneAt_) {
        std::erase_if(all_, [](const auto& entry) { return entry.second.expired(); });
        pruneAt_ = 2 * all_.size() + mostRawStreams;
    }
    auto& entry = all_[id];
    auto timeline = entry.lock();
    if (!timeline) {
        entry = timeline = std::make_shared<StreamTimeline>(*context, handle, green);
    }
    return timeline;
}

std::shared_ptr<StreamTimeline> KnownStreams::forKeeping(CUstream handle, const Context& context) {
    Id id = legacyId(context.id);
    std::shared_ptr<StreamTimeline> timeline;
    if (capturing(handle)) {
        timeline = std::make_shared<StreamTimeline>(context, handle);
        timeline->noteCapture();
        timeline->nameless = true;
    } else {
        check(handle != CU_STREAM_LEGACY ? driver().StreamGetId(handle, &id) : CUDA_SUCCESS, "cuStreamGetId");
        timeline = withId(id, handle, &context, nullptr);
    }
    return timeline;
}

std::shared_ptr<StreamTimeline> KnownStreams::find(CUstream handle) {
    const Context& context = Context::of(handle);
    CUcontext own = context.forStream(handle);
    Id id = 0;
    if (handle == CU_STREAM_LEGACY) {
        check(driver().CtxGetId(own, &id), "cuCtxGetId");
        id = legacyId(id);
    } else {
        check(driver().StreamGetId(handle, &id), "cuStreamGetId");
    }
    if (StreamTimeline* known = RecentStream::find(id)) {
        return std::static_pointer_cast<StreamTimeline>(known->shared_from_this());
    }
    auto timeline = withId(id, handle, &context, own != context.handle ? own : nullptr);
    std::shared_ptr<StreamTimeline> oldest;
    {
        const auto lock = lockBriefly(mutex_);
        if (std::ranges::find(raw_, timeline) == raw_.end()) {
            raw_.push_back(timeline);
        }
        timeline->reopen();
        if (raw_.size() > mostRawStreams) {
            oldest = std::move(raw_.front());
            raw_.pop_front();
        }
    }
    if (oldest) {
        oldest->closeUnlessKept();
    }
    if (RecentStream* place = RecentStream::placeFor(id)) {
        *place = {id, timeline};
    }
    return timeline;
}

StreamTimeline* KnownStreams::recent(CUstream handle, const Context& context) noexcept {
    if (!context.notReset() || (isDefaultStream(handle) && Context::current() != context.handle)) {
        return nullptr;
    }
    const Driver& cu = driver();
    CUstreamCaptureStatus status{};
    Id id = legacyId(context.id);
    if (handle != CU_STREAM_LEGACY &&
        (cu.StreamIsCapturing(handle, &status) != CUDA_SUCCESS || status != CU_STREAM_CAPTURE_STATUS_NONE ||
         cu.StreamGetId(handle, &id) != CUDA_SUCCESS)) {
        return nullptr;
    }
    return RecentStream::find(id);
}

// A wrong guess is safe: that timeline gets a new fence only from a call that shows its id, and so from its own stream.
std::shared_ptr<Timeline> KnownStreams::beforeCapture(CUstream handle) {
    const RecentStream* newest = nullptr;
    if (const auto* places = RecentStream::all()) {
        const Context& context = Context::of(handle);
        for (const RecentStream& known : *places) {
            if (known.timeline && &known.timeline->context() == &context && known.timeline->mayBe(handle) &&
                (newest == nullptr || known.id > newest->id)) {
                newest = &known;
            }
        }
    }
    return newest != nullptr ? newest->timeline->shared_from_this() : AllWork::instance().shared_from_this();
}

std::vector<Fence> KnownStreams::fences(const Context& context) {
    std::vector<Fence> queued;
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, known] : all_) {
        if (const auto timeline = known.lock(); timeline && &timeline->context() == &context) {
            queued.push_back({timeline, timeline->now()});
        }
    }
    return queued;
}

} // namespace Mila::Dnn::Compute::Detail
