#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <utility>

namespace Mila::Dnn::Compute::Detail {

/// Runs an action at the end of the scope, unless it was cancelled.
template <class Action> class ScopeExit {
public:
    explicit ScopeExit(Action action) noexcept : action_(std::move(action)) {}
    ScopeExit(const ScopeExit&) = delete;
    ScopeExit& operator=(const ScopeExit&) = delete;

    ~ScopeExit() {
        if (armed_) {
            action_();
        }
    }

    void cancel() noexcept { armed_ = false; }

private:
    Action action_;
    bool armed_ = true;
};

} // namespace Mila::Dnn::Compute::Detail
