// Choose a back end, allocate on a stream, move data, and read the statistics.
#include <cstdio>

import Compute;

using namespace Mila::Dnn::Compute;

using Memory = CudaDeviceMemoryResource;
static_assert(IsDeviceMemoryResource<Memory> && MemoryResourceTraits<Memory>::preferred_alignment >= 256);

int main() {
    std::puts(CudaDeviceProps::of(0).summary().c_str());

    const Memory memory(0);
    const Stream stream(0);
    TensorBuffer<float, Memory, 2> activations({32, 1024}, memory, stream);
    fill(activations, 0.5F, stream);

    TensorBuffer<float, CpuMemoryResource, 2> firstRow({1, 1024});
    copy(activations.view().slice(0, 0, 1), firstRow, stream);

    std::printf("%zu bytes live, %zu held\n", memory.statistics().liveBytes, memory.statistics().heldBytes);
    return firstRow(0, 7) == 0.5F ? 0 : 1;
}
