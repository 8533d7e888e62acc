// A Thrust vector and a sort's temporary storage, both from the pool.
#include <Mila/Compute/Interop/Thrust.hpp>

#include <thrust/device_vector.h>
#include <thrust/sort.h>

using namespace Mila::Dnn::Compute;

int main() {
    const Stream stream;
    thrust::device_vector<int, ThrustAllocator<int>> keys{3, 1, 2};
    thrust::sort(thrustPolicy(stream), keys.begin(), keys.end());
    return keys[0] == 1 && CudaDeviceMemoryResource().statistics().allocations > 1 ? 0 : 1;
}
