// Takes the place of DeviceQuery.cpp and Pointers.cpp in a build without a CUDA toolkit.
#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Cuda/Pointers.hpp>
#include <Mila/Compute/Cuda/Stream.hpp>

namespace Mila::Dnn::Compute {
namespace {

[[noreturn]] void refuse() { throw CudaError(CudaError::Cause::notBuilt, "this MilaCompute was built without CUDA"); }

} // namespace

int cudaDeviceCount() { refuse(); }
bool canAccessPeer(int /*device*/, int /*peer*/) { refuse(); }
const CudaDeviceProps& CudaDeviceProps::query(int /*device*/) { refuse(); }
void CudaDeviceProps::refresh() { refuse(); }

std::optional<Detail::CudaMemory> Detail::CudaMemory::within(std::span<const std::byte> /*memory*/) noexcept {
    return std::nullopt;
}
void Detail::CudaMemory::joinOthers() noexcept {}
void Detail::awaitIfPinned(std::initializer_list<std::span<const std::byte>> /*memories*/,
                           const StreamRef& /*stream*/) {}
void Detail::awaitAllWork() noexcept {}

} // namespace Mila::Dnn::Compute
