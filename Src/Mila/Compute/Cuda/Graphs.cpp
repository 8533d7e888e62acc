#include <Mila/Compute/Cuda/Graphs.hpp>
#include <Mila/Compute/Cuda/KnownStreams.hpp>
#include <Mila/Compute/Cuda/SpareEvents.hpp>

namespace Mila::Dnn::Compute::Detail {

GraphMemory::~GraphMemory() {
    end();
    for (const auto& [context, event] : events_) {
        if (event != nullptr) {
            processWide<SpareEvents>().give(*context, event);
        }
    }
}

void GraphMemory::end() noexcept {
    if (!forked()) { // Where a lost thread may hold the mutex.
        const std::scoped_lock lock(mutex_);
        for (const auto& [stream, timeline] : std::exchange(timelines_, {})) {
            timeline->end(outlivedByLaunches);
        }
    }
}

std::shared_ptr<GraphTimeline> GraphMemory::timelineOf(CUstream stream, Timeline* own) {
    const Key key{stream, own, stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id()};
    std::unique_lock lock(mutex_);
    if (const auto known = timelines_.find(key); known != timelines_.end()) {
        return known->second;
    }
    lock.unlock();
    auto fresh = std::make_shared<GraphTimeline>(
        own != nullptr ? own->shared_from_this() : KnownStreams::beforeCapture(stream), partition_, owned_);
    lock.lock();
    return timelines_.emplace(key, std::move(fresh)).first->second;
}

CUevent GraphMemory::makeEvent(const Context& context) {
    const std::scoped_lock lock(mutex_);
    CUevent& event = events_.emplace_back(&context, nullptr).second;
    check(processWide<SpareEvents>().take(context, event), "cuEventCreate");
    return event;
}

std::shared_ptr<GraphAnchor> GraphAnchor::attach(CUgraph graph, std::shared_ptr<GraphMemory> memory,
                                                 const Context& context) {
    using Owner = std::shared_ptr<GraphAnchor>;
    const ContextScope scope(context);
    Owner made = std::make_shared<GraphAnchor>(GraphAnchor{std::move(memory), &context});
    auto owner = std::make_unique<Owner>(made);
    const auto destroy = [](void* pointer) { delete static_cast<Owner*>(pointer); };
    check(scope->UserObjectCreate(&made->object, owner.get(), destroy, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
          "cuUserObjectCreate");
    static_cast<void>(owner.release()); // NOLINT(bugprone-unused-return-value): the object has it.
    if (const CUresult result = scope->GraphRetainUserObject(graph, made->object, 1, CU_GRAPH_USER_OBJECT_MOVE);
        result != CUDA_SUCCESS) {
        made->memory.reset();
        dispose([object = made->object] { return driver().UserObjectRelease(object, 1); });
        fail(result, "cuGraphRetainUserObject");
    }
    return made;
}

Graphs::Loan::Loan(std::shared_ptr<GraphMemory> memory, std::function<bool(CUstream)> belongs) {
    auto& graphs = processWide<Graphs>();
    const std::scoped_lock lock(graphs.mutex_);
    offer_ = graphs.offers_.insert(graphs.offers_.begin(), {std::move(memory), std::move(belongs)});
}

Graphs::Loan::~Loan() {
    if (auto& graphs = processWide<Graphs>(); !forked()) {
        const std::scoped_lock lock(graphs.mutex_);
        graphs.offers_.erase(offer_);
    }
}

Graphs::Graphs() {
    Context::onReset([this] { endThoseReset(); });
}

// A reset does not destroy the user objects of the executables that it takes.
void Graphs::endThoseReset() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, capture] : captures_) {
        if (const auto memory = capture.memory.lock(); memory && !capture.context->alive()) {
            memory->end();
        }
    }
}

std::shared_ptr<GraphMemory> Graphs::memoryOf(const CaptureInfo& capture) {
    std::unique_lock lock(mutex_);
    if (const auto known = captures_.find(capture.id); known != captures_.end()) {
        if (auto memory = known->second.memory.lock()) {
            return memory;
        }
    }
    lock.unlock();
    const Context& context = Context::of(capture.stream); // Which may call `endThoseReset`.
    lock.lock();
    std::erase_if(captures_, [](const auto& entry) { return entry.second.memory.expired(); });
    const auto entry = captures_.try_emplace(capture.id, Capture{{}, {}, &context}).first;
    if (auto memory = entry->second.memory.lock()) {
        return memory;
    }
    const auto offer = std::ranges::find_if(offers_, [&](const Offer& known) { return known.belongs(capture.stream); });
    auto memory = offer != offers_.end() ? offer->memory : std::make_shared<GraphMemory>();
    if (offer == offers_.end()) {
        entry->second.anchor = GraphAnchor::attach(capture.graph, memory, context);
    }
    entry->second.memory = memory;
    return memory;
}

std::weak_ptr<GraphAnchor> Graphs::anchorOf(CUstream stream) {
    const std::scoped_lock lock(mutex_);
    if (captures_.empty() || !capturing(stream)) {
        return {};
    }
    const CaptureInfo capture(stream);
    const auto known = capture.status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? captures_.find(capture.id) : captures_.end();
    return known != captures_.end() ? known->second.anchor : std::weak_ptr<GraphAnchor>();
}

} // namespace Mila::Dnn::Compute::Detail
