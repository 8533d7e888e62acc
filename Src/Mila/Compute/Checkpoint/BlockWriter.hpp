#pragma once

#include <Mila/Compute/Platform/File.hpp>
#include <Mila/Compute/Platform/HugeBuffer.hpp>

#include <map>
#include <mutex>
#include <span>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// Writes files whose bytes arrive in any order and on several threads, each byte once.
///
/// Writes through the system's cache take turns at each file's lock, and direct ones do not. So bytes are gathered in
/// blocks, and the thread that completes a block writes it directly. A block goes wholly one way or the other.
class BlockWriter {
public:
    static constexpr std::size_t blockBytes = System::HugeBuffer::capacity;
    static constexpr std::size_t mostBuffers = 32;

    /// The part of a file that is to be written.
    struct Extent {
        const System::File* file;
        std::uint64_t start;
        std::uint64_t end;
    };

    explicit BlockWriter(std::vector<Extent> extents);

    void write(std::size_t extent, std::uint64_t offset, std::span<const std::byte> bytes);

    /// Whether every block that was begun has had all its bytes.
    [[nodiscard]] bool allWritten() const noexcept { return begun_.empty(); }

private:
    using Place = std::pair<std::size_t, std::uint64_t>; ///< An extent, and where a block starts.

    struct Block {
        std::byte* buffer; ///< Null for a block that goes through the cache.
        std::size_t missing = blockBytes;
    };

    void writeInBlock(Place place, std::size_t lead, std::span<const std::byte> bytes);
    std::byte* bufferFor(Place place);
    bool completes(Place place, std::size_t bytes);

    std::vector<Extent> extents_;
    std::vector<bool> gathers_; ///< For each extent, whether it can be written directly.
    std::mutex mutex_; ///< Guards the rest.
    std::map<Place, Block> begun_;
    std::vector<System::HugeBuffer> buffers_;
    std::vector<std::byte*> spare_;
};

} // namespace Mila::Dnn::Compute::Detail
