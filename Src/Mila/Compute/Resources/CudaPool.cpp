#include <Mila/Compute/Cuda/Captures.hpp>
#include <Mila/Compute/Cuda/KnownStreams.hpp>
#include <Mila/Compute/Cuda/ResolvedStream.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Resources/CudaPool.hpp>
#include <Mila/Compute/Resources/CudaSource.hpp>

#include <fmt/format.h>

#include <cstdio>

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

void admitTo(const Pool& pool, int peer, bool toSegments) {
    if (toSegments || pool.canExtend()) {
        static_cast<CudaSource&>(pool.source()).allowPeer(peer);
    }
}

/// What a call's stream means to one device's pool.
struct Meaning {
    Meaning(const StreamRef& stream, const Context& pool) : named(ResolvedStream::of(stream, pool)) {
        ambiguous = stream.link() == nullptr && isDefaultStream(stream.get()) && currentDevice() != pool.device;
        if (ambiguous && Context::current() != nullptr) {
            ofCurrentDevice = ResolvedStream::of(stream, Context::of(stream.get()));
        }
        if (!named) {
            graphs = processWide<Captures>().ofThisThread();
        }
    }

    template <class Action> void forEachStream(const Action& action) const {
        for (const auto* stream : {&named, &ofCurrentDevice}) {
            if (*stream) {
                action(**stream);
            }
        }
    }

    /// Makes the block's free wait for all that the call may concern.
    void markUsers(Pool& pool, const void* block) const {
        forEachStream([&](const ResolvedStream& stream) { pool.recordUse(block, *stream.timeline); });
        std::ranges::for_each(graphs, [&](const auto& graph) { pool.recordUse(block, *graph); });
    }

    /// Whether `named` says it all.
    [[nodiscard]] bool plain() const noexcept { return named && !ambiguous; }

    /// Ends a capture of this thread that no call has shown to the library, if there is one.
    [[nodiscard]] bool failUnseenCapture() const noexcept { return !named && graphs.empty() && Captures::failOwn(); }

    std::optional<ResolvedStream> named; ///< A default stream is that of the pool's device.
    bool ambiguous = false; ///< It is a default stream, and another device is current. Both count.
    std::optional<ResolvedStream> ofCurrentDevice;
    std::vector<std::shared_ptr<Timeline>> graphs; ///< For a call without a stream: what its thread is capturing.
    bool freed = false;
};

constexpr const char* unseenCapture =
    "a call without a stream cannot tell which graph its thread is capturing, so that capture has failed: pass the stream";

/// Frees a block that only the named stream has used, and else notes its users. Empty if that could not be done.
std::optional<Meaning> beginFree(Pool& pool, void* block, std::size_t bytes, const StreamRef& stream,
                                 const Context& context) noexcept {
    for (int attempt = 0; attempt < 2; ++attempt) {
        try {
            Meaning meaning(stream, context);
            if (meaning.named && meaning.plain() && pool.tryDeallocate(block, bytes, *meaning.named->timeline)) {
                meaning.freed = true;
                return meaning;
            }
            if (meaning.named) { // The block has other streams, and one of those may be capturing.
                meaning.graphs = processWide<Captures>().ofThisThread();
                std::erase(meaning.graphs, meaning.named->timeline);
            }
            if (!meaning.plain() || !meaning.graphs.empty()) {
                meaning.markUsers(pool, block);
            }
            if (meaning.failUnseenCapture()) {
                std::fprintf(stderr, "MilaCompute: %s\n", unseenCapture);
            }
            return meaning;
        } catch (const std::invalid_argument&) { // A wrong pointer, which the free reports.
            return std::nullopt;
        } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): the driver or the host may recover.
        }
    }
    // All work is safe to wait for, but says nothing of a graph that is yet to be launched.
    stream.usable() ? Captures::fail(queueOf(stream)) : static_cast<void>(Captures::failOwn());
    return std::nullopt;
}

} // namespace

CudaPool& CudaPool::of(Kind kind, int device, Recipe (*recipe)(const CudaDeviceProps&)) {
    checkOrdinal(device);
    auto& pools = processWide<CudaPools>();
    auto& known = pools.byDevice[static_cast<std::size_t>(device)][static_cast<std::size_t>(kind)];
    if (known == nullptr) [[unlikely]] {
        Recipe made = recipe(CudaDeviceProps::of(device));
        if (const std::scoped_lock lock(pools.mutex); known == nullptr) {
            known = &pools.all.emplace_back(device,
                                            Recipe{onDevice(std::move(made.settings), device), std::move(made.source)});
        }
    }
    return *known;
}

