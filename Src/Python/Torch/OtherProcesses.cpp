#include "OtherProcesses.hpp"

#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Sharing/Token.hpp>

namespace Mila::Python {
namespace {

/// CUDA's own handle, for memory that is made of segments.
Torch::ShareableHandle shareSegment(void* pointer) {
    CUdeviceptr start = 0;
    Detail::check(
        Detail::driver().PointerGetAttribute(&start, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, Detail::toAddress(pointer)),
        "cuPointerGetAttribute");
    cudaIpcMemHandle_t handle{};
    C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, Detail::toPointer(start)));
    return {static_cast<std::ptrdiff_t>(Detail::toAddress(pointer) - start),
            std::string(handle.reserved, sizeof handle)};
}

} // namespace

Torch::ShareableHandle shareBlock(Ledger& ledger, void* pointer, const Allocation& allocation) {
    if (!allocation.resource->canExtend()) {
        return shareSegment(pointer);
    }
    return TorchStream(c10::cuda::getCurrentCUDAStream(allocation.device)).use([&](const StreamRef& stream) {
        auto exported = ledger.setExport(pointer, nullptr);
        if (exported) {
            exported->signal(stream);
        } else {
            exported = ledger.setExport(
                pointer, std::make_shared<Export>(*allocation.resource, pointer, Access::readWrite, stream));
        }
        return Torch::ShareableHandle{0, exported->token()};
    });
}

std::shared_ptr<void> openSharedBlock(const std::string& handle) {
    if (!handle.starts_with(Detail::Token::prefix)) {
        return nullptr;
    }
    const auto opened = TorchStream(c10::cuda::getCurrentCUDAStream()).use([&](const StreamRef& stream) {
        return std::make_shared<Import>(handle, Access::readWrite, stream);
    });
    TORCH_CHECK(opened->blocks().size() == 1, "this token is not that of one tensor");
    return {opened, opened->blocks().front().data};
}

} // namespace Mila::Python
