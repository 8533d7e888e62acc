#pragma once

#include <Mila/Compute/Platform/ProcessObjects.hpp>

#include <bit>
#include <cstdint>
#include <utility>

namespace Mila::Dnn::Compute::Detail {

/// Which lane a thread uses for calls without a stream. All start in seat 0, which is tightest.
class Seat {
public:
    static constexpr std::size_t count = 32;

    static std::size_t ofThisThread() noexcept { return state().number; }

    /// Gives this thread the lowest free seat, until it ends. It does nothing a second time.
    static void moveApart() {
        if (!std::exchange(state().moved, true)) {
            thread_local const Seat seat;
        }
    }

    Seat(const Seat&) = delete;
    Seat& operator=(const Seat&) = delete;

    ~Seat() { processWide<Taken>().bits &= ~(1U << std::exchange(state().number, 0)) | 1U; }

private:
    struct Taken {
        static constexpr const char* processName = "Seats";
        std::atomic<std::uint32_t> bits{1};
    };

    /// Trivially destructible, since blocks are freed as threads end.
    struct State {
        std::size_t number = 0;
        bool moved = false;
    };

    static State& state() noexcept {
        thread_local constinit State ofThread;
        return ofThread;
    }

    Seat() {
        auto& bits = processWide<Taken>().bits;
        std::uint32_t taken = bits;
        while (!bits.compare_exchange_weak(taken, taken | (taken + 1))) {
        }
        state().number = static_cast<std::size_t>(std::countr_one(taken)) % count;
    }
};

} // namespace Mila::Dnn::Compute::Detail
