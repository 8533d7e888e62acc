// The headers without run-time type information, on the same pools as the C library.
#include <Mila/Compute/Compute.hpp>

#include <mila_compute.h>

using namespace Mila::Dnn::Compute;

int main() {
    const CpuMemoryResource memory;
    const Budget budget("some", 100, memory);
    const AnyTensor tensor(ElementType::float32, 25, budget);
    mila_resource* same = nullptr;
    mila_statistics figures{};
    mila_resource_open(MILA_MEMORY_CPU, 0, &same);
    mila_get_statistics(same, &figures);
    mila_resource_close(same);
    const bool compares = memory == CpuMemoryResource() && budget == Budget(budget) && memory != budget &&
                          budget != Budget("other", 100, memory) && memory != *std::pmr::new_delete_resource();
    return compares && figures.live_bytes == 100 ? 0 : 1;
}
