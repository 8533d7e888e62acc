#include <Mila/Compute/Cuda/AllWork.hpp>
#include <Mila/Compute/Cuda/StreamTimeline.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Resources/CudaPool.hpp>
#include <Mila/Compute/Resources/CudaSource.hpp>

#include <fmt/format.h>

namespace Mila::Dnn::Compute::Detail {
namespace {

struct CudaPools {
    static constexpr const char* processName = "CudaPools";
    std::mutex mutex;
    std::list<CudaPool> all;
    using ByKind = std::array<std::atomic<CudaPool*>, 3>;
    std::vector<ByKind> byDevice = std::vector<ByKind>(static_cast<std::size_t>(driver().deviceCount));
};

Pool::Settings onDevice(Pool::Settings settings, int device) {
    settings.name = fmt::format("{} on device {}", settings.name, device);
    settings.everything = AllWork::instance().shared_from_this();
    return settings;
}

Timeline& timelineOf(const StreamTimeline::Resolved& resolved) {
    return resolved.timeline ? *resolved.timeline : AllWork::instance();
}

/// A call without a stream may concern any graph that its thread is capturing.
std::vector<std::shared_ptr<Timeline>> graphsBeside(const StreamTimeline::Resolved& resolved) {
    return resolved.timeline ? std::vector<std::shared_ptr<Timeline>>() : processWide<Captures>().begunByThisThread();
}

void* keepFor(const std::vector<std::shared_ptr<Timeline>>& graphs, Pool& pool, void* block) {
    for (const auto& graph : graphs) {
        pool.recordUse(block, *graph);
    }
    return block;
}

} // namespace

CudaPool& CudaPool::of(Kind kind, int device, Recipe (*recipe)(const CudaDeviceProps&)) {
    checkOrdinal(device);
    auto& pools = processWide<CudaPools>();
    auto& known = pools.byDevice[static_cast<std::size_t>(device)][static_cast<std::size_t>(kind)];
    if (known == nullptr) [[unlikely]] {
        Recipe made = recipe(CudaDeviceProps::of(device));
        if (const std::scoped_lock lock(pools.mutex); known == nullptr) {
            known = &pools.all.emplace_back(device, std::move(made));
        }
    }
    return *known;
}

CudaPool::CudaPool(int device, Recipe recipe)
    : device_(device), source_(recipe.source.get()),
      pool_(onDevice(std::move(recipe.settings), device), std::move(recipe.source)) {
    listLeaksAtExit(pool_);
    Context::onReset([this] { forgetDeadMemory(); });
}

const Context& CudaPool::enter() {
    const Context& context = Context::primary(device_);
    if (source_->context() != &context) [[unlikely]] {
        forgetDeadMemory();
        const std::scoped_lock lock(bindingMutex_);
        source_->bind(&context);
    }
    return context;
}

void CudaPool::forgetDeadMemory() {
    const std::scoped_lock lock(bindingMutex_);
    if (const Context* context = source_->context(); context != nullptr && !context->alive()) {
        pool_.abandon();
        source_->bind(nullptr);
    }
}

StreamTimeline* CudaPool::recentRaw(const StreamRef& stream) const noexcept {
    const Context* context = source_->context();
    const bool raw = stream.get() != nullptr && stream.timeline() == nullptr;
    return raw && context != nullptr && !pool_.diverted() ? StreamTimeline::recent(stream.get(), *context) : nullptr;
}

void* CudaPool::tryAllocateRaw(std::size_t bytes, std::size_t alignment, const StreamRef& stream) {
    StreamTimeline* raw = recentRaw(stream);
    return raw != nullptr ? pool_.tryAllocate(bytes, alignment, *raw) : nullptr;
}

bool CudaPool::tryDeallocateRaw(void* pointer, std::size_t bytes, const StreamRef& stream) noexcept {
    StreamTimeline* raw = recentRaw(stream);
    return raw != nullptr && !raw->wantsFence() && pool_.tryDeallocate(pointer, bytes, *raw);
}

void* CudaPool::allocate(std::size_t bytes, std::size_t alignment, const StreamRef& stream) {
    if (void* pointer = tryAllocateRaw(bytes, alignment, stream)) {
        return pointer;
    }
    const auto resolved = StreamTimeline::resolve(stream, enter());
    const auto graphs = graphsBeside(resolved);
    Timeline& timeline = timelineOf(resolved);
    void* pointer = pool_.tryAllocate(bytes, alignment, timeline);
    return keepFor(graphs, pool_, pointer != nullptr ? pointer : pool_.allocate(bytes, alignment, timeline));
}

void* CudaPool::allocateExtensible(std::size_t bytes, std::size_t capacity, const StreamRef& stream) {
    const auto resolved = StreamTimeline::resolve(stream, enter());
    const auto graphs = graphsBeside(resolved);
    return keepFor(graphs, pool_, pool_.allocateExtensible(bytes, capacity, timelineOf(resolved)));
}

void CudaPool::extend(void* pointer, std::size_t bytes) {
    enter();
    pool_.extend(pointer, bytes);
}

void CudaPool::deallocate(void* pointer, std::size_t bytes, const StreamRef& stream) noexcept {
    if (forked() || pointer == nullptr) {
        return;
    }
    if (StreamTimeline* raw = recentRaw(stream); raw != nullptr && pool_.tryDeallocate(pointer, bytes, *raw)) {
        return raw->fence(stream.get());
    }
    StreamTimeline::Resolved resolved;
    if (const Context* context = source_->context(); context != nullptr && context->alive()) {
        try {
            resolved = StreamTimeline::resolve(stream, *context);
            keepFor(graphsBeside(resolved), pool_, pointer);
        } catch (const std::exception&) { // A faulted device or a wrong pointer. All work is safe to wait for.
            resolved = {};
        }
    }
    if (Timeline& timeline = timelineOf(resolved); !pool_.tryDeallocate(pointer, bytes, timeline)) {
        pool_.deallocate(pointer, bytes, timeline);
    }
    if (resolved.raw != nullptr) {
        resolved.raw->fence(stream.get());
    }
}

void CudaPool::recordUse(const void* pointer, const StreamRef& stream, bool order) {
    StreamTimeline::Resolved resolved;
    Timeline* timeline = stream.timeline();
    if (timeline == nullptr || timeline->closed() || pool_.diverted()) {
        resolved = StreamTimeline::resolve(stream, enter());
        timeline = &timelineOf(resolved);
    }
    const auto earlierWork = pool_.recordUse(pointer, *timeline);
    if (order && earlierWork && stream.usable()) {
        StreamTimeline::order(*earlierWork, stream.get(), enter());
    }
}

void CudaPool::trim() {
    driver();
    forgetDeadMemory();
    pool_.trim();
}

void CudaPool::allowPeer(int peer) {
    if (!canAccessPeer(peer, device_)) {
        throw CudaError(CudaError::Cause::call,
                        fmt::format("device {} cannot access the memory of device {}", peer, device_),
                        CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    }
    if (peer != device_) {
        enter();
        source_->allowPeer(peer);
    }
}

} // namespace Mila::Dnn::Compute::Detail
