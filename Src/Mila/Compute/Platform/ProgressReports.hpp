// Ways of passing progress on.
#pragma once

#include <Mila/Compute/Platform/Progress.hpp>

#include <chrono>

namespace Mila::Dnn::Compute::Detail {

/// For one part of a call, which starts after `before` of its `total` bytes. The call itself reports its end.
inline Progress asPartOf(const Progress& whole, std::size_t before, std::size_t total) {
    return [&whole, before, total](std::size_t done, std::size_t /*all*/) {
        if (whole && before + done < total) {
            whole(before + done, total);
        }
    };
}

/// For a callback that may take milliseconds, as one in Python does. It is told only now and then, and of the end.
inline Progress nowAndThen(Progress progress) {
    static constexpr auto now = std::chrono::steady_clock::now;
    return [progress = std::move(progress), due = now()](std::size_t done, std::size_t total) mutable {
        if (done == total || now() >= due) {
            progress(done, total);
            due = now() + std::chrono::milliseconds(50);
        }
    };
}

} // namespace Mila::Dnn::Compute::Detail
