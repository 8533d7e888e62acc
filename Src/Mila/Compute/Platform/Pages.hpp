// What each system's handling of pages has in common.
#pragma once

#include <Mila/Compute/Platform/System.hpp>

#include <span>

namespace Mila::Dnn::Compute::Detail::System {

inline std::span<std::byte> wholePagesIn(std::span<std::byte> memory) noexcept {
    const std::size_t page = pageBytes();
    const std::size_t lead = -reinterpret_cast<std::uintptr_t>(memory.data()) % page;
    return memory.size() > lead ? memory.subspan(lead, (memory.size() - lead) / page * page) : std::span<std::byte>();
}

inline void touchEachPage(std::span<std::byte> memory) noexcept {
    for (std::size_t at = 0; at < memory.size(); at += leastPageBytes) {
        *static_cast<volatile std::byte*>(&memory[at]) = {};
    }
}

} // namespace Mila::Dnn::Compute::Detail::System
