// PyTorch's allocator interface, on the library's device pools.
#include "TorchAllocator.hpp"

#include "TorchEvents.hpp"
#include "TorchGraphs.hpp"

#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAAllocatorConfig.h>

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

struct Device {
    explicit Device(int ordinal) : resource(ordinal) {}

    CudaDeviceMemoryResource resource;
    std::atomic<std::int64_t> bytesEver{0};
    std::atomic<std::int64_t> failures{0};
    std::atomic<std::int64_t> allocationsAtReset{0};
};

// Trivially destructible, since tensors are freed as threads end.
thread_local constinit std::optional<c10::Stream> lastKey;
thread_local constinit const Stream* lastStream = nullptr;

/// PyTorch's own streams are adopted. Others' stay raw.
StreamRef const& refOf(c10::cuda::CUDAStream stream) {
    struct Adopted {
        std::mutex mutex;
        std::unordered_map<c10::Stream, Stream> all;
    };
    static auto* const adopted = new Adopted;

    if (lastKey != stream.unwrap()) {
        const std::scoped_lock lock(adopted->mutex);
        auto known = adopted->all.find(stream);
        if (known == adopted->all.end()) {
            known = adopted->all.emplace(stream, Stream::adopt(stream.stream(), stream.device_index())).first;
            if (adopted->all.size() > 1) {
                followTorchEvents();
            } // A program with one stream pays nothing for it.
        }
        lastKey = stream;
        lastStream = &known->second;
    }
    return *lastStream;
}

template <class Action> decltype(auto) onStream(c10::cuda::CUDAStream stream, Action action) {
    if (isExternal(stream)) {
        followTorchEvents();
        return action(StreamRef(stream.stream()));
    }
    return action(refOf(stream));
}

