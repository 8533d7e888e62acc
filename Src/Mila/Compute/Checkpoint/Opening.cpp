// Finding a checkpoint's files, and reading their headers.
#include <Mila/Compute/Checkpoint/CheckpointFiles.hpp>
#include <Mila/Compute/Tensor/Printing.hpp>

#include <fmt/ranges.h>

#include <set>

namespace Mila::Dnn::Compute {

using namespace Detail;

namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuseFile(const fs::path& path, std::string_view cause) {
    throw CheckpointError(fmt::format("{}: {}", System::textOf(path), cause));
}

/// Returns `read()`, and adds the file's name to what that refuses.
template <class Read> auto inFile(const fs::path& path, const Read& read) {
    try {
        return read();
    } catch (const std::invalid_argument& error) {
        refuseFile(path, error.what());
    }
}

std::string readText(const System::File& file, std::uint64_t offset, std::size_t bytes) {
    std::string text(bytes, ' ');
    file.read(text.data(), bytes, offset);
    return text;
}

// The usual names come first, in the order in which Hugging Face's own loader tries them.
fs::path mainFileIn(const fs::path& folder) {
    const std::string indexEnd = fmt::format("{}{}", Safetensors::suffix, Safetensors::indexSuffix);
    for (const std::string& name : {std::string(Safetensors::usualName), "model" + indexEnd}) {
        if (isThere(folder / name)) {
            return folder / name;
        }
    }
    std::set<std::string> indexes;
    std::set<std::string> singles;
    for (const fs::path& entry : fs::directory_iterator(folder)) {
        if (const std::string name = System::textOf(entry.filename()); name.starts_with("._")) {
            continue; // macOS leaves one beside each file.
        } else if (Safetensors::endsWith(name, indexEnd)) {
            indexes.insert(name);
        } else if (Safetensors::endsWith(name, Safetensors::suffix)) {
            singles.insert(name);
        }
    }
    const auto& found = !indexes.empty() ? indexes : singles;
    if (found.empty()) {
        refuseFile(folder, "it has no .safetensors file, and no index of any");
    }
    if (indexes.empty() && found.begin()->find("-of-0") != std::string::npos) {
        refuseFile(folder, fmt::format("it has shards such as {:?}, but their index is missing", *found.begin()));
    }
    if (found.size() > 1) {
        refuseFile(folder, fmt::format("it has several checkpoints, so name one of {}", found));
    }
    return folder / System::pathOf(*found.begin());
}

fs::path mainFileOf(const fs::path& path) {
    if (std::error_code error; fs::is_directory(path, error)) {
        return mainFileIn(path);
    }
    const fs::path index = fs::path(path) += Safetensors::indexSuffix;
    return !isThere(path) && isThere(index) ? index : path;
}

/// Returns the file's tensors.
std::vector<StoredTensor> addFile(CheckpointFiles& files, const fs::path& path) {
    const System::File& file = files.open.emplace_back(System::File::toRead(path));
    files.paths.push_back(path);
    auto header = inFile(path, [&, size = file.size()] {
        constexpr std::uint64_t telling = 64; // Enough to tell what else a file is.
        const std::size_t bytes = Safetensors::headerBytesOf(readText(file, 0, std::min(size, telling)), size);
        return Safetensors::parseHeader(readText(file, Safetensors::sizeBytes, bytes), size);
    });
    files.metadata.merge(header.metadata);
    std::ranges::for_each(header.tensors, [&files](StoredTensor& tensor) { tensor.file = files.paths.size() - 1; });
    return std::move(header.tensors);
}

// The index decides which tensors there are, and which of two with one name counts.
void addShards(CheckpointFiles& files) {
    Safetensors::Index index = readIndex(files.path);
    std::set<std::string> shards;
    std::ranges::for_each(index, [&shards](const auto& entry) { shards.insert(entry.second); });
    for (const std::string& shard : shards) {
        const fs::path path = files.path.parent_path() / System::pathOf(shard);
        if (std::error_code error; fs::status(path, error).type() == fs::file_type::not_found) {
            refuseFile(files.path, fmt::format("its shard {:?} is missing", shard));
        }
        for (StoredTensor& tensor : addFile(files, path)) {
            if (const auto entry = index.find(tensor.name); entry != index.end() && entry->second == shard) {
                index.erase(entry);
                files.tensors.push_back(std::move(tensor));
            }
        }
    }
    if (!index.empty()) {
        refuseFile(files.path,
                   fmt::format("its shard {:?} lacks tensor {:?}", index.begin()->second, index.begin()->first));
    }
}

} // namespace

Safetensors::Index Detail::readIndex(const fs::path& path) {
    const auto file = System::File::toRead(path);
    if (file.size() > Checkpoint::mostHeaderBytes) {
        refuseFile(path, fmt::format("the index has {} bytes, past the limit of {}", file.size(),
                                     bytesAsText(Checkpoint::mostHeaderBytes)));
    }
    return inFile(path, [&file] { return Safetensors::parseIndex(readText(file, 0, file.size())); });
}

Checkpoint::Checkpoint(const fs::path& path) {
    auto files = std::make_shared<CheckpointFiles>();
    files->path = mainFileOf(path);
    if (Safetensors::endsWith(System::textOf(files->path), ".json")) {
        addShards(*files);
    } else {
        files->tensors = addFile(*files, files->path);
    }
    std::ranges::sort(files->tensors, {}, &StoredTensor::name);
    files_ = std::move(files);
}

std::span<const StoredTensor> Checkpoint::tensors() const noexcept { return files_->tensors; }
std::span<const fs::path> Checkpoint::files() const noexcept { return files_->paths; }
const Metadata& Checkpoint::metadata() const noexcept { return files_->metadata; }

std::uint64_t Checkpoint::bytes() const noexcept {
    std::uint64_t sum = 0;
    std::ranges::for_each(tensors(), [&sum](const StoredTensor& tensor) { sum += tensor.bytes; });
    return sum;
}

const StoredTensor* Checkpoint::find(std::string_view name) const noexcept {
    const auto found = std::ranges::lower_bound(files_->tensors, name, std::less(), &StoredTensor::name);
    return found != files_->tensors.end() && found->name == name ? &*found : nullptr;
}

const StoredTensor& Checkpoint::at(std::string_view name) const {
    const StoredTensor* found = find(name);
    if (found == nullptr) {
        throw std::out_of_range(fmt::format("{} has no tensor {:?}", System::textOf(files_->path), name));
    }
    return *found;
}

} // namespace Mila::Dnn::Compute
