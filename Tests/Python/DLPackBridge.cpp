// Lets Python tests take tensors from the library and hand it theirs.
#include <Mila/Compute/Compute.hpp>
#include <Mila/Compute/Interop/DLPack.hpp>

using namespace Mila::Dnn::Compute;

namespace {

template <class R> DLManagedTensorVersioned* exportFilled(float value, CUstream_st* consumer) {
    const Stream producer;
    auto buffer = std::make_shared<TensorBuffer<float, R, 2>>(Shape(3, 4), R(), producer);
    fill(*buffer, value, producer);
    return toDLPack(buffer, producer, IsHostMemoryResource<R> ? StreamRef() : consumer);
}

template <class R> void fillImported(DLManagedTensorVersioned* tensor, float value, CUstream_st* stream) {
    fill(ImportedTensor<float, R, 2>(tensor), value, stream);
}

} // namespace

extern "C" {

/// `memory` counts CPU, device, pinned and managed.
DLManagedTensorVersioned* exportTensor(std::size_t memory, float value, CUstream_st* consumer) {
    return std::array{exportFilled<CpuMemoryResource>, exportFilled<CudaDeviceMemoryResource>,
                      exportFilled<CudaPinnedMemoryResource>, exportFilled<CudaManagedMemoryResource>}
        .at(memory)(value, consumer);
}

void fillTensor(DLManagedTensorVersioned* tensor, float value, CUstream_st* stream) {
    const std::map<DLDeviceType, decltype(&fillTensor)> byMemory{
        {kDLCPU, fillImported<CpuMemoryResource>},
        {kDLCUDA, fillImported<CudaDeviceMemoryResource>},
        {kDLCUDAHost, fillImported<CudaPinnedMemoryResource>},
        {kDLCUDAManaged, fillImported<CudaManagedMemoryResource>}};
    byMemory.at(tensor->dl_tensor.device.device_type)(tensor, value, stream);
}

/// Both stay their capsules'.
void convertTensor(const DLManagedTensor* from, const DLManagedTensor* to) {
    DLManagedTensor source{from->dl_tensor, nullptr, nullptr};
    DLManagedTensor target{to->dl_tensor, nullptr, nullptr};
    copy(fromDLPack(&source), fromDLPack(&target));
}

std::size_t liveBytes() {
    return CpuMemoryResource().statistics().liveBytes + CudaDeviceMemoryResource().statistics().liveBytes +
           CudaPinnedMemoryResource().statistics().liveBytes + CudaManagedMemoryResource().statistics().liveBytes;
}
}
