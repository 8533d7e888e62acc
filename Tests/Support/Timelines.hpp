#pragma once

#include <Support/Basics.hpp>

/// A stream whose work has ended whenever `idle` is set.
class SwitchedTimeline final : public Timeline {
public:
    bool idle = true;
    std::function<void()> onQuery; ///< It runs once.

private:
    Progress query(Ticket /*ticket*/) override {
        if (const auto action = std::exchange(onQuery, {})) {
            action();
        }
        if (idle) {
            advance(cut());
        }
        return idle ? Progress::reached : Progress::pending;
    }
};
