// What every device allocator is timed on. An allocator is made from a number of streams, has
// `allocate(bytes, stream)` and `deallocate(block, bytes, stream)`, and gives all back when destroyed.
#pragma once

#include <Benchmarks/Measure.hpp>
#include <Benchmarks/RawStreams.hpp>
#include <Tool/Trace.hpp>

#include <barrier>
#include <cmath>
#include <future>
#include <numeric>
#include <random>

using Mila::Tool::Trace;
using NamedTraces = std::vector<std::pair<std::string, Trace>>;

inline constexpr std::uint32_t fewAllocations = 4000; ///< For each thread.
inline constexpr std::uint32_t graphAllocations = 200;
inline constexpr std::uint32_t manyAllocations = 100'000; ///< So that quick threads overlap for long.

inline NamedTraces readTraces(int argc, char** argv) {
    NamedTraces traces;
    for (const std::filesystem::path path : std::span(argv + 1, argv + argc)) {
        traces.emplace_back(path.stem(), Mila::Tool::readTrace(path));
    }
    return traces;
}

/// Captures the streams for as long as it lives.
class Capturing {
public:
    template <class Stream> explicit Capturing(const std::vector<Stream>& streams) {
        for (const Stream& stream : streams) {
            require(cudaStreamBeginCapture(streams_.emplace_back(stream.get()), cudaStreamCaptureModeRelaxed));
        }
    }

    Capturing(const Capturing&) = delete;
    Capturing& operator=(const Capturing&) = delete;

    ~Capturing() {
        for (cudaStream_t stream : streams_) {
            cudaGraph_t graph = nullptr;
            cudaStreamEndCapture(stream, &graph);
            cudaGraphDestroy(graph);
        }
    }

private:
    std::vector<cudaStream_t> streams_;
};

/// An allocator whose streams are captured.
template <class Allocator> struct Captured : Allocator {
    using Allocator::Allocator;
    Capturing capturing{Allocator::streams};
};

/// Where a recording goes. The file is removed with this object.
struct LogFile {
    LogFile() = default;
    LogFile(const LogFile&) = delete;
    LogFile& operator=(const LogFile&) = delete;
    ~LogFile() { std::remove(path.c_str()); }
    std::string path = std::filesystem::temp_directory_path() / fmt::format("mila-{}", std::random_device()());
};

struct CardMemory {
    std::size_t free = 0;
    std::size_t total = 0;
};

/// Once the device is idle.
inline CardMemory cardMemory() {
    CardMemory memory;
    require(cudaDeviceSynchronize());
    require(cudaMemGetInfo(&memory.free, &memory.total));
    return memory;
}

inline double freeBytes() { return static_cast<double>(cardMemory().free); }

/// As many in each doubling.
inline std::size_t logUniformSize(std::mt19937& random, std::size_t least, std::size_t most) {
    std::uniform_real_distribution exponent(std::log2(static_cast<double>(least)),
                                            std::log2(static_cast<double>(most)));
    return static_cast<std::size_t>(std::exp2(exponent(random)));
}

inline double peakLive(const Trace& trace) {
    std::size_t live = 0;
    std::size_t peak = 0;
    for (const auto& event : trace.events) {
        peak = std::max(peak, live = event.frees ? live - event.bytes : live + event.bytes);
    }
    return static_cast<double>(peak);
}

/// Sizes from 256 bytes to `most`, with 64 blocks live, all on one stream.
inline Trace randomTrace(std::uint16_t stream, std::uint32_t allocations, std::size_t most) {
    std::mt19937 random(stream);
    std::vector<Trace::Event> live;
    Trace trace;
    trace.budgetOf.resize(allocations);
    for (std::uint32_t block = 0; block < allocations || !live.empty();) {
        if (live.size() == 64 || block == allocations) {
            std::swap(live[random() % live.size()], live.back());
            trace.events.emplace_back(live.back()).frees = true;
            live.pop_back();
        } else {
            const std::uint64_t bytes = logUniformSize(random, 256, most);
            trace.events.push_back(live.emplace_back(Trace::Event{bytes, block++, stream, false}));
        }
    }
    return trace;
}

/// The first pass, one more to settle, and then the median of at least three passes and 40 ms.
template <class Allocator> void benchTrace(std::string_view name, std::string_view traceName, const Trace& trace) {
    Allocator allocator(trace.streams.size());
    const double before = freeBytes();
    std::vector<void*> pointers(trace.blocks());
    std::vector<double> passes;
    std::vector<double> held;
    while (passes.size() < 5 || std::accumulate(passes.begin() + 2, passes.end(), 0.0) < 4e7) {
        passes.push_back(Mila::Tool::play(trace.events, pointers, allocator));
        held.push_back(before - freeBytes());
    }
    report("trace", traceName, "streams", static_cast<double>(trace.streams.size()));
    report("trace", traceName, "peak live, GiB", peakLive(trace) / gibi);
    report("first pass, ms", traceName, name, passes[0] / 1e6);
    report("warm pair, ns", traceName, name,
           median({passes.begin() + 2, passes.end()}) / static_cast<double>(trace.blocks()));
    if (held.back() > 0) { // Else it took its memory beforehand.
        report("waste in one pass, %", traceName, name, (held.front() / peakLive(trace) - 1) * 100);
        report("waste, %", traceName, name, (held.back() / peakLive(trace) - 1) * 100);
    }
}

template <class Allocator>
void benchThreads(std::string_view name, std::uint16_t count, std::uint32_t allocations, std::string_view memory = "") {
    Allocator allocator(count);
    std::barrier together(count);
    std::vector<std::future<double>> threads;
    for (std::uint16_t index = 0; index < count; ++index) {
        threads.push_back(std::async(std::launch::async, [&, index] {
            require(memory != "CPU " ? cudaSetDevice(0) : cudaSuccess);
            const Trace trace = randomTrace(index, allocations, (memory == "large " ? 128 : 4) * mebi);
            std::vector<void*> pointers(allocations);
            std::vector<double> passes(5);
            std::ranges::generate(passes, [&] {
                return together.arrive_and_wait(), Mila::Tool::play(trace.events, pointers, allocator);
            });
            return median({passes.begin() + 2, passes.end()}) / allocations;
        }));
    }
    std::vector<double> each;
    std::ranges::transform(threads, std::back_inserter(each), &std::future<double>::get);
    report(fmt::format("{}pair on each thread, ns", memory), fmt::format("{} threads", count), name, median(each));
}

/// For other memory than the device's, or in other conditions. Their name starts the table's title.
template <class Allocator> void benchOther(std::string_view name, std::string_view memory, std::uint32_t allocations) {
    for (const std::uint16_t count : std::initializer_list<std::uint16_t>{1, 8, 16}) {
        benchThreads<Allocator>(name, count, allocations, memory);
    }
}

/// For the allocators whose traces each get a process.
template <class Allocator> void benchOnThreads(std::string_view name, std::uint32_t allocations = fewAllocations) {
    benchOther<Allocator>(name, "", allocations);
    benchOther<Allocator>(name, "large ", fewAllocations);
}

/// For the other ways to reach our pool, which is as new after a trim.
template <class Allocator>
void bench(std::string_view name, const NamedTraces& traces, std::uint32_t allocationsPerThread = fewAllocations) {
    benchThreads<Allocator>(name, 1, allocationsPerThread); // Which also warms the driver.
    for (const auto& [traceName, trace] : traces) {
        benchTrace<Allocator>(name, traceName, trace);
    }
    benchThreads<Allocator>(name, 8, allocationsPerThread);
    benchThreads<Allocator>(name, 16, allocationsPerThread);
}
