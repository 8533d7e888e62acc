#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Cuda/Pointers.hpp>
#include <Mila/Compute/Cuda/Stream.hpp>

namespace Mila::Dnn::Compute::Detail {

std::optional<CudaMemory> CudaMemory::at(const void* pointer, const StreamRef& stream) {
    const bool started = driverIsInUse() || (stream.get() != nullptr && !isDefaultStream(stream.get()));
    return started ? claimedAt(pointer) : std::nullopt;
}

std::optional<CudaMemory> CudaMemory::claimedAt(const void* pointer) {
    if (!driverIsInUse() && !cudaIsAvailable()) {
        return std::nullopt;
    }
    unsigned type = 0;
    unsigned managed = 0;
    CUdeviceptr start = 0;
    std::size_t bytes = 0;
    std::array asked{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                     CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    std::array<void*, asked.size()> answers{&type, &managed, &start, &bytes};
    if (driver().PointerGetAttributes(asked.size(), asked.data(), answers.data(), toAddress(pointer)) != CUDA_SUCCESS ||
        type == 0) {
        return std::nullopt; // A driver that has ended or faulted runs no more work.
    }
    return CudaMemory{managed != 0                 ? Kind::managed
                      : type == CU_MEMORYTYPE_HOST ? Kind::pinned
                                                   : Kind::device,
                      start + bytes};
}

void awaitIfPinned(std::initializer_list<const void*> pointers, const StreamRef& stream) {
    if (std::ranges::any_of(pointers,
                            [&](const void* pointer) { return CudaMemory::at(pointer, stream).has_value(); })) {
        if (stream.usable() && capturing(queueOf(stream))) {
            throw std::logic_error("a graph cannot hold the host's work on pinned memory that was given as CPU memory");
        }
        synchronize(stream, deviceOfStream(stream));
    }
}

} // namespace Mila::Dnn::Compute::Detail
