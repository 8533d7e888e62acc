// A snapshot as text and as JSON. Nothing here needs CUDA.
#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>

namespace Mila::Dnn::Compute {
namespace {

using Json = nlohmann::ordered_json;

constexpr int formatVersion = 1;

template <class T> constexpr bool isOptional = false;
template <class T> constexpr bool isOptional<std::optional<T>> = true;

template <class T> Json write(const T& value) {
    if constexpr (isOptional<T>) {
        return value ? Json(*value) : Json();
    } else {
        return value;
    }
}

/// The clocks are plain integers, in which 0 stands for no answer.
bool isClock(std::string_view key) { return key == "clockRate" || key == "memoryClockRate"; }

Json deviceAsJson(const CudaDeviceProps& props) {
    Json device;
    CudaDeviceProps::forEachField(props, [&](const char* key, const auto& value) {
        device[key] = isClock(key) && write(value) == 0 ? Json() : write(value);
    });
    device["uuid"] = props.getUuid();
    device["pciAddress"] = props.getPciAddress();
    device["computeCapabilityLabel"] = props.getComputeCapabilityLabel();
    device["peakMemoryBandwidth"] = write(props.peakMemoryBandwidth());
    for (const auto& [name, attribute] : cudaDeviceAttributes) {
        device["attributes"][std::string(name)] = write(props.attribute(attribute));
    }
    return device;
}

std::string dump(const Json& json, int indent) { return json.dump(indent, ' ', false, Json::error_handler_t::replace); }

/// A value of the document, with the way to it for messages.
struct Node {
    const Json& json;
    std::string path;

    void expect(bool holds, std::string_view what) const {
        if (!holds) {
            throw std::invalid_argument(fmt::format("damaged device snapshot: \"{}\" must be {}", path, what));
        }
    }

    Node member(const std::string& key) const {
        static const Json missing(Json::value_t::discarded);
        expect(json.is_object(), "an object");
        return {json.contains(key) ? json[key] : missing, path.empty() ? key : path + "." + key};
    }

