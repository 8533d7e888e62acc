#include <Mila/Compute/Checkpoint/BlockWriter.hpp>

#include <algorithm>
#include <cassert>
#include <cstring>

namespace Mila::Dnn::Compute::Detail {

BlockWriter::BlockWriter(std::vector<Extent> extents) : extents_(std::move(extents)) {
    spare_.reserve(mostBuffers);
    for (const auto& [file, start, end] : extents_) {
        gathers_.push_back(end - start >= blockBytes && file->canWriteDirect());
    }
}

void BlockWriter::write(std::size_t extent, std::uint64_t offset, std::span<const std::byte> bytes) {
    const auto [file, start, end] = extents_[extent];
    assert(offset >= start && offset + bytes.size() <= end);
    for (std::size_t count = 0; !bytes.empty(); offset += count, bytes = bytes.subspan(count)) {
        const std::size_t lead = offset % blockBytes;
        count = std::min(bytes.size(), blockBytes - lead);
        if (const std::uint64_t block = offset - lead; block >= start && block + blockBytes <= end) {
            writeInBlock({extent, block}, lead, bytes.first(count));
        } else {
            file->write(bytes.data(), count, offset);
        }
    }
}

void BlockWriter::writeInBlock(Place place, std::size_t lead, std::span<const std::byte> bytes) {
    const System::File& file = *extents_[place.first].file;
    std::byte* const buffer = bufferFor(place);
    if (buffer != nullptr) {
        std::memcpy(buffer + lead, bytes.data(), bytes.size());
    } else {
        file.write(bytes.data(), bytes.size(), place.second + lead);
    }
    if (completes(place, bytes.size()) && buffer != nullptr) {
        file.writeDirect(buffer, blockBytes, place.second);
        const std::scoped_lock lock(mutex_);
        spare_.push_back(buffer);
    }
}

std::byte* BlockWriter::bufferFor(Place place) {
    const std::scoped_lock lock(mutex_);
    if (const auto known = begun_.find(place); known != begun_.end()) {
        return known->second.buffer;
    }
    const bool gathers = gathers_[place.first];
    try {
        if (gathers && spare_.empty() && buffers_.size() != mostBuffers) {
            spare_.push_back(buffers_.emplace_back().data());
        }
    } catch (const std::bad_alloc&) { // NOLINT(bugprone-empty-catch): the block can do without one.
    }
    std::byte* const buffer = gathers && !spare_.empty() ? spare_.back() : nullptr;
    begun_.emplace(place, Block{buffer});
    if (buffer != nullptr) {
        spare_.pop_back();
    }
    return buffer;
}

bool BlockWriter::completes(Place place, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    return (begun_.at(place).missing -= bytes) == 0 && begun_.erase(place) != 0;
}

} // namespace Mila::Dnn::Compute::Detail
