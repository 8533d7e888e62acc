// The commands that give one allocator and one load a whole process, so that no earlier load has shaped its pool:
//
//     PROGRAM replay ALLOCATOR TRACE
//     PROGRAM busy ALLOCATOR LOAD
//     PROGRAM --list                   the busy loads
#pragma once

#include <Benchmarks/BusyLoads.hpp>

class SingleRun {
public:
    SingleRun(int argc, char** argv) : words_(argv + 1, argv + argc) {}

    /// If the command is for this allocator, carries it out and ends the process.
    template <class Replayed, class KeptBusy = Replayed> void offer(std::string_view allocator) const {
        if (asks("replay", allocator)) {
            const std::filesystem::path path = words_[2];
            const Trace trace = Mila::Tool::readTrace(path);
            awaitTurn();
            benchTrace<Replayed>(allocator, path.stem().string(), trace);
            end();
        }
        if constexpr (requires { &KeptBusy::held; }) {
            if (asks("busy", allocator)) {
                keepBusy<KeptBusy>(allocator, named(Busy::loads<KeptBusy>(), words_[2]));
            }
            if (words_.size() == 1 && words_[0] == "--list") {
                printNames(Busy::loads<KeptBusy>());
                end();
            }
        }
    }

    /// Call it after the last offer. Other commands are the program's own.
    void refuseUnserved() const {
        if (!words_.empty() && (words_[0] == "replay" || words_[0] == "busy")) {
            throw std::invalid_argument("expected an allocator of this program, and a trace or a load that it runs");
        }
    }

private:
    [[nodiscard]] bool asks(std::string_view mode, std::string_view allocator) const {
        return words_.size() == 3 && words_[0] == mode && words_[1] == allocator;
    }

    template <class Allocator> static void keepBusy(std::string_view allocator, const Busy::Load<Allocator>& load) {
        Busy::Run<Allocator> run(allocator, load.name, load.streams);
        run.launch(0, 0, {}); // A kernel is compiled and loaded on its first use.
        awaitTurn();
        try {
            load.perform(run, load.streams);
        } catch (const std::bad_alloc&) {
            run.reportOutOfMemory();
        } catch (const std::exception& error) {
            fmt::print(stderr, "{} under {}: {}\n", load.name, allocator, error.what());
            end(EXIT_FAILURE);
        }
        end();
    }

    /// Starts CUDA. Under processes.py, it then says so and waits for a line, which comes when the GPU is free.
    static void awaitTurn() {
        require(cudaDeviceSynchronize());
        if (std::getenv("MILA_BENCH_TURNS") == nullptr) {
            return;
        }
        std::puts("ready");
        std::fflush(stdout);
        require(std::getchar() == EOF);
        // The last process's memory may still be on its way back, and loads measure by what is free.
        for (int tries = 0; tries < 100; ++tries) {
            const std::size_t before = cardMemory().free;
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
            if (cardMemory().free == before) {
                return;
            }
        }
    }

    /// Without destructors: the system takes the memory back sooner than they would.
    [[noreturn]] static void end(int status = EXIT_SUCCESS) {
        std::fflush(stdout);
        std::_Exit(status);
    }

    std::vector<std::string_view> words_;
};
