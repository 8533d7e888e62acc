#include <Mila/Compute/Platform/File.hpp>
#include <Mila/Compute/Tensor/Printing.hpp>
#include <Tool/Listing.hpp>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace Mila::Tool {

using namespace Dnn::Compute;

namespace {

/// What the device's pool would hold with all the tensors loaded, by a dry run.
std::size_t bytesOnGpu(const Checkpoint& checkpoint) {
    const DryRunMemoryResource dryRun;
    std::vector<AnyTensor> tensors;
    for (const StoredTensor& tensor : checkpoint.tensors()) {
        tensors.emplace_back(tensor.type, tensor.shape, dryRun);
    }
    return dryRun.statistics().peakHeldBytes;
}

} // namespace

std::string checkpointAsText(const Checkpoint& checkpoint) {
    std::string text;
    for (const StoredTensor& tensor : checkpoint.tensors()) {
        const std::string escaped = fmt::format("{:?}", tensor.name); // A name must not control the terminal.
        text += fmt::format("{:<7} {:<22} {:>11}  {}\n", Detail::infoOf(tensor.type).safetensorsName,
                            toString(tensor.shape), Detail::bytesAsText(tensor.bytes),
                            escaped.substr(1, escaped.size() - 2));
    }
    const auto counted = [](std::size_t count, const char* noun) {
        return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
    };
    return text + fmt::format("{} in {}: {}. On a GPU the pool holds {} for them, beside CUDA's context.\n",
                              counted(checkpoint.tensors().size(), "tensor"),
                              counted(checkpoint.files().size(), "file"), Detail::bytesAsText(checkpoint.bytes()),
                              Detail::bytesAsText(bytesOnGpu(checkpoint)));
}

std::string checkpointAsJson(const Checkpoint& checkpoint) {
    auto tensors = nlohmann::ordered_json::array();
    for (const StoredTensor& tensor : checkpoint.tensors()) {
        tensors.push_back({{"name", tensor.name},
                           {"dtype", Detail::infoOf(tensor.type).safetensorsName},
                           {"shape", static_cast<const std::vector<std::size_t>&>(tensor.shape)},
                           {"bytes", tensor.bytes},
                           {"file", Detail::System::textOf(checkpoint.files()[tensor.file].filename())}});
    }
    const nlohmann::ordered_json whole{{"tensors", std::move(tensors)},
                                       {"metadata", checkpoint.metadata()},
                                       {"bytes", checkpoint.bytes()},
                                       {"gpu_bytes", bytesOnGpu(checkpoint)}};
    return whole.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

} // namespace Mila::Tool
