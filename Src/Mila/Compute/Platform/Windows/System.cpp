#include <Mila/Compute/Platform/File.hpp>
#include <Mila/Compute/Platform/Pages.hpp>
#include <Mila/Compute/Platform/System.hpp>
#include <Mila/Compute/Platform/Windows/Calls.hpp>

#include <io.h>
#include <malloc.h>

#include <atomic>
#include <cstdio>
#include <new>

namespace Mila::Dnn::Compute::Detail::System {
namespace {

/// Windows releases a reservation only as a whole. So its first page counts the bytes that have yet to be given back.
using BytesKept = std::atomic<std::size_t>;

} // namespace

std::size_t pageBytes() noexcept { return leastPageBytes; }

void* reserve(std::size_t bytes) {
    auto* raw = static_cast<std::byte*>(VirtualAlloc(nullptr, bytes + hugePageBytes, MEM_RESERVE, PAGE_NOACCESS));
    if (raw == nullptr) {
        throw std::bad_alloc();
    }
    if (VirtualAlloc(raw, sizeof(BytesKept), MEM_COMMIT, PAGE_READWRITE) == nullptr) {
        VirtualFree(raw, 0, MEM_RELEASE);
        throw std::bad_alloc();
    }
    new (raw) BytesKept(bytes);
    return raw + hugePageBytes - reinterpret_cast<std::uintptr_t>(raw) % hugePageBytes;
}

void unreserve(void* start, std::size_t bytes) noexcept {
    MEMORY_BASIC_INFORMATION around{};
    VirtualQuery(start, &around, sizeof around);
    decommit(start, bytes);
    if (static_cast<BytesKept*>(around.AllocationBase)->fetch_sub(bytes) == bytes) {
        VirtualFree(around.AllocationBase, 0, MEM_RELEASE);
    }
}

void commit(void* start, std::size_t bytes) {
    if (VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE) == nullptr) {
        throw std::bad_alloc();
    }
}

void decommit(void* start, std::size_t bytes) noexcept {
    if (bytes != 0) { // Zero would mean the rest of the reservation.
        VirtualFree(start, bytes, MEM_DECOMMIT);
    }
}

void discard(void* start, std::size_t bytes) noexcept {
    if (const auto pages = wholePagesIn({static_cast<std::byte*>(start), bytes}); !pages.empty()) {
        VirtualAlloc(pages.data(), pages.size(), MEM_RESET, PAGE_READWRITE);
        VirtualUnlock(pages.data(), pages.size()); // For pages that are not locked, this leaves the working set.
    }
}

void trimMalloc() noexcept { _heapmin(); }

void commitShared(void* start, std::size_t bytes) { commit(start, bytes); }

void populateShared(std::byte* start) noexcept { touchEachPage({start, hugePageBytes}); }

std::size_t processors() noexcept {
    DWORD_PTR allowed = 0; // It stays so for a process whose threads are in several groups of processors.
    DWORD_PTR all = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
    return allowed != 0 ? static_cast<std::size_t>(std::popcount(allowed))
                        : GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

// A plain sleep lasts until the next tick, up to 16 ms. Windows has had the finer timers since 2018.
void sleepFor(std::chrono::microseconds time) noexcept {
    constexpr DWORD highResolution = 2;
    const Descriptor timer(numberOf(CreateWaitableTimerExW(nullptr, nullptr, highResolution, TIMER_ALL_ACCESS)));
    LARGE_INTEGER due{};
    due.QuadPart = -10 * time.count(); // From now, in tenths of a microsecond.
    if (SetWaitableTimer(handleOf(timer), &due, 0, nullptr, nullptr, FALSE)) {
        WaitForSingleObject(handleOf(timer), INFINITE);
    } else {
        Sleep(1);
    }
}

void leaveSignalsToOthers() noexcept {} // Windows gives the console's signals threads of their own.

// Wine has long had a FlushProcessWriteBuffers that does nothing.
bool canFenceAllThreads() noexcept {
    static const bool isWine = GetProcAddress(GetModuleHandleW(L"ntdll.dll"), "wine_get_version") != nullptr;
    return !isWine;
}

void fenceAllThreads() noexcept { FlushProcessWriteBuffers(); }

void onFork(void (* /*before*/)(), void (* /*inParent*/)(), void (* /*inChild*/)()) {}

std::string environment(const char* name) {
    constexpr DWORD longest = 32768;
    std::wstring value(longest, L'\0');
    value.resize(GetEnvironmentVariableW(pathOf(name).c_str(), value.data(), longest));
    return textOf(value);
}

int processNumber() noexcept { return static_cast<int>(GetCurrentProcessId()); }

bool errorsGoToTerminal() noexcept { return _isatty(_fileno(stderr)) != 0; }

} // namespace Mila::Dnn::Compute::Detail::System
