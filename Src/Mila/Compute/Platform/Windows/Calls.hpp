// What the files of this folder share.
#pragma once

#include <Mila/Compute/Platform/Socket.hpp>

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <algorithm>
#include <bit>
#include <system_error>

namespace Mila::Dnn::Compute::Detail::System {

inline HANDLE handleOf(std::intptr_t number) noexcept { return std::bit_cast<HANDLE>(number); }
inline HANDLE handleOf(const Descriptor& descriptor) noexcept { return handleOf(descriptor.get()); }

/// Calls fail with either of two values.
inline std::intptr_t numberOf(HANDLE handle) noexcept {
    return handle != nullptr ? std::bit_cast<std::intptr_t>(handle) : -1;
}

[[noreturn]] inline void failWith(DWORD error, const std::string& text) {
    throw std::system_error(static_cast<int>(error), std::system_category(), text);
}

[[noreturn]] inline void failTo(const char* action) {
    const DWORD error = GetLastError();
    failWith(error, std::string("cannot ") + action);
}

inline Descriptor opened(HANDLE handle, const char* action) {
    if (numberOf(handle) == -1) {
        failTo(action);
    }
    return Descriptor(numberOf(handle));
}

/// As many of so many bytes as one call takes.
inline DWORD oneCallOf(std::size_t bytes) noexcept { return static_cast<DWORD>(std::min<std::size_t>(bytes, 1 << 30)); }

inline OVERLAPPED atOffset(std::uint64_t offset) noexcept {
    OVERLAPPED place{};
    place.Offset = static_cast<DWORD>(offset);
    place.OffsetHigh = static_cast<DWORD>(offset >> 32);
    return place;
}

/// Starts `call(OVERLAPPED*)` and waits for it. It gives the bytes moved, or nothing and the thread's last error.
/// Handles are opened for such calls, since on any other the system lets only one thread work at a time.
template <class Call> std::optional<DWORD> completed(HANDLE handle, std::uint64_t offset, const Call& call) noexcept {
    OVERLAPPED state = atOffset(offset);
    state.hEvent = CreateEventW(nullptr, TRUE, FALSE, nullptr);
    if (state.hEvent == nullptr) {
        return std::nullopt;
    }
    DWORD bytes = 0;
    const bool done =
        (call(&state) || GetLastError() == ERROR_IO_PENDING) && GetOverlappedResult(handle, &state, &bytes, TRUE);
    const DWORD error = GetLastError();
    CloseHandle(state.hEvent);
    SetLastError(error);
    return done ? std::optional(bytes) : std::nullopt;
}

inline constexpr std::uint64_t fileEnd = ~std::uint64_t{0};

inline bool writeAll(HANDLE file, std::span<const std::byte> bytes, std::uint64_t offset = fileEnd) noexcept {
    while (!bytes.empty()) {
        const auto count = completed(file, offset, [&](OVERLAPPED* state) {
            return WriteFile(file, bytes.data(), oneCallOf(bytes.size()), nullptr, state);
        });
        if (!count) {
            return false;
        }
        bytes = bytes.subspan(*count);
        offset += offset != fileEnd ? *count : 0;
    }
    return true;
}

} // namespace Mila::Dnn::Compute::Detail::System
