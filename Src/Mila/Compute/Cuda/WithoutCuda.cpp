// Takes the place of DeviceQuery.cpp in a build without a CUDA toolkit.
#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>

namespace Mila::Dnn::Compute {
namespace {

[[noreturn]] void refuse() { throw CudaError(CudaError::Cause::notBuilt, "this MilaCompute was built without CUDA"); }

} // namespace

int cudaDeviceCount() { refuse(); }
bool canAccessPeer(int /*device*/, int /*peer*/) { refuse(); }
const CudaDeviceProps& CudaDeviceProps::query(int /*device*/) { refuse(); }
void CudaDeviceProps::refresh() { refuse(); }

} // namespace Mila::Dnn::Compute
