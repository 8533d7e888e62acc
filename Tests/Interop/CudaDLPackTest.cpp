#include <Mila/Compute/Interop/DLPack.hpp>
#include <Support/Cuda.hpp>
#include <Tensor/CopySuite.hpp>

#include <future>

namespace InCudaDLPackTest {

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

TEST_F(DLPack, RunTimeTensorsGoOutAndBackWithoutACopy) {
    for (const MemoryKind kind : {MemoryKind::cpu, MemoryKind::pinned, MemoryKind::managed, MemoryKind::device}) {
        const auto tensor = std::make_shared<AnyTensor>(ElementType::bfloat16, AnyShape(2, 1, 3), kind);
        fill(*tensor, 2.5);
        {
            AnyTensor imported = fromDLPack(toDLPack(tensor));
            EXPECT_EQ(imported.data(), tensor->data());
            EXPECT_EQ(toString(imported), toString(*tensor));
            EXPECT_TRUE(fromDLPack(toDLPack(std::shared_ptr<const AnyTensor>(tensor))).view().readOnly());
            EXPECT_FALSE(imported.view().readOnly());
        }
        DLManagedTensorVersioned* exported = toDLPack(tensor);
        exported->dl_tensor.dtype.code = kDLOpaqueHandle;
        EXPECT_THROW(std::ignore = fromDLPack(exported), std::invalid_argument);
        EXPECT_EQ(tensor.use_count(), 2);
        exported->deleter(exported);
    }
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

/// A producer's description of memory, in the form from before DLPack 1.0.
struct Described {
    Described(void* data, DLDeviceType kind, DLDataType type, std::vector<std::int64_t> sizes,
              std::vector<std::int64_t> steps = {})
        : shape(std::move(sizes)), strides(std::move(steps)),
          tensor{{data,
                  {kind, 0},
                  static_cast<int>(shape.size()),
                  type,
                  shape.data(),
                  strides.empty() ? nullptr : strides.data(),
                  0},
                 this,
                 [](DLManagedTensor* self) { static_cast<Described*>(self->manager_ctx)->deleted = true; }} {}

    template <class T, class R, std::size_t Rank> auto view() { return ImportedTensor<T, R, Rank>(&tensor).view(); }

    std::vector<std::int64_t> shape;
    std::vector<std::int64_t> strides;
    DLManagedTensor tensor;
    std::atomic<bool> deleted{false};
};

constexpr DLDataType int32{kDLInt, 32, 1};

TEST_F(DLPack, WhatRealProducersWriteIsRead) {
    using Cpu = CpuMemoryResource;
    std::array values{0x21, 1, 2, 3};
    EXPECT_EQ((Described(nullptr, kDLCUDA, int32, {0, 4}, {-4, 1}).view<int, Device, 2>().shape()), Shape(0, 4));
    EXPECT_EQ((Described(values.data(), kDLCPU, int32, {1, 4}, {-4, 1}).view<int, Cpu, 2>()(0, 3)), 3);
    EXPECT_EQ((Described(values.data(), kDLCPU, {kDLComplex, 64, 1}, {2}).view<std::complex<float>, Cpu, 1>().bytes()),
              16U);
    const auto pairs =
        Described(values.data(), kDLCPU, {kDLFloat4_e2m1fn, 4, 2}, {2, 3}, {4, 1}).view<Fp4E2M1, Cpu, 2>();
    EXPECT_EQ(std::tuple(pairs.shape(), pairs(0, 1), pairs(1, 0)),
              std::tuple(Shape(2, 6), Fp4E2M1(1.0F), Fp4E2M1(0.5F)));

    const auto refused = [](const char* why) { return ThrowsMessage<std::invalid_argument>(HasSubstr(why)); };
    for (const std::int64_t backwards : {std::int64_t{-1}, (std::int64_t{1} << 62) - 1}) {
        EXPECT_THAT(([&] { Described(&values[1], kDLCPU, int32, {2}, {backwards}).view<int, Cpu, 1>(); }),
                    refused("negative"));
    }
    EXPECT_THAT(([] { Described(nullptr, kDLCPU, int32, {2}).view<int, Cpu, 1>(); }), refused("no memory"));
    EXPECT_THAT(([&] { Described(values.data(), kDLCPU, int32, {2}).view<int, CudaPinnedMemoryResource, 1>(); }),
                refused("kind of memory"));
}

TEST_F(DLPackFaults, PinnedMemoryThatIsLabelledAsTheCpusIsKeptUntilItsWorkHasEnded) {
    TensorBuffer<int, CudaPinnedMemoryResource> pinned(kibi);
    Described described(pinned.data(), kDLCPU, int32, {kibi});
    EXPECT_EQ((described.view<int, CudaPinnedMemoryResource, 1>().data()), pinned.data());
    described.deleted = false;
    const Stream stream;
    Gpu::Gate gate(stream.get());
    const std::jthread consumer([&] { described.view<int, CpuMemoryResource, 1>(); });
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    EXPECT_FALSE(described.deleted);
    EXPECT_TRUE(gate.open());
}

TEST_F(DLPackFaults, ExportsOfBuffersOnAStreamStayLevel) {
    const Stream stream;
    for (int step = 0; step < 100; ++step) {
        DLManagedTensorVersioned* exported =
            toDLPack(std::make_shared<Bytes>(8 * mebi, Device(), stream), stream, stream);
        exported->deleter(exported);
    }
    EXPECT_LE(Device().statistics().peakHeldBytes, 128 * mebi);
}

TEST_F(DLPack, AnImportGoesOutAgainAsReadOnlyAsItCame) {
    DLManagedTensorVersioned* again = toDLPack(
        std::make_shared<ImportedTensor<const std::uint8_t, Device>>(toDLPack(std::make_shared<const Bytes>(4))));
    EXPECT_EQ(again->flags, DLPACK_FLAG_BITMASK_READ_ONLY);
    again->deleter(again);
}

using SimulatedDLPack = NeedsSimulation;

TEST_F(SimulatedDLPack, AnImportWaitsThoughACallOfTheDriversFails) {
    machine().failure = cudaErrorMemoryAllocation;
    for (int call = 1; call <= 2; ++call) {
        const Stream stream;
        Bytes buffer(8, {}, stream);
        Described described(buffer.data(), kDLCUDA, int32, {2});
        *buffer.data() = 0;
        fill(buffer, 1, stream);
        machine().callsUntilFailure = call;
        described.view<int, Device, 1>();
        EXPECT_EQ(*buffer.data(), 1);
        EXPECT_LE(machine().callsUntilFailure.exchange(0), 0);
    }
}

TEST_F(SimulatedDLPack, AnEmptyBufferIsOnItsOwnDevice) {
    inFreshProcess([] {
        const Stream producer(1);
        for (const StreamRef& stream : {StreamRef(producer), StreamRef()}) {
            DLManagedTensorVersioned* exported =
                toDLPack(std::make_shared<Bytes>(0, Device(1), stream), stream, Stream(1));
            EXPECT_EQ(exported->dl_tensor.device.device_id, 1);
            exported->deleter(exported);
        }
        EXPECT_FALSE(machine().hasContext(0));
    });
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

} // namespace InCudaDLPackTest
