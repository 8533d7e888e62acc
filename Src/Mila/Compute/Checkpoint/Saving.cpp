// From memory into a checkpoint's files.
//
// All files are written under hidden names first. New shards never take the names of old ones. So one step, the
// renaming or the removal of the file that a reader opens first, changes the old checkpoint for the new.
#include <Mila/Compute/Checkpoint/BlockWriter.hpp>
#include <Mila/Compute/Checkpoint/CheckpointFiles.hpp>
#include <Mila/Compute/Platform/Parallel.hpp>
#include <Mila/Compute/Platform/ProgressReports.hpp>
#include <Mila/Compute/Tensor/Copy.hpp>
#include <Mila/Compute/Tensor/HostRelay.hpp>

#include <fmt/format.h>

#include <random>
#include <set>

namespace Mila::Dnn::Compute {

using namespace Detail;

namespace {

namespace fs = std::filesystem;

std::string randomTag() { return fmt::format("{:08x}", std::random_device()()); }

void removeIfThere(const fs::path& path) noexcept {
    std::error_code ignored;
    fs::remove(path, ignored);
}

/// Whether a file is there with some bytes, and no save is writing it.
bool isLeftOver(const fs::path& path) {
    try {
        return fs::file_size(path) != 0 && !System::File::isBeingWritten(path);
    } catch (const std::system_error&) {
        return false;
    }
}

/// Empty for a file that is not there, or is no index.
Safetensors::Index indexOrNothing(const fs::path& path) {
    try {
        return readIndex(path);
    } catch (const std::runtime_error&) {
        return {};
    }
}

/// A file that is removed with this object, unless it is kept.
class DraftFile {
public:
    explicit DraftFile(const fs::path& folder) : path_(newPathIn(folder)), file_(System::File::create(path_)) {}
    DraftFile(const DraftFile&) = delete;
    DraftFile& operator=(const DraftFile&) = delete;
    ~DraftFile() { removeIfThere(path_); }

    static fs::path newPathIn(const fs::path& folder) {
        return folder / fmt::format("{}{}{}", start, randomTag(), end);
    }

    /// Those of saves that were killed. An empty one may be about to be locked.
    static std::vector<fs::path> abandonedIn(const fs::path& folder) {
        std::vector<fs::path> found;
        for (const fs::path& entry : fs::exists(folder) ? fs::directory_iterator(folder) : fs::directory_iterator()) {
            if (const std::string name = System::textOf(entry.filename());
                name.starts_with(start) && name.ends_with(end) && isLeftOver(entry)) {
                found.push_back(entry);
            }
        }
        return found;
    }

    [[nodiscard]] const System::File& file() const noexcept { return file_; }

    void rename(fs::path path, bool replace) {
        System::File::rename(path_, path, replace);
        path_ = std::move(path);
    }

    void keep() noexcept { path_.clear(); }

private:
    static constexpr std::string_view start = ".mila-";
    static constexpr std::string_view end = ".partial";

    fs::path path_;
    System::File file_;
};

/// Where a checkpoint lies, and what is there now.
struct SaveSite {
    explicit SaveSite(const fs::path& path)
        : single(Safetensors::endsWith(System::textOf(path), Safetensors::suffix)
                     ? fs::absolute(path)
                     : fs::absolute(path) / Safetensors::usualName),
          index(fs::path(single) += Safetensors::indexSuffix), folder(single.parent_path()) {}

    /// Those that the index names now, and that a save here could have written.
    [[nodiscard]] std::set<std::string> indexedShards() const {
        std::set<std::string> shards;
        for (const auto& [name, file] : indexOrNothing(index)) {
            if (isShardName(file)) {
                shards.insert(file);
            }
        }
        return shards;
    }

    [[nodiscard]] bool isShardName(const std::string& file) const {
        return file.find('/') == std::string::npos && file.starts_with(System::textOf(single.stem()) + '-') &&
               Safetensors::endsWith(file, Safetensors::suffix);
    }

