#pragma once

#include <Mila/Compute/Tensor/Copy.hpp>
#include <Mila/Compute/Tensor/HostRelay.hpp>

#include <filesystem>

namespace Mila::Dnn::Compute {
namespace Detail {

void loadRange(const std::filesystem::path& path, std::uint64_t offset, const MemoryRun& to, const StreamRef& stream,
               const Progress& progress);

} // namespace Detail

/// Reads a contiguous tensor's bytes from a file, starting at `offset`. It follows the earlier work on
/// `stream`, or all earlier work, and has ended on return. It takes at most 64 MiB of host memory.
///
/// Throws `std::system_error` for a file that cannot be read, and `std::out_of_range`, before it
/// writes anything, for one that is too short.
template <IsTensor To>
void load(const std::filesystem::path& path, std::uint64_t offset, To&& to, const StreamRef& stream = {},
          const Progress& progress = {}) {
    const auto& target = to.view();
    Detail::checkWritable(target);
    if (!target.contiguous()) {
        throw std::invalid_argument("a file can be loaded only into contiguous elements");
    }
    Detail::loadRange(path, offset, {Detail::memoryOf(target), target.bytes(), target.owner()}, stream, progress);
}

} // namespace Mila::Dnn::Compute
