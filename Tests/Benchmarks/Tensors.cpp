// Strided and converting copies, fills, caches, DLPack and statistics, beside PyTorch's from C++.
#include <Benchmarks/Race.hpp>
#include <Mila/Compute/Compute.hpp>
#include <Mila/Compute/Interop/DLPack.hpp>

#include <ATen/DLConvertor.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <dlfcn.h>

using namespace Mila::Dnn::Compute;
using std::pair;

namespace {

using Device = CudaDeviceMemoryResource;
using Pinned = CudaPinnedMemoryResource;
using Host = CpuMemoryResource;

/// The same memory, for PyTorch.
template <class T, class R, std::size_t Rank> at::Tensor theirs(const TensorView<T, R, Rank>& view) {
    const auto numbers = [](const Shape<Rank>& sizes) { return std::vector<std::int64_t>(sizes.begin(), sizes.end()); };
    return at::from_blob(view.data(), numbers(view.shape()), numbers(view.strides()),
                         at::dtype<T>().device(IsHostMemoryResource<R> ? at::kCPU : at::kCUDA));
}

struct Races {
    template <class From, class To> void copying(const char* what, const From& from, const To& to) const {
        const at::Tensor source = theirs(from);
        const at::Tensor target = theirs(to);
        run(what, [&] { copy(from, to, *stream); }, [&] { target.copy_(source, true); });
    }

    template <class To> void filling(const char* what, const To& to) const {
        const at::Tensor target = theirs(to);
        run(what, [&] { fill(to, 0.1F, *stream); }, [&] { target.fill_(0.1F); });
    }

    void run(const char* what, const auto& ours, const auto& peers) const {
        const auto alone = [&](const auto& contender) { // In turns, each one's idle threads would hinder the other.
            race(
                table, fmt::format("{}, {} squared", what, side), side < 1000 ? 20 : 1, [&] { stream->synchronize(); },
                contender);
        };
        alone(pair{"Mila", ours});
        alone(pair{"PyTorch", peers});
    }

