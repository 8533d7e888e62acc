#pragma once

#include <Mila/Compute/Checkpoint/Safetensors.hpp>
#include <Mila/Compute/Platform/File.hpp>

#include <deque>

namespace Mila::Dnn::Compute::Detail {

/// What an open checkpoint consists of.
struct CheckpointFiles {
    std::filesystem::path path; ///< The single file, or the index.
    std::vector<std::filesystem::path> paths;
    std::deque<System::File> open; ///< One for each of `paths`.
    std::vector<StoredTensor> tensors; ///< By name.
    Metadata metadata;
};

/// A symbolic link that leads nowhere counts, so that opening it says what is wrong. Throws if it cannot tell.
inline bool isThere(const std::filesystem::path& path) {
    return std::filesystem::exists(std::filesystem::symlink_status(path));
}

/// Throws as `Checkpoint`'s constructor does.
Safetensors::Index readIndex(const std::filesystem::path& path);

} // namespace Mila::Dnn::Compute::Detail
