#include <Mila/Compute/Checkpoint/Safetensors.hpp>
#include <Mila/Compute/Platform/File.hpp>
#include <Mila/Compute/Tensor/Printing.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <cstring>

namespace Mila::Dnn::Compute::Detail::Safetensors {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "The format is little-endian");

constexpr std::string_view metadataKey = "__metadata__";
constexpr std::size_t mostAxes = 64;

template <class... Values> [[noreturn]] void refuse(fmt::format_string<Values...> text, Values&&... values) {
    throw std::invalid_argument(fmt::format(text, std::forward<Values>(values)...));
}

/// For messages: quoted, escaped and not too long.
std::string shown(std::string_view text) { return fmt::format("{:?}", text.substr(0, 200)); }

void refuseLfsPointer(std::string_view start) {
    if (start.substr(0, 32).find("version https://git-lfs") != std::string_view::npos) {
        refuse("it is a Git LFS pointer, not the file itself: run `git lfs pull`");
    }
}

// Each level would take the parser far more time and memory than its one byte suggests.
void refuseDeepNesting(std::string_view text, std::string_view what) {
    constexpr int deepest = 32;
    int depth = 0;
    bool quoted = false;
    for (std::size_t at = 0; at < text.size(); ++at) {
        const char letter = text[at];
        quoted = quoted != (letter == '"');
        at += quoted && letter == '\\' ? 1 : 0;
        depth += quoted ? 0 : letter == '[' || letter == '{' ? 1 : letter == ']' || letter == '}' ? -1 : 0;
        if (depth > deepest) {
            refuse("{} is nested more than {} deep", what, deepest);
        }
    }
}

Json parseObject(std::string_view text, std::string_view what) {
    refuseDeepNesting(text, what);
    try {
        Json parsed = Json::parse(text);
        if (!parsed.is_object()) {
            refuse("{} is not a JSON object", what);
        }
        return parsed;
    } catch (const Json::exception& error) {
        refuse("{} is not valid JSON in UTF-8: {}", what, shown(error.what()));
    }
}

std::vector<std::size_t> sizesAt(const Json& entry, const char* key, const std::string& name) {
    const auto list = entry.find(key);
    if (list == entry.end() || !list->is_array() || list->size() > mostAxes ||
        !std::all_of(list->begin(), list->end(), std::mem_fn(&Json::is_number_unsigned))) {
        refuse("tensor {} needs `{}`, a list of up to {} whole numbers from 0 on", shown(name), key, mostAxes);
    }
    return *list;
}

/// Its offset counts from the end of the header.
StoredTensor parseTensor(const std::string& name, const Json& entry) {
    const auto dtype = entry.find("dtype");
    if (dtype == entry.end() || !dtype->is_string()) {
        refuse("tensor {} has no `dtype`", shown(name));
    }
    const auto type = typeNamed(dtype->get_ref<const std::string&>());
    if (!type) {
        refuse("tensor {} has the unknown type {}", shown(name), shown(dtype->get_ref<const std::string&>()));
    }
    StoredTensor tensor{name, *type, sizesAt(entry, "shape", name)};
    const auto offsets = sizesAt(entry, "data_offsets", name);
    if (offsets.size() != 2 || offsets[0] > offsets[1]) {
        refuse("the `data_offsets` of tensor {} are not a start and an end", shown(name));
    }
    try {
        const Layout<AnyShape> layout{tensor.shape, denseStrides(tensor.shape)};
        layout.check(bytesOfElements(*type, 1));
        tensor.bytes = bytesOfElements(*type, layout.size());
    } catch (const std::length_error&) {
        refuse("tensor {} has a shape that is too large for any file", shown(name));
    }
    if (tensor.bytes != offsets[1] - offsets[0]) {
        refuse("tensor {}, {}{}, takes {} bytes, but its offsets give it {}", shown(name), toString(*type),
               toString(tensor.shape), tensor.bytes, offsets[1] - offsets[0]);
    }
    tensor.offset = offsets[0];
    return tensor;
}

Metadata parseMetadata(const Json& entry) {
    if (!entry.is_null() &&
        (!entry.is_object() || !std::all_of(entry.begin(), entry.end(), std::mem_fn(&Json::is_string)))) {
        refuse("`{}` must give a text for each name", metadataKey);
    }
    return entry.is_null() ? Metadata() : entry.get<Metadata>();
}

void checkTiling(std::span<const StoredTensor> tensors, std::uint64_t dataBytes) {
    std::uint64_t end = 0;
    for (const StoredTensor& tensor : tensors) {
        if (tensor.offset < end) {
            refuse("tensors {} and {} overlap", shown((&tensor)[-1].name), shown(tensor.name));
        }
        if (tensor.offset > end) {
            refuse("{} bytes before tensor {} belong to no tensor", tensor.offset - end, shown(tensor.name));
        }
        if (tensor.bytes > dataBytes - end) {
            refuse("it is too short, and ends within tensor {}: was it downloaded whole?", shown(tensor.name));
        }
        end += tensor.bytes;
    }
    if (end != dataBytes) {
        refuse("its last {} bytes belong to no tensor", dataBytes - end);
    }
}

// Only the text is judged, so that symbolic links may lead anywhere, as those of Hugging Face's cache do.
bool staysInFolder(const std::string& file) {
    if (file.empty() || file.find_first_of(std::string_view("\\:\0", 3)) != std::string::npos) {
        return false;
    }
    const std::filesystem::path path = System::pathOf(file);
    return !path.has_root_path() && std::find(path.begin(), path.end(), "..") == path.end();
}

