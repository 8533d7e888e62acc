#include <Mila/Compute/Cuda/Captures.hpp>
#include <Mila/Compute/Cuda/KnownStreams.hpp>
#include <Mila/Compute/Cuda/ResolvedStream.hpp>

namespace Mila::Dnn::Compute::Detail {
namespace {

ResolvedStream resolveRaw(CUstream handle, const Context& defaults) {
    const ContextScope scope(defaults.forStream(handle));
    if (capturing(handle)) {
        const auto graph = processWide<Captures>().enter(handle, nullptr);
        return {graph ? graph : AllWork::instance().shared_from_this(), nullptr, &defaults, handle, true};
    }
    const auto timeline = processWide<KnownStreams>().find(handle);
    return {timeline, timeline.get(), &timeline->context(), handle, true};
}

} // namespace

std::optional<ResolvedStream> ResolvedStream::of(const StreamRef& stream, const Context& defaults) {
    StreamLink* link = stream.link();
    if (link == nullptr) {
        if (stream.get() == nullptr) {
            return std::nullopt;
        }
        // The two default streams follow each other, so a thread's own stands for both. A green context has only one.
        const bool own = stream.eitherDefault() && defaults.forStream(CU_STREAM_LEGACY) == defaults.handle;
        return resolveRaw(own ? CU_STREAM_PER_THREAD : stream.get(), defaults);
    }
    if (stream.get() == CU_STREAM_LEGACY) {
        return link->usable() ? std::optional(resolveRaw(CU_STREAM_LEGACY, link->context())) : std::nullopt;
    }
    const BiasedLock::Guard handleStays(link->lock());
    if (!link->usable()) {
        return std::nullopt;
    }
    auto& own = static_cast<StreamTimeline&>(link->timeline());
    Captures::noteUser(own);
    const auto graph = capturing(stream.get()) ? processWide<Captures>().enter(stream.get(), &own) : nullptr;
    return ResolvedStream{graph ? graph : own.shared_from_this(), graph ? nullptr : &own, &link->context(),
                          stream.get()};
}

void ResolvedStream::follow(const Fence& earlier) const {
    const ContextScope scope(context->forStream(handle));
    const auto capture = stream == nullptr ? std::optional(CaptureInfo(handle)) : std::nullopt;
    if (auto* branch = dynamic_cast<GraphTimeline*>(earlier.timeline.get()); branch != nullptr && capture) {
        return branch->precede(*capture); // Outside its capture, a graph's work is ordered by its launches.
    }
    auto* first = dynamic_cast<StreamTimeline*>(earlier.timeline.get());
    if (first == nullptr || (capture && (capture->status != CU_STREAM_CAPTURE_STATUS_ACTIVE || first->mayBe(handle)))) {
        return;
    }
    first->withEvent(earlier.ticket, [&](CUevent event) {
        const ContextScope own(context->forStream(handle));
        if (!capture) {
            return check(own->StreamWaitEvent(handle, event, 0), "cuStreamWaitEvent");
        }
        // Each launch waits for what the event holds then, so the graph needs one that is never recorded again.
        const HelperStream relay(first->context());
        const ContextScope theirs(first->context());
        CUevent lasting = processWide<Graphs>().memoryOf(*capture)->makeEvent(first->context());
        check(theirs->StreamWaitEvent(relay.get(), event, 0), "cuStreamWaitEvent");
        check(theirs->EventRecord(lasting, relay.get()), "cuEventRecord");
        check(ContextScope(*context)->StreamWaitEvent(handle, lasting, CU_EVENT_WAIT_EXTERNAL), "cuStreamWaitEvent");
    });
}

CUstream queueOf(const StreamRef& stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    if (stream.eitherDefault() && Context::current() != nullptr) {
        driver().StreamIsCapturing(CU_STREAM_PER_THREAD, &status); // Which a green context refuses.
    }
    return status != CU_STREAM_CAPTURE_STATUS_NONE ? CU_STREAM_PER_THREAD : stream.get();
}

} // namespace Mila::Dnn::Compute::Detail
