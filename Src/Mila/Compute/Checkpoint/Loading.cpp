// From a checkpoint's files into memory.
#include <Mila/Compute/Checkpoint/CheckpointFiles.hpp>
#include <Mila/Compute/Checkpoint/StoredRows.hpp>
#include <Mila/Compute/Platform/HugeBuffer.hpp>
#include <Mila/Compute/Platform/ProgressReports.hpp>
#include <Mila/Compute/Tensor/HostRelay.hpp>

#include <ranges>

namespace Mila::Dnn::Compute {

using namespace Detail;

namespace {

struct LoadJob {
    LoadJob(StoredRows rows, ElementType wanted)
        : source(std::move(rows)), type(wanted),
          bytes(bytesOfElements(type, Layout<AnyShape>{source.shape, {}}.size())) {}

    void setTarget(const AnyView& view) {
        const StoredTensor& stored = *source.tensor;
        const bool converts = type == stored.type || (isConvertible(type) && isConvertible(stored.type));
        if (const char* fault = view.shape() != source.shape ? "the shapes differ"
                                : view.type() != type        ? "that is not of the type that was asked for"
                                : !converts                  ? "the types differ, and do not convert"
                                : view.readOnly()            ? "that is read-only"
                                : !view.contiguous()         ? "that is not contiguous"
                                                             : nullptr) {
            throw std::invalid_argument(fmt::format("tensor {:?}, {}{}, cannot be loaded into {}: {}", stored.name,
                                                    toString(stored.type), toString(source.shape), describe(view),
                                                    fault));
        }
        target = {view.memory(), isDryRun(view.memory()) ? 0 : bytes, view.owner()};
    }

    /// The place in the file for so many of the target's bytes, if the rows have no gaps.
    [[nodiscard]] std::uint64_t placeAfter(std::size_t count) const {
        return source.start() + roundUp(count * bitsOf(source.tensor->type), bitsOf(type)) / bitsOf(type);
    }

    StoredRows source;
    ElementType type;
    std::size_t bytes;
    MemoryRun target{};
    std::uint64_t stretchEnd = 0; ///< Where the bytes end that this job and the next ones take without a gap.
};

/// One call's jobs, in the order of the files.
class Loader {
public:
    Loader(const CheckpointFiles& files, std::vector<LoadJob> jobs, const LoadOptions& options)
        : files_(&files), options_(&options), jobs_(std::move(jobs)) {
        constexpr std::size_t leastDirectBytes = 16 * mebibyte; // For less, asking costs more than it could gain.
        std::ranges::sort(jobs_, {}, [](const LoadJob& job) {
            return std::pair(job.source.tensor->file, job.source.tensor->offset);
        });
        std::vector<std::size_t> bytesByFile(files.open.size());
        for (const LoadJob* next = nullptr; LoadJob& job : std::views::reverse(jobs_)) {
            const std::uint64_t end = job.placeAfter(job.bytes);
            const bool joins = next != nullptr && next->source.tensor->file == job.source.tensor->file &&
                               next->source.start() == end && !next->source.hasGaps();
            job.stretchEnd = joins ? next->stretchEnd : end;
            bytesByFile[job.source.tensor->file] += job.bytes;
            total_ += job.bytes;
            next = &job;
        }
        for (std::size_t file = 0; file < files.open.size(); ++file) {
            direct_.push_back(bytesByFile[file] >= leastDirectBytes ? files.open[file].directIfCold() : std::nullopt);
        }
    }

    void intoTheirTargets() const { transfer(jobs_, options_->progress); }

