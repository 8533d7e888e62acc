#include <vector>

import Compute.TensorAllocator;

using namespace Mila::Dnn::Compute;

int main() {
    const std::vector<float, TensorAllocator<float, CpuMemoryResource>> values(25, 1.0F);
    return CpuMemoryResource().statistics().liveBytes == 100 && values.back() == 1 ? 0 : 1;
}
