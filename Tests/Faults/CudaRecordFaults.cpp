// The host has no memory left for the library's own records.
#include <Support/Cuda.hpp>
#include <Support/ScarceMemory.hpp>

namespace InCudaRecordFaults {

using RecordFaults = SimulationTest;
using Device = CudaDeviceMemoryResource;

template <class Action> void attempt(const Action& action) {
    try {
        action();
    } catch (const std::bad_alloc&) { // NOLINT(bugprone-empty-catch): what is left afterwards is checked.
    }
}

/// Blocks of every kind, freed in every way.
template <class R> void churn(const R& resource, const Stream& own, const StreamRef& other) {
    const std::array<StreamRef, 3> streams{own, other, {}};
    std::array<void*, 9> blocks{};
    for (std::size_t i = 0; i < blocks.size(); ++i) {
        attempt([&] { blocks[i] = resource.allocateAsync(i % 2 == 0 ? 6 * mebi : kibi, streams[i % 3]); });
        attempt([&] { blocks[i] != nullptr&& i % 4 == 0 ? resource.recordUse(blocks[i], other) : void(); });
    }
    for (std::size_t i = 0; i < blocks.size(); ++i) {
        resource.deallocateAsync(blocks[i], unknownSize, streams[i / 3]);
        attempt([&] {
            i == 4 ? resource.deallocateAsync(resource.allocateAsync(12 * mebi, own), 12 * mebi, own) : void();
        });
    }
}

TEST_F(RecordFaults, NothingIsLostWhicheverAllocationFails) {
#ifdef _MSVC_STL_VERSION
    GTEST_SKIP() << "Microsoft's containers allocate even when they are empty, so a free or a trim may end the program";
#endif
    const Budget budget("all", gibi, Device());
    const CudaManagedMemoryResource managed;
    for (const bool lasting : {false, true}) {
        long call = 0;
        do {
            {
                const Stream own;
                const RawStream other;
                const ScarceMemory scarce(++call, lasting);
                churn(budget, own, other);
                churn(managed, own, other);
                attempt([&] { GrowingBuffer<char, Device>(gibi, {}, own).resize(5 * mebi); });
                attempt([] { Device().trim(); });
            }
            SCOPED_TRACE(testing::Message() << "from call " << call << (lasting ? " on" : " alone"));
            trimAll();
            ASSERT_EQ(budget.statistics().liveBytes + Device().statistics().liveBytes + managed.statistics().liveBytes,
                      0U);
            ASSERT_EQ(Device().statistics().heldBytes + managed.statistics().heldBytes, 0U);
            ASSERT_EQ(machine().holdings(), Gpu::Simulation::Holdings());
        } while (ScarceMemory::struck());
        EXPECT_GT(call, 50);
    }
}

} // namespace InCudaRecordFaults
