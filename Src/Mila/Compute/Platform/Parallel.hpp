#pragma once

#include <Mila/Compute/Platform/System.hpp>

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// For moving so many bytes: as many threads as memory can keep busy, and as earn the cost of starting them.
inline std::size_t threadsFor(std::size_t bytes) noexcept {
    constexpr std::size_t bytesPerThread = std::size_t{4} << 20;
    constexpr std::size_t mostThreads = 12;
    const std::size_t useful = std::min(bytes / bytesPerThread, mostThreads);
    return useful > 1 ? std::min(useful, System::processors()) : 1;
}

/// Runs `worker(index)` on `count` threads, of which number 0 is this one. A failure sets `failed`, so that the
/// others can stop, and is rethrown once all have ended.
inline void runOnThreads(std::size_t count, std::atomic<bool>& failed, const std::function<void(std::size_t)>& worker) {
    const auto guarded = [&](std::size_t index) {
        try {
            worker(index);
        } catch (...) {
            failed = true;
            throw;
        }
    };
    std::vector<std::future<void>> others;
    for (std::size_t index = 1; index < count; ++index) {
        others.push_back(std::async(std::launch::async | std::launch::deferred, guarded, index));
    }
    guarded(0);
    for (auto& other : others) {
        other.get();
    }
}

/// Calls `action(offset, bytes, index of the thread)` for every chunk of a run, on several threads.
inline void forEachChunk(std::size_t bytes, std::size_t chunkBytes,
                         const std::function<void(std::size_t, std::size_t, std::size_t)>& action) {
    std::atomic<std::size_t> taken{0};
    std::atomic<bool> failed{false};
    runOnThreads(threadsFor(bytes), failed, [&](std::size_t thread) {
        for (std::size_t offset = 0; !failed && (offset = taken.fetch_add(chunkBytes)) < bytes;) {
            action(offset, std::min(chunkBytes, bytes - offset), thread);
        }
    });
}

} // namespace Mila::Dnn::Compute::Detail
