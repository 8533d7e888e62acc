#pragma once

#include <Mila/Compute/Checkpoint/Checkpoint.hpp>
#include <Mila/Compute/Platform/File.hpp>
#include <Mila/Compute/Tensor/Printing.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

#include <fmt/format.h>

#include <cstring>

namespace Mila::Dnn::Compute::Detail {

/// A file, and up to where this thread will go on reading it.
struct FileReading {
    void read(void* into, std::size_t bytes, std::uint64_t offset) const { file->read(into, bytes, offset, wantedEnd); }

    const System::File* file;
    std::uint64_t wantedEnd;
};

/// A tensor, or a slice of one, as it lies in its file: rows of equal size at equal distances.
class StoredRows {
public:
    StoredRows(const StoredTensor& stored, const LoadOptions& options)
        : tensor(&stored), shape(stored.shape), offset_(stored.offset), rowBytes_(stored.bytes), step_(stored.bytes) {
        if (const auto slice = options.slice ? options.slice(stored) : std::nullopt) {
            try {
                narrow(*slice);
            } catch (const std::out_of_range& error) {
                throw std::out_of_range(fmt::format("tensor {:?}, {}: {} (axis {}, {} from {} on)", stored.name,
                                                    toString(stored.shape), error.what(), slice->axis, slice->count,
                                                    slice->first));
            }
        }
    }

    /// Gives the bytes from `at` on that the rows would have as elements of `type`, side by side.
    void read(const FileReading& file, ElementType type, std::size_t at, std::span<std::byte> into) const {
        if (type == tensor->type) {
            return read(file, at, into);
        }
        const std::size_t from = bytesOfElements(tensor->type, 1);
        const std::size_t to = bytesOfElements(type, 1);
        // A thread's part may begin or end within an element.
        for (std::size_t count = 0; !into.empty(); at += count, into = into.subspan(count)) {
            const std::size_t elements = std::min(batchBytes / sizeof(float), (at % to + into.size() + to - 1) / to);
            read(file, at / to * from, std::span(buffers().stored).first(elements * from));
            count = std::min(into.size(), elements * to - at % to);
            const bool whole = count == elements * to;
            convertHere({buffers().stored.data(), tensor->type, whole ? into.data() : buffers().converted.data(), type,
                         elements});
            if (!whole) {
                std::memcpy(into.data(), buffers().converted.data() + at % to, count);
            }
        }
    }

    /// Where rows without gaps start in the file.
    [[nodiscard]] std::uint64_t start() const noexcept { return offset_; }

    [[nodiscard]] bool hasGaps() const noexcept { return rowBytes_ != step_ && step_ < tensor->bytes; }

    const StoredTensor* tensor;
    AnyShape shape;

private:
    static constexpr std::size_t batchBytes = 256 << 10; // It stays in the processor's cache.
    static constexpr std::size_t leastSkippedBytes = 16 << 10; // Reading a smaller gap is quicker than another call.

    struct Buffers {
        std::array<std::byte, batchBytes> rows;
        std::array<std::byte, batchBytes> stored;
        std::array<std::byte, batchBytes> converted;
    };

    static Buffers& buffers() {
        thread_local const auto own = std::make_unique<Buffers>();
        return *own;
    }

    void narrow(const Slice& slice) {
        Layout<AnyShape> layout{shape, denseStrides(shape)};
        const std::size_t whole = layout.size();
        offset_ += layout.narrow(slice.axis, slice.first, slice.count, bitsOf(tensor->type));
        const std::size_t row = slice.count * layout.strides[slice.axis];
        const std::size_t step = shape[slice.axis] * layout.strides[slice.axis];
        if (bitsOf(tensor->type) < CHAR_BIT && row != step && step != whole && (row | step) % 2 != 0) {
            throw std::out_of_range("a slice of packed elements must not split a byte");
        }
        if (shape = layout.shape; row != step) {
            rowBytes_ = bytesOfElements(tensor->type, row);
            step_ = bytesOfElements(tensor->type, step);
        }
    }

    void read(const FileReading& file, std::size_t at, std::span<std::byte> into) const {
        const auto placeOf = [this](std::size_t byte) { return offset_ + byte / rowBytes_ * step_ + byte % rowBytes_; };
        const std::size_t rowsInBatch = step_ - rowBytes_ < leastSkippedBytes ? batchBytes / step_ : 0;
        for (std::size_t count = 0; !into.empty(); at += count, into = into.subspan(count)) {
            count = std::min(into.size(), rowBytes_ - at % rowBytes_);
            const std::size_t rows = count == rowBytes_ ? std::min(rowsInBatch, into.size() / rowBytes_) : 0;
            if (rows <= 1) {
                file.read(into.data(), count, placeOf(at));
                continue;
            }
            file.read(buffers().rows.data(), (rows - 1) * step_ + rowBytes_, placeOf(at));
            for (std::size_t row = 0; row < rows; ++row) {
                std::memcpy(&into[row * rowBytes_], &buffers().rows[row * step_], rowBytes_);
            }
            count = rows * rowBytes_;
        }
    }

    std::uint64_t offset_;
    std::size_t rowBytes_;
    std::size_t step_;
};

} // namespace Mila::Dnn::Compute::Detail
