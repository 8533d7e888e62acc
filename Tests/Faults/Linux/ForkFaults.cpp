// A fork at any moment, while other threads use each feature that needs no GPU.
#include <Support/Basics.hpp>

#include <sys/wait.h>

#include <thread>

namespace InForkFaults {

using Cpu = CpuMemoryResource;

void expectChildrenCan(const std::function<void()>& use) {
    const auto keepUsing = [&use](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
            use();
        }
    };
    const std::array<std::jthread, 2> others{std::jthread(keepUsing), std::jthread(keepUsing)};
    for (int round = 0, status = 0; round < 60; ++round) {
        if (fork() == 0) {
            alarm(10);
            use();
            _exit(0);
        }
        wait(&status);
        ASSERT_EQ(status, 0) << "in round " << round;
    }
}

template <class R> void useBlocksOf(const ResourceRef<R>& resource) {
    std::vector<TensorBuffer<char, R>> blocks;
    for (std::size_t bytes = 1; bytes < 300; ++bytes) {
        blocks.emplace_back(bytes * bytes, resource);
    }
}

TEST(ForkFaults, Budgets) {
    const Budget budget("shared", gibi, Cpu());
    expectChildrenCan([&] { useBlocksOf<Budget<Cpu>>(budget), useBlocksOf<Budget<Cpu>>(Budget("own", gibi, Cpu())); });
}

TEST(ForkFaults, GrowthAndTrims) {
    expectChildrenCan([] { GrowingBuffer<char, Cpu>(gibi).resize(5 * mebi), useBlocksOf<Cpu>({}), Cpu().trim(); });
}

TEST(ForkFaults, PoolsOfOnesOwn) {
    const DryRunMemoryResource shared;
    expectChildrenCan(
        [&] { useBlocksOf<DryRunMemoryResource>(shared), shared.trim(), useBlocksOf<DryRunMemoryResource>({}); });
}

TEST(ForkFaults, CopiesOnSeveralThreads) {
    SKIP_UNDER_QEMU("cannot start a thread in the child of a process that had several")
    expectChildrenCan([] { copy(TensorBuffer<char, Cpu>(4 * mebi), TensorBuffer<char, Cpu>(4 * mebi)); });
}

std::mutex programsMutex;
const int registered =
    pthread_atfork([] { programsMutex.lock(); }, [] { programsMutex.unlock(); }, [] { programsMutex.unlock(); });

TEST(ForkFaults, UnderALockThatTheProgramsOwnForkHandlerTakes) {
    ASSERT_EQ(registered, 0);
    expectChildrenCan([] {
        std::this_thread::sleep_for(std::chrono::microseconds(20));
        const std::scoped_lock lock(programsMutex);
        useBlocksOf<Cpu>({});
    });
}

TEST(ForkFaults, Recording) {
    const TemporaryFile file;
    startRecording(file.path);
    expectChildrenCan([] { useBlocksOf<Cpu>({}), recordStep(); });
    stopRecording();
}

} // namespace InForkFaults
