// For libFuzzer: any text is read, or refused with `std::invalid_argument`. What is read must replay and report.
#include <Mila/Compute/Checkpoint/Safetensors.hpp>
#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Tool/Report.hpp>
#include <Tool/Summary.hpp>

namespace {

using namespace Mila::Tool;

void require(bool holds) {
    if (!holds) {
        std::abort();
    }
}

template <class Parse, class Check> void ifRead(Parse parse, Check check) {
    std::optional<decltype(parse())> read;
    try {
        read = parse();
    } catch (const std::invalid_argument&) {
        return;
    }
    check(*read);
}

} // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer sets the name.
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
    const std::string_view text(data, size);
    ifRead([text] { return parseTrace(text); },
           [](const Trace& trace) {
               require(trace.events.size() == 2 * trace.blocks());
               const ReplayOptions options{.passes = 2, .limit = {}};
               const ReplayResult result = replay(trace, options);
               require(result.statistics.invalidFrees == 0);
               require(!replayAsText(trace, result).empty() && replayAsJson(trace, result).starts_with('{'));
               require(reportPage("<script>", trace, options, result).find("<script") == std::string::npos);
           });
    ifRead([text] { return devicesFromJson(text); },
           [](const auto& devices) { require(toJson(devicesFromJson(toJson(devices))) == toJson(devices)); });
    namespace Safetensors = Detail::Safetensors;
    ifRead(
        [text] {
            const std::size_t bytes = Safetensors::headerBytesOf(text, text.size());
            return Safetensors::parseHeader(text.substr(Safetensors::sizeBytes, bytes), text.size());
        },
        [size](const Safetensors::Header& header) {
            for (const StoredTensor& tensor : header.tensors) {
                require(tensor.offset <= size && tensor.bytes <= size - tensor.offset);
            }
        });
    ifRead([text] { return Safetensors::parseIndex(text); },
           [](const Safetensors::Index& index) {
               for (const auto& [name, file] : index) {
                   require(
                       (std::filesystem::path("/folder") / file).lexically_normal().native().starts_with("/folder/"));
               }
           });
    return 0;
}
