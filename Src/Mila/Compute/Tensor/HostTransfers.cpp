#include <Mila/Compute/Platform/Parallel.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

#include <fmt/format.h>

#include <cstring>

namespace Mila::Dnn::Compute::Detail {
namespace {

/// A run whose size is known at compile time is a plain move.
template <std::size_t Run> void copyRuns(const std::byte* from, std::byte* to, const CopyPlan& plan) {
    CopyPlan::forEachOffset(plan.axes, [=, bytes = plan.runBytes](std::size_t source, std::size_t target) {
        std::memcpy(to + target, from + source, Run != 0 ? Run : bytes);
    });
}

} // namespace

void copyOnHost(const std::byte* from, std::byte* to, const CopyPlan& plan) {
    if (plan.axes.empty() && threadsFor(plan.runBytes) > 1) {
        forEachChunk(plan.runBytes, relayBytes, [=](std::size_t at, std::size_t bytes, std::size_t /*thread*/) {
            std::memcpy(to + at, from + at, bytes);
        });
        return;
    }
    switch (plan.runBytes) {
    case 2:
        return copyRuns<2>(from, to, plan);
    case 4:
        return copyRuns<4>(from, to, plan);
    default:
        return copyRuns<0>(from, to, plan);
    }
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
