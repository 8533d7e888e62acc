#include <Tensor/LayoutSuite.hpp>

namespace InLayoutTest {

using Cpu = CpuMemoryResource;

TEST(Layouts, OnOneThread) { expectLayoutsOfAllWords<Cpu, Cpu>({}, 30, 7); }

TEST(Layouts, OnSeveralThreads) {
    expectLayouts<Cpu, Cpu, 1>({}, 4, 26, 20);
    expectLayouts<Cpu, Cpu, 12>({}, 6, 20, 18);
}

TEST(Layouts, ALongRunOfOddElementsIsFilledWhole) {
    using Odd = std::array<char, 7>;
    std::vector<Odd> values(mebi / 3);
    fill(TensorView<Odd, Cpu>(values.data(), values.size()), {1, 2, 3, 4, 5, 6, 7});
    EXPECT_TRUE(values == std::vector<Odd>(values.size(), {1, 2, 3, 4, 5, 6, 7}));
}

} // namespace InLayoutTest
