// PyTorch's allocator interface, on the library's device pools.
#include "Allocator.hpp"

#include "Device.hpp"
#include "Errors.hpp"
#include "OtherProcesses.hpp"
#include "OwnBuffers.hpp"
#include "Versions.hpp"

namespace Mila::Python {
namespace {

class Allocator : public Torch::CUDAAllocator {
public:
    static Allocator& instance();

    std::string name() override { return "mila_compute"; }
    bool initialized() override { return !devices_.empty(); }

    void init(int count) override {
        books_.native->init(count);
        if (devices_.empty() && count > 0) {
            books_.native->attachAllocatorTraceTracker([this](const History::Entry& entry) { followNative(entry); });
        }
        while (std::ssize(devices_) < count) {
            Device& device =
                *devices_.emplace_back(std::make_unique<Device>(static_cast<DeviceIndex>(devices_.size()), books_));
            if (const double fraction = Torch::CUDAAllocatorConfig::per_process_memory_fraction(); fraction < 1) {
                device.setFraction(fraction);
            }
        }
    }

    // Allocating

    c10::DataPtr allocate(std::size_t bytes) override {
        if (!caching()) [[unlikely]] {
            return books_.native->allocate(bytes);
        }
        const DeviceIndex device = currentDevice();
        NamedRegions::Named* region = regions_->current();
        region = region != nullptr && !wantsOwnBuffer(MILA_COMPUTE_CALLER) ? region : nullptr;
        return owning(take(bytes, device, currentStream(device), region), device);
    }

    void* raw_alloc(std::size_t bytes) override {
        return raw_alloc_with_stream(bytes, c10::cuda::getCurrentCUDAStream().stream());
    }

    void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override {
        if (!caching()) {
            return books_.native->raw_alloc_with_stream(bytes, stream);
        }
        const DeviceIndex device = currentDevice();
        const TorchStream current = currentStream(device);
        return take(bytes, device, stream == current.handle() ? current : TorchStream(stream), regions_->current());
    }

    void raw_delete(void* pointer) override {
        if (!tryRelease(pointer)) {
            TORCH_CHECK(!caching(), "invalid device pointer: ", pointer);
            books_.native->raw_delete(pointer);
        }
    }

    [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
        return caching() ? &release : books_.native->raw_deleter();
    }

    using Torch::CUDAAllocator::recordStream;
    void recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream user) override {
        if (pointer.get() != nullptr && pointer.get_deleter() == &release) {
            at(pointer.device().index()).recordUse(pointer.get_context(), TorchStream(user));
        }
    }

    void emptyCache(MempoolId_t pool) override {
        const History::Call call(books_.history, History::Level::ALL);
        for (const auto& device : devices_) {
            device->emptyCache(pool);
        }
        books_.native->emptyCache(pool);
    }

    /// Without caching, PyTorch's own allocator calls `cudaMalloc` for each tensor.
    void enable(bool enabled) override { books_.native->enable(enabled_ = enabled); }
    [[nodiscard]] bool isEnabled() const override { return enabled_; }

    void setMemoryFraction(double fraction, DeviceIndex device) override { at(device).setFraction(fraction); }
    double getMemoryFraction(DeviceIndex device) override { return at(device).fraction(); }

    void attachOutOfMemoryObserver(Torch::OutOfMemoryObserver observer) override {
        const Detail::Mutex::Guard guard(observersMutex_);
        observers_.push_back(std::move(observer));
    }

    // Private pools

    void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, std::shared_ptr<CUDAAllocator> segments) override {
        at(device).pools().hold(pool, std::move(segments));
    }