    Node element(std::size_t index) const { return {json[index], fmt::format("{}[{}]", path, index)}; }
    [[nodiscard]] bool empty() const { return json.is_null() || json.is_discarded(); }
};

template <class T> void read(const Node& node, T& value) {
    node.expect(isOptional<T> || !node.json.is_discarded(), "present");
    if constexpr (isOptional<T>) {
        if (!node.empty()) {
            read(node, value.emplace());
        }
    } else if constexpr (std::is_integral_v<T>) {
        const Json& json = node.json;
        node.expect(
            json.is_number_unsigned() ? std::in_range<T>(json.get<std::uint64_t>())
                                      : json.is_number_integer() && std::in_range<T>(json.get<std::int64_t>()),
            fmt::format("a whole number from {} to {}", std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
        value = json.get<T>();
    } else if constexpr (std::is_same_v<T, std::string>) {
        node.expect(node.json.is_string(), "a string");
        value = node.json.get<std::string>();
    } else if constexpr (std::is_same_v<T, CudaUuid>) {
        std::string text;
        read(node, text);
        std::erase(text, '-');
        const std::string_view what = "a UUID as nvidia-smi prints it";
        node.expect(text.size() == 3 + 2 * value.size(), what);
        for (const char* at = text.data() + 3; std::uint8_t& byte : value) {
            node.expect(std::from_chars(at, at + 2, byte, 16).ptr == at + 2, what);
            at += 2;
        }
    } else {
        node.expect(node.json.is_array() && node.json.size() == std::size(value),
                    fmt::format("a list of {} numbers", std::size(value)));
        for (std::size_t i = 0; i < std::size(value); ++i) {
            read(node.element(i), value[i]);
        }
    }
}

CudaDeviceProps readDevice(const Node& device) {
    CudaDeviceProps props;
    CudaDeviceProps::forEachField(props, [&](const char* key, auto& value) {
        if (const Node node = device.member(key); !(isClock(key) && node.json.is_null())) {
            read(node, value);
        }
    });
    const Node attributes = device.member("attributes");
    for (const auto& [name, attribute] : cudaDeviceAttributes) {
        std::optional<int> value;
        read(attributes.member(std::string(name)), value);
        if (static_cast<int>(attribute) > 0) {
            props.setAttribute(attribute, value);
        }
    }
    return props;
}

} // namespace

std::string CudaDeviceProps::getComputeCapabilityLabel() const { return fmt::format("sm_{}{}", major, minor); }

std::string CudaDeviceProps::getUuid() const {
    const auto part = [this](std::size_t from, std::size_t to) {
        return fmt::format("{:02x}", fmt::join(uuid.begin() + from, uuid.begin() + to, ""));
    };
    const bool slice = name.find(" MIG ") != std::string::npos;
    return fmt::format("{}-{}-{}-{}-{}-{}", slice ? "MIG" : "GPU", part(0, 4), part(4, 6), part(6, 8), part(8, 10),
                       part(10, 16));
}

std::string CudaDeviceProps::getPciAddress() const {
    return fmt::format("{:08X}:{:02X}:{:02X}.0", pciDomainID, pciBusID, pciDeviceID);
}

std::string CudaDeviceProps::summary() const {
    const auto gibibytes = [](std::size_t bytes) { return static_cast<double>(bytes) / (1 << 30); };
    std::string features;
    for (const auto& [has, feature] : {std::pair{supportsFp16(), " FP16"},
                                       {supportsBf16(), " BF16"},
                                       {supportsTf32(), " TF32"},
                                       {supportsFp8(), " FP8"},
                                       {supportsFp4(), " FP4"},
                                       {supportsClusters(), " clusters"},
                                       {supportsVirtualMemory(), " virtual-memory"},
                                       {supportsManagedMigration(), " managed-migration"}}) {
        features += has ? feature : "";
    }
    const auto bandwidth = peakMemoryBandwidth();
    return fmt::format("Device {}: {} ({})\n"
                       "  memory    {:.1f} GiB{}{}, {} KiB L2\n"
                       "  compute   {} multiprocessors{}, up to {} KiB of shared memory a block\n"
                       "  supports {}\n"
                       "  identity  {} at {}",
                       ordinal, name, getComputeCapabilityLabel(), gibibytes(totalGlobalMem),
                       freeMemory ? fmt::format(" ({:.1f} free)", gibibytes(*freeMemory)) : "",
                       bandwidth ? fmt::format(" at {} GB/s", *bandwidth / 1'000'000'000) : "", l2CacheSize / 1024,
                       multiProcessorCount, clockRate > 0 ? fmt::format(" at {} MHz", clockRate / 1000) : "",
                       largestSharedMemoryPerBlock() / 1024, features, getUuid(), getPciAddress());
}

std::string CudaDeviceProps::details() const {
    Json device = deviceAsJson(*this);
    const Json attributes = device["attributes"];
    device.erase("attributes");
    std::string text;
    for (const auto& [title, values] :
         {std::pair<const char*, const Json&>{"Fields", device}, {"Attributes", attributes}}) {
        text += fmt::format("{}\n", title);
        for (const auto& item : values.items()) {
            text += fmt::format("  {:<44} {}\n", item.key(),
                                item.value().is_null() ? "unavailable" : dump(item.value(), -1));
        }
    }
    return text;
}

std::string toJson(std::span<const CudaDeviceProps> devices) {
    Json document{{"format_version", formatVersion}, {"devices", Json::array()}};
    std::ranges::transform(devices, std::back_inserter(document["devices"]), deviceAsJson);
    return dump(document, 2);
}

std::vector<CudaDeviceProps> devicesFromJson(std::string_view json) {
    Json document;
    try {
        document = Json::parse(json, [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
            constexpr int deepest = 32; // Copying a value recurses.
            return depth <= deepest ? true
                                    : throw std::invalid_argument("not a device snapshot: it is nested too deeply");
        });
    } catch (const Json::exception& error) {
        throw std::invalid_argument(fmt::format("not a device snapshot, which is JSON: {}", error.what()));
    }
    if (!document.is_object()) {
        throw std::invalid_argument(
            "not a device snapshot: it must be a JSON object with \"format_version\" and \"devices\"");
    }
    const Node root{document, ""};
    int version = 0;
    read(root.member("format_version"), version);
    root.member("format_version").expect(version >= 1, "1 or more");
    if (version > formatVersion) {
        throw std::invalid_argument(fmt::format(
            "this snapshot has format_version {}, and this MilaCompute reads up to {}: it needs a newer release",
            version, formatVersion));
    }
    const Node list = root.member("devices");
    list.expect(list.json.is_array(), "a list");
    std::vector<CudaDeviceProps> devices;
    devices.reserve(list.json.size());
    for (std::size_t i = 0; i < list.json.size(); ++i) {
        devices.push_back(readDevice(list.element(i)));
    }
    return devices;
}

} // namespace Mila::Dnn::Compute
