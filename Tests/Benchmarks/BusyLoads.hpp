// Loads in which kernels run. Each is a fixed amount of seeded work, of about half a second under a good allocator.
// They leave their blocks live, since each has a process of its own.
#pragma once

#include <Benchmarks/BusyRun.hpp>
#include <Benchmarks/Workers.hpp>
#include <Benchmarks/Workloads.hpp>

#include <array>

namespace Busy {

inline std::size_t uniformSize(std::mt19937& random, std::size_t least, std::size_t most) {
    return std::uniform_int_distribution(least, most)(random);
}

inline std::size_t percentOfCard(std::size_t percent) { return cardMemory().total / 100 * percent / mebi * mebi; }

/// Takes all of the card but `room`, for good. It is the one cap that means the same to every allocator.
inline void fillCard(std::size_t room) {
    void* ballast = nullptr;
    require(cudaMalloc(&ballast, cardMemory().free - room));
}

inline void enterDevice(Workers& workers) {
    workers.runOnAll([](std::size_t /*index*/) { require(cudaSetDevice(0)); });
}

/// One kernel on eight temporaries, of a little over 1 GiB in all.
template <class A> void largeStep(Run<A>& run, std::size_t stream, unsigned microseconds) {
    Blocks blocks;
    for (std::size_t i = 0; i < 8; ++i) {
        blocks.push_back(run.allocate((128 + i % 3 * 8) * mebi, stream));
    }
    run.launch(stream, microseconds, blocks);
    for (const Block& block : blocks) {
        run.release(block);
    }
}

/// One kernel on one temporary.
template <class A> void smallStep(Run<A>& run, std::size_t stream, unsigned microseconds, std::size_t bytes) {
    const Block block = run.allocate(bytes, stream);
    run.launch(stream, microseconds, {block});
    run.release(block);
}

/// The same step again and again, on streams that all run at once.
template <class A> void repeatingStep(Run<A>& run, std::size_t streams) {
    run.measure(40 * streams, 160 * streams, [&](std::size_t step) {
        largeStep(run, step % streams, 2000);
        run.throttle(step % streams, streams);
    });
}

/// 500 live blocks, each replaced by one of a random size on a random stream, with a kernel for every eight pairs.
template <class A> void randomSizes(Run<A>& run, std::size_t streams) {
    std::mt19937 random(1);
    const auto another = [&] {
        const std::size_t stream = random() % streams;
        return run.allocate(logUniformSize(random, kibi, 64 * mebi), stream);
    };
    Blocks live(500);
    std::ranges::generate(live, another);
    const std::size_t steps = std::min<std::size_t>(3500 * streams, 16'000); // Beyond that, the host sets the pace.
    run.measure(steps / 4, steps, [&](std::size_t /*step*/) {
        Block newest;
        for (int pair = 0; pair < 8; ++pair) {
            Block& block = live[random() % live.size()];
            run.release(block);
            newest = block = another();
        }
        run.launch(newest.stream, 100, {newest});
        run.throttle(newest.stream, 64);
    });
}

/// Each step waits on the device for the last, which ran on another stream. One step's memory would do for all.
template <class A> void chained(Run<A>& run, std::size_t streams) {
    run.measure(64, 400, [&](std::size_t step) {
        run.follow(step % streams, (step + streams - 1) % streams);
        largeStep(run, step % streams, 1000);
        run.throttle(step % streams, streams);
    });
}

/// The host queues eight batches, and then works for as long as they take. If an allocation waits, the two add up.
template <class A> void prefetching(Run<A>& run, std::size_t /*streams*/) {
    constexpr std::size_t copy = 0;
    constexpr std::size_t compute = 1;
    run.measure(2, 9, [&](std::size_t /*step*/) {
        for (int i = 0; i < 8; ++i) {
            const Block batch = run.allocate(256 * mebi, copy);
            run.launch(copy, 50, {batch});
            run.follow(compute, copy);
            run.launch(compute, 5000, {}, {batch});
            run.release(batch, compute);
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(40));
    });
}

/// Each thread has one block of up to 1 GiB at a time, and the card has little more room than that for each.
template <class A> void nearlyFull(Run<A>& run, std::size_t threads) {
    Workers workers(threads);
    enterDevice(workers);
    fillCard(threads * gibi + 200 * mebi);
    run.measure(4, 24, [&](std::size_t step) {
        workers.runOnAll([&](std::size_t thread) {
            std::mt19937 random(step * threads + thread);
            for (int i = 0; i < 50; ++i) {
                smallStep(run, thread, 200, uniformSize(random, 4 * mebi, gibi));
                run.synchronize(thread);
            }
        });
    });
}

/// Each request has a new stream, and leaves a small result that outlives it.
template <class A> void streamPerRequest(Run<A>& run, std::size_t /*streams*/) {
    std::mt19937 random(1);
    run.measure(2000, 16'000, [&](std::size_t /*step*/) {
        run.replace(0);
        const Block temporary = run.allocate(logUniformSize(random, mebi, 32 * mebi), 0);
        run.launch(0, 20, {temporary, run.allocate(4 * kibi, 0)});
        run.release(temporary);
        run.throttle(0, 64);
    });
}

/// Beside weights that fill most of the card, each thread takes 256 bytes on its own stream and then sleeps.
template <class A> void idleThreads(Run<A>& run, std::size_t streams) {
    const std::size_t threads = streams - 1; // The last stream is the weights'.
    for (std::size_t left = percentOfCard(60) / (256 * mebi); left > 0; --left) {
        run.allocate(256 * mebi, threads);
    }
    Workers workers(threads);
    enterDevice(workers);
    run.measure(0, threads, [&](std::size_t thread) {
        workers.runOn(thread, [&] { run.launch(thread, 20, {run.allocate(256, thread)}); });
    });
    run.trim();
}

/// After one huge block come many small ones, of which every second is freed. Later blocks fit none of the holes.
template <class A> void holes(Run<A>& run, std::size_t /*streams*/) {
    smallStep(run, 0, 20, percentOfCard(80));
    run.synchronize(0);
    Blocks blocks(percentOfCard(75) / (128 * mebi));
    std::ranges::generate(blocks, [&] { return run.allocate(128 * mebi, 0); });
    for (std::size_t i = 1; i < blocks.size(); i += 2) {
        run.release(blocks[i]);
    }
    run.trim();
    std::mt19937 random(1);
    run.measure(100, 1000, [&](std::size_t /*step*/) {
        smallStep(run, 0, 200, uniformSize(random, 256 * mebi, gibi));
        run.throttle(0, 8);
    });
}

/// In each step the first stream hands an input to all others, and gathers and frees their outputs.
template <class A> void forkJoin(Run<A>& run, std::size_t streams) {
    run.measure(100, 700, [&](std::size_t /*step*/) {
        const Block input = run.allocate(64 * mebi, 0);
        run.launch(0, 100, {input});
        Blocks outputs;
        for (std::size_t branch = 1; branch < streams; ++branch) {
            run.follow(branch, 0);
            const Block temporary = run.allocate((100 + 60 * branch) * mebi, branch);
            outputs.push_back(run.allocate(24 * branch * mebi, branch));
            run.launch(branch, 300, {temporary, outputs.back()}, {input});
            run.release(temporary);
        }
        for (const Block& output : outputs) {
            run.follow(0, output.stream);
        }
        run.release(input);
        const Block sum = run.allocate(512 * mebi, 0); // It could have the branches' temporaries.
        run.launch(0, 100, {sum}, outputs);
        for (const Block& output : outputs) {
            run.release(output, 0);
        }
        run.release(sum);
        run.throttle(0, 4);
    });
}

/// Batches of random sizes pass along the streams, `depth` of them at once. Each stage frees the last one's output.
template <class A> void passAlong(Run<A>& run, std::size_t stages, std::size_t depth) {
    std::mt19937 random(1);
    run.measure(250, 1200, [&](std::size_t /*step*/) {
        const std::size_t bytes = uniformSize(random, 16 * mebi, 256 * mebi);
        Block batch = run.allocate(bytes, 0);
        run.launch(0, 200, {batch});
        for (std::size_t stage = 1; stage < stages; ++stage) {
            run.follow(stage, stage - 1);
            const Block output = run.allocate(bytes, stage);
            run.launch(stage, 300, {output}, {batch});
            run.release(std::exchange(batch, output), stage);
        }
        run.release(batch);
        run.throttle(stages - 1, depth);
    });
}

template <class A> void pipeline(Run<A>& run, std::size_t stages) { passAlong(run, stages, 8); }

/// The host may run further ahead than the card has room for.
template <class A> void cappedPipeline(Run<A>& run, std::size_t stages) {
    fillCard(2 * gibi);
    passAlong(run, stages, 32);
}

/// A language model serves 32 requests at a time. Each keeps its keys and values until its last token, and the
/// temporaries of a step grow with the prompts that have just arrived.
template <class A> void languageModel(Run<A>& run, std::size_t /*streams*/) {
    struct Request {
        Block cache;
        std::size_t tokensLeft = 0;
    };
    std::mt19937 random(1);
    std::array<Request, 32> requests;
    run.measure(200, 1000, [&](std::size_t /*step*/) {
        std::size_t tokens = requests.size();
        for (Request& request : requests) {
            if (request.tokensLeft == 0) {
                const std::size_t prompt = logUniformSize(random, 64, 8192);
                request.tokensLeft = logUniformSize(random, 4, 128);
                request.cache = run.allocate((prompt + request.tokensLeft) * 128 * kibi, 0);
                run.launch(0, 5, {request.cache});
                tokens += prompt;
            }
        }
        Block hidden = run.allocate(tokens * 8 * kibi, 0);
        run.launch(0, 5, {hidden});
        for (int layer = 0; layer < 8; ++layer) {
            const Block attention = run.allocate(tokens * 24 * kibi, 0);
            const Block expanded = run.allocate(tokens * 56 * kibi, 0);
            const Block output = run.allocate(tokens * 8 * kibi, 0);
            run.launch(0, 35, {attention, expanded, output}, {hidden});
            run.release(attention);
            run.release(expanded);
            run.release(std::exchange(hidden, output));
        }
        run.release(hidden);
        for (Request& request : requests) {
            if (--request.tokensLeft == 0) {
                run.launch(0, 0, {}, {request.cache});
                run.release(request.cache);
            }
        }
        run.throttle(0, 2);
    });
}

/// One thread works at a time, and waits for its stream before the next starts.
template <class A> void takingTurns(Run<A>& run, std::size_t threads) {
    Workers workers(threads);
    enterDevice(workers);
    run.measure(80, 600, [&](std::size_t step) {
        workers.runOn(step % threads, [&] {
            largeStep(run, step % threads, 500);
            run.synchronize(step % threads);
        });
    });
}

template <class A> struct Load {
    std::string_view name;
    std::size_t streams;
    void (*perform)(Run<A>&, std::size_t streams);
};

template <class A> std::vector<Load<A>> loads() {
    return {
        {"repeating_16", 16, repeatingStep<A>},
        {"random_2", 2, randomSizes<A>},
        {"random_4", 4, randomSizes<A>},
        {"random_8", 8, randomSizes<A>},
        {"random_16", 16, randomSizes<A>},
        {"chained_8", 8, chained<A>},
        {"prefetching", 2, prefetching<A>},
        {"nearly_full", 8, nearlyFull<A>},
        {"stream_per_request", 1, streamPerRequest<A>},
        {"idle_threads", 256 + 1, idleThreads<A>},
        {"holes", 1, holes<A>},
        {"fork_join", 4 + 1, forkJoin<A>},
        {"pipeline", 3, pipeline<A>},
        {"capped_pipeline", 3, cappedPipeline<A>},
        {"language_model", 1, languageModel<A>},
        {"taking_turns", 8, takingTurns<A>},
    };
}

} // namespace Busy
