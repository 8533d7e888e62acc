// Statistics, snapshots, history and failures.
#include <Torch/Support.hpp>

#include <c10/util/ThreadLocalDebugInfo.h>

namespace {

using Reports = InPyTorch;

std::shared_ptr<c10::GatheredContext> anyStack() { return std::make_shared<c10::GatheredContext>(); }

void record(Torch::RecordContext level = Torch::RecordContext::ALL, std::size_t most = 1'000'000,
            const std::vector<std::string>& skipped = {}) {
    Torch::recordHistory(true, anyStack, most, level, true, skipped);
}

std::vector<Action> actions() {
    const auto taken = Torch::snapshot();
    std::vector<Action> found;
    std::ranges::transform(taken.device_traces.at(0), std::back_inserter(found), &Torch::TraceEntry::action_);
    return found;
}

/// The addresses that have memory.
class Mapped {
public:
    void change(Address start, std::size_t bytes, bool added) {
        EXPECT_TRUE(holds(start, bytes, !added));
        for (const auto& [edge, step] : {std::pair(start, added ? 1 : -1), std::pair(start + bytes, added ? -1 : 1)}) {
            if (steps_[edge] += step; steps_[edge] == 0) {
                steps_.erase(edge);
            }
        }
    }

    /// Whether all of it has memory, or with false none.
    [[nodiscard]] bool holds(Address start, std::size_t bytes, bool mapped = true) const {
        const auto next = steps_.upper_bound(start);
        const bool inside = next != steps_.begin() && std::prev(next)->second > 0;
        return inside == mapped && (next == steps_.end() || next->first >= start + bytes);
    }