CudaPool::CudaPool(int device, Recipe recipe, CudaPool* parent)
    : device_(device), head_(parent != nullptr ? parent : this), source_(recipe.source.get()),
      context_(&source_->binding()), pool_(std::move(recipe.settings), std::move(recipe.source)) {
    if (parent == nullptr) {
        listLeaksAtExit(pool_);
        Context::onReset([this] { forgetDeadMemory(); });
    }
}

std::shared_ptr<CudaPool> CudaPool::openRegion(std::string name, std::unique_ptr<CudaSource> source) {
    source->bindAs(*source_);
    auto region =
        std::make_shared<CudaPool>(device_, Recipe{pool_.forRegion(std::move(name)), std::move(source)}, this);
    const std::scoped_lock lock(peersMutex_);
    for (const auto [peer, toSegments] : peers_) {
        toSegments ? void(enter()) : void();
        admitTo(region->pool_, peer, toSegments);
    }
    pool_.addRegion({region, &region->pool_});
    return region;
}

void CudaPool::close() noexcept {
    try {
        forgetDeadMemory();
    } catch (const std::bad_alloc&) { // NOLINT(bugprone-empty-catch): the next call tries again.
    }
    pool_.close();
}

const Context& CudaPool::enter() {
    const Context& context = Context::primary(device_);
    if (source_->context() != &context) [[unlikely]] {
        forgetDeadMemory();
        const std::scoped_lock lock(head_->bindingMutex_);
        head_->source_->bind(&context);
    }
    return context;
}

void CudaPool::forgetDeadMemory() {
    const auto dead = [this] { return source_->context() != nullptr && !source_->context()->alive(); };
    if (const Context* context = source_->context(); forked() || context == nullptr || context->notReset()) {
        return;
    }
    if (const std::scoped_lock lock(head_->bindingMutex_); dead()) {
        head_->pool_.abandon();
        head_->source_->bind(nullptr);
    }
}

StreamTimeline* CudaPool::recentRaw(const StreamRef& stream) const noexcept {
    const Context* context = source_->context();
    if (stream.get() == nullptr || stream.link() != nullptr || context == nullptr || pool_.diverted()) {
        return nullptr;
    }
    return KnownStreams::recent(stream.eitherDefault() ? CU_STREAM_PER_THREAD : stream.get(), *context);
}

void* CudaPool::tryAllocateRaw(std::size_t bytes, std::size_t alignment, const StreamRef& stream) {
    StreamTimeline* raw = recentRaw(stream);
    return raw != nullptr && !raw->owesFence() ? pool_.tryAllocate(bytes, alignment, *raw) : nullptr;
}

bool CudaPool::tryDeallocateRaw(void* pointer, std::size_t bytes, const StreamRef& stream) noexcept {
    StreamTimeline* raw = recentRaw(stream);
    return raw != nullptr && !raw->wantsFences() && pool_.tryDeallocate(pointer, bytes, *raw);
}

template <class Take> void* CudaPool::allocateBy(const StreamRef& stream, const Take& take) {
    const Meaning meaning(stream, enter());
    const ScopeExit atEnd([&] { meaning.forEachStream([](const ResolvedStream& each) { each.afterCall(false); }); });
    if (meaning.named && meaning.plain()) {
        return take(*meaning.named->timeline, &*meaning.named);
    }
    if (meaning.failUnseenCapture()) {
        throw std::logic_error(unseenCapture);
    }
    void* block = take(AllWork::instance(), meaning.named ? &*meaning.named : nullptr);
    ScopeExit rollback([&] { pool_.deallocate(block, unknownSize, AllWork::instance()); });
    meaning.markUsers(pool_, block);
    rollback.cancel();
    return block;
}

void* CudaPool::allocate(std::size_t bytes, std::size_t alignment, const StreamRef& stream) {
    if (void* pointer = tryAllocateRaw(bytes, alignment, stream)) {
        return pointer;
    }
    return allocateBy(stream, [&](Timeline& timeline, const ResolvedStream* named) {
        if (void* pointer = pool_.tryAllocate(bytes, alignment, timeline)) {
            return pointer;
        }
        const StreamTimeline::Visit visit(named != nullptr ? named->rawTimeline() : nullptr);
        return pool_.allocate(bytes, alignment, timeline, named == nullptr);
    });
}

