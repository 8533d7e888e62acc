// Copies, pinning, loading and growing. The argument is a safetensors file of one tensor.
#include <Benchmarks/Measure.hpp>
#include <Mila/Compute/Compute.hpp>
#include <Support/Gpu.hpp>
#include <Tool/Summary.hpp>

#include <cuda_runtime_api.h>

using namespace Mila::Dnn::Compute;
using Mila::Tool::bytesAsText;

namespace {

using Device = TensorBuffer<char, CudaDeviceMemoryResource>;
using Pinned = TensorBuffer<char, CudaPinnedMemoryResource>;

/// Times the two in turn, so that both see the same machine.
template <class Ours, class Theirs>
void compare(std::string_view table, std::size_t bytes, const Stream& stream, const Ours& ours, const char* peer,
             const Theirs& theirs) {
    const std::size_t batch = std::clamp<std::size_t>(128 * mebi / bytes, 1, 200);
    const auto rate = [&](const auto& action) {
        return static_cast<double>(bytes * batch) / 1e9 / secondsOf([&] {
                   for (std::size_t i = 0; i < batch; ++i) {
                       action();
                   }
                   stream.synchronize();
               });
    };
    std::array<std::vector<double>, 2> rates;
    for (int round = 0; round < (bytes < gibi ? 15 : 3); ++round) {
        rates[0].push_back(rate(ours));
        rates[1].push_back(rate(theirs));
    }
    report(table, bytesAsText(bytes), "Mila", median(rates[0]));
    report(table, bytesAsText(bytes), peer, median(rates[1]));
}

template <class From, class To>
void benchCopy(std::string_view table, const From& from, const To& to, const Stream& stream) {
    for (const std::size_t bytes : {mebi / 256, mebi / 4, 4 * mebi, 32 * mebi, 256 * mebi, 4 * gibi}) {
        const auto source = from.slice(0, 0, bytes);
        const auto target = to.slice(0, 0, bytes);
        compare(
            table, bytes, stream, [&] { copy(source, target, stream); }, "cudaMemcpyAsync",
            [&] { cudaMemcpyAsync(target.data(), source.data(), bytes, cudaMemcpyDefault, stream.get()); });
    }
}

void benchCopies(const Stream& stream) {
    std::vector<char> memory(4 * gibi, 1);
    const TensorView<char, CpuMemoryResource> pageable(memory.data(), memory.size());
    Device device(4 * gibi, {}, stream);
    Device other(4 * gibi, {}, stream);
    Pinned pinned(4 * gibi, {}, stream);
    benchCopy("pageable to device, GB/s", pageable, device.view(), stream);
    benchCopy("device to pageable, GB/s", device.view(), pageable, stream);
    benchCopy("pinned to device, GB/s", pinned.view(), device.view(), stream);
    benchCopy("device to pinned, GB/s", device.view(), pinned.view(), stream);
    benchCopy("device to device, GB/s", device.view(), other.view(), stream);
    for (const std::size_t rows : {std::size_t{8}, std::size_t{1} << 19}) {
        constexpr std::size_t width = 512;
        const auto whole = device.view().slice(0, 0, rows * 2 * width);
        const auto part = whole.reshaped(Shape(rows, 2 * width)).slice(1, 0, width);
        const auto packed = other.view().slice(0, 0, rows * width).reshaped(Shape(rows, width));
        compare(
            "strided on the device, GB/s", packed.size(), stream, [&] { copy(part, packed, stream); },
            "cudaMemcpy2DAsync",
            [&] {
                cudaMemcpy2DAsync(packed.data(), width, part.data(), 2 * width, width, rows, cudaMemcpyDefault,
                                  stream.get());
            });
        compare(
            "fill, GB/s", packed.size(), stream, [&] { fill(packed, 1, stream); }, "cudaMemsetAsync",
            [&] { cudaMemsetAsync(packed.data(), 1, packed.size(), stream.get()); });
    }
}

void benchPinning(const Stream& stream) {
    const CudaPinnedMemoryResource resource;
    std::array<std::vector<double>, 2> seconds;
    for (int round = 0; round < 3; ++round) {
        void* theirs = nullptr;
        seconds[0].push_back(secondsOf([] { keep(Pinned(gibi)); }));
        resource.trim();
        seconds[1].push_back(secondsOf([&] { require(cudaHostAlloc(&theirs, gibi, cudaHostAllocDefault)); }));
        require(cudaFreeHost(theirs));
    }
    report("pinning, ms", "1 GiB", "Mila", 1e3 * median(seconds[0]));
    report("pinning, ms", "1 GiB", "cudaHostAlloc", 1e3 * median(seconds[1]));
    for (const std::size_t bytes : {mebi / 256, 64 * mebi}) {
        report("pinned pair, ns", bytesAsText(bytes), "Mila",
               1e9 * secondsEach(20'000, [&] {
                   resource.deallocateAsync(resource.allocateAsync(bytes, stream), bytes, stream);
               }));
    }
}

