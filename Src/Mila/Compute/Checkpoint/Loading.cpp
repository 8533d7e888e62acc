// From a checkpoint's files into memory.
#include <Mila/Compute/Checkpoint/CheckpointFiles.hpp>
#include <Mila/Compute/Tensor/HostRelay.hpp>
#include <Mila/Compute/Tensor/Printing.hpp>

#include <fmt/format.h>

#include <cstring>

namespace Mila::Dnn::Compute {

using namespace Detail;

namespace {

/// A file, and up to where this thread will go on reading it.
struct Reading {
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
    void read(const Reading& file, ElementType type, std::size_t at, std::span<std::byte> into) const {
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

    void read(const Reading& file, std::size_t at, std::span<std::byte> into) const {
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

struct LoadJob {
    /// The place in the file for so many of the target's bytes, if the rows have no gaps.
    [[nodiscard]] std::uint64_t placeAfter(std::size_t bytes) const {
        return source.start() +
               roundUp(bytes * bitsOf(source.tensor->type), bitsOf(target.type())) / bitsOf(target.type());
    }

    StoredRows source;
    AnyView target;
};

void checkJob(const LoadJob& job) {
    const StoredTensor& stored = *job.source.tensor;
    const AnyView& view = job.target;
    const bool typeWillDo = view.type() == stored.type || (isConvertible(view.type()) && isConvertible(stored.type));
    if (const char* fault = view.shape() != job.source.shape ? "the shapes differ"
                            : !typeWillDo                    ? "the types differ, and do not convert"
                            : view.readOnly()                ? "that is read-only"
                            : !view.contiguous()             ? "that is not contiguous"
                                                             : nullptr) {
        throw std::invalid_argument(fmt::format("tensor {:?}, {}{}, cannot be loaded into {}: {}", stored.name,
                                                toString(stored.type), toString(job.source.shape), describe(view),
                                                fault));
    }
}

/// For each of the sorted jobs, where the bytes end that it and the next ones take without a gap.
std::vector<std::uint64_t> stretchEnds(std::span<const LoadJob> jobs) {
    std::vector<std::uint64_t> ends(jobs.size());
    for (std::size_t job = jobs.size(); job-- > 0;) {
        ends[job] = jobs[job].placeAfter(jobs[job].target.bytes());
        if (job + 1 < jobs.size()) {
            const StoredRows& next = jobs[job + 1].source;
            const bool joins = next.tensor->file == jobs[job].source.tensor->file && next.start() == ends[job];
            ends[job] = joins && !next.hasGaps() ? ends[job + 1] : ends[job];
        }
    }
    return ends;
}

void runJobs(const CheckpointFiles& files, std::vector<LoadJob> jobs, const LoadOptions& options) {
    constexpr std::size_t leastDirectBytes = 16 * mebibyte; // For less, asking costs more than it could gain.
    std::ranges::for_each(jobs, checkJob);
    std::ranges::sort(jobs, {},
                      [](const LoadJob& job) { return std::pair(job.source.tensor->file, job.source.tensor->offset); });
    std::vector<MemoryRun> runs;
    std::vector<std::size_t> bytesByFile(files.open.size());
    for (const auto& [source, target] : jobs) {
        runs.push_back({target.memory(), isDryRun(target.memory()) ? 0 : target.bytes(), target.owner()});
        bytesByFile[source.tensor->file] += target.bytes();
    }
    std::deque<std::optional<System::File>> direct;
    for (std::size_t file = 0; file < files.open.size(); ++file) {
        direct.push_back(bytesByFile[file] >= leastDirectBytes ? files.open[file].directIfCold() : std::nullopt);
    }
    const auto ends = stretchEnds(jobs);
    const auto read = [&](const RunPart& part) {
        const LoadJob& job = jobs[part.run];
        const std::size_t file = job.source.tensor->file;
        // Other processes want the gaps between rows, and a direct read of each row is slow.
        const Reading reading{
            direct[file] && !job.source.hasGaps() ? &*direct[file] : &files.open[file],
            std::min(ends[part.run], job.placeAfter(part.offset + part.bytes.size() + part.following))};
        job.source.read(reading, job.target.type(), part.offset, part.bytes);
    };
    relayThroughHost(runs, false, read, options.stream, options.progress);
}

TensorMap loadNew(const CheckpointFiles& files, const std::vector<StoredRows>& sources, const AnyResource& resource,
                  const LoadOptions& options) {
    if (options.convertTo && !isConvertible(*options.convertTo)) {
        throw std::invalid_argument("nothing converts to " + toString(*options.convertTo));
    }
    TensorMap tensors;
    std::vector<LoadJob> jobs;
    for (const StoredRows& source : sources) {
        const ElementType stored = source.tensor->type;
        const ElementType type = isConvertible(stored) ? options.convertTo.value_or(stored) : stored;
        AnyTensor& made =
            tensors.try_emplace(tensors.end(), source.tensor->name, type, source.shape, resource, options.stream)
                ->second;
        jobs.push_back({source, made});
    }
    runJobs(files, std::move(jobs), options);
    return tensors;
}

} // namespace

TensorMap Checkpoint::load(const AnyResource& resource, const LoadOptions& options) const {
    std::vector<StoredRows> sources;
    for (const StoredTensor& tensor : tensors()) {
        if (!options.select || options.select(tensor)) {
            sources.emplace_back(tensor, options);
        }
    }
    return loadNew(*files_, sources, resource, options);
}

AnyTensor Checkpoint::load(std::string_view name, const AnyResource& resource, const LoadOptions& options) const {
    return std::move(loadNew(*files_, {{at(name), options}}, resource, options).begin()->second);
}

void Checkpoint::loadInto(const ViewMap& targets, const LoadOptions& options) const {
    std::vector<LoadJob> jobs;
    for (const auto& [name, target] : targets) {
        jobs.push_back({{at(name), options}, target});
    }
    runJobs(*files_, std::move(jobs), options);
}

} // namespace Mila::Dnn::Compute