void* CudaPool::allocateExtensible(std::size_t bytes, std::size_t capacity, const StreamRef& stream) {
    return allocateBy(stream, [&](Timeline& timeline, const ResolvedStream* named) {
        const StreamTimeline::Visit visit(named != nullptr ? named->rawTimeline() : nullptr);
        return pool_.allocateExtensible(bytes, capacity, timeline, named == nullptr);
    });
}

void CudaPool::extend(void* pointer, std::size_t bytes) {
    enter();
    pool_.extend(pointer, bytes);
}

void CudaPool::deallocate(void* pointer, std::size_t bytes, const StreamRef& stream, bool afterOwn) noexcept {
    if (forked() || pointer == nullptr) {
        return;
    }
    if (StreamTimeline* raw = recentRaw(stream); raw != nullptr && pool_.tryDeallocate(pointer, bytes, *raw)) {
        return raw->afterCall(true, true);
    }
    const Context* context = source_->context();
    const auto meaning =
        context != nullptr && context->alive() ? beginFree(pool_, pointer, bytes, stream, *context) : std::nullopt;
    Timeline& timeline = meaning && meaning->named ? *meaning->named->timeline : pool_.everything();
    if (!(meaning && meaning->freed) && !pool_.tryDeallocate(pointer, bytes, timeline)) {
        afterOwn ? pool_.deallocate(pointer, bytes, timeline)
                 : pool_.deallocateOnTimelineAlone(pointer, bytes, timeline);
    }
    if (meaning && meaning->named) {
        meaning->forEachStream([](const ResolvedStream& each) { each.afterCall(true); });
    } else if (meaning) {
        clearBacklog();
    }
}

void CudaPool::deallocateOnOwnStream(void* pointer, std::size_t bytes) noexcept {
    if (!forked()) {
        pool_.deallocateOnOwnTimeline(pointer, bytes);
    }
}

void CudaPool::clearBacklog() noexcept {
    try {
        pool_.forEachMember([](Pool& member) { member.clearBacklog(); });
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): the next allocation meets it, and can say so.
    }
}

void CudaPool::clearBacklogs() noexcept {
    if (driverIsInUse()) {
        for (const auto& kinds : processWide<CudaPools>().byDevice) {
            for (CudaPool* pool : kinds) {
                pool != nullptr ? pool->clearBacklog() : void();
            }
        }
    }
}

void CudaPool::recordUse(const void* pointer, const StreamRef& stream, bool order) {
    const bool direct =
        stream.link() != nullptr && !pool_.diverted() && StreamLink::Question(*stream.link(), context())();
    if (direct && (!pool_.recordUse(pointer, *stream.timeline()) || !order)) {
        return;
    }
    const Meaning meaning(stream, enter());
    if (!meaning.named) {
        pool_.recordUse(pointer, pool_.everything());
        return meaning.markUsers(pool_, pointer);
    }
    meaning.forEachStream([&](const ResolvedStream& user) {
        if (const auto earlierWork = pool_.recordUse(pointer, *user.timeline); earlierWork && order) {
            user.follow(*earlierWork);
        }
        user.afterCall(false);
    });
}

void CudaPool::trim() {
    driver();
    forgetDeadMemory();
    pool_.trim();
    StreamTimeline::relax();
}

void CudaPool::allowPeer(int peer) {
    if (!canAccessPeer(peer, device_)) {
        throw CudaError(CudaError::Cause::call,
                        fmt::format("device {} cannot access the memory of device {}", peer, device_),
                        CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    }
    if (peer != device_) {
        enter();
        head_->admit(peer, true);
    }
}

void CudaPool::admit(int peer, bool toSegments) {
    const std::scoped_lock lock(peersMutex_);
    peers_[peer] |= toSegments;
    pool_.forEachMember([=](const Pool& member) { admitTo(member, peer, toSegments); });
}

void CudaPool::allowPeersAsCudaMallocWould() {
    constexpr int mostPeers = 8; // Of a device, without a switch between them.
    forgetDeadMemory();
    for (int peer = 0, allowed = 0; peer < driver().deviceCount && allowed < mostPeers; ++peer) {
        if (peer != device_ && canAccessPeer(peer, device_)) {
            head_->admit(peer, false);
            ++allowed;
        }
    }
}

} // namespace Mila::Dnn::Compute::Detail
