#include <Mila/Compute/Resources/CudaManagedMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaSource.hpp>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;

class ManagedSegments final : public CudaSource {
public:
    explicit ManagedSegments(const CudaDeviceProps& props)
        : CudaSource(allocating(props.totalGlobalMem + System::totalMemory())) {}

    Address reserve(std::size_t bytes) override {
        CUdeviceptr address = 0;
        checkAllocation(call()->MemAllocManaged(&address, bytes, CU_MEM_ATTACH_GLOBAL), "cuMemAllocManaged");
        return address;
    }

    void unreserve(Address address, std::size_t /*bytes*/) noexcept override {
        release([=] { return driver().MemFree(address); });
    }
};

CudaPool::Recipe managedRecipe(const CudaDeviceProps& props) {
    return {poolSettings<CudaManagedMemoryResource>("managed memory"),
            props.supportsManagedMigration() ? std::make_unique<ManagedSegments>(props) : makePinnedSource(props)};
}

} // namespace

CudaManagedMemoryResource::CudaManagedMemoryResource(int device)
    : CudaResource(CudaPool::of(CudaPool::Kind::managed, device, managedRecipe)) {}

} // namespace Mila::Dnn::Compute
