// Graphs, `MemPool`s and the checkpoints of graph trees.
#include <Torch/Support.hpp>

namespace {

using PrivatePools = InPyTorch;

constexpr std::size_t blockBytes = BusyBlock::bytes;

std::unordered_set<void*> addressesOf(const std::vector<c10::DataPtr>& blocks) {
    std::unordered_set<void*> addresses;
    for (const c10::DataPtr& block : blocks) {
        addresses.insert(block.get());
    }
    return addresses;
}

TEST_F(PrivatePools, APoolKeepsItsFreedMemoryUntilItIsReleased) {
    {
        const MemPool pool;
        void* address = pool.use([] { return tensor(blockBytes).get(); });
        Torch::emptyCache();
        EXPECT_NE(tensor(blockBytes).get(), address);
        EXPECT_EQ(pool.use([] { return tensor(blockBytes).get(); }), address);
        EXPECT_EQ(pool.use([&] { return Torch::getPoolUseCount(0, pool.id); }), 2);
    }
    Torch::emptyCache();
    EXPECT_EQ(reserved(), 0U);
}

TEST_F(PrivatePools, TheInnermostRouteOfThisThreadWins) {
    const MemPool outer;
    const MemPool inner;
    c10::DataPtr elsewhere;
    const c10::DataPtr block = outer.use([&] {
        std::thread([&] { elsewhere = tensor(100); }).join();
        return inner.use([] { return tensor(100); });
    });
    EXPECT_TRUE(Torch::checkPoolLiveAllocations(0, inner.id, {block.get()}));
    EXPECT_TRUE(Torch::checkPoolLiveAllocations(0, outer.id, {}));
    EXPECT_FALSE(Torch::checkPoolLiveAllocations(0, inner.id, {}));
}

TEST_F(PrivatePools, ATensorThatOutlivesItsPoolIsWaitedForOnAnyStream) {
    c10::DataPtr block = MemPool().use([] { return tensor(blockBytes); });
    Torch::emptyCache();
    BusyBlock busy(block.get(), newStream());
    block.clear();
    scribble(CudaDeviceMemoryResource(), Stream());
    EXPECT_TRUE(busy.gate.open());
}

TEST_F(PrivatePools, EmptyingOnePoolLeavesTheDefaultOnesCache) {
    c10::MempoolId_t id;
    {
        const MemPool pool;
        pool.use(stitchedAndWalls);
        id = pool.id;
        tensor(20 * mebi);
    }
    Torch::emptyCache(id);
    EXPECT_EQ(reserved(), 20 * mebi);
}

TEST_F(PrivatePools, OneSlowStreamHoldsUpOnlyItsOwnBlocks) {
    const CUDAStream slow = newStream();
    const CUDAStream quick = newStream();
    MemPool().use([&] {
        Gpu::Gate gate(slow);
        Torch::recordStream(tensor(blockBytes), slow);
        for (int round = 0; round < 10; ++round) {
            Torch::recordStream(tensor(blockBytes), quick);
            quick.synchronize();
        }
        EXPECT_EQ(reserved(), 2 * blockBytes);
        EXPECT_TRUE(gate.open());
    });
}

TEST_F(PrivatePools, ABlockWaitsForItsRecordedStreamAndThenServesAgain) {
    const MemPool pool;
    const CUDAStream other = newStream();
    pool.use([&] {
        c10::DataPtr block = tensor(blockBytes);
        BusyBlock busy(block.get(), other);
        Torch::recordStream(block, other);
        block.clear();
        const c10::DataPtr meanwhile = tensor(blockBytes);
        EXPECT_NE(meanwhile.get(), busy.pointer);
        EXPECT_EQ(stats().active.front().current, stats().allocation.front().current + 1);
        EXPECT_TRUE(busy.gate.open());
        other.synchronize();
        EXPECT_EQ(tensor(blockBytes).get(), busy.pointer);
    });
}

TEST_F(PrivatePools, GraphsAndWarmUpsShareAPoolThatOthersCannotTouch) {
    const MemPool pool;
    const CUDAStream stream = newStream();
    const auto step = [&] {
        const c10::DataPtr block = tensor(blockBytes);
        Gpu::write(block.get(), blockBytes, 7, stream);
        Gpu::check(block.get(), blockBytes, 7, stream);
    };
    const CUDAStreamGuard onStream(stream);
    pool.use(step);
    const auto first = pool.capture(stream, step);
    const auto second = pool.capture(stream, step);
    Torch::emptyCache();
    EXPECT_EQ(reserved(), blockBytes);
    const c10::DataPtr kept = tensor(blockBytes);
    Gpu::write(kept.get(), blockBytes, 8, stream);
    first->launch(stream);
    second->launch(stream);
    Gpu::check(kept.get(), blockBytes, 8, stream);
}

TEST_F(PrivatePools, ABlockThatABranchHasUsedServesOnlyTheNextCapture) {
    const MemPool pool;
    const CUDAStream stream = newStream();
    const CUDAStream branch = newStream();
    void* shared = nullptr;
    const auto graph = pool.capture(stream, [&] {
        Detail::orderStreams(stream.stream(), branch.stream(), 0);
        c10::DataPtr block = tensor(blockBytes);
        Torch::recordStream(block, branch);
        shared = block.get();
        block.clear();
        EXPECT_NE(tensor(blockBytes).get(), shared);
        Detail::orderStreams(branch.stream(), stream.stream(), 0);
    });
    branch.synchronize();
    pool.capture(stream, [&] { EXPECT_EQ(tensor(2 * blockBytes).get(), shared); });
}

TEST_F(PrivatePools, AFailedCaptureLeavesThePoolUsableAndLetsGoOfIt) {
    const CUDAStream stream = newStream();
    {
        const MemPool pool;
        EXPECT_THROW(pool.capture(stream, [] { tensor(blockBytes), throw std::logic_error("it fails"); }),
                     std::logic_error);
        const c10::DataPtr outside = tensor(100);
        EXPECT_TRUE(Torch::checkPoolLiveAllocations(0, pool.id, {}));
        EXPECT_EQ(Torch::getPoolUseCount(0, pool.id), 1);
        pool.capture(stream, [] { tensor(blockBytes); });
    }
    Torch::emptyCache();
    EXPECT_EQ(reserved(), 0U);
}

TEST_F(PrivatePools, ACheckpointBringsBackItsBlocksWithTheirContents) {
    const MemPool pool;
    auto blocks = pool.use(stitchedAndWalls);
    ASSERT_EQ(reserved(), 64 * mebi);
    void* stitched = blocks.front().get();
    const auto addresses = addressesOf(blocks);
    Gpu::write(stitched, 32 * mebi, 3, nullptr);
    const auto state = Torch::getCheckpointState(0, pool.id);
    blocks.clear();
    void* stale = pool.use([] { return tensor(100).release_context(); });
    Torch::emptyCache();

    const auto delta = Torch::setCheckpointPoolState(0, state);
    EXPECT_EQ(delta.ptrs_freed, std::vector{stale});
    EXPECT_EQ(addressesOf(delta.dataptrs_allocd), addresses);
    EXPECT_TRUE(Torch::checkPoolLiveAllocations(0, pool.id, addresses));
    pool.use([] { Gpu::write(tensor(8 * mebi).get(), 8 * mebi, 4, nullptr); });
    Gpu::check(stitched, 32 * mebi, 3, nullptr);
}

TEST_F(PrivatePools, AnyCheckpointOfARandomTreeCanBeRestored) {
    std::mt19937_64 random(1);
    const MemPool pool;
    const std::array streams{newStream(), newStream()};
    std::vector<std::pair<std::shared_ptr<Torch::AllocatorState>, std::unordered_set<void*>>> nodes;
    std::vector<c10::DataPtr> live;
    limitTo(gibi);
    for (int node = 0; node < 60; ++node) {
        for (int call = 0; call < 40; ++call) {
            const CUDAStreamGuard onStream(streams.at(random() % 2));
            if (live.size() > random() % 30) {
                live.erase(live.begin() + static_cast<std::ptrdiff_t>(random() % live.size()));
            } else {
                live.push_back(pool.use([&] { return tensor(randomSize(random, 48 * mebi)); }));
                Torch::recordStream(live.back(), streams.at(random() % 8 / 7));
            }
        }
        nodes.emplace_back(Torch::getCheckpointState(0, pool.id), addressesOf(live));
        EXPECT_THROW(tensor(gibi), c10::OutOfMemoryError);
        tensor((gibi - reserved()) * 3 / 4);
        Torch::emptyCache();
        const auto& [state, addresses] = nodes[random() % nodes.size()];
        std::ranges::for_each(live, &c10::DataPtr::release_context);
        live = Torch::setCheckpointPoolState(0, state).dataptrs_allocd;
        ASSERT_EQ(addressesOf(live), addresses);
        CudaDeviceMemoryResource().pool().validate();
    }
}

TEST_F(PrivatePools, APoolLendsAtTheLimitOnlyIfItIsSetTo) {
    const MemPool pool;
    void* address = pool.use([] { return tensor(40 * mebi).get(); });
    limitTo(41 * mebi);
    EXPECT_THROW(tensor(20 * mebi), c10::OutOfMemoryError);
    Torch::setUseOnOOM(0, pool.id, true);
    EXPECT_EQ(tensor(20 * mebi).get(), address);
}

TEST_F(PrivatePools, OneThatMayNotSplitGivesEachBlockASegmentAndCountsAgainstTheLimit) {
    const MemPool pool;
    Torch::setNoSplit(0, pool.id);
    const auto blocks = pool.use([] { return std::array{tensor(12 * mebi), tensor(100), tensor(100)}; });
    const auto segments = Torch::snapshot(pool.id).segments;
    ASSERT_EQ(segments.size(), blocks.size());
    for (const Torch::SegmentInfo& segment : segments) {
        EXPECT_EQ(segment.blocks.size(), 1U);
        EXPECT_EQ(segment.allocated_size, segment.total_size);
    }
    EXPECT_EQ(reserved(), 16 * mebi);

    limitTo(31 * mebi);
    EXPECT_THROW(tensor(16 * mebi), c10::OutOfMemoryError);
    tensor(12 * mebi);
    pool.use([] { tensor(12 * mebi); }); // For which the idle pages must go.
    EXPECT_EQ(reserved(), 28 * mebi);
}

TEST_F(PrivatePools, OneOfPyTorchsOwnHasCheckpointsToo) {
    const MemPool pool;
    Torch::setNoSplit(0, pool.id);
    c10::DataPtr block = pool.use([] { return tensor(blockBytes); });
    const std::unordered_set addresses{block.get()};
    const auto state = Torch::getCheckpointState(0, pool.id);
    block.clear();
    const auto delta = Torch::setCheckpointPoolState(0, state);
    EXPECT_EQ(addressesOf(delta.dataptrs_allocd), addresses);
    EXPECT_FALSE(addresses.contains(pool.use([] { return tensor(blockBytes).get(); })));
}

TEST_F(PrivatePools, WrongCallsNameTheirCause) {
    const c10::MempoolId_t unknown{7, 7};
    EXPECT_THAT([&] { Torch::releasePool(0, unknown); }, ThrowsMessage<c10::Error>(HasSubstr("no memory pool (7, 7)")));
    EXPECT_THAT([&] { Torch::endAllocateToPool(0, unknown); }, ThrowsMessage<c10::Error>(HasSubstr("not currently")));
    int local = 0;
    EXPECT_THAT([&] { Torch::raw_delete(&local); }, ThrowsMessage<c10::Error>(HasSubstr("invalid device pointer")));
}

#if MILA_COMPUTE_TORCH >= 213
TEST_F(PrivatePools, AFreedAddressCanBeAskedForAgain) {
    const auto expectAgain = [] {
        auto blocks = stitchedAndWalls();
        void* address = blocks.front().get();
        EXPECT_THROW(Torch::allocateWithAddress(32 * mebi, address), c10::Error);
        blocks.front().clear();
        EXPECT_EQ(Torch::allocateWithAddress(32 * mebi, address).get(), address);
    };
    const MemPool pool;
    pool.use(expectAgain);
    expectAgain();
    EXPECT_EQ(stats().reserved_bytes_by_private_pools.at(pool.id).front().current, 64 * mebi);
}
#endif

} // namespace
