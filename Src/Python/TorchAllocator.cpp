// PyTorch's allocator interface, on the library's device pools.
#include "TorchAllocator.hpp"

#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>

#include <c10/cuda/CUDACachingAllocator.h>

#include <deque>

namespace Mila::Python {
namespace {

using namespace Dnn::Compute;
namespace Torch = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;

constexpr const char* sharingAdvice = "send the tensor with torch.distributed, or share tensor.cpu()";
constexpr const char* tracingAdvice = "record a trace with MILA_COMPUTE_TRACE=FILE";
constexpr const char* graphAdvice = "use torch.cuda.graph, or a torch.compile mode without CUDA graphs";

[[noreturn]] void refuse(const char* feature, const char* advice) {
    C10_THROW_ERROR(NotImplementedError, c10::str("MilaCompute's allocator does not support ", feature, ": ", advice));
}

struct GraphPool {
    int graphs = 0;
    std::shared_ptr<void> memory;
    std::shared_ptr<void> notice; ///< While one of them is captured.
};

struct Device {
    explicit Device(int ordinal) : resource(ordinal) {}

    CudaDeviceMemoryResource resource;
    std::atomic<std::int64_t> bytesEver{0};
    std::atomic<std::int64_t> failures{0};
    std::atomic<std::int64_t> allocationsAtReset{0};
};

/// PyTorch never destroys its own streams, so they are adopted. Others' stay raw.
StreamRef const& refOf(c10::cuda::CUDAStream stream) {
    struct Adopted {
        std::mutex mutex;
        std::unordered_map<c10::Stream, Stream> all;
    };
    static auto* const adopted = new Adopted;
    // Trivially destructible, since tensors are freed as threads end.
    thread_local std::optional<c10::Stream> lastKey;
    thread_local const Stream* last = nullptr;
    if (lastKey != stream.unwrap()) {
        const std::scoped_lock lock(adopted->mutex);
        auto known = adopted->all.find(stream);
        if (known == adopted->all.end()) {
            known = adopted->all.emplace(stream, Stream::adopt(stream.stream(), stream.device_index())).first;
        }
        lastKey = stream;
        last = &known->second;
    }
    return *last;
}

template <class Action> decltype(auto) onStream(c10::cuda::CUDAStream stream, Action action) {
    const bool external = stream.id() != 0 && static_cast<Address>(stream.id()) == Detail::toAddress(stream.stream());
    return external ? action(StreamRef(stream.stream())) : action(refOf(stream));
}

class Allocator final : public Torch::CUDAAllocator {
public:
    static Allocator& instance() {
        static auto* const one = new Allocator;
        return *one;
    }

    std::string name() override { return "mila_compute"; }
    bool initialized() override { return !devices_.empty(); }

    void init(int count) override {
        while (std::ssize(devices_) < count) {
            devices_.emplace_back(static_cast<int>(devices_.size()));
        }
    }

    c10::DataPtr allocate(std::size_t bytes) override {
        const DeviceIndex device = currentDevice();
        void* pointer = onStream(c10::cuda::getCurrentCUDAStream(device),
                                 [&](const StreamRef& stream) { return take(bytes, device, stream); });
        return {pointer, pointer, &release, c10::Device(c10::kCUDA, device)};
    }

    void* raw_alloc(std::size_t bytes) override { return allocate(bytes).release_context(); }

    void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override {
        return stream == c10::cuda::getCurrentCUDAStream().stream() ? raw_alloc(bytes)
                                                                    : take(bytes, currentDevice(), stream);
    }

    void raw_delete(void* pointer) override { release(pointer); }
    [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }

    using Torch::CUDAAllocator::recordStream;
    void recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream user) override {
        if (pointer.get() != nullptr && pointer.get_deleter() == &release) {
            onStream(user, [&](const StreamRef& stream) {
                at(pointer.device().index()).resource.delayFree(pointer.get(), stream);
            });
        }
    }

    void emptyCache(MempoolId_t /*pool*/) override {
        for (const Device& device : devices_) {
            device.resource.trim();
        }
    }

