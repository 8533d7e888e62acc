#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Cuda/Pointers.hpp>
#include <Mila/Compute/CudaTensor/CudaConvertKernel.hpp>
#include <Mila/Compute/CudaTensor/CudaCopyKernel.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Resources/CudaPinnedMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaStaging.hpp>
#include <Mila/Compute/Tensor/AnyTensor.hpp>

#include <cstring>

namespace Mila::Dnn::Compute::Detail {
namespace {

using Axis = CopyPlan::Axis;

// Below this, calling threads costs more than they gain over the driver's own staging.
constexpr std::size_t leastStagedBytes = 12 * mebibyte;
constexpr std::size_t largestPitch = std::numeric_limits<int>::max();
constexpr std::size_t leastRowBytes = 512; // Of rows that the copy engines take over the link at full speed.
constexpr std::size_t stridedRelayBytes = 8 * mebibyte;
constexpr std::size_t mostUnawaitedBytes = 64 << 10;

/// The contexts of a copy between two devices, which virtual memory needs to be told.
struct Peers {
    static std::optional<Peers> of(Bytes from, Bytes to) {
        if (from.kind != MemoryKind::device || to.kind != MemoryKind::device || driver().deviceCount == 1) {
            return std::nullopt;
        }
        const Peers peers{Context::primary(deviceOf(from.start)).handle, Context::primary(deviceOf(to.start)).handle};
        return peers.from != peers.to ? std::optional(peers) : std::nullopt;
    }

