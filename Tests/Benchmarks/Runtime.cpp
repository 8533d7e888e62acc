// The calls that stand for one of the CUDA runtime's.
#include <Benchmarks/Race.hpp>
#include <Mila/Compute/Compute.hpp>
#include <Tool/Summary.hpp>

#include <cuda_runtime_api.h>

#include <cstring>

using namespace Mila::Dnn::Compute;
using std::pair;

namespace {

void benchManaged(std::size_t bytes, const Stream& stream) {
    const auto row = [bytes](const char* what) { return fmt::format("{}, {}", what, Mila::Tool::bytesAsText(bytes)); };
    const auto settle = [&] { stream.synchronize(); };
    const cudaMemLocation device{cudaMemLocationTypeDevice, 0};
    const cudaMemLocation host{cudaMemLocationTypeHost, 0};
    TensorBuffer<char, CudaManagedMemoryResource> ours(bytes, {}, stream);
    void* theirs = nullptr;
    require(cudaMallocManaged(&theirs, bytes, cudaMemAttachGlobal));
    std::memset(ours.data(), 1, bytes);
    std::memset(theirs, 1, bytes);
    race("managed memory", row("prefetch there and back"), bytes < 1 << 20 ? 20 : 1, settle,
         pair{"Mila", [&] { prefetch(ours, 0, stream), prefetch(ours, onHost, stream); }},
         pair{"CUDA",
              [&] {
                  require(cudaMemPrefetchAsync(theirs, bytes, device, 0, stream.get()));
                  require(cudaMemPrefetchAsync(theirs, bytes, host, 0, stream.get()));
              }});
    race(
        "managed memory", row("advise and withdraw"), 20, settle,
        pair{"Mila", [&] { advise(ours, Advice::preferredLocation, 0), advise(ours, Advice::noPreferredLocation, 0); }},
        pair{"CUDA", [&] {
                 require(cudaMemAdvise(theirs, bytes, cudaMemAdviseSetPreferredLocation, device));
                 require(cudaMemAdvise(theirs, bytes, cudaMemAdviseUnsetPreferredLocation, device));
             }});
    require(cudaFree(theirs));
}

void benchHandles(const Stream& stream) {
    constexpr auto table = "streams and events";
    const Stream other;
    Event event;
    race(table, "make a stream", 50, nothing, pair{"Mila", [] { keep(Stream()); }},
         pair{"CUDA", [] {
                  cudaStream_t made = nullptr;
                  require(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
                  require(cudaStreamDestroy(made));
              }});
    race(table, "make an event", 500, nothing, pair{"Mila", [] { keep(Event()); }},
         pair{"CUDA", [] {
                  cudaEvent_t made = nullptr;
                  require(cudaEventCreateWithFlags(&made, cudaEventDisableTiming));
                  require(cudaEventDestroy(made));
              }});
    race(
        table, "record and wait", 500, [&] { other.synchronize(); },
        pair{"Mila", [&] { event.record(stream), other.wait(event); }},
        pair{"CUDA", [&] {
                 require(cudaEventRecord(event.get(), stream.get()));
                 require(cudaStreamWaitEvent(other.get(), event.get(), 0));
             }});
    race(table, "synchronize", 500, nothing, pair{"Mila", [&] { stream.synchronize(); }},
         pair{"CUDA", [&] { require(cudaStreamSynchronize(stream.get())); }});
}

} // namespace

int main() {
    onTeams([](int threads) {
        require(cudaSetDevice(0));
        const Stream stream;
        benchHandles(stream);
        benchManaged(64 << 10, stream);
        benchManaged((256 << 20) / threads, stream);
    });
}
