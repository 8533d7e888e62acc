#pragma once

#include <utility>

/// While it lives, this thread's `operator new` fails from its `first` call on, or for that call alone.
class ScarceMemory {
public:
    /// Spares the simulation's own allocations.
    class Exemption {
    public:
        Exemption() = default;
        Exemption(const Exemption&) = delete;
        Exemption& operator=(const Exemption&) = delete;
        ~Exemption() { state.active = wasActive_; }

    private:
        bool wasActive_ = std::exchange(state.active, false);
    };

    ScarceMemory(long first, bool lasting) noexcept { state = {true, lasting, first}; }
    ScarceMemory(const ScarceMemory&) = delete;
    ScarceMemory& operator=(const ScarceMemory&) = delete;
    ~ScarceMemory() { state.active = false; }

    /// Counts a call.
    static bool strikes() noexcept {
        state.calls -= state.active ? 1 : 0;
        return state.active && state.calls <= 0 && (state.lasting || state.calls == 0);
    }

    /// Whether any call has failed since the last one began.
    static bool struck() noexcept { return state.calls <= 0; }

private:
    struct State {
        bool active;
        bool lasting;
        long calls; ///< Until the first that fails.
    };

    static inline thread_local constinit State state{};
};
