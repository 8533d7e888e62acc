// The runtime's own streams and events, for the allocators that take handles.
#pragma once

#include <Benchmarks/Measure.hpp>

#include <cuda_runtime_api.h>

#include <memory>

class RawStream {
public:
    RawStream() {
        cudaStream_t made = nullptr;
        require(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
        handle_.reset(made);
    }

    [[nodiscard]] cudaStream_t get() const { return handle_.get(); }

private:
    std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)> handle_{nullptr, cudaStreamDestroy};
};

class RawEvent {
public:
    RawEvent() {
        cudaEvent_t made = nullptr;
        require(cudaEventCreateWithFlags(&made, cudaEventDisableTiming));
        handle_.reset(made);
    }

    template <class Stream> void record(const Stream& stream) { require(cudaEventRecord(get(), stream.get())); }
    void synchronize() const { require(cudaEventSynchronize(get())); }
    [[nodiscard]] cudaEvent_t get() const { return handle_.get(); }

private:
    std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> handle_{nullptr, cudaEventDestroy};
};

struct RawStreams {
    using Event = RawEvent;
    explicit RawStreams(std::size_t count) : streams(count) {}
    std::vector<RawStream> streams;
};
