#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Platform/SharedPages.hpp>
#include <Mila/Compute/Resources/CudaPinnedMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaSource.hpp>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;

/// Segments that the driver allocates. One copy cannot span two, so they never merge.
class DriverPinned : public CudaSource {
public:
    explicit DriverPinned(std::size_t granularity = usualGranularity)
        : CudaSource(allocating(System::totalMemory(), granularity)) {}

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
    // The kernel would end a process instead of refusing. Asking takes as long as pinning a few MiB, so one answer
    // serves for a part of the room that it shows.
    void checkAvailable(std::size_t bytes) {
        if (bytes > unasked_) {
            const std::size_t room = System::availableMemory().value_or(unbounded);
            if (bytes > room) {
                throw std::bad_alloc();
            }
            unasked_ = bytes + std::min((room - bytes) / Tuning::unaskedShareOfRoom, Tuning::mostUnaskedBytes);
        }
        unasked_ -= bytes;
    }

private:
    std::size_t unasked_ = 0; ///< A pool reserves on one thread at a time.
};

/// Huge pages that several threads fault in, and the driver then locks: several times as fast, and in any size.
class RegisteredPages final : public DriverPinned {
public:
    RegisteredPages() : DriverPinned(System::pageBytes()) {}

    Address reserve(std::size_t bytes) override {
        checkAvailable(bytes);
        std::byte* start = pages_->take(bytes);
        ScopeExit rollback([&] { pages_->give(start, bytes); });
        checkAllocation(
            call()->MemHostRegister(start, bytes, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
            "cuMemHostRegister");
        rollback.cancel();
        return toAddress(start);
    }

    void unreserve(Address address, std::size_t bytes) noexcept override {
        countCalls();
        dispose([=, owner = context(), pages = pages_] {
            const CUresult result =
                owner->alive() ? ContextScope(*owner)->MemHostUnregister(toPointer(address)) : CUDA_SUCCESS;
            if (result == CUDA_SUCCESS) {
                pages->give(static_cast<std::byte*>(toPointer(address)), bytes);
            }
            return result;
        });
    }

private:
    std::shared_ptr<SharedPages> pages_ = std::make_shared<SharedPages>();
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