std::string dump(const Json& json, int indent) {
    try {
        return json.dump(indent);
    } catch (const Json::type_error&) {
        refuse("the names and the metadata of a checkpoint must be UTF-8");
    }
}

} // namespace

bool endsWith(std::string_view text, std::string_view end) {
    const auto lower = [](char letter) { return letter >= 'A' && letter <= 'Z' ? letter + ('a' - 'A') : letter; };
    return text.size() >= end.size() &&
           std::ranges::equal(text.substr(text.size() - end.size()), end, {}, lower, lower);
}

std::optional<ElementType> typeNamed(std::string_view name) {
    std::optional<ElementType> type;
    findElementType([&](auto /*type*/, const ElementInfo& info) {
        return !name.empty() && name.size() == info.safetensorsName.size() && endsWith(name, info.safetensorsName) &&
               (type = info.type, true);
    });
    return type;
}

std::size_t headerBytesOf(std::string_view start, std::uint64_t fileBytes) {
    refuseLfsPointer(start);
    if (start.size() < sizeBytes) {
        refuse("it is too short: it has {} bytes, and no header", fileBytes);
    }
    std::uint64_t bytes = 0;
    std::memcpy(&bytes, start.data(), sizeBytes);
    if (bytes > Checkpoint::mostHeaderBytes) {
        const char* kind = start.starts_with("PK\3\4") ? "a ZIP file, such as torch.save writes"
                           : start.starts_with("GGUF") ? "a GGUF file"
                           : start.starts_with('<')    ? "a web page"
                                                       : nullptr;
        kind != nullptr ? refuse("it is {}, and no safetensors file", kind)
                        : refuse("its header would have {} bytes, past the limit of {}: is it a safetensors file?",
                                 bytes, bytesAsText(Checkpoint::mostHeaderBytes));
    }
    if (bytes > fileBytes - sizeBytes) {
        refuse("it is too short, and ends within its header: was it downloaded whole?");
    }
    return bytes;
}

Header parseHeader(std::string_view json, std::uint64_t fileBytes) {
    Header header;
    const Json entries = parseObject(json, "its header");
    for (const auto& [name, entry] : entries.get_ref<const Json::object_t&>()) {
        if (name == metadataKey) {
            header.metadata = parseMetadata(entry);
        } else {
            header.tensors.push_back(parseTensor(name, entry));
        }
    }
    std::ranges::sort(header.tensors, {},
                      [](const StoredTensor& tensor) { return std::pair(tensor.offset, tensor.bytes); });
    const std::uint64_t start = sizeBytes + json.size();
    checkTiling(header.tensors, fileBytes - start);
    std::ranges::for_each(header.tensors, [start](StoredTensor& tensor) { tensor.offset += start; });
    return header;
}

Index parseIndex(std::string_view json) {
    refuseLfsPointer(json);
    const Json whole = parseObject(json, "the index");
    const auto map = whole.find("weight_map");
    if (map == whole.end() || !map->is_object()) {
        refuse("it has no `weight_map`, so it is no index of shards");
    }
    Index index;
    for (const auto& [name, file] : map->get_ref<const Json::object_t&>()) {
        if (!file.is_string()) {
            refuse("it names no file for tensor {}", shown(name));
        }
        if (const std::string& path = index[name] = file; !staysInFolder(path)) {
            refuse("it names {}, which is not within its folder", shown(path));
        }
    }
    return index;
}

std::string formatHeader(Header& header) {
    std::vector<std::string> entries; // One `Json` for the whole header is slow to build and to free.
    if (!header.metadata.empty()) {
        entries.push_back(fmt::format(R"("{}":{})", metadataKey, dump(header.metadata, -1)));
    }
    for (std::uint64_t at = 0; StoredTensor& tensor : header.tensors) {
        const std::string_view type = infoOf(tensor.type).safetensorsName;
        const std::size_t count = Layout<AnyShape>{tensor.shape, {}}.size();
        if (type.empty() || tensor.name == metadataKey || count * bitsOf(tensor.type) % CHAR_BIT != 0 ||
            tensor.shape.size() > mostAxes) {
            refuse("safetensors cannot hold {}{} as {}", toString(tensor.type), toString(tensor.shape),
                   shown(tensor.name));
        }
        tensor.offset = std::exchange(at, at + tensor.bytes);
        entries.push_back(fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                                      dump(tensor.name, -1), type, fmt::join(tensor.shape, ","), tensor.offset, at));
    }
    std::string text = fmt::format("{:{}}{{{}}}", "", sizeBytes, fmt::join(entries, ","));
    text.resize(roundUp(text.size(), sizeBytes), ' ');
    const std::uint64_t bytes = text.size() - sizeBytes;
    if (bytes > Checkpoint::mostHeaderBytes) {
        refuse("a file's header would pass the limit of {}: use smaller shards",
               bytesAsText(Checkpoint::mostHeaderBytes));
    }
    std::memcpy(text.data(), &bytes, sizeBytes);
    std::ranges::for_each(header.tensors, [&text](StoredTensor& tensor) { tensor.offset += text.size(); });
    return text;
}

std::string formatIndex(const Index& index, std::uint64_t totalBytes) {
    std::string text = dump({{"metadata", {{"total_size", totalBytes}}}, {"weight_map", index}}, 2) + '\n';
    if (text.size() > Checkpoint::mostHeaderBytes) {
        refuse("the index would pass the limit of {}", bytesAsText(Checkpoint::mostHeaderBytes));
    }
    return text;
}

} // namespace Mila::Dnn::Compute::Detail::Safetensors