    bool operator==(const Mapped&) const = default;

private:
    std::map<Address, int> steps_;
};

TEST_F(Reports, TheFiguresCountEachClassOfSize) {
    const c10::DataPtr small = tensor(1000);
    tensor(3 * mebi + 1);
    const auto [all, smallOnes, largeOnes] = stats().allocated_bytes;
    EXPECT_THAT(all, testing::FieldsAre(1024, 3 * mebi + 1536, 3 * mebi + 1536, 3 * mebi + 512));
    EXPECT_THAT(smallOnes, testing::FieldsAre(1024, 1024, 1024, 0));
    EXPECT_THAT(largeOnes, testing::FieldsAre(0, 3 * mebi + 512, 3 * mebi + 512, 3 * mebi + 512));
    EXPECT_THAT(stats().allocation.front(), testing::FieldsAre(1, 2, 2, 1));
    EXPECT_EQ(stats().requested_bytes.front().current, 1000);
    EXPECT_EQ(reserved(), CudaDeviceMemoryResource().statistics().heldBytes);
    Torch::resetPeakStats(0);
    Torch::resetAccumulatedStats(0);
    EXPECT_THAT(stats().allocation.front(), testing::FieldsAre(1, 1, 0, 0));
}

TEST_F(Reports, AFreedTensorIsActiveUntilItsRecordedStreamHasFinished) {
    const CUDAStream user = newStream();
    Gpu::Gate gate(user);
    Torch::recordStream(tensor(mebi), user);
    EXPECT_EQ(stats().allocated_bytes.front().current, 0);
    EXPECT_EQ(stats().active_bytes.front().current, mebi);
    EXPECT_TRUE(gate.open());
    user.synchronize();
    EXPECT_EQ(stats().active_bytes.front().current, 0);
}

TEST_F(Reports, TheyIncludeWhatOthersHaveInThePool) {
    const c10::DataPtr own = tensor(512);
    const TensorBuffer<char, CudaDeviceMemoryResource> other(mebi);
    EXPECT_EQ(stats().allocated_bytes.front().current, mebi + 512);
    EXPECT_EQ(Torch::snapshot().segments.at(0).allocated_size, mebi + 512);
}

TEST_F(Reports, TheHistoryOfARandomProgramLeadsToItsSnapshot) {
    std::mt19937_64 random(2);
    const MemPool pool;
    const std::array streams{newStream(), newStream(), c10::cuda::getDefaultCUDAStream()};
    record();
    std::vector<c10::DataPtr> live = stitchedAndWalls();
    for (int call = 0; call < 3000; ++call) {
        const CUDAStreamGuard onStream(streams.at(random() % streams.size()));
        const auto make = [&] { return tensor(randomSize(random, 64 * mebi)); };
        if (call % 700 == 699) {
            Torch::emptyCache();
        } else if (live.size() > random() % 80) {
            live.erase(live.begin() + static_cast<std::ptrdiff_t>(random() % live.size()));
        } else {
            live.push_back(random() % 4 == 0 ? pool.use(make) : make());
        }
    }

    const auto taken = Torch::snapshot();
    Mapped byHistory;
    std::set<Address> allocated;
    for (const Torch::TraceEntry& entry : taken.device_traces.at(0)) {
        if (entry.action_ == Action::SEGMENT_MAP || entry.action_ == Action::SEGMENT_UNMAP) {
            byHistory.change(entry.addr_, entry.size_, entry.action_ == Action::SEGMENT_MAP);
        } else {
            ASSERT_TRUE(byHistory.holds(entry.addr_, entry.size_));
            if (allocated.erase(entry.addr_); entry.action_ == Action::ALLOC) {
                allocated.insert(entry.addr_);
            }
        }
        ASSERT_NE(entry.context_, nullptr);
    }

    Mapped bySnapshot;
    std::size_t held = 0;
    std::size_t used = 0;
    for (const Torch::SegmentInfo& segment : taken.segments) {
        bySnapshot.change(segment.address, segment.total_size, true);
        Address at = segment.address;
        for (const Torch::BlockInfo& block : segment.blocks) {
            EXPECT_EQ(allocated.erase(std::exchange(at, at + block.size)) != 0, block.allocated);
            EXPECT_EQ(block.context_when_allocated != nullptr, block.allocated);
        }
        EXPECT_EQ(at, segment.address + segment.total_size);
        held += segment.total_size;
        used += segment.allocated_size;
    }
    EXPECT_TRUE(allocated.empty());
    EXPECT_TRUE(byHistory == bySnapshot);
    EXPECT_EQ(held, reserved());
    EXPECT_EQ(used, stats().allocated_bytes.front().current);
}

TEST_F(Reports, TheHistoryKeepsToItsSettings) {
    const c10::DataPtr keepsAPage = tensor(1);
    record(Torch::RecordContext::ALLOC, 3, {"free_requested", "snapshot"});
    tensor(10);
    tensor(20);
    EXPECT_THAT(actions(), testing::ElementsAre(Action::FREE_COMPLETED, Action::ALLOC, Action::FREE_COMPLETED));
    const auto entries = Torch::snapshot().device_traces.at(0);
    EXPECT_EQ(entries.at(1).size_, 20U);
    EXPECT_NE(entries.at(1).context_, nullptr);
    EXPECT_EQ(entries.at(2).context_, nullptr);
    EXPECT_THROW(record(Torch::RecordContext::ALL, 3, {"no such action"}), c10::Error);
}

TEST_F(Reports, ATrackerSeesEventsWithoutAHistory) {
    static std::vector<Action> seen;
    Torch::attachAllocatorTraceTracker([](const Torch::TraceEntry& entry) { seen.push_back(entry.action_); });
    tensor(10);
    Torch::emptyCache();
    EXPECT_THAT(seen, testing::ElementsAre(Action::SEGMENT_MAP, Action::ALLOC, Action::FREE_REQUESTED,
                                           Action::FREE_COMPLETED, Action::SEGMENT_UNMAP));
    EXPECT_THAT(actions(), testing::IsEmpty());
}

TEST_F(Reports, TheProfilerIsToldOfEachBlock) {
    struct Profiler : c10::MemoryReportingInfoBase {
        void reportMemoryUsage(void* /*pointer*/, std::int64_t bytes, std::size_t allocated, std::size_t /*reserved*/,
                               c10::Device /*device*/) override {
            calls.emplace_back(bytes, allocated);
        }
        [[nodiscard]] bool memoryProfilingEnabled() const override { return true; }
        std::vector<std::pair<std::int64_t, std::size_t>> calls;
    };
    const auto profiler = std::make_shared<Profiler>();
    const c10::DebugInfoGuard profiling(c10::DebugInfoKind::PROFILER_STATE, profiler);
    tensor(1000);
    EXPECT_THAT(profiler->calls, testing::ElementsAre(testing::Pair(1024, 1024), testing::Pair(-1024, 0)));
}

TEST_F(Reports, AFailureHasPyTorchsWordsAndIsCountedAndRecorded) {
    static std::size_t observed = 0;
    Torch::attachOutOfMemoryObserver([](auto /*device*/, std::size_t bytes, auto... /*more*/) { observed = bytes; });
    record();
    limitTo(96 * mebi);
    EXPECT_THAT([] { tensor(100 * mebi); },
                ThrowsMessage<c10::OutOfMemoryError>(AllOf(
                    HasSubstr("CUDA out of memory. Tried to allocate 100.00 MiB"), HasSubstr("96.00 MiB allowed"))));
    EXPECT_EQ(observed, 100 * mebi);
    EXPECT_EQ(stats().num_ooms, 1);
    EXPECT_EQ(stats().num_alloc_retries, 1);
    EXPECT_THAT(actions(), testing::ElementsAre(Action::OOM));
}

TEST_F(Reports, EachDeviceHasItsOwn) {
    c10::DataPtr block = (c10::cuda::CUDAGuard(1), tensor(mebi));
    EXPECT_EQ(machine().deviceOf(block.get()), 1);
    EXPECT_EQ(Torch::getDeviceStats(1).allocation.front().current, 1);
    EXPECT_EQ(stats().allocation.front().current, 0);
    block.clear();
    EXPECT_EQ(Torch::getDeviceStats(1).allocation.front().current, 0);
}

} // namespace
