// Takes the place of this folder's CUDA files in a build without a CUDA toolkit.
#include <Mila/Compute/Resources/CudaStaging.hpp>
#include <Mila/Compute/Tensor/AnyTensor.hpp>
#include <Mila/Compute/Tensor/Managed.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

namespace Mila::Dnn::Compute {

// NOLINTBEGIN(readability-named-parameter)
AnyResource AnyResource::ofCuda(MemoryKind, std::optional<int>) { Detail::refuseWithoutCuda(); }
void Detail::copyWithCuda(Bytes, Bytes, const CopyPlan&, const StreamRef&) { refuseWithoutCuda(); }
void Detail::fillWithCuda(Bytes, std::span<const std::byte>, const CopyPlan&, const StreamRef&) { refuseWithoutCuda(); }
void Detail::convertWithCuda(const Conversion&, const StreamRef&, const void*) { refuseWithoutCuda(); }
int Detail::deviceOfQueue(const StreamRef&, const void*) { refuseWithoutCuda(); }
void Detail::awaitQueue(const StreamRef&, const void*) { refuseWithoutCuda(); }
void Detail::prefetchBytes(const void*, std::size_t, int, const StreamRef&) { refuseWithoutCuda(); }
void Detail::adviseBytes(const void*, std::size_t, Advice, int) { refuseWithoutCuda(); }
int Detail::handOver(Bytes, bool, const ViewOwner&, const StreamRef&, const StreamRef&) { refuseWithoutCuda(); }
void Detail::CudaPool::clearBacklogs() noexcept {}
void Detail::stage(const PageSource::Transfer&, int) { refuseWithoutCuda(); }
// NOLINTEND(readability-named-parameter)

} // namespace Mila::Dnn::Compute
