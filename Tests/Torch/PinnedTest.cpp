// PyTorch's pinned memory.
#include <Python/Torch/HostAllocator.hpp>
#include <Torch/Support.hpp>

namespace {

/// Stands for PyTorch's own, which is in a library that needs a GPU's whole toolkit.
class CountingAllocator final : public at::HostAllocator {
public:
    c10::DataPtr allocate(std::size_t /*bytes*/) override { return ++allocations, c10::DataPtr(); }
    bool record_event(void* /*pointer*/, void* /*context*/, c10::Stream /*stream*/) override { return false; }
    void copy_data(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) const override {}
    void empty_cache() override {}
    at::HostStats get_stats() override { return {}; }
    void reset_accumulated_stats() override {}
    void reset_peak_stats() override {}
    void begin_allocate_to_pool(c10::MempoolId_t /*pool*/, std::function<bool(c10::Stream)> /*filter*/) override {
        ++routes;
    }
    void end_allocate_to_pool(c10::MempoolId_t /*pool*/) override { --routes; }
    void release_pool(c10::MempoolId_t /*pool*/) override {}

    int allocations = 0;
    int routes = 0;
};

class Pinned : public InPyTorch {
protected:
    static CountingAllocator& native() {
        static CountingAllocator one;
        return one;
    }

    static at::HostAllocator& host() { return Mila::Python::hostAllocator(native()); }
};

TEST_F(Pinned, ABlockServesAgainAtOnceUnlessAStreamIsCopyingIt) {
    constexpr std::size_t bytes = BusyBlock::bytes;
    void* address = host().allocate(bytes).get();
    c10::DataPtr block = host().allocate(bytes);
    EXPECT_EQ(block.get(), address);

    const CUDAStream stream = newStream();
    BusyBlock busy(address, stream);
    EXPECT_TRUE(host().record_event(static_cast<char*>(address) + 100, nullptr, stream));
    block.clear();
    const c10::DataPtr next = host().allocate(bytes);
    std::memset(next.get(), 0, bytes);
    EXPECT_TRUE(busy.gate.open());
    stream.synchronize();
    EXPECT_EQ(host().allocate(bytes).get(), address);
    char local = 0;
    EXPECT_FALSE(host().record_event(&local, nullptr, stream));
}

TEST_F(Pinned, SoDoesTheFirstSmallOne) {
    void* address = host().allocate(4).get();
    EXPECT_EQ(host().allocate(4).get(), address);
}

TEST_F(Pinned, UnevenSizesAreHeldTightlyAndAllGoBack) {
    std::mt19937_64 random(3);
    std::vector<c10::DataPtr> blocks(100);
    std::ranges::generate(blocks, [&] { return host().allocate(mebi + random() % (16 * mebi)); });
    const at::HostStats figures = host().get_stats();
    EXPECT_EQ(figures.active_requests.current, 100);
    EXPECT_LT(figures.allocated_bytes.current, figures.active_bytes.current * 102 / 100);
    EXPECT_EQ(figures.host_alloc_time.count, figures.num_host_alloc);
    blocks.clear();
    host().empty_cache();
    EXPECT_EQ(host().get_stats().allocated_bytes.current, 0);
}

TEST_F(Pinned, SizesThatCreepUpDoNotPileUpSegments) {
    for (std::size_t step = 1; step < 40; ++step) {
        std::vector<c10::DataPtr> blocks(16);
        std::ranges::generate(blocks, [&] { return host().allocate(8 * mebi + step * 4 * kibi); });
    }
    const at::HostStats figures = host().get_stats();
    EXPECT_LT(figures.allocated_bytes.current, 4 * figures.active_bytes.peak);
}

TEST_F(Pinned, PyTorchsOwnServesACaptureAlsoAfterOneThatFailed) {
    const CUDAStreamGuard onStream(newStream());
    for (int attempt = 0; attempt < 2; ++attempt) {
        host().begin_allocate_to_pool({0, 1}, [](c10::Stream /*any*/) { return true; });
        capture(onStream.current_stream(), [] { host().allocate(100); });
        EXPECT_TRUE(host().allocate(100));
    }
    host().end_allocate_to_pool({0, 1});
    EXPECT_EQ(native().allocations, 2);
    EXPECT_EQ(native().routes, 0);
}

} // namespace
