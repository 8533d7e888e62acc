#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Cuda/Stream.hpp>
#include <Mila/Compute/Cuda/StreamTimeline.hpp>
#include <Mila/Compute/Tensor/Managed.hpp>
#include <Mila/Compute/Tensor/Staging.hpp>

#include <cstring>

namespace Mila::Dnn::Compute::Detail {
namespace {

using Axis = CopyPlan::Axis;

// Below this, starting threads costs more than they gain over the driver's own staging.
constexpr std::size_t leastStagedBytes = 12 * mebibyte;
constexpr std::size_t largestPitch = std::numeric_limits<int>::max();

/// Where a transfer is queued. Without a stream it follows all earlier work, and `finish` waits for it.
class Queue {
public:
    Queue(const StreamRef& stream, const void* cudaMemory)
        : blocking_(!stream.usable()), handle_(blocking_ ? CU_STREAM_LEGACY : stream.get()),
          scope_(contextFor(stream, cudaMemory)) {
        if (blocking_) {
            synchronize({}, 0);
        }
    }

    const Driver* operator->() const noexcept { return scope_.operator->(); }
    [[nodiscard]] CUstream get() const noexcept { return handle_; }
    void wait() const { check(scope_->StreamSynchronize(handle_), "cuStreamSynchronize"); }

    void finish() const {
        if (blocking_) {
            wait();
        }
    }

    void refuseCapture() const {
        if (capturing(handle_)) {
            throw std::logic_error("a graph cannot hold a copy of pageable memory or of a file: use pinned memory");
        }
    }

private:
    static CUcontext contextFor(const StreamRef& stream, const void* cudaMemory) {
        if (stream.usable() && stream.timeline() != nullptr) {
            return StreamTimeline::of(stream)->context().handle;
        }
        CUcontext current = stream.usable() ? Context::current() : nullptr;
        return current != nullptr ? current : Context::primary(deviceOf(cudaMemory)).handle;
    }

    bool blocking_;
    CUstream handle_;
    ContextScope scope_;
};

/// The contexts of a copy between two devices, which virtual memory needs to be told.
struct Peers {
    static std::optional<Peers> of(Bytes from, Bytes to) {
        if (from.place != Place::device || to.place != Place::device || driver().deviceCount == 1) {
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

void copyRows(const Queue& queue, Address from, Address to, std::size_t runBytes, const Axis& rows,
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
void queueCopy(const Queue& queue, const std::byte* from, std::byte* to, CopyPlan plan,
               const std::optional<Peers>& peers = {}) {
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
        copyRows(queue, toAddress(from + source), toAddress(to + target), plan.runBytes, rows, peers);
    });
}

/// Whether the driver is done with the host's memory when a copy's call returns. It is not if the device
/// reaches that in place.
bool stagedByDriver(Bytes host, Bytes other) {
    return !host.pageLocked && other.place == Place::device &&
           CudaDeviceProps::of(deviceOf(other.start)).pageableMemoryAccessUsesHostPageTables == 0;
}

/// Repeats `pattern` over a run. False if the driver has no call for that size.
bool setRun(const Queue& queue, Address to, std::span<const std::byte> pattern, std::size_t runBytes) {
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

CUmemLocation locationOf(int device) {
    return {device == onHost ? CU_MEM_LOCATION_TYPE_HOST : CU_MEM_LOCATION_TYPE_DEVICE, std::max(device, 0)};
}

bool migrates(const void* memory, int device) {
    return CudaDeviceProps::of(deviceOf(memory)).supportsManagedMigration() &&
           (device == onHost || CudaDeviceProps::of(device).supportsManagedMigration());
}

} // namespace

void copyWithCuda(Bytes from, Bytes to, const CopyPlan& plan, const StreamRef& stream) {
    const Bytes known = from.place > to.place ? from : to;
    const Queue queue(stream, known.start);
    if (from.place != Place::pageable && to.place != Place::pageable) {
        queueCopy(queue, from.start, to.start, plan, Peers::of(from, to));
        queue.finish();
        return;
    }
    queue.refuseCapture();
    if (known.place == Place::pinned) {
        queue.wait();
        copyOnHost(from.start, to.start, plan);
    } else if (!plan.axes.empty() || plan.runBytes < leastStagedBytes) {
        queueCopy(queue, from.start, to.start, plan);
        stagedByDriver(from.place == Place::pageable ? from : to, known) ? queue.finish() : queue.wait();
    } else if (queue.wait(); to.place == Place::pageable) {
        stageToHost(from.start, to.start, plan.runBytes);
    } else {
        stageToDevice([from](std::byte* into, std::size_t offset,
                             std::size_t bytes) { std::memcpy(into, from.start + offset, bytes); },
                      to.start, plan.runBytes, {});
    }
}

// Sets the first run, or else the first element, and then doubles what is set along each axis.
void fillWithCuda(Bytes to, std::span<const std::byte> element, const CopyPlan& plan, const StreamRef& stream) {
    const Queue queue(stream, to.start);
    CopyPlan set{plan.runBytes, {}};
    const auto spread = [&](const Axis& axis, const auto& part) {
        for (std::size_t have = 1; have < axis.count; have *= 2) {
            queueCopy(queue, to.start, to.start + have * axis.toStep, part(std::min(have, axis.count - have)));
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
    queue.finish();
}

void loadWithCuda(const System::File& file, std::uint64_t offset, Bytes to, std::size_t bytes, const StreamRef& stream,
                  const Progress& progress) {
    const Queue queue(stream, to.start);
    queue.refuseCapture();
    queue.wait();
    if (to.place == Place::pinned) {
        loadOnHost(file, offset, {to.start, bytes}, progress);
    } else {
        stageToDevice([&](std::byte* into, std::size_t at, std::size_t count) { file.read(into, count, offset + at); },
                      to.start, bytes, progress);
    }
}

void prefetchBytes(const void* memory, std::size_t bytes, int device, const StreamRef& stream) {
    if (migrates(memory, device)) {
        const Queue queue(stream, memory);
        check(queue->MemPrefetchAsync(toAddress(memory), bytes, locationOf(device), 0, queue.get()),
              "cuMemPrefetchAsync");
        queue.finish();
    }
}

void adviseBytes(const void* memory, std::size_t bytes, Advice advice, int device) {
    static_assert(static_cast<int>(Advice::readMostly) == CU_MEM_ADVISE_SET_READ_MOSTLY &&
                  static_cast<int>(Advice::notAccessedBy) == CU_MEM_ADVISE_UNSET_ACCESSED_BY);
    if (migrates(memory, device)) {
        check(ContextScope(Context::primary(deviceOf(memory)))
                  ->MemAdvise(toAddress(memory), bytes, static_cast<CUmem_advise>(advice), locationOf(device)),
              "cuMemAdvise");
    }
}

} // namespace Mila::Dnn::Compute::Detail
