// Threads that live as long as a load, and sleep between the jobs that it gives them.
#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <thread>
#include <utility>
#include <vector>

class Workers {
public:
    explicit Workers(std::size_t count) : workers_(count) {}

    /// Runs `job()` on one thread, and waits for it.
    template <class Job> void runOn(std::size_t index, const Job& job) { workers_[index].submit(Task(job)).get(); }

    /// Runs `job(index)` on all threads at once, and waits for them.
    template <class Job> void runOnAll(const Job& job) {
        std::vector<std::future<void>> results;
        for (std::size_t index = 0; index < workers_.size(); ++index) {
            results.push_back(workers_[index].submit(Task([job, index] { job(index); })));
        }
        for (const auto& result : results) {
            result.wait(); // All must have ended before one's exception unwinds what they share.
        }
        for (auto& result : results) {
            result.get();
        }
    }

private:
    using Task = std::packaged_task<void()>;

    class Worker {
    public:
        std::future<void> submit(Task task) {
            std::future<void> result = task.get_future();
            const std::scoped_lock lock(mutex_);
            task_ = std::move(task);
            submitted_.notify_one();
            return result;
        }

    private:
        void serve(const std::stop_token& stop) {
            std::unique_lock lock(mutex_);
            while (submitted_.wait(lock, stop, [this] { return task_.valid(); })) {
                std::exchange(task_, {})();
            }
        }

        std::mutex mutex_;
        std::condition_variable_any submitted_;
        Task task_;
        std::jthread thread_{[this](const std::stop_token& stop) { serve(stop); }};
    };

    std::deque<Worker> workers_;
};
