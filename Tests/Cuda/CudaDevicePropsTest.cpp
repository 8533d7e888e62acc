#include <Support/Cuda.hpp>

#include <cuda.h>

#include <cstring>

namespace InCudaDevicePropsTest {

using DeviceProps = GpuTest;
using SimulatedProps = SimulationTest;

std::optional<int> askDirectly(CudaDeviceAttribute attribute) {
    void* ask = nullptr;
    EXPECT_CUDA(cudaGetDriverEntryPointByVersion("cuDeviceGetAttribute", &ask, 2000, 0, nullptr));
    int value = 0;
    const auto number = static_cast<int>(attribute);
    return number > 0 && reinterpret_cast<decltype(&cuDeviceGetAttribute)>(ask)(
                             &value, std::bit_cast<CUdevice_attribute>(number), 0) == CUDA_SUCCESS
               ? std::optional(value)
               : std::nullopt;
}

TEST_F(DeviceProps, EveryFieldIsWhatCudaAnswers) {
    const CudaDeviceProps props(0);
    cudaDeviceProp raw{};
    EXPECT_CUDA(cudaGetDeviceProperties(&raw, 0));
    const auto same = []<class T>(const T& ours, const auto& theirs) {
        if constexpr (std::same_as<T, std::string>) {
            return ours == theirs;
        } else {
            return sizeof ours == sizeof theirs && std::memcmp(&ours, &theirs, sizeof ours) == 0;
        }
    };
#define MILA_FIELD(type, name, member) EXPECT_TRUE(same(props.name, raw.member)) << #name;
#define MILA_ASKED(type, name, attribute) \
    EXPECT_EQ(std::optional<int>(props.name), askDirectly(CudaDeviceAttribute::attribute)) << #name;
#include <Mila/Compute/Cuda/DeviceTable.inc>
}

TEST_F(DeviceProps, EveryAttributeIsWhatCudaAnswersOrEmpty) {
    const CudaDeviceProps& props = CudaDeviceProps::of(0);
    for (const auto& [name, attribute] : cudaDeviceAttributes) {
        EXPECT_EQ(props.attribute(attribute), askDirectly(attribute)) << name;
        if (int value = 0; static_cast<int>(attribute) > 0 &&
                           cudaDeviceGetAttribute(&value, std::bit_cast<cudaDeviceAttr>(attribute), 0) == cudaSuccess) {
            EXPECT_EQ(props.attribute(attribute), value) << name;
        }
    }
    cudaGetLastError();
    EXPECT_GE(cudaDeviceAttributes.size(), std::size_t{CU_DEVICE_ATTRIBUTE_MAX} - 1);
}

TEST_F(DeviceProps, ABadOrdinalIsNamedAndLeavesCudasLastErrorAlone) {
    int value = 0;
    const cudaError_t earlier = cudaDeviceGetAttribute(&value, std::bit_cast<cudaDeviceAttr>(255), 0);
    ASSERT_NE(earlier, cudaSuccess);
    for (const int ordinal : {-1, 63, 1000}) {
        EXPECT_THAT([=] { return CudaDeviceProps(ordinal); },
                    ThrowsMessage<std::runtime_error>(HasSubstr("no CUDA device " + std::to_string(ordinal))));
    }
    CudaDeviceProps(0).refresh();
    EXPECT_EQ(cudaGetLastError(), earlier);
}

TEST_F(DeviceProps, RefreshSeesFreeMemoryFall) {
    CudaDeviceProps before(0);
    EXPECT_EQ(before.freeMemory, std::nullopt);
    CudaDeviceProps after = before;
    before.refresh();
    const StitchedBlock::Buffer buffer(gibi);
    after.refresh();
    EXPECT_LE(after.freeMemory.value_or(0) + gibi, before.freeMemory.value_or(0));
    after.uuid[0] ^= 1U;
    EXPECT_THAT([&] { after.refresh(); }, ThrowsMessage<CudaError>(HasSubstr("not device 0")));
}

TEST_F(SimulatedProps, ASecondReadMakesNoCall) {
    const CudaDeviceProps* first = &CudaDeviceProps::of(1);
    const std::uint64_t calls = machine().calls;
    EXPECT_EQ(&CudaDeviceProps::of(1), first);
    EXPECT_EQ(CudaDeviceProps(1).getName(), "Simulated GPU 1");
    EXPECT_EQ(machine().calls, calls);
    EXPECT_EQ(first->gpuPciDeviceID, std::nullopt);
}

TEST_F(SimulatedProps, TheDeviceWithMostFreeMemoryIsFound) {
    const StitchedBlock::Buffer onFirst(gibi);
    EXPECT_EQ(deviceWithMostFreeMemory(), 1);
    const StitchedBlock::Buffer onSecond(2 * gibi, CudaDeviceMemoryResource(1));
    EXPECT_EQ(deviceWithMostFreeMemory(), 0);
    EXPECT_TRUE(canAccessPeer(0, 1));
}

} // namespace InCudaDevicePropsTest
