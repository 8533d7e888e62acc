#pragma once

#include <Mila/Compute/Cuda/Graphs.hpp>

#include <c10/cuda/CUDACachingAllocator.h>

namespace Mila::Python {

/// Whether the handle is someone else's, who may destroy it. PyTorch never destroys its own.
inline bool isExternal(c10::cuda::CUDAStream stream) {
    return stream.id() != 0 &&
           static_cast<std::uintptr_t>(stream.id()) == reinterpret_cast<std::uintptr_t>(stream.stream());
}

/// The memory of PyTorch's graphs. It says when they begin, end and go, except after a capture has failed.
class TorchGraphs {
public:
    void begin(c10::MempoolId_t id, c10::cuda::CUDAStream origin, std::function<bool(cudaStream_t)> filter) {
        dropFailed(origin);
        const std::scoped_lock lock(mutex_);
        Shared& pool = pools_[id];
        pool.memory = pool.memory ? pool.memory : std::make_shared<Memory>();
        open_.emplace_back(id, origin, pool.memory, std::move(filter));
        ++pool.graphs;
        anyOpen_ = true;
    }

    void end(c10::MempoolId_t id) {
        const std::scoped_lock lock(mutex_);
        Shared& pool = pools_[id];
        if (const auto capture = std::ranges::find(open_, id, &Capture::pool); capture != open_.end()) {
            open_.erase(capture);
        } else {
            ++pool.graphs; // It was taken for failed, and was no capture.
        }
        if (pool.memory) {
            pool.memory->outlivedByLaunches = true;
        }
        anyOpen_ = !open_.empty();
    }

    void release(c10::MempoolId_t id) {
        const std::scoped_lock lock(mutex_);
        letGo(id);
    }

    /// Forgets this thread's captures that have ended unannounced. `valid` is a stream that is known to exist.
    void dropFailed(c10::cuda::CUDAStream valid) {
        if (!anyOpen_.load(std::memory_order_relaxed)) [[likely]] {
            return;
        }
        const std::scoped_lock lock(mutex_);
        open_.remove_if([&](const Capture& capture) {
            const bool failed =
                capture.thread == std::this_thread::get_id() &&
                (!isExternal(capture.origin) || capture.origin == valid) &&
                (capture.origin.stream() == nullptr || !Dnn::Compute::Detail::capturing(capture.origin.stream()));
            return failed && (letGo(capture.pool), true);
        });
        anyOpen_ = !open_.empty();
    }

private:
    using Memory = Dnn::Compute::Detail::GraphMemory;

    struct Shared {
        int graphs = 0;
        std::shared_ptr<Memory> memory;
    };

    struct Capture {
        Capture(c10::MempoolId_t id, c10::cuda::CUDAStream stream, std::shared_ptr<Memory> memory,
                std::function<bool(cudaStream_t)> filter)
            : pool(std::move(id)), origin(stream), loan(std::move(memory), std::move(filter)) {}

        c10::MempoolId_t pool;
        c10::cuda::CUDAStream origin;
        std::thread::id thread = std::this_thread::get_id();
        Dnn::Compute::Detail::Graphs::Loan loan;
    };

    void letGo(c10::MempoolId_t id) {
        if (--pools_[id].graphs <= 0) {
            pools_.erase(id);
        }
    }

    std::atomic<bool> anyOpen_{false};
    std::mutex mutex_;
    std::map<c10::MempoolId_t, Shared> pools_;
    std::list<Capture> open_;
};

} // namespace Mila::Python
