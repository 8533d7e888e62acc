// All that the source needs beyond standard C++. No other file names a compiler's extension.
#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#ifdef _WIN32
#include <intrin.h>
#endif
#ifdef _MSC_VER
#include <isa_availability.h>
extern "C" int __isa_available;
#endif

/// Marks a function that kernels may call too.
#ifdef __CUDACC__
#define MILA_COMPUTE_ANYWHERE __host__ __device__
#else
#define MILA_COMPUTE_ANYWHERE
#endif

// Attributes, for use within [[ ]].
#ifdef __GNUC__
#define MILA_COMPUTE_INLINE gnu::always_inline
#define MILA_COMPUTE_NOINLINE gnu::noinline
#define MILA_COMPUTE_COLD gnu::cold
#define MILA_COMPUTE_WEAK gnu::weak
#define MILA_COMPUTE_ERROR_IF_CALLED(message) gnu::error(message)
#else
#define MILA_COMPUTE_INLINE msvc::forceinline
#define MILA_COMPUTE_NOINLINE msvc::noinline
#define MILA_COMPUTE_COLD msvc::noinline
#define MILA_COMPUTE_ERROR_IF_CALLED(message) // The linker reports the call.
#endif

#define MILA_COMPUTE_RESTRICT __restrict

/// For Clang's -Wthread-safety.
#ifdef __clang__
#define MILA_LOCKING(attribute) __attribute__((attribute))
#else
#define MILA_LOCKING(attribute)
#endif

#ifdef _WIN32
#define MILA_COMPUTE_EXPORT __declspec(dllexport)
#else
#define MILA_COMPUTE_EXPORT [[gnu::visibility("default")]]
#define MILA_COMPUTE_CALLER __builtin_return_address(0)
#endif

// Each starts the definition of a function that runs by itself: when its program or library is loaded, before that
// one's static objects are made, or after they are destroyed.
#ifdef __GNUC__
#define MILA_COMPUTE_AT_LOAD(name) [[gnu::constructor]] void name()
#define MILA_COMPUTE_BEFORE_STATICS(name) [[gnu::constructor(101)]] void name()
#define MILA_COMPUTE_AFTER_STATICS(name) [[gnu::destructor(101)]] void name()
#else
#define MILA_COMPUTE_AT_LOAD(name)            \
    void name();                              \
    const bool name##HasRun = (name(), true); \
    void name()
#define MILA_COMPUTE_BEFORE_STATICS MILA_COMPUTE_AT_LOAD // Only `fork` makes the order matter.
#define MILA_COMPUTE_AFTER_STATICS(name)                                                   \
    void name();                                                                           \
    __pragma(warning(suppress : 4073)) __pragma(init_seg(lib)) const struct name##Runner { \
        ~name##Runner() { name(); }                                                        \
    } name##Object;                                                                        \
    void name()
#endif

/// Adds a note to the ELF file, which holds the distance to a pointer that starts as null.
#define MILA_COMPUTE_NOTED_POINTER(owner, type)                   \
    __asm__(".pushsection .bss.milaComputeNoted,\"aw\",%nobits\n" \
            ".balign 8\n"                                         \
            ".LmilaComputeNoted: .zero 8\n"                       \
            ".popsection\n"                                       \
            ".pushsection .note.milacompute,\"a\",%note\n"        \
            ".balign 4\n"                                         \
            ".long 2f - 1f, 4, " type "\n"                        \
            "1: .asciz \"" owner "\"\n"                           \
            "2: .balign 4\n"                                      \
            ".long .LmilaComputeNoted - .\n"                      \
            ".popsection")

namespace Mila::Dnn::Compute::Detail {

/// `std::bit_cast`, which kernels cannot call.
template <class To, class From> MILA_COMPUTE_ANYWHERE constexpr To bitCast(From value) noexcept {
    return __builtin_bit_cast(To, value);
}

[[MILA_COMPUTE_INLINE]] inline void prefetchToWrite(const void* address) noexcept {
#ifdef __GNUC__
    __builtin_prefetch(address, 1);
#else
    _m_prefetchw(address);
#endif
}

/// Tells the running threads apart.
[[MILA_COMPUTE_INLINE]] inline const void* thisThread() noexcept {
#ifdef _WIN32
    constexpr unsigned ownBlock = 0x30; // Where a thread's information block holds its own address.
    return bitCast<const void*>(__readgsqword(ownBlock));
#else
    return __builtin_thread_pointer();
#endif
}

// A function with the attribute MILA_COMPUTE_WIDE_VECTORS may use AVX2 and F16C, and with MILA_COMPUTE_WIDE_THROUGHOUT
// so may all that it calls. One with MILA_COMPUTE_WIDEST_VECTORS may use AVX-512.
#if defined(__x86_64__) && defined(__GNUC__)
#define MILA_COMPUTE_X86
#define MILA_COMPUTE_WIDE_VECTORS gnu::target("avx2,f16c")
#define MILA_COMPUTE_WIDE_THROUGHOUT MILA_COMPUTE_WIDE_VECTORS, gnu::flatten
#define MILA_COMPUTE_WIDEST_VECTORS gnu::target("avx512f")
inline bool hasWideVectors() noexcept { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c"); }
inline bool hasWidestVectors() noexcept { return __builtin_cpu_supports("avx512f"); }
#elif defined(_M_X64)
#define MILA_COMPUTE_X86
#define MILA_COMPUTE_WIDE_VECTORS
#define MILA_COMPUTE_WIDE_THROUGHOUT msvc::flatten
#define MILA_COMPUTE_WIDEST_VECTORS msvc::noinline
inline bool hasWideVectors() noexcept { return __isa_available >= __ISA_AVAILABLE_AVX2; }
inline bool hasWidestVectors() noexcept { return __isa_available >= __ISA_AVAILABLE_AVX512; }
#else
#define MILA_COMPUTE_WIDE_THROUGHOUT
inline bool hasWideVectors() noexcept { return false; }
#endif

// ThreadSanitizer learns nothing of the order of locks from a `try_lock`.
#ifdef __has_feature
inline constexpr bool checksLockOrder = __has_feature(thread_sanitizer) != 0;
#else
inline constexpr bool checksLockOrder = false;
#endif

#ifdef __aarch64__
inline void instructionBarrier() noexcept { __asm__ volatile("isb" ::: "memory"); }

/// Moves 64 bytes, with a hint that they need not stay in the cache.
inline void streamLine(std::byte* to, const std::byte* from) noexcept {
    __asm__ volatile("ldp q0, q1, [%1]; ldp q2, q3, [%1, #32]; stnp q0, q1, [%0]; stnp q2, q3, [%0, #32]"
                     :
                     : "r"(to), "r"(from)
                     : "v0", "v1", "v2", "v3", "memory");
}
#endif

} // namespace Mila::Dnn::Compute::Detail