    CUcontext from;
    CUcontext to;
};

template <class Copy> Copy describeRows(Address from, Address to, std::size_t runBytes, const Axis& rows) {
    Copy copy{};
    copy.srcMemoryType = copy.dstMemoryType =
        std::is_same_v<Copy, CUDA_MEMCPY2D> ? CU_MEMORYTYPE_UNIFIED : CU_MEMORYTYPE_DEVICE;
    copy.srcDevice = from;
    copy.dstDevice = to;
    copy.srcPitch = rows.fromStep;
    copy.dstPitch = rows.toStep;
    copy.WidthInBytes = runBytes;
    copy.Height = rows.count;
    return copy;
}

void copyRows(const CudaQueue& queue, Address from, Address to, std::size_t runBytes, const Axis& rows,
              const std::optional<Peers>& peers) {
    if (rows.count == 1) {
        check(peers ? queue->MemcpyPeerAsync(to, peers->to, from, peers->from, runBytes, queue.get())
                    : queue->MemcpyAsync(to, from, runBytes, queue.get()),
              "cuMemcpyAsync");
    } else if (peers) {
        auto copy = describeRows<CUDA_MEMCPY3D_PEER>(from, to, runBytes, rows);
        copy.srcContext = peers->from;
        copy.dstContext = peers->to;
        copy.Depth = 1;
        check(queue->Memcpy3DPeerAsync(&copy, queue.get()), "cuMemcpy3DPeerAsync");
    } else {
        const auto copy = describeRows<CUDA_MEMCPY2D>(from, to, runBytes, rows);
        check(queue->Memcpy2DAsync(&copy, queue.get()), "cuMemcpy2DAsync");
    }
}

// The longest axis that the driver can step over makes the rows, and a loop takes the others.
void copyByDriver(const CudaQueue& queue, Bytes from, Bytes to, CopyPlan plan) {
    const auto peers = Peers::of(from, to);
    const auto asRows = [&](const Axis& axis) {
        const auto [least, most] = std::minmax(axis.fromStep, axis.toStep);
        return least >= plan.runBytes && most <= largestPitch ? axis.count : 0;
    };
    Axis rows;
    if (const auto best = std::ranges::max_element(plan.axes, {}, asRows);
        best != plan.axes.end() && asRows(*best) != 0) {
        rows = *best;
        plan.axes.erase(best);
    }
    CopyPlan::forEachOffset(plan.axes, [&](std::size_t source, std::size_t target) {
        copyRows(queue, toAddress(from.start + source), toAddress(to.start + target), plan.runBytes, rows, peers);
    });
}

/// Neither side is pageable.
void queueCopy(const CudaQueue& queue, Bytes from, Bytes to, const CopyPlan& plan) {
    const bool longRowsOverLink = plan.axes.size() == 1 && plan.runBytes >= leastRowBytes &&
                                  plan.axes[0].fromStep >= plan.runBytes &&
                                  (from.kind == MemoryKind::pinned || to.kind == MemoryKind::pinned);
    if (plan.axes.empty() || longRowsOverLink || !copyByKernel(queue, from, to, plan)) {
        copyByDriver(queue, from, to, plan);
    }
}

/// A strided copy to or from pageable memory, by way of dense pinned memory. False if there is none to be had.
bool relayStrided(const CudaQueue& queue, Bytes from, Bytes to, const CopyPlan& plan, const StreamRef& stream) {
    const CudaPinnedMemoryResource pinned(deviceOfStream(stream));
    const StreamRef ordered = stream.usable() ? stream : queue.get();
    if (const auto limit = pinned.pool().limit();
        limit && pinned.pool().heldBytes() + roundUp(plan.bytes(), System::hugePageBytes) > *limit) {
        return false; // At its limit the pool would wait for other streams.
    }
    Bytes relay{nullptr, MemoryKind::pinned, true};
    try {
        relay.start = static_cast<std::byte*>(pinned.allocateAsync(plan.bytes(), ordered));
    } catch (const OutOfMemory&) {
        return false;
    }
    const ScopeExit atEnd([&] { pinned.deallocateAsync(relay.start, plan.bytes(), ordered); });
    if (from.kind == MemoryKind::cpu) {
        copyOnHost(from.start, relay.start, plan.withDense(&Axis::toStep));
        if (plan.bytes() > mostUnawaitedBytes) { // Or a busy stream would have them all pinned at once.
            queue.wait();
        }
        queueCopy(queue, relay, to, plan.withDense(&Axis::fromStep));
    } else {
        queueCopy(queue, from, relay, plan.withDense(&Axis::toStep));
        queue.wait();
        copyOnHost(relay.start, to.start, plan.withDense(&Axis::fromStep));
    }
    return true;
}

/// Stages a run of device memory. `copy(pinned, offset, bytes)` serves the host's side, on several threads.
template <class Copy> void stageRun(bool toHost, const std::byte* start, std::size_t bytes, const Copy& copy) {
    const std::array run{Span{toAddress(start), bytes}};
    const auto copyPart = [&](std::size_t /*span*/, Span part, std::byte* pinned, std::size_t /*following*/) {
        copy(pinned, part.address - run[0].address, part.size);
    };
    stage({.toHost = toHost, .spans = run, .copy = copyPart}, deviceOf(start));
}

/// Whether the driver is done with the host's memory when a copy's call returns. It is not if the device
/// reaches that in place.
bool stagedByDriver(Bytes host, Bytes other) {
    return !host.pageLocked && other.kind == MemoryKind::device &&
           CudaDeviceProps::of(deviceOf(other.start)).pageableMemoryAccessUsesHostPageTables == 0;
}

/// Repeats `pattern` over a run. False if the driver has no call for that size.
bool setRun(const CudaQueue& queue, Address to, std::span<const std::byte> pattern, std::size_t runBytes) {
    for (const std::size_t period : {1U, 2U, 4U}) {
        if (pattern.size() % period != 0 || to % period != 0 ||
            !std::equal(pattern.begin() + static_cast<std::ptrdiff_t>(period), pattern.end(), pattern.begin())) {
            continue;
        }
        unsigned value = 0;
        std::memcpy(&value, pattern.data(), period);
        check(period == 1   ? queue->MemsetD8Async(to, static_cast<unsigned char>(value), runBytes, queue.get())
              : period == 2 ? queue->MemsetD16Async(to, static_cast<unsigned short>(value), runBytes / 2, queue.get())
                            : queue->MemsetD32Async(to, value, runBytes / 4, queue.get()),
              "cuMemsetAsync");
        return true;
    }
    return false;
}

/// Sets the first run, or else the first element, and then doubles what is set along each axis.
void fillByDoubling(const CudaQueue& queue, Bytes to, std::span<const std::byte> element, const CopyPlan& plan) {
    CopyPlan set{plan.runBytes, {}};
    const auto spread = [&](const Axis& axis, const auto& part) {
        for (std::size_t have = 1; have < axis.count; have *= 2) {
            queueCopy(queue, to, to + have * axis.toStep, part(std::min(have, axis.count - have)));
        }
    };
    if (!setRun(queue, toAddress(to.start), element, plan.runBytes)) {
        for (std::size_t at = 0; at < element.size(); ++at) {
            setRun(queue, toAddress(to.start + at), element.subspan(at, 1), 1);
        }
        spread({plan.runBytes / element.size(), element.size(), element.size()},
               [&](std::size_t count) { return CopyPlan{count * element.size(), {}}; });
    }
    for (const Axis& axis : plan.axes) {
        set.axes.push_back(axis);
        spread(axis, [&](std::size_t count) { return set.axes.back().count = count, set; });
        set.axes.back() = axis;
    }
}

} // namespace

void copyWithCuda(Bytes from, Bytes to, const CopyPlan& plan, const StreamRef& stream) {
    const Bytes known = from.kind > to.kind ? from : to;
    const CudaQueue queue(stream, known.start);
    if (from.kind != MemoryKind::cpu && to.kind != MemoryKind::cpu) {
        queueCopy(queue, from, to, plan);
        queue.finish();
        return;
    }
    queue.refuseCapture();
    // Memory that was given as pageable may be pinned. Then the driver reads it later, and queued work may write it.
    Bytes& host = from.kind == MemoryKind::cpu ? from : to;
    const auto pinned =
        known.kind != MemoryKind::pinned
            ? CudaMemory::within(plan.spanAt(host.start, &host == &from ? &Axis::fromStep : &Axis::toStep))
            : std::nullopt;
    host.pageLocked = host.pageLocked || pinned;
    if (pinned && !plan.axes.empty()) {
        queue.wait();
    }
    const bool inOneRange = !pinned || pinned->whole; // As the driver needs.
    if (known.kind == MemoryKind::pinned) {
        queue.wait();
        copyOnHost(from.start, to.start, plan);
    } else if (!plan.axes.empty()) {
        CopyParts(plan, stridedRelayBytes).forEach([&](std::size_t in, std::size_t out, const CopyPlan& part) {
            if (!relayStrided(queue, from + in, to + out, part, stream)) {
                copyByDriver(queue, from + in, to + out, part);
                queue.wait();
            }
        });
        queue.finish();
    } else if (plan.runBytes < leastStagedBytes && inOneRange) {
        copyByDriver(queue, from, to, plan);
        stagedByDriver(host, known) ? queue.finish() : queue.wait();
    } else if (queue.wait(); to.kind == MemoryKind::cpu) {
        stageRun(true, from.start, plan.runBytes, [to](const std::byte* ring, std::size_t offset, std::size_t bytes) {
            System::copyPastCache(to.start + offset, ring, bytes);
        });
    } else {
        stageRun(false, to.start, plan.runBytes, [from](std::byte* ring, std::size_t offset, std::size_t bytes) {
            std::memcpy(ring, from.start + offset, bytes);
        });
    }
}

void fillWithCuda(Bytes to, std::span<const std::byte> element, const CopyPlan& plan, const StreamRef& stream) {
    const CudaQueue queue(stream, to.start);
    if (!(plan.axes.empty() && setRun(queue, toAddress(to.start), element, plan.runBytes)) &&
        !fillByKernel(queue, to, element, plan)) {
        fillByDoubling(queue, to, element, plan);
    }
    queue.finish();
}

void convertWithCuda(const Conversion& conversion, const StreamRef& stream, const void* cudaMemory) {
    const CudaQueue queue(stream, cudaMemory);
    convertByKernel(queue, conversion);
    queue.finish();
}

int deviceOfQueue(const StreamRef& stream, const void* cudaMemory) {
    if (!stream.usable()) {
        return deviceOf(cudaMemory);
    }
    const CudaQueue queue(stream, cudaMemory);
    return queue.ownContext().device;
}

int handOver(Bytes memory, bool empty, const ViewOwner& owner, const StreamRef& producer, const StreamRef& consumer) {
    const bool onDevice = memory.kind == MemoryKind::device;
    const int device = onDevice && !empty ? deviceOf(memory.start)
                       : onDevice && owner.recorder.device >= 0
                           ? owner.recorder.device
                           : deviceOfStream(producer); // Whose default stream is meant.
    owner.recorder(owner.block, {});
    producer.usable() && consumer.usable() ? orderStreams(producer, consumer, device) : synchronize(producer, device);
    return device;
}

void awaitQueue(const StreamRef& stream, const void* cudaMemory) {
    const CudaQueue queue(stream, cudaMemory);
    queue.refuseCapture();
    queue.wait();
}

} // namespace Mila::Dnn::Compute::Detail

namespace Mila::Dnn::Compute {

AnyResource AnyResource::ofCuda(MemoryKind kind, std::optional<int> device) {
    const auto of = [device]<class R>(std::type_identity<R>) {
        return AnyResource(device ? ResourceRef<R>(R(*device)) : ResourceRef<R>());
    };
    return kind == MemoryKind::device   ? of(std::type_identity<CudaDeviceMemoryResource>())
           : kind == MemoryKind::pinned ? of(std::type_identity<CudaPinnedMemoryResource>())
                                        : of(std::type_identity<CudaManagedMemoryResource>());
}

} // namespace Mila::Dnn::Compute