    void beginAllocateToPool(DeviceIndex /*device*/, MempoolId_t id,
                             std::function<bool(cudaStream_t)> filter) override {
        const std::scoped_lock lock(mutex_);
        GraphPool& pool = graphPools_[id];
        pool.notice = Detail::announceSharedCapture(pool.memory, std::move(filter));
        ++pool.graphs;
    }

    void endAllocateToPool(DeviceIndex /*device*/, MempoolId_t pool) override {
        const std::scoped_lock lock(mutex_);
        graphPools_[pool].notice.reset();
    }

    void releasePool(DeviceIndex /*device*/, MempoolId_t pool) override {
        if (const std::scoped_lock lock(mutex_); --graphPools_[pool].graphs <= 0) {
            graphPools_.erase(pool);
        }
    }

    void setMemoryFraction(double fraction, DeviceIndex device) override {
        TORCH_CHECK_VALUE(fraction >= 0 && fraction <= 1, "a memory fraction must be from 0 to 1, not ", fraction);
        at(device).resource.setLimit(fraction < 1 ? std::optional(static_cast<std::size_t>(fraction * totalOf(device)))
                                                  : std::nullopt);
    }

    double getMemoryFraction(DeviceIndex device) override {
        const auto limit = at(device).resource.pool().limit();
        return limit ? static_cast<double>(*limit) / totalOf(device) : 1;
    }

    Torch::DeviceStats getDeviceStats(DeviceIndex index) override {
        const Device& device = at(index);
        const MemoryStatistics ours = device.resource.statistics();
        const auto figure = [](auto current, auto peak, auto ever) {
            const auto number = [](auto value) { return static_cast<std::int64_t>(value); };
            return c10::CachingAllocator::StatArray{{{number(current), number(peak), number(ever),
                                                      std::max<std::int64_t>(number(ever) - number(current), 0)}}};
        };
        Torch::DeviceStats theirs;
        theirs.allocated_bytes = theirs.active_bytes = theirs.requested_bytes =
            figure(ours.liveBytes, ours.peakLiveBytes, device.bytesEver.load());
        theirs.reserved_bytes = figure(ours.heldBytes, ours.peakHeldBytes, 0);
        theirs.allocation = theirs.active =
            figure(ours.liveBlocks, 0, static_cast<std::int64_t>(ours.allocations) - device.allocationsAtReset);
        theirs.num_ooms = device.failures;
        theirs.max_split_size = -1;
        return theirs;
    }

    void resetAccumulatedStats(DeviceIndex index) override {
        Device& device = at(index);
        device.bytesEver = device.failures = 0;
        device.allocationsAtReset = static_cast<std::int64_t>(device.resource.statistics().allocations);
    }

    void resetPeakStats(DeviceIndex device) override { at(device).resource.resetPeaks(); }

    void cacheInfo(DeviceIndex device, std::size_t* largestBlock) override {
        const MemoryStatistics now = at(device).resource.statistics();
        *largestBlock = std::max(*largestBlock, getMemoryInfo(device).first + now.heldBytes - now.liveBytes);
    }

    void attachOutOfMemoryObserver(Torch::OutOfMemoryObserver observer) override {
        const std::scoped_lock lock(mutex_);
        observers_.push_back(std::move(observer));
    }

    void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
        at(owner).resource.enablePeerAccess(device);
    }

