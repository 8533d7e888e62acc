#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <atomic>

namespace Mila::Dnn::Compute::Detail {

/// While any of these holds, every call takes the slow path.
struct Diversions {
    static constexpr const char* processName = "Diversions";
    static constexpr unsigned recording = 1;
    static constexpr unsigned forkedFromDevice = 2;

    alignas(64) std::atomic<unsigned> reasons{0};
};

} // namespace Mila::Dnn::Compute::Detail