/// Those of PyTorch's parts that hold tensors for others let go of what they can.
bool freeMemoryElsewhere() {
    auto* registry = c10::FreeCudaMemoryCallbacksRegistry();
    return std::ranges::count_if(registry->Keys(),
                                 [=](const auto& name) { return registry->Create(name)->Execute(); }) != 0;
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
        native_->init(count);
        while (std::ssize(devices_) < count) {
            const auto device = static_cast<DeviceIndex>(devices_.size());
            devices_.emplace_back(device);
            if (const double fraction = Torch::CUDAAllocatorConfig::per_process_memory_fraction(); fraction < 1) {
                setMemoryFraction(fraction, device);
            }
        }
    }

    c10::DataPtr allocate(std::size_t bytes) override {
        if (!caching()) [[unlikely]] {
            return native_->allocate(bytes);
        }
        const DeviceIndex device = currentDevice();
        void* pointer = takeOnCurrentStream(bytes, device);
        return {pointer, pointer, &release, c10::Device(c10::kCUDA, device)};
    }

    void* raw_alloc(std::size_t bytes) override { return takeOnCurrentStream(bytes, currentDevice()); }

    void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override {
        return stream == c10::cuda::getCurrentCUDAStream().stream() ? raw_alloc(bytes)
                                                                    : take(bytes, currentDevice(), stream);
    }

    void raw_delete(void* pointer) override { release(pointer); }
    [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
        return caching() ? &release : native_->raw_deleter();
    }

    using Torch::CUDAAllocator::recordStream;
    void recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream user) override {
        if (pointer.get() != nullptr && pointer.get_deleter() == &release) {
            onStream(user, [&](const StreamRef& stream) {
                at(pointer.device().index()).resource.delayFree(pointer.get(), stream);
            });
        }
    }

    void emptyCache(MempoolId_t /*pool*/) override {
        if (initialized()) {
            graphs_.dropFailed(c10::cuda::getDefaultCUDAStream());
        }
        for (const Device& device : devices_) {
            device.resource.trim();
        }
    }

    void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, std::function<bool(cudaStream_t)> filter) override {
        graphs_.begin(pool, c10::cuda::getCurrentCUDAStream(device), std::move(filter));
    }

    void endAllocateToPool(DeviceIndex /*device*/, MempoolId_t pool) override { graphs_.end(pool); }
    void releasePool(DeviceIndex /*device*/, MempoolId_t pool) override { graphs_.release(pool); }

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
        const std::size_t most = std::min(getMemoryInfo(device).first + now.heldBytes,
                                          at(device).resource.pool().limit().value_or(unknownSize));
        *largestBlock = std::max(*largestBlock, most - std::min(most, now.liveBytes));
    }

    void attachOutOfMemoryObserver(Torch::OutOfMemoryObserver observer) override {
        const std::scoped_lock lock(mutex_);
        observers_.push_back(std::move(observer));
    }

    void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
        native_->enablePeerAccess(device, owner); // For memory that is not the pool's.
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

    [[nodiscard]] bool isEnabled() const override { return enabled_; }
    bool isHistoryEnabled() override { return false; }
    std::vector<Torch::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex /*device*/) override { return {}; }

    /// Without caching, PyTorch's own allocator calls `cudaMalloc` for each tensor.
    void enable(bool enabled) override { native_->enable(enabled_ = enabled); }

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

    [[nodiscard]] bool caching() const noexcept {
        return enabled_.load(std::memory_order_relaxed) && !uncachedByEnvironment_;
    }

    void* takeOnCurrentStream(std::size_t bytes, DeviceIndex device) {
        const auto current = c10::cuda::getCurrentCUDAStream(device);
        graphs_.dropFailed(current);
        return onStream(current, [&](const StreamRef& stream) { return take(bytes, device, stream); });
    }

    void* take(std::size_t bytes, DeviceIndex index, const StreamRef& stream, bool mayRetry = true) {
        Device& device = at(index);
        try {
            void* pointer = bytes != 0 ? device.resource.allocateAsync(bytes, stream) : nullptr;
            device.bytesEver.fetch_add(static_cast<std::int64_t>(bytes), std::memory_order_relaxed);
            if (const auto* tracer = c10::impl::GPUTrace::get_trace(); tracer != nullptr && bytes != 0) [[unlikely]] {
                (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, Detail::toAddress(pointer));
            }
            return pointer;
        } catch (const OutOfMemory& error) {
            if (mayRetry && freeMemoryElsewhere()) {
                return take(bytes, index, stream, false);
            }
            ++device.failures;
            std::unique_lock lock(mutex_);
            const auto observers = observers_;
            lock.unlock();
            for (const auto& observer : observers) {
                observer(index, bytes, error.figures().limitBytes.value_or(CudaDeviceProps::of(index).totalGlobalMem),
                         error.figures().freeBytes.value_or(0));
            }
            C10_THROW_ERROR(OutOfMemoryError, c10::str("CUDA out of memory. MilaCompute is ", error.what()));
        } catch (const CudaError& error) {
            if (error.code() == 0) {
                throw;
            }
            throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, error.code(),
                                        c10::str("CUDA error: ", error.what()));
        }
    }

    // A tensor belongs to the stream that it was made on, whichever is current when it goes.
    static void release(void* pointer) {
        if (pointer == nullptr) {
            return;
        }
        Allocator& self = instance();
        if (const auto* tracer = c10::impl::GPUTrace::get_trace()) [[unlikely]] {
            (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, Detail::toAddress(pointer));
        }
        try {
            const auto& memory = self.at(self.devices_.size() == 1 ? 0 : Detail::deviceOf(pointer)).resource;
            lastStream != nullptr ? memory.deallocateOnOwnStream(pointer, unknownSize, *lastStream)
                                  : memory.deallocateOnOwnStream(pointer, unknownSize);
        } catch (const std::exception&) { // NOLINT(bugprone-empty-catch)
            // CUDA has ended, by exit, fork or fault, and the memory with it.
        }
    }

    Torch::CUDAAllocator* native_ = Torch::get();
    std::deque<Device> devices_;
    std::atomic<bool> enabled_{true};
    const bool uncachedByEnvironment_ = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING").value_or(false);
    TorchGraphs graphs_;
    std::mutex mutex_;
    std::vector<Torch::OutOfMemoryObserver> observers_;
};

} // namespace

void useInPyTorch() {
    const std::string backend = Torch::get()->name();
    if (backend == "mila_compute") {
        return;
    }
    if (backend != "native") {
        throw std::runtime_error("PyTorch is set to use another allocator, " + backend +
                                 ": choose one, and take `backend:` out of PYTORCH_CUDA_ALLOC_CONF");
    }
    if (Torch::get()->initialized()) {
        throw std::runtime_error("PyTorch has already used CUDA: call mila_compute.use_in_pytorch() before that");
    }
    Allocator& ours = Allocator::instance();
    Torch::allocator = &ours;
    c10::SetAllocator(c10::kCUDA, &ours);
}

} // namespace Mila::Python
