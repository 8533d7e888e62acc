// What the simulation's own locks and threads must not tell ThreadSanitizer, and what they must.
#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

// Null unless the program runs under ThreadSanitizer.
// NOLINTBEGIN(bugprone-reserved-identifier)
#ifdef _WIN32
inline void (*const AnnotateIgnoreSyncBegin)(const char*, int) = nullptr;
inline const auto AnnotateIgnoreSyncEnd = AnnotateIgnoreSyncBegin;
inline const auto AnnotateIgnoreWritesBegin = AnnotateIgnoreSyncBegin;
inline const auto AnnotateIgnoreWritesEnd = AnnotateIgnoreSyncBegin;
inline void (*__tsan_acquire)(void*) = nullptr;
inline void (*__tsan_release)(void*) = nullptr;
#else
extern "C" {
[[MILA_COMPUTE_WEAK]] void AnnotateIgnoreSyncBegin(const char* file, int line);
[[MILA_COMPUTE_WEAK]] void AnnotateIgnoreSyncEnd(const char* file, int line);
[[MILA_COMPUTE_WEAK]] void AnnotateIgnoreWritesBegin(const char* file, int line);
[[MILA_COMPUTE_WEAK]] void AnnotateIgnoreWritesEnd(const char* file, int line);
[[MILA_COMPUTE_WEAK]] void __tsan_acquire(void* address);
[[MILA_COMPUTE_WEAK]] void __tsan_release(void* address);
}
#endif
// NOLINTEND(bugprone-reserved-identifier)

namespace Simulated {

/// A real driver does not order the threads that call it. While this lives, no lock counts as ordering them, and no
/// access is checked, so that the simulation's mutex hides no race of its callers'.
class Unobserved {
public:
    Unobserved() { both(AnnotateIgnoreSyncBegin, AnnotateIgnoreWritesBegin); }
    Unobserved(const Unobserved&) = delete;
    Unobserved& operator=(const Unobserved&) = delete;
    ~Unobserved() { both(AnnotateIgnoreSyncEnd, AnnotateIgnoreWritesEnd); }

private:
    static void both(void (*first)(const char*, int), void (*second)(const char*, int)) {
        if (first != nullptr) {
            first(__FILE__, __LINE__);
            second(__FILE__, __LINE__);
        }
    }
};

/// A function that the program has given to the driver. It follows the call that gave it, and nothing else.
struct Callback {
    /// Call it outside `Unobserved`.
    static Callback given(void (*function)(void*), void* argument) {
        if (__tsan_release != nullptr) {
            __tsan_release(argument);
        }
        return {function, argument};
    }

    void operator()() const {
        if (__tsan_acquire != nullptr) {
            __tsan_acquire(argument);
        }
        function(argument);
    }

    void (*function)(void*) = nullptr;
    void* argument = nullptr;
};

/// One of the driver's threads.
class CallbackThread {
public:
    CallbackThread() = default;
    CallbackThread(const CallbackThread&) = delete;
    CallbackThread& operator=(const CallbackThread&) = delete;
    ~CallbackThread() { run({}); }

    /// Returns when the callback has. An empty one ends the thread.
    void run(Callback callback) {
        std::unique_lock lock(mutex_);
        next_ = callback;
        waiting_ = true;
        changed_.notify_all();
        changed_.wait(lock, [this] { return !waiting_; });
    }

private:
    Callback take() {
        const Unobserved unobserved;
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [this] { return waiting_; });
        return {next_.function, next_.argument};
    }

    void serve() {
        for (bool more = true; more;) {
            const Callback callback = take();
            if (more = callback.function != nullptr; more) {
                callback();
            }
            const Unobserved unobserved;
            const std::scoped_lock lock(mutex_);
            waiting_ = false;
            changed_.notify_all();
        }
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    Callback next_;
    bool waiting_ = false;
    std::jthread thread_{[this] { serve(); }};
};

} // namespace Simulated
