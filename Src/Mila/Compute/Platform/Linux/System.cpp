#include <Mila/Compute/Platform/Linux/Limits.hpp>
#include <Mila/Compute/Platform/Pages.hpp>
#include <Mila/Compute/Platform/System.hpp>

#include <linux/membarrier.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <string>
#include <thread>
#include <tuple>

namespace Mila::Dnn::Compute::Detail::System {

namespace {

bool membarrier(int command) noexcept { return syscall(SYS_membarrier, command, 0, 0) == 0; }

// Registering is free before the program starts threads, and takes milliseconds afterwards.
std::atomic<bool> fencesWork = membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);

constexpr int anonymous = MAP_PRIVATE | MAP_ANONYMOUS;

} // namespace

std::size_t pageBytes() noexcept { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

void* reserve(std::size_t bytes) {
    auto* raw = static_cast<std::byte*>(mmap(nullptr, bytes + hugePageBytes, PROT_NONE, anonymous, -1, 0));
    if (raw == MAP_FAILED) {
        throw std::bad_alloc();
    }
    const std::size_t lead = -reinterpret_cast<std::uintptr_t>(raw) % hugePageBytes;
    munmap(raw, lead);
    munmap(raw + lead + bytes, hugePageBytes - lead);
    return raw + lead;
}

void unreserve(void* start, std::size_t bytes) noexcept { munmap(start, bytes); }

void commit(void* start, std::size_t bytes) {
    if (mprotect(start, bytes, PROT_READ | PROT_WRITE) != 0) {
        throw std::bad_alloc();
    }
    madvise(start, bytes, MADV_HUGEPAGE);
}

// A hole with another protection is a mapping of its own, and a process may have only so many.
void decommit(void* start, std::size_t bytes) noexcept {
    if (madvise(start, bytes, MADV_DONTNEED) != 0) { // Locked memory, or a sandbox.
        std::ignore = mmap(start, bytes, PROT_NONE, anonymous | MAP_FIXED, -1, 0);
    } else if (chargesForWritableSpace()) {
        mprotect(start, bytes, PROT_NONE);
    }
}

void discard(void* start, std::size_t bytes) noexcept {
    if (const auto pages = wholePagesIn({static_cast<std::byte*>(start), bytes}); !pages.empty()) {
        madvise(pages.data(), pages.size(), MADV_DONTNEED);
    }
}

void trimMalloc() noexcept {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

void commitShared(void* start, std::size_t bytes) {
    if (mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
        throw std::bad_alloc();
    }
    madvise(start, bytes, MADV_HUGEPAGE);
}

// Most systems give shared memory no huge pages unasked. From Linux 6.1 on, one can be asked for.
void populateShared(std::byte* start) noexcept {
    constexpr int collapse = 25; // Older headers lack these two.
    constexpr int populateWrite = 23;
    *static_cast<volatile std::byte*>(start) = {};
    if (madvise(start, hugePageBytes, collapse) != 0 && madvise(start, hugePageBytes, populateWrite) != 0) {
        touchEachPage({start, hugePageBytes});
    }
}

std::size_t processors() noexcept {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? static_cast<std::size_t>(CPU_COUNT(&allowed)) : 1;
}

void sleepFor(std::chrono::microseconds time) noexcept { std::this_thread::sleep_for(time); }

void leaveSignalsToOthers() noexcept {
    sigset_t signals;
    sigfillset(&signals);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) { // These concern the thread itself.
        sigdelset(&signals, fault);
    }
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

bool canFenceAllThreads() noexcept { return fencesWork.load(std::memory_order_relaxed); }

void fenceAllThreads() noexcept {
    if (membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) || // A forked child may have to register anew.
        (membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) && membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED))) {
        return;
    }
    // A processor holds a store back for under a microsecond, and never past an interrupt. This outlasts a timer tick.
    fencesWork = false;
    const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(10);
    while (std::chrono::steady_clock::now() < until) {
        std::this_thread::yield();
    }
}

void onFork(void (*before)(), void (*inParent)(), void (*inChild)()) {
    if (pthread_atfork(before, inParent, inChild) != 0) {
        throw std::bad_alloc();
    }
}

std::string environment(const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr ? value : "";
}

int processNumber() noexcept { return getpid(); }

bool errorsGoToTerminal() noexcept { return isatty(STDERR_FILENO) != 0; }

} // namespace Mila::Dnn::Compute::Detail::System
