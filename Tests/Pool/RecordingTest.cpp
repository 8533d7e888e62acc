#include <Mila/Compute/Platform/File.hpp>
#include <Support/Basics.hpp>
#include <Tool/Input.hpp>
#include <Tool/Trace.hpp>

#include <csignal>
#ifdef __linux__
#include <sys/resource.h>
#include <sys/wait.h>
#endif

namespace InRecordingTest {

using namespace Mila::Tool;

TEST(Recording, KeepsSizesBudgetsAndMemories) {
    const TemporaryFile file;
    const std::string name = "<b>\"odd\",\nname</b>";
    TensorBuffer<char, CpuMemoryResource> earlier(5);
    startRecording(file.path);
    {
        earlier = {};
        const TensorBuffer<char, CpuMemoryResource> plain(100);
        const TensorBuffer<char, Budget<CpuMemoryResource>> named(200, Budget<CpuMemoryResource>(name, mebi));
        recordStep();
        const TensorBuffer<char, DryRunMemoryResource> elsewhere(50);
    }
    stopRecording();
    const TensorBuffer<char, CpuMemoryResource> later(7);

    const Trace trace = readTrace(file.path);
    ASSERT_EQ(trace.events.size(), 6U);
    EXPECT_EQ(trace.events[0].bytes, 5U); // It was live at the start.
    EXPECT_EQ(trace.events[2].bytes, 100U);
    EXPECT_EQ(trace.events[3].bytes, 200U);
    EXPECT_EQ(trace.budgets.at(trace.budgetOf[2]), name);
    EXPECT_EQ(trace.liveAtEnd, 0U);
    EXPECT_EQ(readTrace(file.path, "dry").events.at(0).bytes, 50U);
    EXPECT_FALSE(CpuMemoryResource().pool().diverted());
}

TEST(Recording, OfOneMemoryLeavesTheOthersOnTheFastPath) {
    const TemporaryFile file;
    const DryRunMemoryResource recorded;
    startRecording(file.path, "dry");
    EXPECT_FALSE(CpuMemoryResource().pool().diverted());
    const TensorBuffer<char, CpuMemoryResource> elsewhere(100);
    const TensorBuffer<char, DryRunMemoryResource> block(50, recorded);
    stopRecording();
    EXPECT_EQ(readTrace(file.path).events.at(0).bytes, 50U);
    EXPECT_THAT(readTrace(file.path).otherMemories, testing::IsEmpty());
}

TEST(Recording, ByTheEnvironmentSurvivesACrash) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    const TemporaryFile file;
    const char* inherited = std::getenv("MILA_COMPUTE_TRACE"); // The child runs this test from its start.
    const ScopedVariable variable("MILA_COMPUTE_TRACE", inherited != nullptr ? inherited : file.path.c_str());
    const auto crash = [&] {
        std::remove(file.path.c_str());
        const TensorBuffer<char, CpuMemoryResource> buffer(12345);
        TestSystem::dieAbruptly();
    };
    EXPECT_EXIT(crash(), TestSystem::diedAbruptly, "");
    EXPECT_EQ(readTrace(file.path).events.at(0).bytes, 12345U);
}

TEST(Recording, HasEachThreadsEventInTheFileWhenItsCallReturns) {
    constexpr std::size_t threads = 6;
    constexpr std::size_t each = 100;
    const TemporaryFile file;
    startRecording(file.path);
    std::vector<std::jthread> team;
    team.reserve(threads);
    for (std::size_t thread = 0; thread < threads; ++thread) {
        team.emplace_back([&file, thread] {
            for (std::size_t bytes = 1 + thread * each; bytes <= (thread + 1) * each; ++bytes) {
                const TensorBuffer<char, CpuMemoryResource> buffer(bytes);
                EXPECT_THAT(readFile(file.path, mebi), HasSubstr("\na " + std::to_string(bytes) + " "));
            }
        });
    }
    team.clear();
    stopRecording();
    EXPECT_EQ(readTrace(file.path).events.size(), 2 * threads * each);
}

#ifdef __linux__
TEST(Recording, EndsWithAFullDiskAndLeavesAWholeTrace) {
    const auto fillDisk = [] {
        const TemporaryFile file;
        startRecording(file.path);
        const rlimit small{4096, 4096};
        std::signal(SIGXFSZ, SIG_IGN);
        setrlimit(RLIMIT_FSIZE, &small);
        for (int pair = 0; pair < 1000; ++pair) {
            const TensorBuffer<char, CpuMemoryResource> buffer(5);
        }
        EXPECT_GT(readTrace(file.path).allocations(), 100U);
        EXPECT_FALSE(CpuMemoryResource().pool().diverted());
    };
    inFreshProcess(fillDisk, "not recording: cannot write");
}

TEST(Recording, AFailedWriteLeavesNoGapAndSparesTheNextRecording) {
    const auto restartWhileFailing = [] {
        const TemporaryFile failing;
        const TemporaryFile next;
        static std::atomic<bool> refused = false;
        std::signal(SIGXFSZ, [](int /*signal*/) { refused = true; });
        startRecording(failing.path);
        const std::string before = readFile(failing.path, mebi);
        rlimit usual{};
        getrlimit(RLIMIT_FSIZE, &usual);
        const rlimit full{before.size(), usual.rlim_max};
        setrlimit(RLIMIT_FSIZE, &full);
        flockfile(stderr); // Holds the thread between its failure and the recording's end.
        std::thread failer(recordStep);
        while (!refused) {
            std::this_thread::yield();
        }
        setrlimit(RLIMIT_FSIZE, &usual);
        recordStep();
        startRecording(next.path);
        funlockfile(stderr);
        failer.join();
        recordStep();
        EXPECT_EQ(readFile(failing.path, mebi), before);
        EXPECT_EQ(readFile(next.path, mebi), before + "s\n");
    };
    inFreshProcess(restartWhileFailing, "not recording: cannot write");
}

TEST(Recording, LeavesOutAForkedChild) {
    const TemporaryFile file;
    startRecording(file.path);
    const TensorBuffer<char, CpuMemoryResource> parents(1);
    if (fork() == 0) {
        const TensorBuffer<char, CpuMemoryResource> childs(2);
        _exit(0);
    }
    wait(nullptr);
    stopRecording();
    EXPECT_EQ(readTrace(file.path).allocations(), 1U);
}
#endif

TEST(Recording, DoesNotEmptyAFileThatAnotherIsWriting) {
    const TemporaryFile file;
    const auto others = Detail::System::File::toWrite(file.path);
    others.append("theirs");
    startRecording(file.path);
    stopRecording();
    EXPECT_EQ(readFile(file.path, mebi), "theirs");
    EXPECT_TRUE(std::filesystem::remove(file.path + "." + std::to_string(Detail::System::processNumber())));
}

TEST(Recording, NamesAFileThatCannotBeWritten) {
    EXPECT_THAT([] { startRecording("/no/such/folder/trace"); },
                ThrowsMessage<std::system_error>(HasSubstr("/no/such/folder/trace")));
}

} // namespace InRecordingTest
