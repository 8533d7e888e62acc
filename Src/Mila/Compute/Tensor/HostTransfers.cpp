#include <Mila/Compute/Platform/Parallel.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

#include <fmt/format.h>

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

/// Waking a thread takes as long as copying half a mebibyte. In a run of copies they are awake, and less is worth
/// sharing.
std::size_t threadsToShare(const CopyPlan& plan) {
    using Clock = std::chrono::steady_clock;
    constexpr std::size_t leastShare = 256 << 10;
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

} // namespace

void copyOnHost(const std::byte* from, std::byte* to, const CopyPlan& plan) {
    inParts(plan, 1,
            [=](std::size_t in, std::size_t out, const CopyPlan& part) { copyHere(from + in, to + out, part); });
}

void fillOnHost(std::byte* to, const CopyPlan& plan, std::size_t elementBytes,
                const std::function<void(std::byte*, const CopyPlan&)>& fillPart) {
    inParts(plan, elementBytes,
            [&](std::size_t /*in*/, std::size_t out, const CopyPlan& part) { fillPart(to + out, part); });
}

void loadOnHost(const System::File& file, std::uint64_t offset, std::span<std::byte> to, const Progress& progress) {
    std::atomic<std::size_t> done{0};
    forEachChunk(to.size(), relayBytes, [&](std::size_t at, std::size_t bytes, std::size_t thread) {
        file.read(&to[at], bytes, offset + at);
        if (const std::size_t now = done += bytes; thread == 0 && progress && now < to.size()) {
            progress(now, to.size());
        }
    });
}

System::File openRange(const std::string& path, std::uint64_t offset, std::size_t bytes) {
    auto file = System::File::toRead(path);
    if (const std::uint64_t size = file.size(); offset > size || bytes > size - offset) {
        throw std::out_of_range(fmt::format("{} is too short: it has {} bytes, and {} were asked for from offset {}",
                                            path, size, bytes, offset));
    }
    return file;
}

} // namespace Mila::Dnn::Compute::Detail
