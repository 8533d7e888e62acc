#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/CudaTensor/CudaQueue.hpp>
#include <Mila/Compute/Tensor/Managed.hpp>

namespace Mila::Dnn::Compute::Detail {
namespace {

CUmemLocation locationOf(int device) {
    return {device == onHost ? CU_MEM_LOCATION_TYPE_HOST : CU_MEM_LOCATION_TYPE_DEVICE, std::max(device, 0)};
}

bool migrates(const void* memory, int device) {
    return CudaDeviceProps::of(deviceOf(memory)).supportsManagedMigration() &&
           (device == onHost || CudaDeviceProps::of(device).supportsManagedMigration());
}

} // namespace

void prefetchBytes(const void* memory, std::size_t bytes, int device, const StreamRef& stream) {
    if (migrates(memory, device)) {
        const CudaQueue queue(stream, memory);
        check(queue->MemPrefetchAsync(toAddress(memory), bytes, locationOf(device), 0, queue.get()),
              "cuMemPrefetchAsync");
        queue.finish();
    }
}

void adviseBytes(const void* memory, std::size_t bytes, Advice advice, int device) {
    static_assert(static_cast<int>(Advice::readMostly) == CU_MEM_ADVISE_SET_READ_MOSTLY &&
                  static_cast<int>(Advice::notAccessedBy) == CU_MEM_ADVISE_UNSET_ACCESSED_BY);
    if (migrates(memory, device)) {
        check(ContextScope(Context::primary(deviceOf(memory)))
                  ->MemAdvise(toAddress(memory), bytes, static_cast<CUmem_advise>(advice), locationOf(device)),
              "cuMemAdvise");
    }
}

} // namespace Mila::Dnn::Compute::Detail
