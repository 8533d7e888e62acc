#include <Mila/Compute/Cuda/ShareableHandle.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaSource.hpp>
#include <Mila/Compute/Resources/CudaStaging.hpp>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;

/// Pages of virtual memory. They outlive a reset, so they are released whether or not the context lives.
class VirtualPages final : public CudaSource {
public:
    explicit VirtualPages(const CudaDeviceProps& props, bool largePages = false)
        : CudaSource({.layout = Layout::stitchedRange,
                      .granularity = granularity(props),
                      .capacity = props.totalGlobalMem,
                      .lostInFork = true,
                      .sleep = Sleep::withContents,
                      .largePages = largePages}),
          kind_(shareable(props)), readers_{readWrite(props.ordinal)} {}

    Address reserve(std::size_t bytes) override {
        CUdeviceptr address = 0;
        checkAllocation(call()->MemAddressReserve(&address, bytes, 0, 0, 0), "cuMemAddressReserve");
        return address;
    }

    Handle create(std::size_t bytes) override {
        CUmemGenericAllocationHandle page = 0;
        CUresult result = call()->MemCreate(&page, bytes, &kind_, 0);
        if (result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_NOT_PERMITTED ||
            result == CUDA_ERROR_INVALID_DEVICE) {
            kind_ = plain(kind_.location.id); // Containers and WSL can refuse the sharing that the device claims.
            result = call()->MemCreate(&page, bytes, &kind_, 0);
        }
        checkAllocation(result, "cuMemCreate");
        return page;
    }

    void map(Address address, std::size_t bytes, Handle page) override {
        const std::scoped_lock lock(mutex_);
        mapped_[address] = bytes;
        ScopeExit rollback([&] { mapped_.erase(address); });
        checkAllocation(call()->MemMap(address, bytes, 0, page, 0), "cuMemMap");
        rollback.cancel();
    }

    void enable(Address address, std::size_t bytes) override {
        const std::scoped_lock lock(mutex_);
        checkAllocation(call()->MemSetAccess(address, bytes, readers_.data(), readers_.size()), "cuMemSetAccess");
    }

    void unmap(Address address, std::size_t bytes) noexcept override {
        const std::scoped_lock lock(mutex_);
        mapped_.erase(address);
        releaseAlways([=] { return driver().MemUnmap(address, bytes); });
    }

    void destroy(Handle page) noexcept override {
        releaseAlways([=] { return driver().MemRelease(page); });
    }

    void unreserve(Address address, std::size_t bytes) noexcept override {
        releaseAlways([=] { return driver().MemAddressFree(address, bytes); });
    }

    void transfer(const Transfer& transfer) override { stage(transfer, context()->device); }

    void allowPeer(int peer) override {
        const std::scoped_lock lock(mutex_);
        if (std::ranges::any_of(readers_, [peer](const auto& reader) { return reader.location.id == peer; })) {
            return;
        }
        const CUmemAccessDesc reader = readWrite(peer);
        readers_.reserve(readers_.size() + 1);
        for (const auto& [address, bytes] : mapped_) {
            check(call()->MemSetAccess(address, bytes, &reader, 1), "cuMemSetAccess");
        }
        readers_.push_back(reader);
    }

private:
    static CUmemAccessDesc readWrite(int device) {
        return {{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    }

    static CUmemAllocationProp plain(int device) {
        CUmemAllocationProp kind{};
        kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
        kind.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
        return kind;
    }

    /// As NCCL and network adapters need it.
    static CUmemAllocationProp shareable(const CudaDeviceProps& props) {
        CUmemAllocationProp kind = plain(props.ordinal);
        askForShareableHandles(kind, props);
        kind.allocFlags.gpuDirectRDMACapable =
            props.attribute(CudaDeviceAttribute::GPUDirectRDMAWithCudaVMMSupported) == 1 ? 1 : 0;
        return kind;
    }

    static std::size_t granularity(const CudaDeviceProps& props) {
        const CUmemAllocationProp kind = plain(props.ordinal);
        std::size_t bytes = 0;
        check(driver().MemGetAllocationGranularity(&bytes, &kind, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
              "cuMemGetAllocationGranularity");
        return bytes;
    }

    template <class Release> void releaseAlways(const Release& freeIt) noexcept {
        countCalls();
        dispose(freeIt);
    }

    CUmemAllocationProp kind_;
    std::mutex mutex_;
    std::vector<CUmemAccessDesc> readers_;
    std::map<Address, std::size_t> mapped_;
};

/// Plain `cudaMalloc` memory: for a device without virtual memory, and for checking.
class DeviceSegments final : public CudaSource {
public:
    explicit DeviceSegments(const CudaDeviceProps& props) : CudaSource(allocating(props.totalGlobalMem)) {}

    Address reserve(std::size_t bytes) override {
        CUdeviceptr address = 0;
        checkAllocation(call()->MemAlloc(&address, bytes), "cuMemAlloc");
        return address;
    }

    void unreserve(Address address, std::size_t /*bytes*/) noexcept override {
        release([=] { return driver().MemFree(address); });
    }

    void allowPeer(int peer) override {
        const CUresult result = ContextScope(Context::primary(peer))->CtxEnablePeerAccess(context()->handle, 0);
        check(result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED ? CUDA_SUCCESS : result, "cuCtxEnablePeerAccess");
    }
};

CudaPool::Recipe deviceRecipe(const CudaDeviceProps& props) {
    auto settings = poolSettings<CudaDeviceMemoryResource>("device memory");
    if (props.supportsVirtualMemory() && !checking()) {
        return {std::move(settings), std::make_unique<VirtualPages>(props)};
    }
    return {std::move(settings), std::make_unique<DeviceSegments>(props)};
}

} // namespace

CudaDeviceMemoryResource::CudaDeviceMemoryResource(int device)
    : CudaResource(CudaPool::of(CudaPool::Kind::device, device, deviceRecipe)) {}

// Pages even in the checking mode, so that a program which sleeps or shares can be checked.
std::shared_ptr<CudaPool> CudaDeviceMemoryResource::openRegion(std::string name, Backing backing) const {
    const CudaDeviceProps& props = CudaDeviceProps::of(device());
    if (backing != Backing::segments && props.supportsVirtualMemory()) {
        return cuda().openRegion(std::move(name),
                                 std::make_unique<VirtualPages>(props, backing == Backing::largePages));
    }
    return cuda().openRegion(std::move(name), std::make_unique<DeviceSegments>(props));
}

} // namespace Mila::Dnn::Compute
