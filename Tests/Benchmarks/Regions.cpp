// usage: bench-regions pair | (sleep | page-by-page | share | share-large) GIB TENSORS. Every byte is checked.
#include <Benchmarks/Link.hpp>
#include <Mila/Compute/Compute.hpp>
#include <Support/Gpu.hpp>

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <fstream>
#include <iostream>
#include <random>

using namespace Mila::Dnn::Compute;

namespace {

using Device = CudaDeviceMemoryResource;

double residentBytes() {
    std::size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    return static_cast<double>(pages) * static_cast<double>(sysconf(_SC_PAGESIZE));
}

double freeOnCard() {
    std::size_t free = 0;
    std::size_t total = 0;
    require(cudaMemGetInfo(&free, &total));
    return static_cast<double>(free);
}

/// A region of tensors from a half to one and a half times the mean size. pytorch_regions.py makes the same.
struct Model {
    Model(std::size_t gibibytes, std::size_t count, Backing backing = Backing::pages)
        : row(fmt::format("{} GiB in {} tensors", gibibytes, count)), region("model", Device(), backing) {
        for (std::size_t index = 0; index < count; ++index) {
            const std::size_t size = gibibytes * gibi / count * (50 + index * 37 % 101) / 100 / 8 * 8;
            Gpu::write(tensors.emplace_back(size, region, stream).data(), size, size, stream.get());
            bytes += static_cast<double>(size);
        }
        stream.synchronize();
    }

    void check() const {
        std::ranges::for_each(
            tensors, [this](const auto& each) { Gpu::check(each.data(), each.size(), each.size(), stream.get()); });
        require(Gpu::wrongWords() != 0);
    }

    template <class Action> double rateOf(const Action& action) const { return bytes / 1e9 / secondsOf(action); }

