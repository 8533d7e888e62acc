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

std::optional<Detail::CudaMemory> Detail::CudaMemory::at(const void* /*pointer*/, const StreamRef& /*stream*/) {
    return std::nullopt;
}
std::optional<Detail::CudaMemory> Detail::CudaMemory::claimedAt(const void* /*pointer*/) { return std::nullopt; }
void Detail::awaitIfPinned(std::initializer_list<const void*> /*pointers*/, const StreamRef& /*stream*/) {}
void Detail::awaitAllWork() noexcept {}

} // namespace Mila::Dnn::Compute