    const char* table;
    std::size_t side;
    const Stream* stream;
};

template <class From, class To> void benchLayouts(const Races& races, const char* way = "") {
    const std::size_t side = races.side;
    TensorBuffer<float, From, 2> source({side, 2 * side}, {}, *races.stream);
    TensorBuffer<float, To, 2> target({side, side}, {}, *races.stream);
    fill(source, 1);
    const auto dense = source.view().slice(0, 0, side / 2).reshaped(Shape(side, side));
    const auto copying = [&](const char* what, const auto& from, const auto& to) {
        races.copying(fmt::format("{}{}", what, way).c_str(), from, to);
    };
    copying("half of each row", source.view().slice(1, 0, side), target.view());
    copying("transposed", dense.transposed(), target.view());
    copying("heads split", dense.reshaped(Shape(4, side / 4, 4, side / 4)).transposed(1, 2),
            target.view().reshaped(Shape(4, 4, side / 4, side / 4)));
    if constexpr (std::same_as<From, To>) {
        TensorBuffer<double, To, 2> wide({side, side}, {}, *races.stream);
        copying("dense", dense, target.view());
        races.filling("fill", target.view());
        races.filling("fill doubles", wide.view());
        races.filling("fill half of each row", source.view().slice(1, 0, side));
    }
}

template <class R> void benchConversion(const Races& races) {
    TensorBuffer<float, R, 2> wide({races.side, races.side}, {}, *races.stream);
    TensorBuffer<BFloat16, R, 2> narrow({races.side, races.side}, {}, *races.stream);
    fill(wide, 0.3F);
    const at::Tensor source = theirs(wide.view());
    const at::Tensor target = at::empty_like(source, at::kBFloat16);
    races.run("to bfloat16", [&] { copy(wide, narrow, *races.stream); }, [&] { target.copy_(source, true); });
}

/// A cache's life, beside PyTorch's `resize_`, which copies.
void benchCache(const Stream& stream) {
    for (const std::int64_t rows : {30, 3000}) {
        const auto ours = [&] {
            GrowingBuffer<float, Device, 2> cache(Shape(8192, 1024), stream);
            std::ranges::for_each(std::array{rows / 3, rows / 2, rows},
                                  [&](auto now) { cache.resize(static_cast<std::size_t>(now)); });
        };
        const auto peers = [&] {
            const at::Tensor cache = at::empty({0, 1024}, at::kCUDA);
            std::ranges::for_each(std::array{rows / 3, rows / 2, rows}, [&](auto now) { cache.resize_({now, 1024}); });
        };
        race(
            "a growing cache", fmt::format("{} rows", rows), 20, [&] { stream.synchronize(); }, pair{"Mila", ours},
            pair{"PyTorch", peers});
    }
}

void benchDLPack(const Stream& stream) {
    using Buffer = TensorBuffer<float, Device, 2>;
    const Stream consumer;
    const auto buffer = std::make_shared<Buffer>(Shape(1024, 1024), Device(), stream);
    const at::Tensor tensor = at::empty({1024, 1024}, at::kCUDA);
    const auto drop = [](DLManagedTensorVersioned* exported) { exported->deleter(exported); };
    race("DLPack", "export on one stream", 200, nothing, pair{"Mila", [&] { drop(toDLPack(buffer, stream, stream)); }},
         pair{"PyTorch", [&] { drop(at::toDLPackVersioned(tensor)); }});
    race("DLPack", "export to another", 200, nothing, pair{"Mila", [&] { drop(toDLPack(buffer, stream, consumer)); }},
         pair{"PyTorch", [&] { // As Tensor.__dlpack__ orders them.
                  cudaEvent_t event = nullptr;
                  require(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
                  require(cudaEventRecord(event, stream.get()));
                  require(cudaStreamWaitEvent(consumer.get(), event, 0));
                  require(cudaEventDestroy(event));
                  drop(at::toDLPackVersioned(tensor));
              }});
    race("DLPack", "import and release", 200, nothing,
         pair{"Mila", [&] { keep(ImportedTensor<float, Device, 2>(at::toDLPackVersioned(tensor))); }},
         pair{"Mila, without waiting",
              [&] { ImportedTensor<float, Device, 2>(at::toDLPackVersioned(tensor)).releaseWithoutWaiting(); }},
         pair{"PyTorch", [&] { keep(at::fromDLPackVersioned(at::toDLPackVersioned(tensor))); }},
         pair{"PyTorch, then a wait",
              [&] { keep(at::fromDLPackVersioned(at::toDLPackVersioned(tensor))), require(cudaDeviceSynchronize()); }});
}

void benchAll(int threads) {
    require(cudaSetDevice(0));
    keep(at::empty({1}, at::kCUDA));
    const c10::cuda::CUDAStreamGuard current(c10::cuda::getStreamFromPool());
    const Stream stream = Stream::adopt(current.current_stream().stream());
    for (const std::size_t side : threads == 1 ? std::vector{32, 500, 4000} : std::vector{32, 1000}) {
        benchLayouts<Host, Host>({"on the host", side, &stream});
        benchLayouts<Device, Device>({"on the device", side, &stream});
        benchConversion<Host>({"on the host", side, &stream});
        benchConversion<Device>({"on the device", side, &stream});
        benchLayouts<Host, Device>({"between host and device", side, &stream}, " there");
        benchLayouts<Device, Host>({"between host and device", side, &stream}, " back");
        benchLayouts<Pinned, Device>({"between host and device", side, &stream}, " there, pinned");
        benchLayouts<Device, Pinned>({"between host and device", side, &stream}, " back, pinned");
    }
    benchCache(stream);
    benchDLPack(stream);
    race("statistics", "of a device", 1000, nothing, pair{"Mila", [] { keep(Device().statistics()); }},
         pair{"PyTorch", [] { keep(c10::cuda::CUDACachingAllocator::getDeviceStats(0)); }});
}

} // namespace

int main() {
    require(dlopen("libtorch_cuda.so", RTLD_NOW) == nullptr);
    onTeams(benchAll);
}