    /// Allocating takes about a third of the time that the link does. So this thread makes targets while the others
    /// fill those that were made before. A batch is all that has been made when the one before it ends.
    void intoNewTargets(const MakeTarget& make) {
        // The link and the disk idle between batches, so each is at least half of all before it.
        constexpr std::size_t leastBatchBytes = 64 * mebibyte;
        const std::size_t bytesAtOneGo = (cold() ? 128 : 16) * mebibyte; // This thread must notice the end of a batch.
        auto unmade = jobs_.begin();
        std::size_t made = 0;
        const auto makeUpTo = [&](std::size_t bytes) {
            for (; unmade != jobs_.end() && made < bytes; made += unmade++->bytes) {
                unmade->setTarget(make(*unmade->source.tensor, unmade->type, unmade->source.shape));
            }
        };
        std::size_t loaded = 0;
        for (auto first = jobs_.begin(); first != jobs_.end();) {
            makeUpTo(loaded + std::max(leastBatchBytes, loaded / 2));
            const Progress report = asPartOf(options_->progress, std::exchange(loaded, made), total_);
            transfer({std::exchange(first, unmade), unmade}, [&](std::size_t done, std::size_t all) {
                makeUpTo(made + bytesAtOneGo);
                report(done, all);
            });
        }
        if (options_->progress) {
            options_->progress(total_, total_);
        }
    }

private:
    [[nodiscard]] bool cold() const {
        return std::ranges::any_of(direct_, [](const auto& file) { return file.has_value(); });
    }

    void transfer(std::span<const LoadJob> jobs, const Progress& progress) const {
        std::vector<MemoryRun> runs;
        std::ranges::transform(jobs, std::back_inserter(runs), &LoadJob::target);
        const auto read = [&](const RunPart& part) {
            const LoadJob& job = jobs[part.run];
            const std::size_t file = job.source.tensor->file;
            // Other processes want the gaps between rows, and a direct read of each row is slow.
            const FileReading reading{
                direct_[file] && !job.source.hasGaps() ? &*direct_[file] : &files_->open[file],
                std::min(job.stretchEnd, job.placeAfter(part.offset + part.bytes.size() + part.following))};
            job.source.read(reading, job.type, part.offset, part.bytes);
        };
        // So many bytes are one request to the disk, wherever in a page they start.
        constexpr std::size_t coldGrain = System::HugeBuffer::capacity - System::leastPageBytes;
        relayThroughHost(runs, false, read, options_->stream, progress, cold() ? coldGrain : cachedFileGrain);
    }

    const CheckpointFiles* files_;
    const LoadOptions* options_;
    std::vector<LoadJob> jobs_;
    std::deque<std::optional<System::File>> direct_;
    std::size_t total_ = 0;
};

/// The jobs for those of the tensors that `select` takes, if it is given.
std::vector<LoadJob> jobsFor(std::span<const StoredTensor> tensors, const decltype(LoadOptions::select)& select,
                             const LoadOptions& options) {
    if (options.convertTo && !isConvertible(*options.convertTo)) {
        throw std::invalid_argument("nothing converts to " + toString(*options.convertTo));
    }
    std::vector<LoadJob> jobs;
    for (const StoredTensor& tensor : tensors) {
        if (!select || select(tensor)) {
            jobs.emplace_back(StoredRows(tensor, options),
                              isConvertible(tensor.type) ? options.convertTo.value_or(tensor.type) : tensor.type);
        }
    }
    return jobs;
}

} // namespace

void Checkpoint::loadWith(const MakeTarget& make, const LoadOptions& options) const {
    Loader(*files_, jobsFor(tensors(), options.select, options), options).intoNewTargets(make);
}

TensorMap Checkpoint::load(const AnyResource& resource, const LoadOptions& options) const {
    TensorMap made;
    loadWith(
        [&](const StoredTensor& stored, ElementType type, const AnyShape& shape) {
            return made.try_emplace(stored.name, type, shape, resource, options.stream).first->second.view();
        },
        options);
    return made;
}

AnyTensor Checkpoint::load(std::string_view name, const AnyResource& resource, const LoadOptions& options) const {
    AnyTensor made;
    Loader(*files_, jobsFor({&at(name), 1}, {}, options), options)
        .intoNewTargets([&](const StoredTensor& /*stored*/, ElementType type, const AnyShape& shape) {
            return (made = AnyTensor(type, shape, resource, options.stream)).view();
        });
    return made;
}

void Checkpoint::loadInto(const ViewMap& targets, const LoadOptions& options) const {
    std::vector<LoadJob> jobs;
    for (const auto& [name, target] : targets) {
        jobs.emplace_back(StoredRows(at(name), options), target.type()).setTarget(target);
    }
    Loader(*files_, std::move(jobs), options).intoTheirTargets();
}

} // namespace Mila::Dnn::Compute
