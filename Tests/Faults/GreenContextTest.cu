// Green and other contexts, which only a real GPU has.
#include <Mila/Compute/Cuda/Context.hpp>
#include <Support/Cuda.hpp>
#include <Tensor/CopySuite.hpp>

#define DRIVER(name, ...) ASSERT_EQ(unlinked<decltype(name)>(#name, 12050)(__VA_ARGS__), CUDA_SUCCESS)

namespace InGreenContextTest {

using Device = CudaDeviceMemoryResource;
constexpr std::size_t bytes = BusyBlock::bytes;

class GreenContextFaults : public GpuTest {
protected:
    void SetUp() override {
        if (GpuTest::SetUp(); IsSkipped()) {
            return;
        }
        ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
        CUdevResource all{};
        CUdevResource part{};
        CUdevResourceDesc description = nullptr;
        unsigned parts = 1;
        DRIVER(cuDeviceGetDevResource, 0, &all, CU_DEV_RESOURCE_TYPE_SM);
        DRIVER(cuDevSmResourceSplitByCount, &part, &parts, &all, nullptr, 0, 16);
        DRIVER(cuDevResourceGenerateDesc, &description, &part, 1);
        DRIVER(cuGreenCtxCreate, &green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
        DRIVER(cuGreenCtxStreamCreate, &stream, green, CU_STREAM_NON_BLOCKING, 0);
    }

    /// A block that is freed while its work runs goes to no other stream, and a trim waits for that work.
    static void expectWaitedFor(const StreamRef& freeing, cudaStream_t running) {
        const Stream other;
        BusyBlock busy(Device().allocateAsync(bytes, freeing), running);
        Device().deallocateAsync(busy.pointer, bytes, freeing);
        scribble(Device(), other);
        const std::jthread opener(
            [&] { std::this_thread::sleep_for(std::chrono::milliseconds(50)), busy.gate.open(); });
        Device().trim();
        EXPECT_EQ(Device().statistics().heldBytes, 0U);
        EXPECT_CUDA(cudaStreamSynchronize(running));
    }

    CUgreenCtx green = nullptr;
    CUstream stream = nullptr;
};

TEST_F(GreenContextFaults, ItsStreamsAreWaitedForByAnyName) {
    expectWaitedFor(stream, stream);
    expectWaitedFor(Stream::adopt(stream), stream);
    expectWaitedFor({}, stream);
}

TEST_F(GreenContextFaults, SoIsItsDefaultStream) {
    const Stream legacy = Stream::adopt(nullptr);
    CUcontext context = nullptr;
    DRIVER(cuCtxFromGreenCtx, &context, green);
    DRIVER(cuCtxPushCurrent, context);
    expectWaitedFor(nullptr, nullptr);
    expectWaitedFor(legacy, nullptr);
    DRIVER(cuCtxPopCurrent, &context);
}

TEST_F(GreenContextFaults, ItsStreamsCopyAndCapture) {
    const auto from = bufferOf<Device>(counting(6), Shape(2, 3));
    TensorBuffer<int, Device, 2> to({3, 2}, {}, stream);
    copy(from.view().transposed(), to); // Which loads the kernel.
    const Graph graph(stream, [&] {
        TensorBuffer<int, Device, 2> between({3, 2}, {}, stream);
        copy(from.view().transposed(), between, stream);
        copy(between, to, stream);
    });
    const Stream adopted = Stream::adopt(stream);
    for (const StreamRef& name : {StreamRef(stream), StreamRef(adopted), StreamRef()}) {
        fill(to, 0);
        name.usable() ? copy(from.view().transposed(), to, name) : graph.launch(stream);
        EXPECT_THAT(contents<int>(to, stream), testing::ElementsAre(0, 3, 1, 4, 2, 5));
    }
}

using OtherContextFaults = GpuTest;

std::thread::id threadOfHostFunctions() {
    std::thread::id id;
    const RawStream stream;
    EXPECT_CUDA(cudaLaunchHostFunc(
        stream.get(), [](void* out) { *static_cast<std::thread::id*>(out) = std::this_thread::get_id(); }, &id));
    EXPECT_CUDA(cudaStreamSynchronize(stream.get()));
    return id;
}

TEST_F(OtherContextFaults, ItsStreamsAreRefusedAndItsHostFunctionsHaveTheirOwnThread) {
    const Stream own;
    const std::thread::id primarys = threadOfHostFunctions();
    CUcontext other = nullptr;
    ASSERT_EQ(unlinked<CUresult(CUcontext*, unsigned, CUdevice)>("cuCtxCreate", 3020)(&other, 0, 0), CUDA_SUCCESS);
    EXPECT_THAT([] { return Device(0).allocateAsync(1, RawStream()); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("primary")));
    // Or the end of that thread would not tell of a reset.
    EXPECT_TRUE(threadOfHostFunctions() != primarys || !Detail::Context::primary(0).watched);
    DRIVER(cuCtxDestroy, other);
}

} // namespace InGreenContextTest
