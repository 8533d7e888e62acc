// usage: bench-checkpoints load ROW PATH THREADS | save ROW PATH THREADS OUTPUT
// bench-checkpoints-module is the same program, through the module.
#include <Benchmarks/Measure.hpp>
#include <Benchmarks/Workers.hpp>

#include <filesystem>
#include <map>

#include <Benchmarks/Interface.hpp>
#ifndef THROUGH_MODULE
#include <Benchmarks/Link.hpp>
#endif

using namespace Mila::Dnn::Compute;

namespace {

/// Threads that each have a stream and a share of a checkpoint's tensors. pytorch_checkpoints.py checks the bytes of
/// the same calls.
class Sharers {
public:
    Sharers(std::string path, std::size_t threads)
        : path_(std::move(path)), streams_(threads), shares_(threads), workers_(threads) {}

    /// In GB/s, with the allocations. Each thread opens the checkpoint.
    double load() {
        return rateOf([this](std::size_t thread) {
            const Checkpoint checkpoint(path_);
            const auto own = [&](const StoredTensor& tensor) {
                return static_cast<std::size_t>(&tensor - checkpoint.tensors().data()) % shares_.size() == thread;
            };
            shares_[thread] = checkpoint.load(CudaDeviceMemoryResource(0), {.select = own, .stream = streams_[thread]});
        });
    }

    /// Each thread saves its share in a folder of its own.
    double save(const std::filesystem::path& output) {
        return rateOf([&](std::size_t thread) {
            saveCheckpoint(output / std::to_string(thread), shares_[thread],
                           {.shardBytes = 4 * gibi, .stream = streams_[thread]});
        });
    }

private:
    template <class Job> double rateOf(const Job& job) {
        const double seconds = secondsOf([&] { workers_.runOnAll(job); });
        return static_cast<double>(Checkpoint(path_).bytes()) / 1e9 / seconds;
    }

    std::string path_;
    std::vector<Stream> streams_;
    std::vector<TensorMap> shares_;
    Workers workers_;
};

} // namespace

int main(int argc, char** argv) {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    const std::string& row = arguments.at(1);
    Sharers sharers(arguments.at(2), std::stoul(arguments.at(3)));
    const double loading = sharers.load();
    if (arguments[0] == "save") {
        report("saving a checkpoint, GB/s", row, column, sharers.save(arguments.at(4)));
        return 0;
    }
    report("loading a checkpoint, GB/s", row, column, loading);
#ifndef THROUGH_MODULE
    report("loading a checkpoint, GB/s", row, "the link", linkRates().toDevice);
#endif
}
