// What the system around the process limits, refuses or writes differently.
#include <Mila/Compute/Platform/Linux/Limits.hpp>
#include <Support/Basics.hpp>

#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <future>

namespace InSystemFaults {

using Cpu = CpuMemoryResource;
using Detail::System::availableMemoryUnder;

std::size_t linesIn(const char* path) {
    std::ifstream file(path);
    return static_cast<std::size_t>(std::count(std::istreambuf_iterator(file), {}, '\n'));
}

/// Makes a system call fail from now on, as a sandbox does.
void refuse(unsigned call) {
    std::array<sock_filter, 4> filter{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
                                       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
    const sock_fprog program{filter.size(), filter.data()};
    ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) | prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

/// Files under a folder that stands for the root.
struct FakeRoot {
    FakeRoot(std::initializer_list<std::pair<const char*, const char*>> files) {
        std::filesystem::remove(name.path);
        for (const auto& [file, text] : files) {
            std::filesystem::create_directories(std::filesystem::path(name.path + file).parent_path());
            std::ofstream(name.path + file) << text;
        }
    }

    FakeRoot(const FakeRoot&) = delete;
    FakeRoot& operator=(const FakeRoot&) = delete;
    ~FakeRoot() { std::filesystem::remove_all(name.path); }

    TemporaryFile name;
};

TEST(SystemFaults, UnderALimitOnAddressesTheProgramKeepsItsRoom) {
    SKIP_UNDER_QEMU("ignores limits on addresses")
    inFreshProcess([] {
        std::size_t pages = 0;
        std::ifstream("/proc/self/statm") >> pages;
        const rlim_t most = pages * static_cast<std::size_t>(getpagesize()) + 4 * gibi;
        const rlimit limit{most, most};
        ASSERT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
        const TensorBuffer<char, Cpu> small(kibi);
        void* theirs = mmap(nullptr, 3 * gibi, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        ASSERT_NE(theirs, MAP_FAILED);
        EXPECT_THROW((TensorBuffer<char, Cpu>(2 * gibi)), OutOfMemory);
        munmap(theirs, 3 * gibi);
        EXPECT_NE((TensorBuffer<char, Cpu>(3 * gibi).data()), nullptr);
    });
}

TEST(SystemFaults, HolesTakeNoMappings) {
    std::vector<TensorBuffer<char, Cpu>> blocks(400);
    std::ranges::generate(blocks, [] { return TensorBuffer<char, Cpu>(4 * mebi); });
    const std::size_t before = linesIn("/proc/self/maps");
    for (std::size_t i = 0; i < blocks.size(); i += 2) {
        blocks[i] = {};
    }
    Cpu().trim();
    EXPECT_LT(linesIn("/proc/self/maps"), before + 20);
}

TEST(SystemFaults, ThePoolsGoOnWhenASandboxStartsToRefuseCalls) {
    SKIP_UNDER_QEMU("has no seccomp filters")
    for (const unsigned call : {SYS_membarrier, SYS_madvise, SYS_sysinfo}) {
        inFreshProcess([call] {
            std::vector<TensorBuffer<int, Cpu>> blocks(2000); // So many that this thread has its lane to itself.
            std::ranges::generate(blocks, [] { return TensorBuffer<int, Cpu>(kibi); });
            refuse(call);
            auto other = std::async(std::launch::async, [&] { blocks.clear(); });
            for (int round = 0; round < 2000; ++round) {
                TensorBuffer<int, Cpu>(kibi)(0) = round;
            }
            other.get();
            {
                TensorBuffer<int, Cpu> large(4 * mebi);
                fill(large, 5);
                EXPECT_EQ(large(4 * mebi - 1), 5);
            }
            Cpu().trim();
            EXPECT_EQ(Cpu().statistics().heldBytes, 0U);
        });
    }
}

TEST(SystemFaults, FreeMemoryIsWhatTheTightestControlGroupLeaves) {
    const std::pair machine{"/proc/meminfo", "MemTotal: 9000000 kB\nMemAvailable:    8000 kB\n"};
    const FakeRoot second{machine,
                          {"/proc/self/cgroup", "0::/job/step\n"},
                          {"/proc/self/mountinfo", "30 20 0:26 / /cg rw - cgroup2 cgroup2 rw\n"},
                          {"/cg/job/step/memory.max", "max\n"},
                          {"/cg/job/memory.max", "5000\n"},
                          {"/cg/job/memory.current", "3000\n"},
                          {"/cg/job/memory.stat", "anon 2000\ninactive_file 700\nactive_file 300\n"}};
    const FakeRoot first{machine,
                         {"/proc/self/cgroup", "5:cpu:/\n4:memory:/box\n"},
                         {"/proc/self/mountinfo", "30 20 0:26 /box /cg rw - cgroup cgroup rw,memory\n"},
                         {"/cg/memory.limit_in_bytes", "900\n"},
                         {"/cg/memory.usage_in_bytes", "200\n"}};
    EXPECT_EQ(availableMemoryUnder(second.name.path), 3000U);
    EXPECT_EQ(availableMemoryUnder(first.name.path), 700U);
    EXPECT_EQ(availableMemoryUnder(FakeRoot{machine}.name.path), 8000 * kibi);
    EXPECT_EQ(availableMemoryUnder(FakeRoot{}.name.path), std::nullopt);
}

TEST(SystemFaults, TheLocaleChangesNoFigure) {
    struct Spaced : std::numpunct<char> {
        char do_thousands_sep() const override { return ' '; }
        std::string do_grouping() const override { return "\3"; }
    };
    const FakeRoot root{{"/proc/meminfo", "MemAvailable:    8123456 kB\n"}};
    const std::locale earlier = std::locale::global({std::locale(), new Spaced});
    EXPECT_EQ(availableMemoryUnder(root.name.path), 8123456 * kibi);
    std::locale::global(earlier);
}

TEST(SystemFaults, ACopyOfTheLibraryWithAnotherAbiKeepsToItself) {
    SKIP_UNDER_QEMU("runs a cross build, which leaves this plug-in out")
    void* plugin = dlopen(besideTests("plugin-other-abi.so").c_str(), RTLD_NOW | RTLD_GLOBAL);
    ASSERT_NE(plugin, nullptr) << dlerror();
    const TensorBuffer<char, Cpu> ours(777);
    EXPECT_EQ(reinterpret_cast<std::size_t (*)(std::size_t)>(dlsym(plugin, "liveWithBlockOf"))(1234), 1234U);
    EXPECT_EQ(Cpu().statistics().liveBytes, 777U);
}

} // namespace InSystemFaults
