// The text of the safetensors format: a file's header, and the index of several files.
//
// A file is the size of its header in eight bytes, the header in JSON, and the tensors' bytes with no gap.
#pragma once

#include <Mila/Compute/Checkpoint/Checkpoint.hpp>

namespace Mila::Dnn::Compute::Detail::Safetensors {

inline constexpr std::string_view suffix = ".safetensors";
inline constexpr std::string_view indexSuffix = ".index.json"; ///< After the name that a single file would have.
inline constexpr std::string_view usualName = "model.safetensors";
inline constexpr std::size_t sizeBytes = sizeof(std::uint64_t);

struct Header {
    std::vector<StoredTensor> tensors; ///< In the order of their bytes.
    Metadata metadata;
};

/// Which file has each tensor, by its path from the index's folder.
using Index = std::map<std::string, std::string, std::less<>>;

// The next three throw `std::invalid_argument`, with the cause alone.

/// The size of the header of a file that starts so, and has that size.
std::size_t headerBytesOf(std::string_view start, std::uint64_t fileBytes);
Header parseHeader(std::string_view json, std::uint64_t fileBytes);
Index parseIndex(std::string_view json);

/// All that comes before the tensors' bytes. It sets their offsets.
std::string formatHeader(Header& header);
std::string formatIndex(const Index& index, std::uint64_t totalBytes);

/// Empty for any other name. Letter case does not matter, here and in `endsWith`.
std::optional<ElementType> typeNamed(std::string_view name);
bool endsWith(std::string_view text, std::string_view end);

} // namespace Mila::Dnn::Compute::Detail::Safetensors
