// mila_compute.h. Tests/Consumers compiles it as C.
#include <Support/Cuda.hpp>

#include <mila_compute.h>

namespace InCudaInterfaceTest {

using CInterface = GpuTest;
using ResourceHandle = std::unique_ptr<mila_resource, decltype(&mila_resource_close)>;

ResourceHandle opened(mila_memory memory) {
    mila_resource* resource = nullptr;
    EXPECT_EQ(mila_resource_open(memory, 0, &resource), MILA_OK);
    return {resource, mila_resource_close};
}

void expectError(mila_status status, mila_status wanted, const char* cause) {
    EXPECT_EQ(status, wanted);
    EXPECT_THAT(mila_last_error(), HasSubstr(cause));
}

TEST_F(CInterface, DescribesTheDevices) {
    int number = 0;
    EXPECT_EQ(mila_device_count(&number), MILA_OK);
    EXPECT_EQ(number, cudaDeviceCount());
    mila_device_info info{};
    EXPECT_EQ(mila_device_describe(0, &info), MILA_OK);
    EXPECT_EQ(info.name, CudaDeviceProps(0).name);
    EXPECT_EQ(info.total_bytes, CudaDeviceProps(0).totalGlobalMem);
    EXPECT_EQ(mila_device_attribute(0, cudaDevAttrWarpSize, &number), MILA_OK);
    EXPECT_EQ(number, CudaDeviceProps(0).attribute(static_cast<CudaDeviceAttribute>(cudaDevAttrWarpSize)));
    expectError(mila_device_attribute(0, 100000, &number), MILA_ERROR_ARGUMENT, "100000");
    expectError(mila_device_describe(99, &info), MILA_ERROR_CUDA, "no CUDA device 99");
}

TEST_F(CInterface, CopiesThroughEveryKindOfMemoryOnAnyStream) {
    const RawStream raw;
    std::array<mila_stream*, 3> streams{};
    EXPECT_EQ(mila_stream_create(0, streams.data()), MILA_OK);
    EXPECT_EQ(mila_stream_adopt(StreamRef(raw).get(), 0, &streams[1]), MILA_OK);
    EXPECT_EQ(mila_stream_handle(streams[1]), StreamRef(raw).get());
    for (mila_stream* stream : streams) {
        for (const mila_memory memory :
             {MILA_MEMORY_CPU, MILA_MEMORY_PINNED, MILA_MEMORY_MANAGED, MILA_MEMORY_DEVICE}) {
            const auto resource = opened(memory);
            void* block = nullptr;
            std::string text = "????";
            EXPECT_EQ(mila_allocate(resource.get(), 4, stream, &block), MILA_OK);
            EXPECT_EQ(mila_record_use(resource.get(), block, stream), MILA_OK);
            EXPECT_EQ(mila_copy(block, resource.get(), "Mila", nullptr, 4, stream), MILA_OK);
            EXPECT_EQ(mila_copy(text.data(), nullptr, block, resource.get(), 4, stream), MILA_OK);
            EXPECT_EQ(text, "Mila");
            EXPECT_EQ(mila_free(resource.get(), block, MILA_UNKNOWN_SIZE, stream), MILA_OK);
        }
        EXPECT_EQ(mila_stream_synchronize(stream), MILA_OK);
        mila_stream_destroy(stream);
    }
}

TEST_F(CInterface, ARegionHasItsFiguresItsLimitAndItsSleep) {
    const auto device = opened(MILA_MEMORY_DEVICE);
    mila_resource* region = nullptr;
    ASSERT_EQ(mila_region_open(device.get(), "weights", &region), MILA_OK);
    void* block = nullptr;
    EXPECT_EQ(mila_set_limit(region, 2 * mebi), MILA_OK);
    EXPECT_EQ(mila_allocate(region, kibi, nullptr, &block), MILA_OK);
    void* const first = block;
    expectError(mila_allocate(region, 4 * mebi, nullptr, &block), MILA_ERROR_OUT_OF_MEMORY, "weights");
    int asleep = -1;
    expectError(mila_sleep(
                    region, 0, [](std::size_t, std::size_t, void*) { return 1; }, nullptr),
                MILA_ERROR_OTHER, "called it off");
    EXPECT_EQ(mila_asleep(region, &asleep), MILA_OK);
    EXPECT_EQ(asleep, 0);
    std::size_t left = 1;
    const auto note = [](std::size_t done, std::size_t total, void* out) {
        return *static_cast<std::size_t*>(out) = total - done, 0;
    };
    EXPECT_EQ(mila_sleep(region, 0, note, &left), MILA_OK);
    EXPECT_EQ(left, 0U);
    EXPECT_EQ(mila_asleep(region, &asleep), MILA_OK);
    EXPECT_EQ(asleep, 1);
    expectError(mila_allocate(region, 1, nullptr, &block), MILA_ERROR_STATE, "asleep");
    EXPECT_EQ(block, first);
    mila_statistics figures{};
    EXPECT_EQ(mila_get_statistics(region, &figures), MILA_OK);
    EXPECT_EQ(std::pair(figures.live_bytes, figures.held_bytes), std::pair(kibi, std::size_t{0}));
    EXPECT_EQ(CudaDeviceMemoryResource().statistics().liveBytes, kibi);
    EXPECT_EQ(mila_wake(region, 0, nullptr, nullptr), MILA_OK);
    expectError(mila_region_open(region, "inner", &region), MILA_ERROR_ARGUMENT, "have regions");
    mila_resource_close(region);
    EXPECT_EQ(mila_free(device.get(), block, kibi, nullptr), MILA_OK);
    EXPECT_EQ(mila_trim(device.get()), MILA_OK);
}

TEST_F(CInterface, NamesTheArgumentThatIsNull) {
    const auto device = opened(MILA_MEMORY_DEVICE);
    expectError(mila_trim(nullptr), MILA_ERROR_ARGUMENT, "`resource` is NULL");
    expectError(mila_allocate(device.get(), 1, nullptr, nullptr), MILA_ERROR_ARGUMENT, "`block` is NULL");
    expectError(mila_copy(nullptr, nullptr, "a", nullptr, 1, nullptr), MILA_ERROR_ARGUMENT, "`to` is NULL");
    EXPECT_EQ(CudaDeviceMemoryResource().statistics().liveBlocks, 0U);
}

} // namespace InCudaInterfaceTest
