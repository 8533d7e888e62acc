#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Platform/File.hpp>
#include <Mila/Compute/Pool/Recording.hpp>
#include <Tool/Demo.hpp>
#include <Tool/Input.hpp>
#include <Tool/Listing.hpp>
#include <Tool/Report.hpp>
#include <Tool/Summary.hpp>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

using namespace Mila::Tool;

namespace {

enum Exit : std::uint8_t { yes, no, badInput };

struct Arguments {
    std::filesystem::path file;
    std::string memory;
    std::filesystem::path report;
    std::optional<unsigned> passes;
    ReplayOptions replay{.dryRun = false, .limit = {}};
    bool namesDevice = false;
    bool json = false;
    bool all = false;
};

Exit runReplay(Arguments& arguments) {
    const Trace trace = readTrace(arguments.file, arguments.memory);
    if (std::error_code absent; std::filesystem::equivalent(arguments.file, arguments.report, absent)) {
        throw std::invalid_argument("the report would overwrite the trace");
    }
    arguments.replay.dryRun = arguments.replay.dryRun || (!arguments.namesDevice && !cudaIsAvailable());
    arguments.replay.passes = arguments.passes.value_or(trace.busy() ? 1 : arguments.replay.passes);
    const ReplayResult result = replay(trace, arguments.replay);
    if (!arguments.report.empty()) {
        const std::string page =
            reportPage(Detail::System::textOf(arguments.file.filename()), trace, arguments.replay, result);
        Detail::System::File::toWrite(arguments.report).append(page);
    }
    fmt::print("{}", arguments.json ? replayAsJson(trace, result) : replayAsText(trace, result));
    return result.refusal ? no : yes;
}

Exit runDevices(const Arguments& arguments) {
    constexpr std::size_t largestSnapshot = 16 << 20;
    std::vector<CudaDeviceProps> devices;
    try {
        devices = arguments.file.empty() ? allDevices() : devicesFromJson(readFile(arguments.file, largestSnapshot));
    } catch (const CudaError& error) {
        fmt::print(arguments.json ? stderr : stdout, "No GPU: {}\n", error.what());
    }
    if (arguments.json) {
        fmt::print("{}\n", toJson(devices));
        return yes;
    }
    for (const CudaDeviceProps& props : devices) {
        fmt::print("{}\n{}", props.summary(), arguments.all ? props.details() : "");
    }
    return yes;
}

Exit run(int argc, char** argv) {
    stopRecording(); // The environment may still name the very trace that is to be read.
    Arguments arguments;
    const auto into = [](std::filesystem::path& path) {
        return [&path](const std::string& text) { path = Detail::System::pathOf(text); };
    };
    CLI::App app("MilaCompute's devices and memory pool, from the command line.", "mila-compute");
    app.set_version_flag("--version", MILA_COMPUTE_VERSION);
    app.require_subcommand(1);
    app.allow_windows_style_options(false); // A path may start with a slash.

    auto* replay = app.add_subcommand("replay", "Run a trace's allocations through the pool");
    replay->add_option_function<std::string>("trace", into(arguments.file), "A trace, or an RMM log")->required();
    auto* dryRun = replay->add_flag("--dry-run", arguments.replay.dryRun,
                                    "Use addresses alone; the default where there is no GPU");
    const auto* device = replay->add_option("--device", arguments.replay.device, "The GPU to use")->excludes(dryRun);
    replay->add_option("--passes", arguments.passes, "How often to run it: 3 times, or once if its streams were busy")
        ->check(CLI::Range(1, 100000));
    replay->add_option("--limit", arguments.replay.limit, "Ask whether it fits in this much: bytes, or as 24GiB")
        ->transform(CLI::AsSizeValue(true).description(""))
        ->type_name("BYTES");
    replay->add_option("--memory", arguments.memory,
                       "Of a trace with several memories, the one whose name contains this");
    replay
        ->add_option_function<std::string>("--report", into(arguments.report),
                                           "Write an HTML page on where the memory goes")
        ->type_name("FILE");
    replay->add_flag("--json", arguments.json, "Print JSON");

    auto* devices = app.add_subcommand("devices", "Describe the GPUs");
    devices->add_option_function<std::string>("--from", into(arguments.file), "Read a snapshot that --json wrote")
        ->type_name("FILE");
    devices->add_flag("--all", arguments.all, "Print every field and attribute");
    devices->add_flag("--json", arguments.json, "Print a snapshot");

    auto* listing = app.add_subcommand("checkpoint", "List a checkpoint's tensors, and say what they need on a GPU");
    listing
        ->add_option_function<std::string>("path", into(arguments.file),
                                           "A safetensors file, an index of shards, or a model's folder")
        ->required();
    listing->add_flag("--json", arguments.json, "Print JSON");

    auto* tour =
        app.add_subcommand("demo", "List devices and traits, train and serve small models, and replay a trace");
    tour->add_option_function<std::string>("trace", into(arguments.file), "The trace to replay")->required();

    try {
#ifdef _WIN32
        argv = app.ensure_utf8(argv);
#endif
        app.parse(argc, argv);
        arguments.namesDevice = device->count() != 0;
        if (*listing) {
            const Checkpoint checkpoint(arguments.file);
            fmt::print("{}", arguments.json ? checkpointAsJson(checkpoint) : checkpointAsText(checkpoint));
            return yes;
        }
        if (*tour) {
            return demo(readTrace(arguments.file)) ? yes : no;
        }
        return *replay ? runReplay(arguments) : runDevices(arguments);
    } catch (const CLI::ParseError& error) {
        return app.exit(error) == 0 ? yes : badInput;
    } catch (const std::invalid_argument& error) {
        throw std::invalid_argument(fmt::format("{}: {}", Detail::System::textOf(arguments.file), error.what()));
    }
}

} // namespace

int main(int argc, char** argv) {
    try {
        const Exit status = run(argc, argv);
        if (std::fflush(stdout) != 0) {
            throw std::system_error(errno, std::generic_category(), "cannot write the output");
        }
        return status;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "mila-compute: %s\n", error.what());
        return badInput;
    }
}