void benchStitched(const Stream& stream) {
    constexpr std::size_t piece = 16 * mebi;
    std::vector<Device> all(2 * gibi / piece);
    std::ranges::generate(all, [&] { return Device(piece, {}, stream); });
    for (std::size_t i = 0; i < all.size(); i += 2) {
        all[i] = {};
    }
    Device stitched(gibi, {}, stream);
    require(CudaDeviceMemoryResource().statistics().heldBytes > 2 * gibi + piece); // Or it is not stitched.
    char* plain = nullptr;
    require(cudaMalloc(reinterpret_cast<void**>(&plain), gibi));
    const auto both = [&](std::string_view table, std::size_t bytes, const auto& action) {
        compare(table, bytes, stream, [&] { action(stitched.data()); }, "cudaMalloc", [&] { action(plain); });
    };
    both("stitched memory written by a kernel, GB/s", gibi - mebi,
         [&](char* block) { Gpu::write(block, gibi - mebi, 1, stream.get()); });
    both("stitched memory read by a kernel, GB/s", gibi - mebi,
         [&](char* block) { Gpu::check(block, gibi - mebi, 1, stream.get()); });
    require(Gpu::wrongWords());
    both("stitched memory copied, GB/s", gibi / 2,
         [&](char* block) { cudaMemcpyAsync(block, block + gibi / 2, gibi / 2, cudaMemcpyDefault, stream.get()); });
    require(cudaFree(plain));
}

void benchGrowing(const Stream& stream) {
    const CudaDeviceMemoryResource resource;
    resource.resetPeaks();
    GrowingBuffer<char, CudaDeviceMemoryResource> cache(8 * gibi, resource, stream);
    cache.resize(gibi);
    report("growing from 1 to 2 GiB", "Mila", "ms", 1e3 * secondsOf([&] { cache.resize(2 * gibi); }));
    report("growing from 1 to 2 GiB", "Mila", "peak, MiB",
           static_cast<double>(resource.statistics().peakHeldBytes) / mebi);
}

void benchLoad(const std::filesystem::path& path, const Stream& stream) {
    std::uint64_t header = 0;
    load(path, 0, TensorView<std::uint64_t, CpuMemoryResource>(&header, 1));
    const std::size_t bytes = std::filesystem::file_size(path) - sizeof header - header;
    const double seconds =
        secondsEach(1, [&] { load(path, sizeof header + header, Device(bytes, {}, stream), stream); });
    report("checkpoint to device, GB/s", "2 GiB", "Mila", static_cast<double>(bytes) / 1e9 / seconds);
}

} // namespace

int main(int argc, char** argv) {
    require(argc != 2);
    const Stream stream;
    for (const auto benchmark : {benchPinning, benchStitched, benchGrowing, benchCopies}) {
        benchmark(stream);
        CudaDeviceMemoryResource().trim();
        CudaPinnedMemoryResource().trim();
    }
    benchLoad(argv[1], stream);
}
