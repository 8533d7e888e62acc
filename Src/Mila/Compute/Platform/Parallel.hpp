#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <atomic>
#include <cstddef>
#include <functional>

namespace Mila::Dnn::Compute::Detail {

/// For moving so many bytes: as many threads as can run, and as each have `bytesPerThread` to earn their call.
std::size_t threadsFor(std::size_t bytes, std::size_t bytesPerThread = std::size_t{4} << 20) noexcept;

/// Runs `worker(0)` here, and meanwhile `worker(index)` on as many of `count - 1` other threads as come in time.
/// A failure sets `failed`, so that the others can stop, and is rethrown once all have ended.
void runOnThreads(std::size_t count, std::atomic<bool>& failed, const std::function<void(std::size_t)>& worker);

/// Calls `action(index, number of the thread)` for each index below `count`, on up to `threads` threads.
void forEachOnThreads(std::size_t count, std::size_t threads,
                      const std::function<void(std::size_t, std::size_t)>& action);

/// Calls `action(offset, bytes, number of the thread)` for every chunk of a run, on several threads.
void forEachChunk(std::size_t bytes, std::size_t chunkBytes,
                  const std::function<void(std::size_t, std::size_t, std::size_t)>& action);

} // namespace Mila::Dnn::Compute::Detail
