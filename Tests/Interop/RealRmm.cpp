// The pool under RMM's own adaptors. It needs a GPU.
#include <Mila/Compute/Interop/Rmm.hpp>
#include <Support/Basics.hpp>

#include <rmm/mr/failure_callback_resource_adaptor.hpp>

namespace {

TEST(Rmm, RunningOutIsRmmsOwnErrorSoItsCallbacksRun) {
    useInRmm(0);
    const CudaDeviceMemoryResource memory(0);
    memory.setLimit(mebi);
    const auto liftLimit = [&](std::size_t /*bytes*/, void* /*argument*/) {
        return memory.pool().limit() && (memory.setLimit({}), true);
    };
    rmm::mr::failure_callback_resource_adaptor<> retrying(rmm::mr::get_current_device_resource_ref(), liftLimit,
                                                          nullptr);
    void* block = retrying.allocate_sync(gibi, 256);
    EXPECT_EQ(memory.statistics().liveBytes, gibi);
    retrying.deallocate_sync(block, gibi, 256);
    EXPECT_THAT([&] { return retrying.allocate_sync(gibi * mebi, 256); },
                ThrowsMessage<rmm::out_of_memory>(HasSubstr("out_of_memory")));
    EXPECT_EQ(retrying.allocate_sync(0, 256), nullptr);
}

} // namespace
