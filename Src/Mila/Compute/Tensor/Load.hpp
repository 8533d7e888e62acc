#pragma once

#include <Mila/Compute/Tensor/Copy.hpp>

#include <filesystem>

namespace Mila::Dnn::Compute {

/// Reads a contiguous tensor's bytes from a file, starting at `offset`. It follows the earlier work on
/// `stream`, or all earlier work, and has ended on return. It takes at most 64 MiB of host memory.
///
/// Throws `std::system_error` for a file that cannot be read, and `std::out_of_range`, before it
/// writes anything, for one that is too short.
template <IsTensor To>
void load(const std::filesystem::path& path, std::uint64_t offset, To&& to, const StreamRef& stream = {},
          const Progress& progress = {}) {
    const auto& target = to.view();
    using R = typename std::remove_cvref_t<decltype(target)>::Resource;
    Detail::checkWritable(target);
    if (!target.contiguous()) {
        throw std::invalid_argument("a file can be loaded only into contiguous elements");
    }
    const std::size_t bytes = target.bytes();
    const auto file = Detail::openRange(path.string(), offset, bytes);
    std::byte* const out = Detail::startOf(target);
    if (bytes != 0) {
        Detail::prepareUse(target, stream);
        if constexpr (Detail::onCuda<R>) {
            Detail::loadWithCuda(file, offset, {out, Detail::placeOf<R>()}, bytes, stream, progress);
        } else if constexpr (IsHostMemoryResource<R>) {
            Detail::awaitIfPinned({std::span(out, bytes)}, stream);
            Detail::loadOnHost(file, offset, {out, bytes}, progress);
        } else {
            const auto relay = Detail::hostTemporary(std::min(bytes, Detail::relayBytes));
            for (std::size_t at = 0; at < bytes; at += Detail::relayBytes) {
                const std::size_t count = std::min(Detail::relayBytes, bytes - at);
                file.read(relay.get(), count, offset + at);
                Detail::transfer<Detail::Pageable, R>(relay.get(), out + at, {count, {}}, stream);
                if (progress && at + count < bytes) {
                    progress(at + count, bytes);
                }
            }
        }
    }
    if (progress) {
        progress(bytes, bytes);
    }
}

} // namespace Mila::Dnn::Compute