    /// A list of the old and the new shards, in the form of an index. A save that is killed as it changes one set for
    /// the other leaves it behind, and the next removes those that no index names.
    [[nodiscard]] std::string journalOf(const std::set<std::string>& shards) const {
        Safetensors::Index journal;
        std::ranges::for_each(shards, [&](const std::string& shard) { journal[journalKey(shard)] = shard; });
        return Safetensors::formatIndex(journal, 0);
    }

    void removeAbandoned() const {
        for (const fs::path& draft : DraftFile::abandonedIn(folder)) {
            const auto named = indexedShards();
            for (const auto& [key, shard] :
                 !named.empty() || !fs::exists(index) ? indexOrNothing(draft) : Safetensors::Index()) {
                if (key == journalKey(shard) && isShardName(shard) && !named.contains(shard) &&
                    isLeftOver(folder / System::pathOf(shard))) {
                    removeIfThere(folder / System::pathOf(shard));
                }
            }
            removeIfThere(draft);
        }
    }

    [[nodiscard]] std::string journalKey(const std::string& shard) const {
        return System::textOf(single.filename()) + '/' + shard;
    }

    /// Hugging Face's names, with a tag if any of those is taken.
    [[nodiscard]] std::vector<std::string> newShards(std::size_t count) const {
        std::vector<std::string> names(count);
        for (std::string tag;; tag = '-' + randomTag()) {
            for (std::size_t shard = 0; shard < count; ++shard) {
                names[shard] = fmt::format("{}{}-{:05}-of-{:05}{}", System::textOf(single.stem()), tag, shard + 1,
                                           count, Safetensors::suffix);
            }
            const auto taken = [this](const std::string& name) { return isThere(folder / System::pathOf(name)); };
            if (std::ranges::none_of(names, taken)) {
                return names;
            }
        }
    }

