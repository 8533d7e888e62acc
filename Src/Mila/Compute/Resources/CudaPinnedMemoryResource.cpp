#include <Mila/Compute/Platform/Parallel.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Resources/CudaPinnedMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaSource.hpp>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;

/// Segments that the driver allocates. One copy cannot span two, so they never merge.
class DriverPinned : public CudaSource {
public:
    DriverPinned() : CudaSource(allocating(System::totalMemory())) {}

    Address reserve(std::size_t bytes) override {
        checkAvailable(bytes);
        void* start = nullptr;
        checkAllocation(call()->MemHostAlloc(&start, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
                        "cuMemHostAlloc");
        return toAddress(start);
    }

    void unreserve(Address address, std::size_t /*bytes*/) noexcept override {
        release([=] { return driver().MemFreeHost(toPointer(address)); });
    }

    std::optional<std::size_t> freeBytes() override { return System::availableMemory(); }

protected:
    // The kernel would end a process instead of refusing.
    static void checkAvailable(std::size_t bytes) {
        if (bytes > System::availableMemory().value_or(bytes)) {
            throw std::bad_alloc();
        }
    }
};

/// Huge pages that several threads fault in, and the driver then locks: several times as fast.
class RegisteredPages final : public DriverPinned {
public:
    Address reserve(std::size_t bytes) override {
        checkAvailable(bytes);
        auto* start = static_cast<std::byte*>(System::reserve(bytes));
        ScopeExit rollback([&] { System::unreserve(start, bytes); });
        System::commitShared(start, bytes);
        forEachChunk(bytes, System::hugePageBytes,
                     [start](std::size_t offset, std::size_t /*count*/, std::size_t /*thread*/) {
                         System::populateShared(start + offset);
                     });
        checkAllocation(
            call()->MemHostRegister(start, bytes, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
            "cuMemHostRegister");
        rollback.cancel();
        return toAddress(start);
    }

    void unreserve(Address address, std::size_t bytes) noexcept override {
        countCalls();
        dispose([=, owner = context()] {
            const CUresult result =
                owner->alive() ? ContextScope(*owner)->MemHostUnregister(toPointer(address)) : CUDA_SUCCESS;
            if (result == CUDA_SUCCESS) {
                System::unreserve(toPointer(address), bytes);
            }
            return result;
        });
    }
};

CudaPool::Recipe pinnedRecipe(const CudaDeviceProps& props) {
    return {poolSettings<CudaPinnedMemoryResource>("pinned memory"), makePinnedSource(props)};
}

} // namespace

std::unique_ptr<CudaSource> Detail::makePinnedSource(const CudaDeviceProps& props) {
    if (props.hostRegisterSupported != 0 && props.canUseHostPointerForRegisteredMem != 0 && !checking()) {
        return std::make_unique<RegisteredPages>();
    }
    return std::make_unique<DriverPinned>();
}

CudaPinnedMemoryResource::CudaPinnedMemoryResource(int device)
    : CudaResource(CudaPool::of(CudaPool::Kind::pinned, device, pinnedRecipe)) {}

} // namespace Mila::Dnn::Compute
