#include <Support/Basics.hpp>

#include <dlfcn.h>

namespace InSanitizerFaults {

TEST(SanitizerFaults, Scenario28_AddressSanitizerSeesEachCpuBlocksBoundsAndLife) {
    if (dlsym(RTLD_DEFAULT, "__asan_init") == nullptr) {
        GTEST_SKIP() << "this test needs a build with AddressSanitizer";
    }
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    const ScopedVariable checking("MILA_COMPUTE_CHECK", "1");
    using Buffer = TensorBuffer<char, CpuMemoryResource>;
    const auto touch = [](volatile char* byte) { *byte = 1; };
    EXPECT_DEATH(touch(Buffer(100).data() + 100), "heap-buffer-overflow");
    EXPECT_DEATH(touch([] { return Buffer(100).data(); }()), "heap-use-after-free");
}

} // namespace InSanitizerFaults
