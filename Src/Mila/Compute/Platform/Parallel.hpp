#pragma once

#include <Mila/Compute/Platform/System.hpp>

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// A run of bytes that several threads take chunk by chunk.
class SharedWork {
public:
    struct Chunk {
        std::size_t offset = 0;
        std::size_t bytes = 0;
        explicit operator bool() const noexcept { return bytes != 0; }
    };

    SharedWork(std::size_t bytes, std::size_t chunkBytes) noexcept : bytes_(bytes), chunkBytes_(chunkBytes) {}

    /// As many as memory can keep busy, and as earn the cost of starting them.
    [[nodiscard]] std::size_t threads() const noexcept {
        const std::size_t useful = std::min(bytes_ / bytesPerThread, mostThreads);
        return useful > 1 ? std::min(useful, System::processors()) : 1;
    }

    /// Empty when none is left, or when a thread has failed.
    Chunk next() noexcept {
        const std::size_t offset = std::min(taken_.fetch_add(chunkBytes_), bytes_);
        return {offset, std::min(chunkBytes_, bytes_ - offset)};
    }

    /// Runs `worker(index)` on `count` threads, of which number 0 is this one. Rethrows a failure once all have ended.
    void run(std::size_t count, const std::function<void(std::size_t)>& worker) {
        const auto guarded = [&](std::size_t index) {
            try {
                worker(index);
            } catch (...) {
                taken_ = bytes_;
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

    /// Calls `action(chunk, index of the thread)` for every chunk.
    void forEach(const std::function<void(Chunk, std::size_t)>& action) {
        run(threads(), [&](std::size_t index) {
            while (const Chunk chunk = next()) {
                action(chunk, index);
            }
        });
    }

private:
    static constexpr std::size_t bytesPerThread = std::size_t{4} << 20;
    static constexpr std::size_t mostThreads = 16;

    std::size_t bytes_;
    std::size_t chunkBytes_;
    std::atomic<std::size_t> taken_{0};
};

} // namespace Mila::Dnn::Compute::Detail
