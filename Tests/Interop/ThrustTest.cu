#include <Mila/Compute/Interop/Thrust.hpp>
#include <Support/Cuda.hpp>

#include <thrust/device_vector.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

namespace InThrustTest {

using Thrust = GpuTest;

TEST_F(Thrust, AVectorAndASortsTemporariesComeFromThePool) {
    const CudaDeviceMemoryResource resource;
    const Stream stream;
    thrust::device_vector<int, ThrustAllocator<int>> keys(100'000);
    EXPECT_EQ(resource.statistics().liveBytes, 400'000U);
    thrust::sequence(keys.begin(), keys.end(), 100'000, -1);
    thrust::sort(thrustPolicy(stream), keys.begin(), keys.end());
    EXPECT_GT(resource.statistics().peakLiveBytes, 800'000U);
    EXPECT_EQ(resource.statistics().liveBytes, 400'000U);
    EXPECT_EQ(keys[41], 42);
}

} // namespace InThrustTest