    void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, std::function<bool(cudaStream_t)> filter) override {
        at(device).pools().begin(pool, std::move(filter));
    }

    void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
        at(device).pools().end(pool);
        at(device).collect();
    }

    void releasePool(DeviceIndex device, MempoolId_t pool) override {
        if (!Detail::forked()) {
            at(device).pools().release(pool);
        }
    }

    int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override { return at(device).pools().uses(pool); }

    void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool lends) override {
        at(device).pools().setLending(pool, lends);
    }

    void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
        at(device).pools().makeNative(pool);
        books_.native->setNoSplit(device, pool);
    }

    bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                  const std::unordered_set<void*>& expected) override {
        static_cast<void>(getPoolUseCount(device, pool)); // Which throws if there is no such pool.
        const auto live = books_.ledger.all(device, pool);
        return live.size() == expected.size() &&
               std::ranges::all_of(expected, [&live](void* pointer) { return live.contains(pointer); });
    }

    std::shared_ptr<Torch::AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t pool) override {
        return at(device).checkpoint(pool);
    }

    Torch::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                                  std::shared_ptr<Torch::AllocatorState> state) override {
        const auto* checkpoint = dynamic_cast<const Device::Checkpoint*>(state.get());
        TORCH_CHECK(checkpoint != nullptr, "this is no checkpoint of MilaCompute's allocator");
        Torch::CheckpointDelta delta{at(device).restore(*checkpoint), {}};
        for (const auto& [pointer, allocation] : checkpoint->live) {
            delta.dataptrs_allocd.push_back(owning(pointer, device));
        }
        return delta;
    }

    // Seeing memory

    Torch::DeviceStats getDeviceStats(DeviceIndex device) override { return at(device).statistics(); }
    void resetAccumulatedStats(DeviceIndex device) override { at(device).resetAccumulated(); }
    void resetPeakStats(DeviceIndex device) override { at(device).resetPeaks(); }
    std::vector<Torch::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex /*device*/) override { return {}; }

    void cacheInfo(DeviceIndex device, std::size_t* largestBlock) override {
        const auto& resource = at(device).resource();
        const MemoryStatistics now = resource.statistics();
        const std::size_t most =
            std::min(getMemoryInfo(device).first + now.heldBytes, resource.pool().limit().value_or(Detail::unbounded));
        *largestBlock = std::max(*largestBlock, Detail::beyond(most, std::min(now.liveBytes, now.heldBytes)));
    }

    bool isHistoryEnabled() override { return books_.history.enabled(); }

    void recordHistory(bool enabled, Torch::CreateContextFn gather, std::size_t mostEntries, History::Level level,
                       bool clear, const std::vector<std::string>& skippedActions) override {
        books_.history.configure({enabled, gather, mostEntries, level}, clear, skippedActions);
    }

    void attachAllocatorTraceTracker(Torch::AllocatorTraceTracker tracker) override {
        books_.history.attach(std::move(tracker));
    }

    void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
        if (isHistoryEnabled()) {
            books_.history.annotate(currentDevice(), metadata);
        }
    }

    void pushCompileContext(std::string& context) override {
        if (auto* labels = History::labels(); labels != nullptr && isHistoryEnabled()) {
            labels->compiling.push_back(context);
        }
    }

    void popCompileContext() override {
        if (auto* labels = History::labels(); labels != nullptr && !labels->compiling.empty()) {
            labels->compiling.pop_back();
        }
    }

    void setUserMetadata(const std::string& note) override {
        if (auto* labels = History::labels()) {
            labels->note = note;
        }
    }

    std::string getUserMetadata() override { return History::labels() != nullptr ? History::labels()->note : ""; }

    Torch::SnapshotInfo snapshot(MempoolId_t pool, bool withTraces) override {
        Torch::SnapshotInfo taken = books_.native->snapshot(defaultPool, false); // It has the settings.
        const auto native = std::exchange(taken.segments, {});
        taken.device_traces.clear();
        for (const auto& each : devices_) {
            const DeviceIndex device = each->index();
            std::size_t active = 0;
            for (Torch::SegmentInfo& segment : each->segments(pool, native)) {
                active += segment.active_size;
                taken.segments.push_back(std::move(segment));
            }
            if (withTraces) {
                taken.device_traces.push_back(books_.history.entries(device));
            }
            books_.history.add(History::Entry::SNAPSHOT, device, {0, active}, nullptr, pool);
        }
        if (withTraces) {
            taken.external_annotations = books_.history.annotations();
        }
        return taken;
    }

    // Other devices and processes

    void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
        books_.native->enablePeerAccess(device, owner); // For memory that is not the pool's.
        at(owner).resource().enablePeerAccess(device);
    }

    cudaError_t memcpyAsync(void* to, int toDevice, const void* from, int fromDevice, std::size_t bytes,
                            cudaStream_t stream, bool /*peers*/) override {
        return toDevice == fromDevice ? cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream)
                                      : cudaMemcpyPeerAsync(to, toDevice, from, fromDevice, bytes, stream);
    }

    void copy_data(void* to, const void* from, std::size_t bytes) const override {
        C10_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, c10::cuda::getCurrentCUDAStream()));
    }

    void* getBaseAllocation(void* pointer, std::size_t* bytes) override {
        const Allocation allocation = live(pointer);
        if (allocation.native()) {
            return books_.native->getBaseAllocation(pointer, bytes);
        }
        if (bytes != nullptr) {
            *bytes = allocation.size();
        }
        return pointer;
    }

    Torch::ShareableHandle shareIpcHandle(void* pointer) override {
        const Allocation allocation = live(pointer);
        return allocation.native() ? books_.native->shareIpcHandle(pointer)
                                   : shareBlock(books_.ledger, pointer, allocation);
    }

    std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
        auto opened = openSharedBlock(handle);
        return opened ? std::move(opened) : books_.native->getIpcDevPtr(std::move(handle));
    }