    fs::path single;
    fs::path index;
    fs::path folder;
};

/// In each, wider elements come first, so that all are aligned.
std::vector<Safetensors::Header> planShards(const ViewMap& tensors, const SaveOptions& options) {
    if (options.shardBytes == 0) {
        throw std::invalid_argument("a shard must be allowed some bytes");
    }
    std::vector<Safetensors::Header> shards{{{}, options.metadata}};
    for (std::uint64_t bytes = 0; const auto& [name, view] : tensors) {
        if (isDryRun(view.memory())) {
            throw std::invalid_argument(fmt::format("tensor {:?} is of a dry run, and has no bytes to save", name));
        }
        if (bytes != 0 && view.bytes() != 0 && bytes + view.bytes() > options.shardBytes) {
            shards.push_back({{}, options.metadata});
            bytes = 0;
        }
        bytes += view.bytes();
        shards.back().tensors.push_back({name, view.type(), view.shape(), view.bytes(), shards.size() - 1});
    }
    for (auto& shard : shards) {
        std::ranges::stable_sort(shard.tensors, std::greater(),
                                 [](const StoredTensor& tensor) { return bitsOf(tensor.type); });
    }
    return shards;
}

/// Takes each shard's space on the disk, and gives the part of it that its tensors will fill.
std::vector<BlockWriter::Extent> setAside(std::span<const Safetensors::Header> shards,
                                          const std::deque<DraftFile>& drafts) {
    std::vector<BlockWriter::Extent> extents;
    for (const auto& [tensors, metadata] : shards) {
        const System::File& file = drafts[extents.size()].file();
        if (tensors.empty()) {
            extents.push_back({&file, 0, 0});
        } else {
            extents.push_back({&file, tensors.front().offset, tensors.back().offset + tensors.back().bytes});
            file.setAside(extents.back().end);
        }
    }
    return extents;
}

/// Contiguous tensors go together. Each of the others is first gathered on the host.
void writeTensors(const ViewMap& views, std::span<const Safetensors::Header> shards,
                  const std::deque<DraftFile>& drafts, std::uint64_t total, const SaveOptions& options) {
    BlockWriter writer(setAside(shards, drafts));
    std::vector<const StoredTensor*> places;
    std::vector<MemoryRun> runs;
    std::size_t before = 0;
    const auto writeRuns = [&] {
        const auto write = [&](const RunPart& part) {
            const StoredTensor& place = *places[part.run];
            writer.write(place.file, place.offset + part.offset, part.bytes);
        };
        relayThroughHost(runs, true, write, options.stream, asPartOf(options.progress, before, total));
        std::ranges::for_each(runs, [&before](const MemoryRun& run) { before += run.bytes; });
        places.clear();
        runs.clear();
    };
    for (const auto& shard : shards) {
        for (const StoredTensor& stored : shard.tensors) {
            const AnyView& view = views.at(stored.name);
            places.push_back(&stored);
            if (view.contiguous()) {
                runs.push_back({view.memory(), view.bytes(), view.owner()});
            } else {
                AnyTensor dense(view.type(), view.shape(), MemoryKind::cpu);
                copy(view, dense, options.stream);
                runs.push_back({dense.view().memory(), view.bytes()});
                writeRuns();
            }
        }
    }
    writeRuns();
    if (!writer.allWritten()) {
        throw std::logic_error("a save has left a part of its files unwritten");
    }
}

} // namespace

void saveCheckpoint(const fs::path& path, const ViewMap& tensors, const SaveOptions& options) {
    const SaveSite site(path);
    auto shards = planShards(tensors, options);
    const bool sharded = shards.size() > 1;
    site.removeAbandoned();
    const auto names = site.newShards(sharded ? shards.size() : 0);
    std::vector<std::string> heads; // What each file starts with, and last the index.
    Safetensors::Index index;
    std::uint64_t total = 0;
    for (auto& shard : shards) {
        heads.push_back(Safetensors::formatHeader(shard));
        for (const StoredTensor& tensor : shard.tensors) {
            total += tensor.bytes;
            if (sharded) {
                index.emplace(tensor.name, names[tensor.file]);
            }
        }
    }
    if (sharded) {
        heads.push_back(Safetensors::formatIndex(index, total));
    }

    fs::create_directories(site.folder);
    std::deque<DraftFile> drafts;
    for (const std::string& head : heads) {
        const DraftFile& draft = drafts.emplace_back(site.folder);
        draft.file().protectAs(fs::exists(site.single) ? site.single : site.index);
        draft.file().write(head.data(), head.size(), 0);
    }
    writeTensors(tensors, shards, drafts, total, options);
    forEachOnThreads(drafts.size(), threadsFor(total),
                     [&drafts](std::size_t file, std::size_t /*thread*/) { drafts[file].file().flush(); });
    if (options.progress) {
        options.progress(total, total); // The last chance to call it off.
    }

    std::set<std::string> involved = site.indexedShards();
    involved.insert(names.begin(), names.end());
    const DraftFile journal(site.folder);
    const std::string entries = site.journalOf(involved);
    journal.file().write(entries.data(), entries.size(), 0);
    for (std::size_t shard = 0; shard < names.size(); ++shard) {
        drafts[shard].rename(site.folder / System::pathOf(names[shard]), false);
    }
    System::File::flushFolder(site.folder);
    drafts.back().rename(sharded ? site.index : site.single, true);
    std::ranges::for_each(drafts, &DraftFile::keep);
    System::File::flushFolder(site.folder);
    System::File::remove(sharded ? site.single : site.index, DraftFile::newPathIn(site.folder));
    std::ranges::for_each(names, [&involved](const std::string& name) { involved.erase(name); });
    std::ranges::for_each(involved,
                          [&site](const std::string& old) { removeIfThere(site.folder / System::pathOf(old)); });
    System::File::flushFolder(site.folder);
}

} // namespace Mila::Dnn::Compute
