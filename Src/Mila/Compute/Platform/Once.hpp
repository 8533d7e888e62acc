#pragma once

#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Platform/System.hpp>

#include <atomic>

namespace Mila::Dnn::Compute::Detail {

/// Runs an action once, while other threads wait. If it throws, or a fork loses its thread, the next caller runs it.
/// A guarded static hangs after such a fork, and on some systems `std::call_once` hangs after an exception.
class Once {
public:
    template <class Action> void run(const Action& action) {
        for (int seen = state_; seen != done; seen = state_) {
            if (const int self = System::processNumber(); seen == self) {
                System::sleepFor(std::chrono::microseconds(20));
            } else if (state_.compare_exchange_strong(seen, self)) {
                ScopeExit undo([this] { state_ = 0; });
                action();
                undo.cancel();
                state_ = done;
            }
        }
    }

private:
    static constexpr int done = -1;
    std::atomic<int> state_{0}; ///< While the action runs, the number of its process.
};

} // namespace Mila::Dnn::Compute::Detail
