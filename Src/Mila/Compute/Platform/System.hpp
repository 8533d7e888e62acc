#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

/// Everything that the library asks of the operating system.
namespace Mila::Dnn::Compute::Detail::System {

#ifdef _WIN32
inline constexpr bool isWindows = true;
#else
inline constexpr bool isWindows = false;
#endif

inline constexpr std::size_t leastPageBytes = 4096; ///< The smallest page that any system has.
inline constexpr std::size_t hugePageBytes = std::size_t{2} << 20;

/// This system's page: on Arm, 4, 16 or 64 KiB.
std::size_t pageBytes() noexcept;

/// Inaccessible address space that starts on a huge page. Throws `std::bad_alloc`.
void* reserve(std::size_t bytes);

/// Gives back whole pages of one reservation: all of it, or a part.
void unreserve(void* start, std::size_t bytes) noexcept;

/// Makes reserved space usable, on huge pages where there are any. Throws `std::bad_alloc`.
void commit(void* start, std::size_t bytes);
void decommit(void* start, std::size_t bytes) noexcept;

/// Gives back the whole pages in usable space. They are zero when they are next touched, or stay as they are.
void discard(void* start, std::size_t bytes) noexcept;

/// Has `malloc` give its free memory to the system.
void trimMalloc() noexcept;

/// As `commit`, but a forked child shares the pages with its parent, as it does those of `cudaHostAlloc`.
void commitShared(void* start, std::size_t bytes);

/// Puts memory behind one huge page's worth of shared space: a huge page, if the system has one.
void populateShared(std::byte* start) noexcept;

/// As `memcpy`, without first reading the destination into the cache.
void copyPastCache(std::byte* to, const std::byte* from, std::size_t bytes) noexcept;

/// How many threads of this process can run at once.
std::size_t processors() noexcept;

/// A count that rises by one to a few each nanosecond. It is quicker to read than the clock.
std::uint64_t ticks() noexcept;

/// Tells the processor that this thread is in a loop that waits.
void spinOnce() noexcept;

/// For less than a tick of the system's timer, too.
void sleepFor(std::chrono::microseconds time) noexcept;

/// Has the process's signals go to other threads than this one.
void leaveSignalsToOthers() noexcept;

/// Whether `fenceAllThreads` is quick here. A sandbox may end that at any time.
bool canFenceAllThreads() noexcept;

/// Has every running thread of the process pass a full memory barrier.
void fenceAllThreads() noexcept;

/// Registers what runs around `fork`. Any of the three may be null.
void onFork(void (*before)(), void (*inParent)(), void (*inChild)());

/// The environment variable's value in UTF-8; empty if it is not set.
std::string environment(const char* name);

int processNumber() noexcept;

bool errorsGoToTerminal() noexcept;

} // namespace Mila::Dnn::Compute::Detail::System