    cudaError_t memcpyAsync(void* to, int toDevice, const void* from, int fromDevice, std::size_t bytes,
                            cudaStream_t stream, bool /*peers*/) override {
        return toDevice == fromDevice ? cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream)
                                      : cudaMemcpyPeerAsync(to, toDevice, from, fromDevice, bytes, stream);
    }

    void copy_data(void* to, const void* from, std::size_t bytes) const override {
        C10_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, c10::cuda::getCurrentCUDAStream()));
    }

    /// Tensors from other processes are theirs, and PyTorch's own allocator opens them.
    std::shared_ptr<void> getIpcDevPtr(std::string handle) override { return native_->getIpcDevPtr(std::move(handle)); }

    [[nodiscard]] bool isEnabled() const override { return true; }
    bool isHistoryEnabled() override { return false; }
    std::vector<Torch::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex /*device*/) override { return {}; }

    void enable(bool caching) override {
        if (!caching) {
            refuse("turning caching off", "set MILA_COMPUTE_CHECK=1");
        }
    }

    void recordHistory(bool enabled, Torch::CreateContextFn /*context*/, std::size_t /*entries*/,
                       Torch::RecordContext /*when*/, bool /*clear*/,
                       const std::vector<std::string>& /*skipped*/) override {
        if (enabled) {
            refuse("memory history", tracingAdvice);
        }
    }

    Torch::SnapshotInfo snapshot(MempoolId_t /*pool*/, bool /*traces*/) override { refuse("snapshots", tracingAdvice); }
    void attachAllocatorTraceTracker(Torch::AllocatorTraceTracker /*tracker*/) override {
        refuse("trace trackers", tracingAdvice);
    }
    void* getBaseAllocation(void* /*pointer*/, std::size_t* /*bytes*/) override { refuse("CUDA IPC", sharingAdvice); }
    Torch::ShareableHandle shareIpcHandle(void* /*pointer*/) override { refuse("CUDA IPC", sharingAdvice); }
    std::shared_ptr<Torch::AllocatorState> getCheckpointState(DeviceIndex /*device*/, MempoolId_t /*pool*/) override {
        refuse("graph trees", graphAdvice);
    }
    Torch::CheckpointDelta setCheckpointPoolState(DeviceIndex /*device*/,
                                                  std::shared_ptr<Torch::AllocatorState> /*state*/) override {
        refuse("graph trees", graphAdvice);
    }

private:
    static double totalOf(DeviceIndex device) {
        return static_cast<double>(CudaDeviceProps::of(device).totalGlobalMem);
    }
    [[nodiscard]] DeviceIndex currentDevice() const {
        return devices_.size() == 1 ? DeviceIndex{0} : c10::cuda::current_device();
    }

    Device& at(int device) {
        TORCH_CHECK(device >= 0 && device < std::ssize(devices_), "there is no device ", device,
                    ", or torch.cuda.init() has not run");
        return devices_[static_cast<std::size_t>(device)];
    }

    void* take(std::size_t bytes, DeviceIndex index, const StreamRef& stream) {
        Device& device = at(index);
        try {
            void* pointer = bytes != 0 ? device.resource.allocateAsync(bytes, stream) : nullptr;
            device.bytesEver.fetch_add(static_cast<std::int64_t>(bytes), std::memory_order_relaxed);
            return pointer;
        } catch (const OutOfMemory& error) {
            ++device.failures;
            std::unique_lock lock(mutex_);
            const auto observers = observers_;
            lock.unlock();
            for (const auto& observer : observers) {
                observer(index, bytes, CudaDeviceProps::of(index).totalGlobalMem,
                         error.figures().freeBytes.value_or(0));
            }
            C10_THROW_ERROR(OutOfMemoryError, c10::str("CUDA out of memory. MilaCompute is ", error.what()));
        }
    }

    // The pool waits for the block's own stream too, so the current one is always a safe one to name.
    static void release(void* pointer) {
        Allocator& self = instance();
        try {
            if (pointer != nullptr) {
                const auto device = static_cast<DeviceIndex>(self.devices_.size() == 1 ? 0 : Detail::deviceOf(pointer));
                onStream(c10::cuda::getCurrentCUDAStream(device), [&](const StreamRef& stream) {
                    self.at(device).resource.deallocateAsync(pointer, unknownSize, stream);
                });
            }
        } catch (const std::exception&) { // NOLINT(bugprone-empty-catch)
            // CUDA has ended, by exit, fork or fault, and the memory with it.
        }
    }

    Torch::CUDAAllocator* native_ = Torch::get();
    std::deque<Device> devices_;
    std::mutex mutex_;
    std::map<MempoolId_t, GraphPool> graphPools_;
    std::vector<Torch::OutOfMemoryObserver> observers_;
};

} // namespace

void useInPyTorch() {
    Allocator& ours = Allocator::instance();
    if (Torch::get() != &ours && Torch::get()->initialized()) {
        throw std::runtime_error("PyTorch has already used CUDA: call mila_compute.use_in_pytorch() before that");
    }
    Torch::allocator = &ours;
    c10::SetAllocator(c10::kCUDA, &ours);
}

} // namespace Mila::Python
