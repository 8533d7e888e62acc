// Allocating and freeing.
#include "Device.hpp"

#include "Events.hpp"

#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>

namespace Mila::Python {
namespace {

using Level = History::Level;

/// Those of PyTorch's parts that hold tensors for others let go of what they can.
void freeMemoryElsewhere() {
    auto* registry = c10::FreeCudaMemoryCallbacksRegistry();
    for (const auto& name : registry->Keys()) {
        registry->Create(name)->Execute();
    }
}

} // namespace

Device::Device(DeviceIndex index, Books& books)
    : index_(index), books_(&books), resource_(index), native_(*books.native, index),
      pools_(*books.native, index, !resource_.pool().reusesMemory()) {
    books.ledger.addDevice();
    resource_.pool().watchPages([this](Detail::Span page, bool taken) {
        notePages(page, taken);
        books_->history.add(taken ? History::Entry::SEGMENT_MAP : History::Entry::SEGMENT_UNMAP, index_, page);
    });
}

void* Device::allocate(std::size_t bytes, const TorchStream& stream, NamedRegions::Named* region) {
    const History::Call call(books_->history, Level::STATE);
    if (pending_.any()) [[unlikely]] {
        collect();
    }
    Request request{bytes, stream, resourceOf(region), pools_.anyRoute() ? pools_.placeFor(stream) : std::nullopt};
    void* pointer = nullptr;
    try {
        pointer = take(request);
    } catch (const OutOfMemory&) {
        pointer = takeAtLimit(request);
    }
    open(pointer, request, call.stack());
    return pointer;
}

void* Device::take(const Request& request) {
    const auto& [bytes, stream, resource, place] = request;
    if (!place) [[likely]] {
        return stream.use([&](const StreamRef& ref) {
            if (hasJustWaited() && ref.timeline() != nullptr) [[unlikely]] { // Programs expect freed memory back then.
                request.resource.pool().pollFor(*ref.timeline());
            }
            return request.resource.allocateAsync(request.bytes, ref);
        });
    }
    if (place->native) {
        return takeNative(bytes, stream, place->pool);
    }
    void* pointer = resource.pool().tryAllocate(bytes, 1, *place->timeline);
    if (pointer == nullptr) {
        pointer = resource.startedPool().allocate(bytes, 1, *place->timeline);
        notePoolSize(place->pool, place->timeline->partition());
    }
    return pointer;
}

// Its failure becomes ours, so that each is counted and observed once, and only after our idle pages have gone.
void* Device::takeNative(std::size_t bytes, const TorchStream& stream, MempoolId_t pool) {
    const auto attempt = [&]() -> void* {
        const std::size_t allowed = allowedBytes();
        const std::size_t room = std::min(Detail::beyond(allowed, resource_.pool().heldBytes()), totalBytes());
        try {
            return native_.within(pool, [&](Torch::CUDAAllocator& allocator) {
                allocator.setMemoryFraction(static_cast<double>(room) / static_cast<double>(totalBytes()), index_);
                return allocator.raw_alloc_with_stream(bytes, stream.handle());
            });
        } catch (const c10::OutOfMemoryError&) {
            return nullptr;
        }
    };
    void* pointer = attempt();
    if (pointer == nullptr) {
        resource_.trim();
        pointer = attempt();
    }
    if (pointer == nullptr) {
        const MemoryStatistics now = resource_.statistics();
        throw OutOfMemory(resource_.pool().name(), {bytes, now.liveBytes, now.heldBytes,
                                                    resource_.pool().source().freeBytes(), resource_.pool().limit()});
    }
    return pointer;
}

void* Device::takeAtLimit(Request& request) {
    const auto failure = std::current_exception();
    const auto inUse = [this] { return resource_.statistics().liveBytes + nativeBytes_; };
    const std::size_t before = inUse();
    freeMemoryElsewhere();
    collect(true);
    if (nativeBytes_ != 0 && !pools_.anyRoute()) {
        native_->emptyCache();
    }
    std::vector<std::optional<Place>> places;
    if (inUse() < before) {
        places.push_back(request.place);
    }
    if (!request.place && !request.stream.capturing()) {
        std::ranges::move(pools_.lenders(request.stream), std::back_inserter(places));
    }
    for (auto& other : places) {
        try {
            request.place = std::move(other);
            return take(request);
        } catch (const OutOfMemory&) { // NOLINT(bugprone-empty-catch): the first failure is the one to report.
        }
    }
    std::rethrow_exception(failure);
}

void* Device::takeAt(void* pointer, const Request& request) {
    const auto& [bytes, stream, resource, place] = request;
    Timeline* timeline = place ? place->timeline.get() : stream.use(std::mem_fn(&StreamRef::timeline));
    const bool usable = timeline != nullptr && (place || !stream.capturing());
    return usable ? resource.startedPool().allocateAt(pointer, bytes, *timeline) : nullptr;
}

void* Device::allocateAt(void* pointer, std::size_t bytes, const TorchStream& stream, const NativeAt& nativeAt) {
    const History::Call call(books_->history, Level::STATE);
    collect();
    Request request{bytes, stream, resourceOf(NamedRegions::instance().current()), pools_.placeFor(stream)};
    if (auto& place = request.place; takeAt(pointer, request) == nullptr) {
        TORCH_CHECK(place ? place->native : nativeBytes_ != 0, "there is no free block of ", bytes, " bytes at ",
                    pointer, " for this stream and memory pool");
        place = Place{{}, place ? place->pool : defaultPool, nullptr, true, {}};
        native_.within(place->pool, nativeAt).release_context();
    }
    open(pointer, request, call.stack());
    return pointer;
}

void Device::open(void* pointer, Request& request, const Stack& stack) {
    Allocation allocation{request.bytes, request.stream, index_, nullptr, &request.resource};
    if (request.place || stack) [[unlikely]] {
        allocation.extras = std::make_shared<Place>(std::move(request.place).value_or(Place()));
        allocation.extras->stack = stack;
    }
    noteChange(pointer, allocation, true, books_->ledger.open(pointer, allocation));
}

void Device::free(void* pointer, Allocation allocation, std::size_t allocatedBytes) {
    const History::Call call(books_->history, Level::ALL);
    noteChange(pointer, allocation, false, allocatedBytes);
    if (allocation.extras) [[unlikely]] { // A checkpoint may keep the rest.
        allocation.extras->exported.reset();
    }
    if (allocation.awaitsUsers()) [[unlikely]] {
        return pending_.add(pointer, std::move(allocation));
    }
    giveBack(pointer, allocation);
    if (allocation.hasUsers()) [[unlikely]] {
        settleFigures();
        // An event for one that is capturing would come later, from any thread, and could fall into the next capture.
        std::erase_if(allocation.extras->users, std::mem_fn(&TorchStream::capturing));
        allocation.hasUsers() ? stillActive_.add(pointer, std::move(allocation)) : books_->ledger.settle(allocation);
    }
}

// A tensor belongs to the stream that it was made on, whichever is current when it goes.
void Device::giveBack(void* pointer, const Allocation& allocation) {
    if (books_->history.watched()) [[unlikely]] {
        books_->history.add(History::Entry::FREE_COMPLETED, index_, {Detail::toAddress(pointer), allocation.bytes},
                            allocation.stream.handle(), allocation.pool());
        noteStitch(pointer, allocation, false);
    }
    const CudaResource& resource = *allocation.resource;
    if (allocation.ordinary()) [[likely]] {
        allocation.stream.use(
            [&](const StreamRef& own) { resource.deallocateOnOwnStream(pointer, allocation.bytes, own); });
    } else if (allocation.native()) {
        native_.deallocate(pointer);
    } else if (Timeline& timeline = *allocation.extras->timeline; timeline.closed()) {
        // A graph's outputs are read on any stream, unrecorded. PyTorch gives such memory back only with `cudaFree`.
        resource.pool().deallocate(pointer, allocation.bytes, resource.pool().everything());
    } else if (!resource.pool().tryDeallocate(pointer, allocation.bytes, timeline)) {
        resource.pool().deallocate(pointer, allocation.bytes, timeline);
    }
}

void Device::recordUse(void* pointer, const TorchStream& user) {
    if (books_->ledger.addUser(pointer, user)) {
        user.use([&](const StreamRef& stream) { resource_.delayFree(pointer, stream); });
    }
}

void Device::collect(bool wait) {
    using namespace std::chrono_literals;
    do {
        for (const auto& ended : pending_.collect()) {
            books_->ledger.settle(ended.allocation);
            giveBack(ended.pointer, ended.allocation);
        }
    } while (wait && pending_.anyBusy() && (std::this_thread::sleep_for(20us), true));
}

void Device::emptyCache(MempoolId_t pool) {
    pools_.dropFailed(TorchStream());
    collect(true);
    if (pool == defaultPool) {
        resource_.trim();
    } else if (const std::uint64_t partition = partitionOf(pool); partition != 0) {
        resource_.startedPool().trim(partition);
    }
}

std::shared_ptr<Device::Checkpoint> Device::checkpoint(MempoolId_t pool) {
    auto made = std::make_shared<Checkpoint>();
    made->pool = pool;
    collect(true);
    if (pools_.isNative(pool)) {
        made->native = native_->getCheckpointState(index_, pool);
    }
    made->live = books_->ledger.all(index_, pool);
    return made;
}

std::vector<void*> Device::restore(const Checkpoint& checkpoint) {
    const History::Call call(books_->history, Level::STATE);
    TORCH_CHECK(pools_.isNative(checkpoint.pool) == static_cast<bool>(checkpoint.native),
                "this memory pool has changed its allocator since the checkpoint");
    std::vector<void*> freed;
    for (const auto& [pointer, allocation] : books_->ledger.all(index_, checkpoint.pool)) {
        if (auto closed = books_->ledger.close(pointer)) {
            free(pointer, std::move(closed->first), closed->second);
            freed.push_back(pointer);
        }
    }
    collect(true);
    if (checkpoint.native) {
        for (c10::DataPtr& block : native_->setCheckpointPoolState(index_, checkpoint.native).dataptrs_allocd) {
            block.release_context();
        }
    }
    for (const auto& [pointer, was] : checkpoint.live) {
        Request request{was.bytes, was.stream, *was.resource,
                        Place{{}, checkpoint.pool, was.extras->timeline, was.native(), {}}};
        TORCH_CHECK(was.native() || takeAt(pointer, request) != nullptr, "the checkpoint's block at ", pointer,
                    " is no longer free in its memory pool");
        open(pointer, request, was.extras->stack ? was.extras->stack : call.stack());
    }
    return freed;
}

std::size_t Device::totalBytes() const { return CudaDeviceProps::of(index_).totalGlobalMem; }

void Device::setFraction(double fraction) {
    TORCH_CHECK_VALUE(fraction >= 0 && fraction <= 1, "Invalid fraction value: ", fraction, ". Allowed range: 0~1");
    fraction_ = fraction;
    applyLimit();
}

std::size_t Device::allowedBytes() const {
    const double share = fraction_;
    return share < 1 ? static_cast<std::size_t>(share * static_cast<double>(totalBytes())) : Detail::unbounded;
}

void Device::applyLimit() {
    const std::size_t allowed = allowedBytes();
    resource_.setLimit(allowed != Detail::unbounded ? std::optional(Detail::beyond(allowed, nativeBytes_.load()))
                                                    : std::nullopt);
}

void Device::noteNativeSegment(const History::Entry& entry, bool taken) {
    taken ? nativeBytes_ += entry.size_ : nativeBytes_ -= entry.size_;
    if (fraction_ < 1) {
        applyLimit();
    }
    notePages({entry.addr_, entry.size_}, taken);
    if (entry.mempool_ != defaultPool) {
        const Detail::Mutex::Guard guard(poolFiguresMutex_);
        auto& held = poolFigures_[entry.mempool_].held;
        taken ? held.increase(entry.size_) : held.decrease(entry.size_);
    }
    books_->history.add(entry.action_, index_, {entry.addr_, entry.size_}, static_cast<cudaStream_t>(entry.stream_),
                        entry.mempool_);
}

} // namespace Mila::Python