protected:
    Allocator() { books_.native = Torch::get(); }

    Books& books() noexcept { return books_; }

    Device& at(int device) {
        TORCH_CHECK(device >= 0 && device < std::ssize(devices_), "there is no device ", device,
                    ", or torch.cuda.init() has not run");
        return *devices_[static_cast<std::size_t>(device)];
    }

    Allocation live(const void* pointer) {
        auto allocation = books_.ledger.find(pointer);
        if (!allocation) {
            C10_THROW_ERROR(Error, c10::str("invalid device pointer: ", pointer));
        }
        return *std::move(allocation);
    }

    c10::DataPtr allocateAt(void* pointer, std::size_t bytes, const Device::NativeAt& nativeAt) {
        const DeviceIndex device = currentDevice();
        return owning(bytes != 0 ? at(device).allocateAt(pointer, bytes, currentStream(device), nativeAt) : nullptr,
                      device);
    }

private:
    [[nodiscard]] DeviceIndex currentDevice() const {
        return devices_.size() == 1 ? DeviceIndex{0} : c10::cuda::current_device();
    }

    static TorchStream currentStream(DeviceIndex device) {
        return TorchStream(c10::cuda::getCurrentCUDAStream(device));
    }

    static c10::DataPtr owning(void* pointer, DeviceIndex device) {
        return {pointer, pointer, &release, c10::Device(c10::kCUDA, device)};
    }

    [[nodiscard]] bool caching() const noexcept {
        return enabled_.load(std::memory_order_relaxed) && !uncachedByEnvironment_;
    }

    void* take(std::size_t bytes, DeviceIndex index, const TorchStream& stream, NamedRegions::Named* region) {
        constexpr std::size_t exbibyte = std::size_t{1} << 60;
        TORCH_CHECK_WITH(OutOfMemoryError, bytes < exbibyte,
                         "CUDA out of memory. Tried to allocate more than 1EB memory.");
        Device& device = at(index);
        try {
            return bytes != 0 ? device.allocate(bytes, stream, region) : nullptr;
        } catch (const OutOfMemory& error) {
            std::string message = device.noteFailure(bytes, stream, error);
            const auto observers = (Detail::Mutex::Guard(observersMutex_), std::vector(observers_));
            for (const auto& observer : observers) {
                observer(index, bytes, error.figures().limitBytes.value_or(device.totalBytes()),
                         error.figures().freeBytes.value_or(0));
            }
            C10_THROW_ERROR(OutOfMemoryError, std::move(message));
        } catch (const CudaError& error) {
            rethrowForTorch(error);
        }
    }

    bool tryRelease(void* pointer) {
        if (pointer == nullptr || Detail::forked()) {
            return true;
        }
        auto closed = books_.ledger.close(pointer);
        if (!closed) {
            return false;
        }
        try {
            at(closed->first.device).free(pointer, std::move(closed->first), closed->second);
        } catch (const CudaError&) { // NOLINT(bugprone-empty-catch)
            // CUDA has ended, by exit or by a fault, and the memory with it.
        }
        return true;
    }

    static void release(void* pointer) {
        if (!instance().tryRelease(pointer)) {
            std::fprintf(stderr, "MilaCompute: ignored an invalid free of %p by PyTorch\n", pointer);
        }
    }

    void followNative(const History::Entry& entry) {
        using enum History::Entry::Action;
        const bool taken = entry.action_ == SEGMENT_ALLOC || entry.action_ == SEGMENT_MAP;
        if (taken || entry.action_ == SEGMENT_FREE || entry.action_ == SEGMENT_UNMAP) {
            at(entry.device_).noteNativeSegment(entry, taken);
        }
    }

    Books books_;
    NamedRegions* regions_ = &NamedRegions::instance();
    std::vector<std::unique_ptr<Device>> devices_;
    std::atomic<bool> enabled_{true};
    const bool uncachedByEnvironment_ = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING").value_or(false);
    Detail::Mutex observersMutex_;
    std::vector<Torch::OutOfMemoryObserver> observers_;
};

Allocator& Allocator::instance() {
    static auto* const one = new ThisVersion::DeviceAllocator<Allocator>; // Tensors outlive static objects.
    return *one;
}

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
    // These parse the settings, so that a wrong one is refused now.
    c10::CachingAllocator::AcceleratorAllocatorConfig::instance();
    Torch::CUDAAllocatorConfig::instance();
    Allocator& ours = Allocator::instance();
    Torch::allocator = &ours;
    c10::SetAllocator(c10::kCUDA, &ours);
}

} // namespace Mila::Python
