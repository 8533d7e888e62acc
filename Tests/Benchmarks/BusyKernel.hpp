// The kernel that keeps a stream busy, and shows when two blocks share memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

struct CUstream_st;

namespace Busy {

struct Block {
    void* pointer = nullptr;
    std::size_t bytes = 0;
    std::size_t stream = 0; ///< The one that it was made on.
    std::uint32_t tag = 0; ///< No other block has it.
};

/// One kernel: it tags some words of the blocks in `written`, spins, and then counts the words of those and of `read`
/// that do not hold their block's tag. It takes eight blocks at most.
void launch(CUstream_st* stream, unsigned microseconds, std::span<const Block> written, std::span<const Block> read);

/// Waits for the device, and returns the count so far.
std::uint64_t wrongWords();

} // namespace Busy