    std::string row;
    Stream stream;
    Region<Device> region;
    std::vector<TensorBuffer<char, Region<Device>>> tensors;
    double bytes = 0;
};

void benchSleep(std::size_t gibibytes, std::size_t count) {
    Model model(gibibytes, count);
    const auto sleep = [&] { model.region.sleep(); };
    const double resident = residentBytes();
    report("first sleep, GB/s", model.row, "Mila", model.rateOf(sleep));
    constexpr double ringBytes = 64 * mebi;
    report("while asleep", model.row, "host over live, less the ring",
           (residentBytes() - resident - ringBytes) / model.bytes);
    const double freeAsleep = freeOnCard();
    const double firstWake = model.rateOf([&] { model.region.wake(HostCopy::keep); });
    model.check();
    std::array<std::vector<double>, 2> rates;
    for (int round = 0; round < (gibibytes > 4 ? 1 : 7); ++round) {
        rates[0].push_back(model.rateOf(sleep));
        rates[1].push_back(model.rateOf([&] { model.region.wake(HostCopy::keep); }));
        model.check();
    }
    sleep();
    const double releasingWake = model.rateOf([&] { model.region.wake(); });
    model.check();
    model.tensors.clear();
    model.region.trim();
    report("while asleep", model.row, "card, MiB", (freeOnCard() - freeAsleep) / mebi); // Against an empty pool.
    const auto [toHost, toDevice] = linkRates();
    constexpr const char* table = "share of the link, %";
    report(table, model.row, "later sleep", 100 * median(rates[0]) / toHost);
    report(table, model.row, "first wake", 100 * firstWake / toDevice);
    report(table, model.row, "later wake", 100 * median(rates[1]) / toDevice);
    report(table, model.row, "wake that releases the copy", 100 * releasingWake / toDevice);
    report("link, GB/s", model.row, "to the host", toHost);
    report("link, GB/s", model.row, "to the device", toDevice);
}

/// As vLLM and torch_memory_saver do, on the same pages.
void benchPageByPage(std::size_t gibibytes, std::size_t count) {
    const Model model(gibibytes, count);
    std::vector<Detail::Span> pages;
    model.region.pool().watchPages([&pages](Detail::Span page, bool taken) { taken ? pages.push_back(page) : void(); });
    report("first sleep, GB/s", model.row, "page by page", model.rateOf([&] {
        for (const Detail::Span page : pages) {
            void* saved = nullptr;
            require(cudaHostAlloc(&saved, page.size, cudaHostAllocDefault));
            require(cudaMemcpy(saved, Detail::toPointer(page.address), page.size, cudaMemcpyDeviceToHost));
        }
        model.region.sleep(Contents::discard);
    }));
}

// The other process has started CUDA and the library by the time that it opens the token.
void benchShare(const char* program, std::size_t gibibytes, std::size_t count, Backing backing) {
    const Model model(gibibytes, count, backing);
    const char* column = backing == Backing::pages ? "Mila" : "Mila, large pages";
    FILE* other = popen(fmt::format("'{}' open", program).c_str(), "w"); // NOLINT(bugprone-command-processor)
    require(other == nullptr);
    std::optional<Export> shared;
    report("exporting, ms", model.row, column,
           1e3 * secondsOf([&] { shared.emplace(model.region, Access::readOnly, model.stream); }));
    fmt::print(other, "{}\n{}\n{}\n", model.row, column, shared->token());
    require(pclose(other));
}

void benchOpen() {
    const TensorBuffer<char, Device> first(1);
    std::array<std::string, 3> lines;
    std::ranges::for_each(lines, [](std::string& line) { std::getline(std::cin, line); });
    std::optional<Import> opened;
    report("opening, ms", lines[0], lines[1], 1e3 * secondsOf([&] { opened.emplace(lines[2], Access::readOnly); }));
    for (const Import::Block& block : opened->blocks()) {
        Gpu::check(block.data, block.bytes, block.bytes, nullptr);
    }
    require(Gpu::wrongWords() != 0);
}

void benchPairs() {
    const Stream stream;
    const Device pool;
    const Region region("pairs", pool);
    for (const std::size_t largest : {64 * kibi, 64 * mebi}) {
        std::array<std::vector<double>, 2> times;
        for (std::size_t turn = 0; turn < 10; ++turn) {
            const CudaResource& resource = turn % 2 == 0 ? static_cast<const CudaResource&>(pool) : region;
            std::array<std::pair<void*, std::size_t>, 64> blocks{};
            std::ranges::generate(blocks, [random = std::mt19937_64(1), largest]() mutable {
                return std::pair<void*, std::size_t>(nullptr, 1 + random() % largest);
            });
            times[turn % 2].push_back(1e9 / blocks.size() * secondsEach(500, [&] {
                                          for (auto& [block, bytes] : blocks) {
                                              block = resource.allocateAsync(bytes, stream);
                                          }
                                          for (const auto& [block, bytes] : blocks) {
                                              resource.deallocateAsync(block, bytes, stream);
                                          }
                                      }));
        }
        const std::string row = fmt::format("up to {} KiB", largest / kibi);
        report("pair in a region, ns", row, "region", median(times[1]));
        report("pair in a region, ns", row, "pool", median(times[0]));
    }
}

} // namespace

int main(int argc, char** argv) {
    const std::string_view mode = argc > 1 ? argv[1] : "";
    if (mode == "pair" || mode == "open") {
        mode == "pair" ? benchPairs() : benchOpen();
        return 0;
    }
    require(argc != 4);
    const std::size_t gibibytes = std::stoul(argv[2]);
    const std::size_t count = std::stoul(argv[3]);
    if (mode == "share" || mode == "share-large") {
        benchShare(argv[0], gibibytes, count, mode == "share" ? Backing::pages : Backing::largePages);
    } else {
        require(mode != "sleep" && mode != "page-by-page");
        mode == "sleep" ? benchSleep(gibibytes, count) : benchPageByPage(gibibytes, count);
    }
}
