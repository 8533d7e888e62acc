// Takes the place of DeviceQuery.cpp and Pointers.cpp in a build without a CUDA toolkit.
#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Cuda/Pointers.hpp>
#include <Mila/Compute/Cuda/Stream.hpp>

namespace Mila::Dnn::Compute {

void Detail::refuseWithoutCuda() {
    throw CudaError(CudaError::Cause::notBuilt, "this MilaCompute was built without CUDA");
}

int cudaDeviceCount() { Detail::refuseWithoutCuda(); }
bool canAccessPeer(int /*device*/, int /*peer*/) { Detail::refuseWithoutCuda(); }
const CudaDeviceProps& CudaDeviceProps::query(int /*device*/) { Detail::refuseWithoutCuda(); }
void CudaDeviceProps::refresh() { Detail::refuseWithoutCuda(); }

std::optional<Detail::CudaMemory> Detail::CudaMemory::within(std::span<const std::byte> /*memory*/) noexcept {
    return std::nullopt;
}
void Detail::CudaMemory::joinOthers() noexcept {}
void Detail::awaitIfPinned(std::initializer_list<std::span<const std::byte>> /*memories*/,
                           const StreamRef& /*stream*/) {}
int Detail::deviceOf(const void* /*pointer*/) { refuseWithoutCuda(); }
void Detail::awaitAllWork() noexcept {}

} // namespace Mila::Dnn::Compute
