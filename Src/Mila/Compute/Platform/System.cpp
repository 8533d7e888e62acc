#include <Mila/Compute/Platform/System.hpp>

#include <linux/membarrier.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <memory>
#include <mutex>
#include <new>
#include <string>

// A unique symbol: the dynamic loader binds every copy of this file in the process to one
// definition, even between shared objects with hidden visibility and RTLD_LOCAL.
asm(R"(
    .pushsection .bss.milaComputeProcessObjects,"aw",%nobits
    .balign 8
    .globl milaComputeProcessObjects
    .type milaComputeProcessObjects, %gnu_unique_object
    .size milaComputeProcessObjects, 8
milaComputeProcessObjects:
    .zero 8
    .popsection
)");

namespace Mila::Dnn::Compute::Detail::System {

struct ProcessObject {
    std::string name;
    ProcessObject* next = nullptr;
    std::once_flag created;
    void* object = nullptr;
};

extern "C" [[gnu::visibility("default")]] std::atomic<ProcessObject*> milaComputeProcessObjects;

namespace {

bool membarrier(int command) noexcept { return syscall(SYS_membarrier, command, 0, 0) == 0; }

// Registering is free before the program starts threads, and takes milliseconds afterwards.
const bool fencesRegistered = membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);

constexpr int anonymous = MAP_PRIVATE | MAP_ANONYMOUS;

} // namespace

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

void decommit(void* start, std::size_t bytes) noexcept {
    madvise(start, bytes, MADV_DONTNEED);
    mprotect(start, bytes, PROT_NONE);
}

void hideFromChildren(void* start, std::size_t bytes) noexcept { madvise(start, bytes, MADV_DONTFORK); }

std::size_t totalMemory() noexcept {
    return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
}

std::size_t availableMemory() {
    std::ifstream info("/proc/meminfo");
    std::string key;
    for (std::size_t kibibytes = 0; info >> key >> kibibytes;) {
        if (key == "MemAvailable:") {
            return kibibytes << 10;
        }
        info.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
    }
    return totalMemory();
}

bool canFenceAllThreads() noexcept { return fencesRegistered; }

void fenceAllThreads() noexcept {
    while (!membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) { // Out of kernel memory, or newly forked.
        membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
    }
}

void onFork(void (*before)(), void (*inParent)(), void (*inChild)()) {
    if (pthread_atfork(before, inParent, inChild) != 0) {
        throw std::bad_alloc();
    }
}

std::string_view environment(const char* name) noexcept {
    const char* value = std::getenv(name);
    return value != nullptr ? value : "";
}

void* processObject(const char* name, void* (*create)()) {
    auto fresh = std::make_unique<ProcessObject>();
    fresh->name = name;
    fresh->next = milaComputeProcessObjects.load();
    for (;;) {
        for (ProcessObject* entry = fresh->next; entry != nullptr; entry = entry->next) {
            if (entry->name == name) {
                std::call_once(entry->created, [&] { entry->object = create(); });
                return entry->object;
            }
        }
        if (milaComputeProcessObjects.compare_exchange_strong(fresh->next, fresh.get())) {
            static_cast<void>(fresh.release()); // NOLINT(bugprone-unused-return-value): the list has it.
            return processObject(name, create);
        }
    }
}

} // namespace Mila::Dnn::Compute::Detail::System
