// A log that RMM itself writes, from several threads and streams. It needs a GPU.
#include <Support/Basics.hpp>
#include <Tool/Replay.hpp>

#include <rmm/cuda_stream.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/logging_resource_adaptor.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include <thread>

namespace {

TEST(RmmLog, OneThatRmmWroteIsReadWhole) {
    const TemporaryFile file;
    rmm::mr::logging_resource_adaptor logged(rmm::mr::pool_memory_resource(rmm::mr::cuda_memory_resource(), 0, gibi),
                                             file.path);
    const std::array<rmm::cuda_stream, 4> streams;
    std::vector<std::jthread> threads;
    for (const rmm::cuda_stream& stream : streams) {
        threads.emplace_back([&logged, handle = stream.value()] {
            for (std::size_t bytes = 1; bytes <= 500; ++bytes) {
                logged.deallocate(handle, logged.allocate(handle, bytes * kibi, 256), bytes * kibi, 256);
            }
        });
    }
    threads.clear();
    EXPECT_THROW(static_cast<void>(logged.allocate(streams[0].value(), 2 * gibi, 256)), std::bad_alloc);
    logged.deallocate_sync(logged.allocate_sync(0, 256), 0, 256);
    void* live = logged.allocate_sync(100 * mebi, 256);
    logged.flush();

    const auto trace = Mila::Tool::readTrace(file.path);
    EXPECT_EQ(trace.allocations(), 2001U);
    EXPECT_EQ(trace.streams.size(), 5U);
    EXPECT_EQ(trace.failedAllocations, 1U);
    EXPECT_EQ(trace.liveAtEnd, 1U);
    EXPECT_EQ(trace.unmatchedFrees, 0U);
    EXPECT_EQ(Mila::Tool::replay(trace, {}).statistics.peakLiveBytes, 100 * mebi);
    logged.deallocate_sync(live, 100 * mebi, 256);
}

} // namespace
