#include <Mila/Compute/Interop/DLPack.hpp>
#include <Support/Cuda.hpp>
#include <Tensor/CopySuite.hpp>

#include <future>

namespace {

using DLPack = GpuTest;
using DLPackFaults = GpuTest;
using Device = CudaDeviceMemoryResource;
using Bytes = TensorBuffer<std::uint8_t, Device>;

template <class R> void expectRoundTrip(DLDeviceType kind) {
    auto buffer = std::make_shared<TensorBuffer<int, R, 2>>(bufferOf<R>(counting(6), Shape(2, 3)));
    DLManagedTensorVersioned* exported = toDLPack(buffer);
    EXPECT_EQ(exported->dl_tensor.device.device_type, kind);
    std::swap(exported->dl_tensor.shape[0], exported->dl_tensor.shape[1]);
    std::swap(exported->dl_tensor.strides[0], exported->dl_tensor.strides[1]);
    {
        const ImportedTensor<int, R, 2> imported(exported);
        EXPECT_EQ(imported.view().data(), buffer->data());
        EXPECT_THAT(contents<int>(imported), testing::ElementsAre(0, 3, 1, 4, 2, 5));
    }
    EXPECT_EQ(buffer.use_count(), 1);
}

TEST_F(DLPack, EveryBackEndGoesOutAndBackWithoutACopy) {
    expectRoundTrip<CpuMemoryResource>(kDLCPU);
    expectRoundTrip<Device>(kDLCUDA);
    expectRoundTrip<CudaPinnedMemoryResource>(kDLCUDAHost);
    expectRoundTrip<CudaManagedMemoryResource>(kDLCUDAManaged);
}

TEST_F(DLPack, ATensorThatDoesNotMatchIsRefusedAndStaysTheCallers) {
    DLManagedTensorVersioned* exported = toDLPack(std::make_shared<const TensorBuffer<Half, Device>>(4));
    const auto refused = [](const char* why) { return ThrowsMessage<std::invalid_argument>(HasSubstr(why)); };
    EXPECT_THAT(([=] { return ImportedTensor<const BFloat16, Device>(exported); }), refused("element type"));
    EXPECT_THAT(([=] { return ImportedTensor<const Half, CpuMemoryResource>(exported); }), refused("kind of memory"));
    EXPECT_THAT(([=] { return ImportedTensor<const Half, Device, 2>(exported); }), refused("rank"));
    EXPECT_THAT(([=] { return ImportedTensor<Half, Device>(exported); }), refused("read-only"));
    EXPECT_EQ((ImportedTensor<const Half, Device>(exported).view().size()), 4U);
}

TEST_F(DLPack, EachThreadsImportWaitsForTheDevice) {
    const auto buffer = std::make_shared<Bytes>(mebi);
    std::vector<DLManagedTensorVersioned*> exported(8);
    std::ranges::generate(exported, [&] { return toDLPack(buffer); });
    const Stream stream;
    Gpu::Gate gate(stream.get());
    std::vector<std::jthread> threads;
    threads.reserve(exported.size());
    for (DLManagedTensorVersioned* tensor : exported) {
        threads.emplace_back([tensor] { const ImportedTensor<std::uint8_t, Device> imported(tensor); });
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    EXPECT_EQ(buffer.use_count(), 1 + 8);
    EXPECT_TRUE(gate.open());
    threads.clear();
    EXPECT_EQ(buffer.use_count(), 1);
}

TEST_F(DLPack, AnImportCanBeReleasedWithoutWaiting) {
    const auto buffer = std::make_shared<Bytes>(mebi);
    ImportedTensor<std::uint8_t, Device> imported(toDLPack(buffer));
    const Stream stream;
    Gpu::Gate gate(stream.get());
    imported.releaseWithoutWaiting();
    imported.releaseWithoutWaiting();
    EXPECT_EQ(buffer.use_count(), 1);
    EXPECT_EQ(imported.view().size(), 0U);
    EXPECT_TRUE(gate.open());
}

TEST_F(DLPack, ALaterExportLeavesAnEarlierConsumerWaiting) {
    const Stream busy;
    const Stream idle;
    const Stream consumer;
    const auto buffer = std::make_shared<Bytes>(mebi, Device(), busy);
    Gpu::Gate gate(busy.get());
    Gpu::write(buffer->data(), mebi, 7, busy.get());
    for (DLManagedTensorVersioned* exported : {toDLPack(buffer, busy, consumer), toDLPack(buffer, idle, consumer)}) {
        exported->deleter(exported);
    }
    Gpu::check(buffer->data(), mebi, 7, consumer.get());
    Event checked;
    checked.record(consumer);
    EXPECT_FALSE(checked.ready() || checked.ready());
    EXPECT_TRUE(gate.open());
}

TEST_F(DLPack, AnExportInACaptureOrdersTheGraphAndLeavesLaterExportsAlone) {
    const Stream producer;
    const Stream consumer;
    const auto buffer = std::make_shared<Bytes>(mebi, Device(), producer);
    const auto handOver = [&](const Stream& from, const Stream& to) {
        DLManagedTensorVersioned* exported = toDLPack(buffer, from, to);
        exported->deleter(exported);
    };
    handOver(producer, consumer);
    const Graph graph(producer.get(), [&] {
        Gpu::write(buffer->data(), mebi, 5, producer.get());
        handOver(producer, consumer);
        Gpu::check(buffer->data(), mebi, 5, consumer.get());
        handOver(consumer, producer);
    });
    graph.launch(producer.get());
    handOver(producer, consumer);
    Gpu::check(buffer->data(), mebi, 5, consumer.get());
    consumer.synchronize();
}

TEST_F(DLPackFaults, Scenario30_ExportedMemoryLivesUntilTheDeleterAndTheConsumersWork) {
    const Stream producer;
    const RawStream unannounced;
    DLManagedTensorVersioned* exported =
        toDLPack(std::make_shared<Bytes>(BusyBlock::bytes, Device(), producer), producer, Stream());
    Device().trim();
    BusyBlock busy(exported->dl_tensor.data, unannounced.get());
    EXPECT_EQ(Device().statistics().liveBytes, BusyBlock::bytes);
    std::async(std::launch::async, exported->deleter, exported).get();
    EXPECT_EQ(Device().statistics().liveBytes, 0U);
    scribble(Device(), producer);
    EXPECT_TRUE(busy.gate.open());
}

TEST_F(DLPackFaults, Scenario31_TheConsumersStreamWaitsForTheProducersKernel) {
    const Stream producer;
    const RawStream consumer;
    const auto buffer = std::make_shared<Bytes>(mebi, Device(), producer);
    Gpu::Gate gate(producer.get());
    Gpu::write(buffer->data(), mebi, 31, producer.get());
    DLManagedTensorVersioned* exported = toDLPack(buffer, producer, consumer);
    Gpu::check(exported->dl_tensor.data, mebi, 31, consumer.get());
    Event checked;
    checked.record(consumer);
    EXPECT_FALSE(checked.ready() || checked.ready());
    EXPECT_TRUE(gate.open());
    exported->deleter(exported);
}

} // namespace
