// Regions, sleep and other processes.
#include "Support.hpp"

#include <Python/NamedRegions.hpp>

namespace {

using Mila::Python::NamedRegions;
using Regions = InPyTorch;

template <class Body> auto inside(NamedRegions::Named& region, const Body& body) {
    auto* outer = NamedRegions::instance().enter(&region);
    const Detail::ScopeExit atEnd([outer] { NamedRegions::instance().enter(outer); });
    return body();
}

TEST_F(Regions, ATensorAndAGraphsMemorySleepWithTheRegionThatTheyWereMadeIn) {
    auto& region = NamedRegions::instance().open("model", Backing::pages);
    const MemPool pool;
    const CUDAStream stream = newStream();
    const auto outside = tensor(2 * mebi);
    const auto weights = inside(region, [] { return tensor(8 * mebi); });
    Gpu::write(weights.get(), 8 * mebi, 1, nullptr);
    const auto graph = inside(region, [&] {
        return pool.capture(stream, [&] {
            Gpu::write(tensor(4 * mebi).get(), 4 * mebi, 2, stream);
            Gpu::check(weights.get(), 8 * mebi, 1, stream);
        });
    });
    region.on(0).sleep();
    EXPECT_EQ(reserved(), 2 * mebi);
    EXPECT_EQ(Torch::snapshot().segments.size(), 1U);
    EXPECT_THROW(inside(region, [] { return tensor(8); }), std::logic_error);
    region.on(0).wake();
    EXPECT_EQ(reserved(), 14 * mebi);
    graph->launch(stream);
}

TEST_F(Regions, AHandleOpensTheSameMemoryAndIsStaleAfterTheFree) {
    auto sent = tensor(mebi);
    Gpu::write(sent.get(), mebi, 1, nullptr);
    const std::string handle = Torch::shareIpcHandle(sent.get()).handle;
    EXPECT_EQ(Torch::shareIpcHandle(sent.get()).handle, handle);
    const auto received = Torch::getIpcDevPtr(handle);
    sent.clear();
    Gpu::write(tensor(mebi).get(), mebi, 2, nullptr);
    Gpu::check(received.get(), mebi, 1, nullptr);
    EXPECT_THROW(Torch::getIpcDevPtr(handle), SharingError);
}

TEST_F(Regions, ATensorInSegmentsIsSentWithCudasOwnHandle) {
    auto& region = NamedRegions::instance().open("plain", Backing::segments);
    const auto sent = inside(region, [] { return tensor(kibi); });
    const auto shared = Torch::shareIpcHandle(sent.get());
    EXPECT_EQ(shared.handle.size(), sizeof(cudaIpcMemHandle_t));
    EXPECT_EQ(shared.offset, Detail::toAddress(sent.get()) % (2 * mebi));
}

} // namespace
