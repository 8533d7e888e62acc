// The instructions that differ between processors.
#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>

#ifdef MILA_COMPUTE_X86
#include <immintrin.h>
#endif

#include <cstdint>
#include <cstring>

namespace Mila::Dnn::Compute::Detail {

inline constexpr std::size_t cacheLineBytes = 64;

// `pauseProcessor` is one turn of a loop that waits. `streamLines` writes whole, aligned lines past the cache.
#ifdef MILA_COMPUTE_X86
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
inline void pauseProcessor() noexcept { instructionBarrier(); }

// These stores are ordered like any others, so they need no fence.
inline void streamLines(std::byte* to, const std::byte* from, std::size_t bytes) noexcept {
    for (std::size_t at = 0; at < bytes; at += cacheLineBytes) {
        streamLine(to + at, from + at);
    }
}
#else
inline void pauseProcessor() noexcept {}
inline void streamLines(std::byte* to, const std::byte* from, std::size_t bytes) noexcept {
    std::memcpy(to, from, bytes);
}
#endif

// With `hasWideVectors()`, these convert as many elements as fill whole vectors, and return that number.
#ifdef MILA_COMPUTE_X86
inline constexpr std::size_t floatsInVector = 8;
inline constexpr __mmask16 allFloats = 0xFFFF;

[[MILA_COMPUTE_WIDEST_VECTORS]] inline std::size_t halvesToFloatsBySixteen(const std::byte* from, std::byte* to,
                                                                           std::size_t count) noexcept {
    count -= count % (2 * floatsInVector);
    for (std::size_t at = 0; at < count; at += 2 * floatsInVector) {
        _mm512_storeu_ps(
            to + 4 * at,
            _mm512_maskz_cvtph_ps(allFloats, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + 2 * at))));
    }
    return count;
}

[[MILA_COMPUTE_WIDEST_VECTORS]] inline std::size_t floatsToHalvesBySixteen(const std::byte* from, std::byte* to,
                                                                           std::size_t count) noexcept {
    count -= count % (2 * floatsInVector);
    for (std::size_t at = 0; at < count; at += 2 * floatsInVector) {
        _mm256_storeu_si256(
            reinterpret_cast<__m256i*>(to + 2 * at),
            _mm512_maskz_cvtps_ph(allFloats, _mm512_loadu_ps(from + 4 * at), _MM_FROUND_TO_NEAREST_INT));
    }
    return count;
}

[[MILA_COMPUTE_WIDE_VECTORS]] inline std::size_t halvesToFloats(const std::byte* from, std::byte* to,
                                                                std::size_t count) noexcept {
    count -= count % floatsInVector;
    for (std::size_t at = hasWidestVectors() ? halvesToFloatsBySixteen(from, to, count) : 0; at < count;
         at += floatsInVector) {
        _mm256_storeu_ps(reinterpret_cast<float*>(to + 4 * at),
                         _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + 2 * at))));
    }
    return count;
}

[[MILA_COMPUTE_WIDE_VECTORS]] inline std::size_t floatsToHalves(const std::byte* from, std::byte* to,
                                                                std::size_t count) noexcept {
    count -= count % floatsInVector;
    for (std::size_t at = hasWidestVectors() ? floatsToHalvesBySixteen(from, to, count) : 0; at < count;
         at += floatsInVector) {
        _mm_storeu_si128(
            reinterpret_cast<__m128i*>(to + 2 * at),
            _mm256_cvtps_ph(_mm256_loadu_ps(reinterpret_cast<const float*>(from + 4 * at)), _MM_FROUND_TO_NEAREST_INT));
    }
    return count;
}

/// Each float's upper half, in the lower half of its word, rounded to the nearest with ties to even.
[[MILA_COMPUTE_WIDE_VECTORS]] inline __m256i roundedUpperHalves(__m256 floats) noexcept {
    const __m256i bits = _mm256_castps_si256(floats);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    return _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd), 16);
}

/// GCC's own vector code for this takes 24 operations for each 16 floats, and this takes 16.
[[MILA_COMPUTE_WIDE_VECTORS]] inline std::size_t floatsToBFloats(const std::byte* from, std::byte* to,
                                                                 std::size_t count, std::uint16_t nan) noexcept {
    constexpr int inOrder = 0b11'01'10'00; // Packing interleaves the halves of its two vectors.
    count -= count % (2 * floatsInVector);
    for (std::size_t at = 0; at < count; at += 2 * floatsInVector) {
        const __m256 first = _mm256_loadu_ps(reinterpret_cast<const float*>(from + 4 * at));
        const __m256 second = _mm256_loadu_ps(reinterpret_cast<const float*>(from + 4 * (at + floatsInVector)));
        const __m256i isNan = _mm256_packs_epi32(_mm256_castps_si256(_mm256_cmp_ps(first, first, _CMP_UNORD_Q)),
                                                 _mm256_castps_si256(_mm256_cmp_ps(second, second, _CMP_UNORD_Q)));
        const __m256i codes =
            _mm256_blendv_epi8(_mm256_packus_epi32(roundedUpperHalves(first), roundedUpperHalves(second)),
                               _mm256_set1_epi16(static_cast<short>(nan)), isNan);
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + 2 * at), _mm256_permute4x64_epi64(codes, inOrder));
    }
    return count;
}
#else
inline std::size_t halvesToFloats(const std::byte* /*from*/, std::byte* /*to*/, std::size_t /*count*/) noexcept {
    return 0;
}
inline std::size_t floatsToHalves(const std::byte* /*from*/, std::byte* /*to*/, std::size_t /*count*/) noexcept {
    return 0;
}
inline std::size_t floatsToBFloats(const std::byte* /*from*/, std::byte* /*to*/, std::size_t /*count*/,
                                   std::uint16_t /*nan*/) noexcept {
    return 0;
}
#endif

} // namespace Mila::Dnn::Compute::Detail
