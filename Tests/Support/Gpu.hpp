// What the tests need of a GPU beyond CUDA's API. Kernels.cu has it for a real one, and SimulatedCuda for the other.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

struct CUstream_st;

namespace Gpu {

/// Kernels that write a pattern, and that count the words which differ from it.
void write(void* block, std::size_t bytes, std::uint64_t seed, CUstream_st* stream);
void check(const void* block, std::size_t bytes, std::uint64_t seed, CUstream_st* stream);

/// Waits for the device, and returns how many words have differed since the last call.
std::uint64_t wrongWords();

/// A kernel that faults.
void fault(CUstream_st* stream);

/// A kernel that runs until the host opens the gate, or for 20 seconds.
class Gate {
public:
    explicit Gate(CUstream_st* stream);
    Gate(const Gate&) = delete;
    Gate& operator=(const Gate&) = delete;
    ~Gate() { open(); }

    /// False if the kernel had given up, which means that the host waited for it.
    bool open();

private:
    std::shared_ptr<std::atomic<int>> state_;
};

/// The simulated machine. Its make-up may be changed before the process's first CUDA call.
struct Simulation {
    struct Holdings {
        std::size_t bytes = 0;
        std::size_t objects = 0; ///< Pages, mappings, reservations and allocations.
        bool operator==(const Holdings&) const = default;
    };

    Simulation() = default;
    Simulation(const Simulation&) = delete;
    Simulation& operator=(const Simulation&) = delete;
    virtual ~Simulation() = default;

    virtual Holdings holdings() = 0;
    virtual bool hasContext(int device) = 0;
    virtual int deviceOf(const void* pointer) = 0;
    virtual bool reachable(const void* pointer, int device) = 0;

    int driverVersion = 0;
    int runtimeVersion = 0;
    int deviceCount = 2;
    bool virtualMemory = true;
    bool concurrentManagedAccess = true;
    bool hostRegister = true;
    bool compilesPtx = true;
    bool loadsEagerly = true; ///< As the tests have a real GPU do.

    std::atomic<bool> interleaves{false}; ///< Calls often let another thread go first.
    std::atomic<std::uint64_t> calls{0};
    std::atomic<std::uint64_t> hints{0}; ///< Prefetches and advice.
    std::atomic<std::uint64_t> launchesWithUserObjects{0};
    std::atomic<std::int64_t> callsUntilFailure{0}; ///< The call that takes this to zero fails.
    std::atomic<int> failure{0};
};

/// Null on a real GPU.
Simulation* simulation();

} // namespace Gpu
