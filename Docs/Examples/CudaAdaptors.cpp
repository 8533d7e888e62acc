// A buffer through DLPack and as an mdspan, and a resource for CCCL.
#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#include <Mila/Compute/Compute.hpp>
#include <Mila/Compute/Interop/Cccl.hpp>
#include <Mila/Compute/Interop/DLPack.hpp>
#include <Mila/Compute/Interop/Mdspan.hpp>

using namespace Mila::Dnn::Compute;

static_assert(cuda::mr::resource_with<CcclResource<CudaDeviceMemoryResource>, cuda::mr::device_accessible>);

int main() {
    const Stream producer;
    const Stream consumer;
    auto buffer = std::make_shared<TensorBuffer<float, CudaPinnedMemoryResource, 2>>(Shape(2, 3));
    fill(*buffer, 4, producer);
    DLManagedTensorVersioned* exported = toDLPack(std::move(buffer), producer, consumer);

    const ImportedTensor<float, CudaPinnedMemoryResource, 2> imported(exported);
    consumer.synchronize();
    return toMdspan(imported.view())(1, 2) == 4 ? 0 : 1;
}
