// Loads under which a CPU allocator may keep too much, or slow down with its past. Each needs a process of its own.
// Beyond what Workloads.hpp asks, the allocator has `trim()`.
#pragma once

#include <Benchmarks/Measure.hpp>
#include <Benchmarks/Workers.hpp>

#include <fstream>

namespace Cpu {

/// One load under one allocator. Resident sizes count from its making, and leave out the table of blocks.
template <class Allocator> class Run {
public:
    Run(std::string_view allocatorName, std::string_view load, std::size_t blockCount)
        : blocks(blockCount), allocatorName_(allocatorName), load_(load) {}

    [[nodiscard]] void* allocate(std::size_t bytes) const { return allocator_.allocate(bytes, 0); }
    void release(void* block, std::size_t bytes) const { allocator_.deallocate(block, bytes, 0); }

    void pair(std::size_t bytes) const {
        void* block = allocate(bytes);
        keep(block);
        release(block, bytes);
    }

    /// Gives every place in `blocks` a block, and writes to it.
    void fill(std::size_t bytes) {
        std::ranges::generate(blocks, [&] { return touch(allocate(bytes), bytes); });
    }

    /// Frees the blocks whose index is chosen, if they are live.
    template <class Choice> void releaseIf(std::size_t bytes, const Choice& chosen) {
        for (std::size_t i = 0; i < blocks.size(); ++i) {
            if (blocks[i] != nullptr && chosen(i)) {
                release(std::exchange(blocks[i], nullptr), bytes);
            }
        }
    }

    void releaseAll(std::size_t bytes) {
        releaseIf(bytes, [](std::size_t /*index*/) { return true; });
    }

    /// Trims, and reports what is still resident. `when` tells a load's trims apart.
    void trim(std::string_view when = "") const {
        allocator_.trim();
        report("CPU resident after a trim, MiB", fmt::format("{}{}", load_, when), allocatorName_,
               mebibytes("VmRSS:") - before_);
    }

    void reportPeak() const { figure("CPU resident at the peak, MiB", mebibytes("VmHWM:") - before_); }
    void figure(std::string_view table, double value) const { report(table, load_, allocatorName_, value); }

    std::vector<void*> blocks;

private:
    static double mebibytes(std::string_view field) {
        std::ifstream status("/proc/self/status");
        for (std::string word; status >> word && word != field;) {
        }
        double kibibytes = 0;
        require(!(status >> kibibytes));
        return kibibytes / 1024;
    }

    std::string_view allocatorName_;
    std::string_view load_;
    double before_ = mebibytes("VmRSS:");
    Allocator allocator_{1};
};

/// Every second block is freed, and requests are a page larger than the holes. Nothing is written.
template <class A> void holes(Run<A>& run) {
    constexpr std::size_t bytes = 512 * kibi;
    std::ranges::generate(run.blocks, [&] { return run.allocate(bytes); });
    run.releaseIf(bytes, [](std::size_t index) { return index % 2 == 0; });
    run.pair(gibi); // With room to spare, no request has to stitch or to grow.
    run.figure("CPU pair among holes, ns", 1e9 * secondsEach(500, [&] { run.pair(bytes + 4 * kibi); }));
    run.releaseAll(bytes);
    run.trim();
}

/// A thread ends and leaves its blocks live. Then each request has a new thread.
template <class A> void newThreads(Run<A>& run) {
    std::thread([&] { run.fill(64); }).join();
    constexpr int requests = 100;
    const double seconds = secondsOf([&] { // With no warm-up, since the first request may pay for all.
        for (int request = 0; request < requests; ++request) {
            std::thread([&] { run.pair(4 * kibi); }).join();
        }
    });
    run.figure("CPU request on a new thread, us", 1e6 * seconds / requests);
    run.releaseAll(64);
    run.trim();
}

template <class A> void tinyBlocks(Run<A>& run) {
    run.fill(32);
    run.releaseIf(32, [](std::size_t index) { return index % 1000 != 0; });
    run.trim(", 1 in 1000 live");
    run.releaseAll(32);
    run.trim();
}

template <class A> void spike(Run<A>& run) {
    run.fill(64 * mebi);
    run.releaseAll(64 * mebi);
    run.trim();
}

/// Many threads have 256 bytes each at the same time, and then end.
template <class A> void threadBurst(Run<A>& run) {
    {
        Workers workers(run.blocks.size());
        workers.runOnAll([&](std::size_t thread) { run.blocks[thread] = touch(run.allocate(256), 256); });
        workers.runOnAll([&](std::size_t thread) { run.release(run.blocks[thread], 256); });
    }
    run.trim();
}

/// One of 16 threads works at a time. All still live at the trim.
template <class A> void takingTurns(Run<A>& run) {
    constexpr std::size_t threads = 16;
    constexpr std::size_t bytes = 64 * kibi;
    Workers workers(threads);
    for (std::size_t turn = 0; turn < 2 * threads; ++turn) {
        workers.runOn(turn % threads, [&] {
            run.fill(bytes);
            run.releaseAll(bytes);
        });
    }
    run.trim();
}

template <class A> struct Load {
    std::string_view name;
    std::size_t blocks;
    void (*perform)(Run<A>&);
};

template <class A> std::vector<Load<A>> loads() {
    return {
        {"holes", 20'000, holes<A>},
        {"new_threads", 100'000, newThreads<A>},
        {"tiny_blocks", 10'000'000, tinyBlocks<A>},
        {"spike", 32, spike<A>},
        {"thread_burst", 1000, threadBurst<A>},
        {"taking_turns", 2048, takingTurns<A>},
    };
}

template <class A> void benchLoad(std::string_view allocator, std::string_view name) {
    const Load<A> load = named(loads<A>(), name);
    Run<A> run(allocator, load.name, load.blocks);
    load.perform(run);
    run.reportPeak();
}

} // namespace Cpu
