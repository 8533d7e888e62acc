// A shared object whose copy of the library has the standard library's other ABI.
#include <Mila/Compute/Resources/CpuMemoryResource.hpp>

extern "C" std::size_t liveWithBlockOf(std::size_t bytes) {
    const Mila::Dnn::Compute::CpuMemoryResource memory;
    void* block = memory.allocate(bytes);
    const std::size_t live = memory.statistics().liveBytes;
    memory.deallocate(block, bytes);
    return memory.pool().name() == "CPU memory" ? live : 0;
}
