// The instructions that differ between processors.
#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#ifdef __x86_64__
#include <immintrin.h>

/// Marks a function that may use AVX2 and F16C, and has all that it calls compiled so too.
#define MILA_COMPUTE_WIDE_VECTORS [[gnu::target("avx2,f16c"), gnu::flatten]]
#endif

#include <cstring>

namespace Mila::Dnn::Compute::Detail {

inline constexpr std::size_t cacheLineBytes = 64;

// `pauseProcessor` is one turn of a loop that waits. `streamLines` writes whole, aligned lines past the cache.
#ifdef __x86_64__
inline bool hasWideVectors() noexcept { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c"); }

inline void pauseProcessor() noexcept { _mm_pause(); }

inline void streamLines(std::byte* to, const std::byte* from, std::size_t bytes) noexcept {
    for (std::size_t at = 0; at < bytes; at += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
    _mm_sfence();
}
#elif defined(__aarch64__)
// `yield` takes no time on a core with one thread, so a loop of them would not back off.
inline void pauseProcessor() noexcept { asm volatile("isb" ::: "memory"); }

// These stores are ordered like any others, so they need no fence.
inline void streamLines(std::byte* to, const std::byte* from, std::size_t bytes) noexcept {
    for (std::size_t at = 0; at < bytes; at += cacheLineBytes) {
        asm volatile("ldp q0, q1, [%1]; ldp q2, q3, [%1, #32]; stnp q0, q1, [%0]; stnp q2, q3, [%0, #32]"
                     :
                     : "r"(to + at), "r"(from + at)
                     : "v0", "v1", "v2", "v3", "memory");
    }
}
#else
inline void pauseProcessor() noexcept {}
inline void streamLines(std::byte* to, const std::byte* from, std::size_t bytes) noexcept {
    std::memcpy(to, from, bytes);
}
#endif

} // namespace Mila::Dnn::Compute::Detail
