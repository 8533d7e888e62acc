// Tensors of the default pool on several streams.
#include <Torch/Support.hpp>

namespace {

using Streams = InPyTorch;

TEST_F(Streams, ARecordedTensorComesBackOnceTheHostHasWaitedForItsUser) {
    const CUDAStream user = newStream();
    const CUDAStreamGuard onStream(newStream());
    std::vector<c10::DataPtr> kept;
    for (const std::size_t others : {1U, 20U}) { // As a loan, and then from the stream's own heap.
        std::generate_n(std::back_inserter(kept), others, [] { return tensor(16); });
        c10::DataPtr block = tensor(16);
        void* address = block.get();
        Gpu::Gate gate(user);
        Torch::recordStream(block, user);
        block.clear();
        EXPECT_NE(kept.emplace_back(tensor(16)).get(), address);
        EXPECT_TRUE(gate.open());
        c10::cuda::stream_synchronize(user);
        EXPECT_EQ(kept.emplace_back(tensor(16)).get(), address) << others;
    }
}

TEST_F(Streams, ThreadsKeepTheirDataWhileOthersUsePoolsTrimAndTakeSnapshots) {
    const MemPool pool;
    const CUDAStream reader = newStream();
    const auto work = [&](std::uint64_t seed) {
        std::mt19937_64 random(seed);
        const CUDAStream own = newStream();
        const CUDAStreamGuard onStream(own);
        for (int call = 0; call < 300; ++call) {
            const std::size_t bytes = Detail::roundUp(randomSize(random, 2 * mebi), 8);
            const auto make = [bytes] { return tensor(bytes); };
            const c10::DataPtr block = random() % 3 == 0 ? pool.use(make) : make();
            const std::uint64_t pattern = random();
            Gpu::write(block.get(), bytes, pattern, own);
            Detail::orderStreams(own.stream(), reader.stream(), 0);
            Gpu::check(block.get(), bytes, pattern, reader);
            Torch::recordStream(block, reader);
            if (call % 50 == 25) {
                Torch::emptyCache();
                EXPECT_FALSE(Torch::snapshot().segments.empty());
            }
        }
    };
    Torch::recordHistory(true, nullptr, 100, Torch::RecordContext::NEVER, true, {});
    machine().interleaves = true;
    for (std::vector<std::jthread> threads; threads.size() < 4;) {
        threads.emplace_back(work, threads.size());
    }
    machine().interleaves = false;
    EXPECT_EQ(Gpu::wrongWords(), 0U);
    EXPECT_EQ(stats().allocation.front().freed, 1200);
}

} // namespace
