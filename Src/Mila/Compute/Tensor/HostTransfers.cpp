#include <Mila/Compute/Platform/Parallel.hpp>
#include <Mila/Compute/Platform/System.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

#include <chrono>
#include <cstring>

namespace Mila::Dnn::Compute::Detail {
namespace {

/// A run whose size is known at compile time is a plain move.
template <std::size_t Run> void copyRuns(const std::byte* from, std::byte* to, const CopyPlan& plan) {
    CopyPlan::forEachOffset(plan.axes, [=, bytes = plan.runBytes](std::size_t source, std::size_t target) {
        std::memcpy(to + target, from + source, Run != 0 ? Run : bytes);
    });
}

void copyHere(const std::byte* from, std::byte* to, const CopyPlan& plan) {
    switch (plan.runBytes) {
    case 1:
        return copyRuns<1>(from, to, plan);
    case 2:
        return copyRuns<2>(from, to, plan);
    case 4:
        return copyRuns<4>(from, to, plan);
    case 8:
        return copyRuns<8>(from, to, plan);
    default:
        return copyRuns<0>(from, to, plan);
    }
}

template <std::size_t Size> void fillRuns(std::byte* to, std::span<const std::byte> element, const CopyPlan& plan) {
    using Word = std::conditional_t<Size <= 2, std::conditional_t<Size == 1, std::uint8_t, std::uint16_t>,
                                    std::conditional_t<Size == 4, std::uint32_t, std::uint64_t>>;
    Word value = 0;
    std::memcpy(&value, element.data(), Size);
    CopyPlan::forEachOffset(plan.axes, [to, value, count = plan.runBytes / Size](std::size_t /*in*/, std::size_t at) {
        const Word word = value; // Locals, which no store can reach.
        std::byte* const run = to + at;
        for (std::size_t index = 0, end = count; index < end; ++index) {
            std::memcpy(run + index * Size, &word, Size);
        }
    });
}

void fillRunsByDoubling(std::byte* to, std::span<const std::byte> element, const CopyPlan& plan) {
    constexpr std::size_t cachedBytes = 16 << 10;
    CopyPlan::forEachOffset(plan.axes, [&](std::size_t /*in*/, std::size_t at) {
        std::memcpy(to + at, element.data(), element.size());
        for (std::size_t done = element.size(), step = done; done < plan.runBytes; done += step) {
            step = std::min(step < cachedBytes ? done : step, plan.runBytes - done);
            std::memcpy(to + at + done, to + at, step);
        }
    });
}

/// Waking a thread takes as long as copying half a mebibyte. In a run of copies they are awake, and less is worth
/// sharing.
std::size_t threadsToShare(const CopyPlan& plan) {
    using Clock = std::chrono::steady_clock;
    constexpr std::size_t leastShare = 128 << 10;
    constexpr std::size_t shortestRun = 16; // A shorter one takes as long.
    const std::size_t effort = plan.bytes() / plan.runBytes * std::max(plan.runBytes, shortestRun);
    if (effort < 2 * leastShare) {
        return 1;
    }
    thread_local Clock::time_point last;
    const auto now = Clock::now();
    return threadsFor(effort,
                      now - std::exchange(last, now) < std::chrono::microseconds(250) ? leastShare : mebibyte / 2);
}

/// Calls `action(from, to, part)`, with offsets, on as many threads as pay. No part splits an element.
template <class Action> void inParts(const CopyPlan& plan, std::size_t elementBytes, const Action& action) {
    constexpr std::size_t partsPerThread = 4; // So that the others make up for one that is late.
    const std::size_t threads = threadsToShare(plan);
    if (threads == 1) {
        return action(0, 0, plan);
    }
    const std::size_t unit = 64 * elementBytes; // Parts share no cache line.
    const CopyParts parts(plan, (plan.bytes() / threads / partsPerThread / unit + 1) * unit);
    forEachOnThreads(parts.size(), threads, [&](std::size_t index, std::size_t /*thread*/) {
        const CopyParts::Part part = parts[index];
        action(part.from, part.to, part.plan);
    });
}

Conversion partOf(const Conversion& whole, std::size_t first, std::size_t count) noexcept {
    return {whole.from + bytesOfElements(whole.fromType, first), whole.fromType,
            whole.to + bytesOfElements(whole.toType, first), whole.toType, count};
}

/// A plain store first reads the line that it overwrites, which is up to two fifths of the traffic with memory.
void convertPastCache(const Conversion& conversion) noexcept {
    constexpr std::size_t batch = 4096;
    alignas(64) std::array<std::byte, batch * sizeof(float)> results; // NOLINT(cppcoreguidelines-pro-type-member-init)
    for (std::size_t at = 0; at < conversion.count; at += batch) {
        Conversion part = partOf(conversion, at, std::min(batch, conversion.count - at));
        std::byte* const target = std::exchange(part.to, results.data());
        convertHere(part);
        System::copyPastCache(target, results.data(), bytesOfElements(part.toType, part.count));
    }
}

} // namespace

void copyOnHost(const std::byte* from, std::byte* to, const CopyPlan& plan) {
    inParts(plan, 1,
            [=](std::size_t in, std::size_t out, const CopyPlan& part) { copyHere(from + in, to + out, part); });
}

void fillOnHost(std::byte* to, std::span<const std::byte> element, const CopyPlan& plan) {
    const auto fillPart = element.size() == 1   ? fillRuns<1>
                          : element.size() == 2 ? fillRuns<2>
                          : element.size() == 4 ? fillRuns<4>
                          : element.size() == 8 ? fillRuns<8>
                                                : fillRunsByDoubling;
    inParts(plan, element.size(),
            [&](std::size_t /*in*/, std::size_t out, const CopyPlan& part) { fillPart(to + out, element, part); });
}

// The work is counted in bytes of float, which each element passes through.
void convertOnHost(const Conversion& conversion) {
    constexpr std::size_t mostCachedElements = 32 << 20; // More do not fit in a large processor's cache.
    const auto convert = conversion.count > mostCachedElements ? convertPastCache : convertHere;
    inParts({conversion.count * sizeof(float), {}}, sizeof(float),
            [&](std::size_t at, std::size_t /*out*/, const CopyPlan& part) {
                convert(partOf(conversion, at / sizeof(float), part.runBytes / sizeof(float)));
            });
}

} // namespace Mila::Dnn::Compute::Detail
