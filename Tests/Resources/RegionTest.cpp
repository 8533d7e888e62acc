// Regions and sleep, on the memories that need no GPU.
#include <Mila/Compute/Pool/Sleep/SleepPlan.hpp>
#include <Support/Basics.hpp>
#include <Tool/Report.hpp>

#ifdef __linux__
#include <sys/resource.h>
#include <sys/wait.h>
#endif

#include <future>

namespace InRegionTest {

using DryRun = DryRunMemoryResource;
using Cpu = CpuMemoryResource;
template <class R> using Bytes = TensorBuffer<std::uint8_t, R>;

static_assert(IsHostMemoryResource<Region<Cpu>> && !IsHostMemoryResource<Region<DryRun>>);
static_assert(MemoryResourceTraits<Region<CudaDeviceMemoryResource>>::preferred_alignment == 256);
static_assert(std::same_as<MemoryOf<Budget<Region<Cpu>>>, Cpu>);

TEST(Region, ItsBlocksShareNoPageWithOthers) {
    const DryRun whole;
    const Region first("first", whole);
    const Region second("second", whole);
    std::map<Address, const Pool*> owners;
    for (int round = 0; round < 100; ++round) {
        for (const HostResource* resource : std::array<const HostResource*, 3>{&whole, &first, &second}) {
            const Address page = Detail::toAddress(resource->allocate(100 * kibi)) / (2 * mebi);
            EXPECT_EQ(owners.try_emplace(page, &resource->pool()).first->second, &resource->pool());
        }
    }
    EXPECT_EQ(first.name(), "first");
    EXPECT_NE(first, second);
    EXPECT_EQ(first, Region(first));
}

TEST(Region, ItsParentsFiguresIncludeItAndThePeakIsOfBothTogether) {
    const DryRun whole;
    const Region part("part", whole);
    static_cast<void>(Bytes<DryRun>(30 * mebi, whole));
    const Bytes<Region<DryRun>> kept(20 * mebi, part);
    const Bytes<DryRun> own(4 * mebi, whole);
    EXPECT_EQ(part.statistics().liveBytes, 20 * mebi);
    EXPECT_EQ(part.statistics().peakLiveBytes, 20 * mebi);
    EXPECT_EQ(part.statistics().heldBytes, 20 * mebi);
    EXPECT_EQ(whole.statistics().liveBytes, 24 * mebi);
    EXPECT_EQ(whole.statistics().heldBytes, 50 * mebi);
    EXPECT_EQ(whole.statistics().allocations, 3U);
    EXPECT_EQ(whole.statistics().peakLiveBytes, 30 * mebi);
    static_cast<void>(Bytes<DryRun>(10 * mebi, whole)); // Under its own peak, and over the common one.
    EXPECT_EQ(whole.statistics().peakLiveBytes, 34 * mebi);
}

TEST(Region, BothLimitsHoldAndTheErrorNamesTheOneThatBinds) {
    const DryRun whole;
    const Region part("part", whole);
    whole.setLimit(64 * mebi);
    part.setLimit(16 * mebi);
    EXPECT_THAT([&] { return part.allocate(18 * mebi); },
                ThrowsMessage<OutOfMemory>(AllOf(HasSubstr("out of region \"part\""), HasSubstr("limit 16777216"))));
    const Bytes<DryRun> own(56 * mebi, whole);
    EXPECT_THAT([&] { return part.allocate(10 * mebi); },
                ThrowsMessage<OutOfMemory>(AllOf(HasSubstr("for region \"part\""), HasSubstr("limit 67108864"))));
}

TEST(Region, IdleMemoryOfItsRelativesMakesRoomBeforeAHandlerIsAsked) {
    const DryRun whole;
    const Region first("first", whole);
    const Region second("second", whole);
    whole.setLimit(64 * mebi);
    int asked = 0;
    whole.setOutOfMemoryHandler([&](std::size_t /*bytes*/) { return ++asked == 1 && (first.sleep(), true); });
    static_cast<void>(Bytes<Region<DryRun>>(60 * mebi, second));
    static_cast<void>(Bytes<DryRun>(60 * mebi, whole));
    const Bytes<Region<DryRun>> kept(60 * mebi, first);
    EXPECT_EQ(asked, 0);
    const Bytes<Region<DryRun>> needed(60 * mebi, second);
    EXPECT_TRUE(first.asleep());
    EXPECT_THROW(first.wake(), OutOfMemory);
    EXPECT_EQ(whole.statistics().peakHeldBytes, 60 * mebi);
}

TEST(Region, ItsBlocksOutliveItAndThenNothingOfItStays) {
    const DryRun whole;
    whole.deallocate(whole.allocate(1), 1);
    whole.trim();
    const std::size_t records = whole.pool().metadataBytes();
    void* block = Region("brief", whole).allocate(mebi);
    for (int round = 0; round < 100; ++round) {
        static_cast<void>(Bytes<Region<DryRun>>(mebi, Region("brief", whole)));
    }
    EXPECT_EQ(whole.statistics().heldBytes, 2 * mebi);
    whole.deallocate(block, mebi);
    whole.trim();
    EXPECT_EQ(whole.statistics().heldBytes + whole.statistics().invalidFrees, 0U);
    EXPECT_EQ(whole.statistics().allocations, 102U);
    EXPECT_EQ(whole.pool().metadataBytes(), records);
}

TEST(Region, LargePagesAreOneForEachLargeBlockAndHoldNoMore) {
    const Region region("weights", DryRun(), Backing::largePages);
    const std::array blocks{Bytes<Region<DryRun>>(301 * mebi, region), Bytes<Region<DryRun>>(1501 * mebi, region)};
    EXPECT_EQ(region.statistics().mappings, 3U);
    EXPECT_EQ(region.statistics().heldBytes, 1802 * mebi);
}

TEST(Region, WhatCannotBeIsRefusedWithItsReason) {
    EXPECT_THAT([] { return Region<Cpu>(""); }, ThrowsMessage<std::invalid_argument>(HasSubstr("name")));
    EXPECT_THAT([] { return Region("plain", Cpu(), Backing::segments); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("cudaMalloc")));
    EXPECT_THAT([] { Region("plain", DryRun(), Backing::segments).sleep(); },
                ThrowsMessage<std::logic_error>(HasSubstr("cannot sleep: it is made of plain segments")));
}

TEST(Sleep, AllocatingAndCopyingThrowUntilItWakes) {
    const Region<Cpu> region("napping");
    Bytes<Region<Cpu>> inside(3 * mebi, region);
    GrowingBuffer<char, Region<Cpu>> growing(gibi, region);
    Bytes<Cpu> outside(3 * mebi);
    fill(inside, 7);
    region.sleep();
    const auto refused = ThrowsMessage<std::logic_error>(HasSubstr("region \"napping\" of CPU memory is asleep"));
    EXPECT_THAT([&] { return region.allocate(8); }, refused);
    EXPECT_THAT([&] { growing.resize(9 * mebi); }, refused);
    EXPECT_THAT([&] { copy(inside, outside); }, refused);
    EXPECT_THAT([&] { copy(outside, inside); }, refused);
    EXPECT_THAT([&] { fill(TensorView<std::uint8_t, Cpu>(inside.data() + mebi, {8}), 1); }, refused);
    EXPECT_NO_THROW(fill(outside, 1));
    region.wake();
    copy(inside, outside);
    EXPECT_EQ(std::count(outside.data(), outside.data() + outside.size(), 7), 3 * mebi);
}

TEST(Sleep, OneDryRunsSleepLeavesAnotherAlone) {
    const DryRun first;
    const DryRun second;
    const Bytes<DryRun> sleeping(mebi, first);
    Bytes<DryRun> awake(mebi, second);
    first.sleep();
    EXPECT_NO_THROW(fill(awake, 1));
    EXPECT_EQ(first.statistics().heldBytes + first.statistics().savedBytes, 0U);
}

TEST(Sleep, APoolWakesOnlyTheRegionsThatSleptWithIt) {
    const DryRun whole;
    const Region early("early", whole);
    const Region late("late", whole);
    const Region plain("plain", whole, Backing::segments);
    const std::array blocks{Bytes<Region<DryRun>>(2 * mebi, early), Bytes<Region<DryRun>>(4 * mebi, late),
                            Bytes<Region<DryRun>>(8 * mebi, plain)};
    early.sleep();
    whole.sleep();
    EXPECT_TRUE(late.asleep());
    EXPECT_EQ(whole.statistics().heldBytes, 8 * mebi);
    whole.wake();
    EXPECT_TRUE(early.asleep());
    EXPECT_EQ(whole.statistics().heldBytes, 12 * mebi);
}

TEST(Sleep, RegionsThatComeOrGoMeanwhileWakeWithTheirPool) {
    const DryRun whole;
    std::optional<Region<DryRun>> dropped(std::in_place, "dropped", whole);
    void* block = dropped->allocate(2 * mebi);
    dropped->sleep();
    dropped.reset();
    whole.sleep();
    const Region late("late", whole);
    EXPECT_THROW(std::ignore = late.allocate(8), std::logic_error);
    whole.wake();
    EXPECT_FALSE(late.asleep());
    EXPECT_EQ(whole.statistics().heldBytes, 2 * mebi);
    whole.deallocate(block, 2 * mebi);
}

TEST(Sleep, AFailedWakeNamesTheRegionWhoseLimitIsInTheWay) {
    const DryRun whole;
    const Region region("tight", whole);
    const Bytes<Region<DryRun>> block(64 * mebi, region);
    whole.sleep();
    region.setLimit(32 * mebi);
    EXPECT_THAT([&] { whole.wake(); },
                ThrowsMessage<OutOfMemory>(AllOf(HasSubstr("tight"), HasSubstr("limit 33554432"))));
}

TEST(Sleep, ADiscardThatThrowsLosesNothingAndCopiesGoWithTheirPools) {
    inFreshProcess([] {
        const Region<Cpu> region("guest");
        Bytes<Cpu> own(2 * mebi);
        const Bytes<Region<Cpu>> other(2 * mebi, region);
        fill(own, 7);
        Cpu().sleep();
        region.wake();
        region.pool().keepAwake();
        EXPECT_THROW(Cpu().sleep(Contents::discard), std::logic_error);
        region.pool().letSleep();
        Cpu().sleep();
        Cpu().wake(HostCopy::keep);
        EXPECT_EQ(own(mebi), 7);
        Cpu().wake();
        EXPECT_EQ(Cpu().statistics().savedBytes, 0U);
        Cpu().sleep();
        Cpu().sleep(Contents::discard);
        EXPECT_EQ(Cpu().statistics().savedBytes, 0U);
    });
}

TEST(Sleep, HolesGetNoMemoryOnWakingHoweverLargeThePagesWere) {
    const Region region("sparse", DryRun());
    std::vector<Bytes<Region<DryRun>>> blocks;
    std::generate_n(std::back_inserter(blocks), 4096, [&] { return Bytes<Region<DryRun>>(2 * mebi, region); });
    region.sleep();
    region.wake();
    int index = 0; // Outside the predicate, which may be copied.
    std::erase_if(blocks, [&index](const auto& /*block*/) { return index++ % 32 != 0; });
    region.sleep();
    region.wake();
    EXPECT_EQ(region.statistics().heldBytes, 256 * mebi);
    EXPECT_NO_THROW(region.pool().validate());
}

TEST(Sleep, TheHostHoldsTheLiveBytesAndKeepsThemOnlyIfAsked) {
    const Region<Cpu> region("sparse");
    std::vector<Bytes<Region<Cpu>>> blocks;
    std::generate_n(std::back_inserter(blocks), 256, [&] { return Bytes<Region<Cpu>>(128 * kibi, region); });
    for (std::size_t index = 0; index < blocks.size(); index += 2) {
        blocks[index] = Bytes<Region<Cpu>>(0, region);
    }
    region.sleep();
    EXPECT_EQ(region.statistics().savedBytes, 16 * mebi);
    region.wake(HostCopy::keep);
    EXPECT_EQ(Cpu().statistics().savedBytes, 16 * mebi);
    region.sleep();
    region.wake();
    EXPECT_EQ(region.statistics().savedBytes, 0U);
    region.sleep(Contents::discard);
    EXPECT_EQ(region.statistics().savedBytes + region.statistics().heldBytes, 0U);
}

TEST(Sleep, ProgressRisesToTheEndAndCanCallItOff) {
    const Region<Cpu> region("watched");
    Bytes<Region<Cpu>> block(40 * mebi, region);
    fill(block, 9);
    const auto stop = [](std::size_t /*done*/, std::size_t /*total*/) { throw std::bad_alloc(); };
    std::vector<std::size_t> seen;
    const auto note = [&](std::size_t done, std::size_t total) { seen.push_back(total - done); };
    EXPECT_THROW(region.sleep(Contents::save, stop), std::bad_alloc);
    EXPECT_THAT([&] { region.sleep(Contents::save, [&](auto... /*bytes*/) { region.wake(); }); },
                ThrowsMessage<std::logic_error>(HasSubstr("callback")));
    EXPECT_FALSE(region.asleep());
    region.sleep(Contents::save, note);
    EXPECT_TRUE(std::ranges::is_sorted(seen, std::greater()));
    EXPECT_EQ(seen.back(), 0U);
    EXPECT_THROW(region.wake(HostCopy::release, stop), std::bad_alloc);
    EXPECT_EQ(region.statistics().heldBytes, 0U);
    region.wake();
    EXPECT_EQ(std::count(block.data(), block.data() + block.size(), 9), 40 * mebi);
}

#ifdef __linux__
TEST(Sleep, WithoutHostMemoryItThrowsAndLosesNothing) {
    SKIP_UNDER_QEMU("ignores limits on addresses")
    inFreshProcess([] {
        const Region<Cpu> region("large");
        Bytes<Region<Cpu>> block(64 * mebi, region);
        fill(block, 5);
        std::size_t pages = 0;
        std::ifstream("/proc/self/statm") >> pages;
        const rlimit tight{pages * 4 * kibi + 32 * mebi, RLIM_INFINITY};
        ASSERT_EQ(setrlimit(RLIMIT_AS, &tight), 0);
        EXPECT_THAT([&] { region.sleep(); },
                    ThrowsMessage<OutOfMemory>(HasSubstr("host memory for the sleep of region \"large\"")));
        EXPECT_EQ(std::count(block.data(), block.data() + block.size(), 5), 64 * mebi);
        region.deallocate(region.allocate(8), 8);
    });
}

TEST(Sleep, AForkedChildFindsARegionThatWasFallingAsleepAwake) {
    const Region<Cpu> region("forked");
    Bytes<Region<Cpu>> block(8 * mebi, region);
    fill(block, 3);
    int status = -1;
    const auto forkNow = [&] {
        const pid_t child = fork();
        if (child == 0) {
            _exit(!region.asleep() && region.allocate(8) != nullptr && block.data()[mebi] == 3 ? 0 : 1);
        }
        waitpid(child, &status, 0);
    };
    region.sleep(Contents::save, [&](auto... /*bytes*/) { std::thread(forkNow).join(); });
    EXPECT_EQ(status, 0);
}
#endif

TEST(Sleep, APlanKeepsExactlyWhatIsNoHole) {
    for (unsigned seed = 0; seed < 300; ++seed) {
        std::mt19937_64 random(seed);
        std::vector<Detail::Span> runs;
        std::vector<Detail::Span> holes;
        std::array<int, 400> wanted{}; // 1 for a hole, 2 for a used byte.
        for (Address at = random() % 5; at < 300; at = runs.back().end() + random() % 3) {
            const Detail::Span run = runs.emplace_back(Detail::Span{at, 1 + random() % 60});
            std::fill_n(&wanted[run.address], run.size, 2);
            for (auto count = random() % 5; count != 0; --count) {
                const Address from = run.address + random() % run.size;
                std::fill_n(
                    &wanted[from],
                    holes.emplace_back(Detail::Span{from, 1 + random() % std::min<std::size_t>(run.end() - from, 12)})
                        .size,
                    1);
            }
        }
        const auto plan = Detail::SleepPlan::of(runs, holes, 6);
        EXPECT_EQ(plan.usedBytes, std::ranges::count(wanted, 2));
        for (const Detail::Span span : plan.used) {
            EXPECT_EQ(std::count(&wanted[span.address], &wanted[span.end()], 2), span.size);
            EXPECT_TRUE(
                std::ranges::any_of(plan.carried, [&](Detail::Span carried) { return carried.contains(span); }));
        }
        for (const Detail::Span span : plan.carried) {
            EXPECT_TRUE(std::ranges::any_of(runs, [&](Detail::Span run) { return run.contains(span); }));
        }
    }
}

/// Random calls on a pool's regions. The host's memory also has its bytes checked.
template <class R> void expectSoundAtRandom(unsigned seed, const R& whole, std::size_t largest) {
    struct Block {
        std::size_t region;
        std::uint8_t* start;
        std::size_t bytes;
    };
    std::mt19937_64 random(seed);
    const std::array regions{Region("a", whole), Region("b", whole), Region("c", whole)};
    std::vector<Block> live;
    const auto release = [&](const Block& block) {
        if (IsHostMemoryResource<R> && !regions[block.region].asleep()) {
            ASSERT_EQ(std::count(block.start, block.start + block.bytes, static_cast<std::uint8_t>(block.bytes)),
                      block.bytes);
        }
        regions[block.region].deallocate(block.start, block.bytes);
    };
    for (int step = 0; step < 1500; ++step) {
        const std::size_t index = random() % regions.size();
        const Region<R>& region = regions[index];
        if (const auto choice = random() % 100; choice < 2) {
            region.sleep();
            ASSERT_EQ(region.statistics().heldBytes, 0U);
        } else if (choice < 10) {
            region.wake(choice % 2 == 0 ? HostCopy::keep : HostCopy::release);
        } else if (choice < 12) {
            region.trim();
        } else if (random() % 150 < live.size()) {
            std::swap(live[random() % live.size()], live.back());
            release(live.back());
            live.pop_back();
        } else if (const std::size_t bytes = randomSize(random, largest); !region.asleep()) {
            live.push_back({index, static_cast<std::uint8_t*>(region.allocate(bytes)), bytes});
            std::fill_n(live.back().start, IsHostMemoryResource<R> ? bytes : 0, static_cast<std::uint8_t>(bytes));
        }
        ASSERT_NO_THROW(region.pool().validate());
    }
    std::ranges::for_each(regions, [](const auto& region) { region.wake(); });
    std::ranges::for_each(live, release);
}

TEST(Sleep, RandomCallsLoseNoByteAndLeaveNothing) {
    for (unsigned seed = 0; seed < 20; ++seed) {
        const DryRun whole;
        expectSoundAtRandom(seed, whole, 400 * mebi);
        EXPECT_EQ(whole.statistics().heldBytes + whole.statistics().mappings, 0U);
        EXPECT_NO_THROW(whole.pool().validate());
    }
    std::vector<std::future<void>> threads;
    for (unsigned seed = 0; seed < 4; ++seed) {
        threads.push_back(std::async(std::launch::async, [seed] { expectSoundAtRandom(seed, Cpu(), 3 * mebi); }));
    }
}

TEST(Region, ATraceReplaysItsFootprintAndTheReportNamesIt) {
    const TemporaryFile file;
    const DryRun whole;
    startRecording(file.path, "dry-run");
    {
        const Region first("<first>", whole);
        const Region second("second", whole);
        const Bytes<Region<DryRun>> weights(61 * mebi, first);
        const Bytes<DryRun> other(mebi, whole);
        first.sleep();
        static_cast<void>(Bytes<Region<DryRun>>(41 * mebi, second));
        second.trim();
        first.wake();
    }
    stopRecording();
    const auto trace = Mila::Tool::readTrace(file.path);
    const auto result = Mila::Tool::replay(trace, {});
    EXPECT_EQ(result.statistics.peakHeldBytes, 64 * mebi);
    EXPECT_EQ(whole.statistics().peakHeldBytes, 64 * mebi);
    EXPECT_THAT(Mila::Tool::reportPage("", trace, {}, result), HasSubstr("<td>&#60;first&#62;<td>61.00 MiB"));
}

} // namespace InRegionTest
