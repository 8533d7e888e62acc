// A CUDA driver and runtime for the tests. Device memory is real shared memory, so aliases alias and an
// unmapped page faults. Queued work runs as late as it can: only when someone waits, or asks twice.
// A graph's branches run in any order that its edges allow. What a real driver would leave undefined ends the process.
#pragma once

#include <Mila/Compute/Cuda/Driver.hpp>
#include <SimulatedCuda/Threads.hpp>
#include <Support/Gpu.hpp>
#include <Support/ScarceMemory.hpp>

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace Simulated {

inline constexpr std::size_t deviceBytes = std::size_t{12} << 30;
inline constexpr std::size_t pageBytes = std::size_t{2} << 20;

struct Queue;

/// A place in a queue's work.
struct Mark {
    std::shared_ptr<Queue> queue;
    std::uint64_t position = 0;
};

struct Work {
    std::function<void()> run;
    std::vector<Mark> after;
    std::shared_ptr<std::atomic<int>> gate;
    bool prompt = false; ///< It takes no time, and runs as soon as it may.
    std::function<bool()> ready{}; ///< If there is one, the work waits until it holds. Another process may see to that.
};

struct Node {
    std::function<void()> run;
    std::vector<CUgraphNode> follows;
    CUevent awaited = nullptr; ///< An event outside the graph, as it is at each launch.
};

struct Graph {
    std::uint64_t id = 0;
    std::uint64_t thread = 0; ///< That began its capture.
    bool spoiled = false;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
    std::vector<std::shared_ptr<Node>> nodes;
    std::map<const void*, std::shared_ptr<void>> userObjects;
    std::vector<Mark> launches; ///< The last, of an executable.
};

struct Queue {
    std::uint64_t id = 0;
    int device = 0;
    bool blocking = false; ///< Joins with the legacy stream.
    bool legacy = false;
    std::deque<Work> work;
    std::uint64_t done = 0;
    std::shared_ptr<Graph> capture;
    std::vector<CUgraphNode> ends; ///< What its next node follows.
};

inline Mark endOf(const std::shared_ptr<Queue>& queue) { return {queue, queue->done + queue->work.size()}; }

struct Event {
    int device = 0;
    std::vector<Mark> marks;
    std::shared_ptr<Graph> capture;
    std::vector<CUgraphNode> ends;
    bool asked = false;
    bool stale = false; ///< Its capture has ended.
};

struct Device {
    int ordinal = 0;
    int retained = 0;
    std::uint64_t contextId = 0; ///< Zero while it has no context.
    CUresult sticky = CUDA_SUCCESS;
    std::size_t used = 0;
    std::set<int> peers;
    std::unique_ptr<CallbackThread> hostFunctions;
};

struct Region {
    enum class Kind : std::uint8_t { mapped, device, managed, hostAllocated, registered };
    Kind kind;
    std::size_t bytes;
    int device;
    std::set<int> readers;
    std::shared_ptr<void> page;
};

struct ThreadState {
    std::vector<Device*> contexts;
    cudaError_t lastError = cudaSuccess;
    CUstreamCaptureMode captureMode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    std::uint64_t id = 0;
};

class Machine final : public Gpu::Simulation {
public:
    Machine();
    Holdings holdings() override;
    bool hasContext(int device) override;
    int deviceOf(const void* pointer) override;
    bool reachable(const void* pointer, int device) override;

    void start();
    Device& activate(int ordinal);
    void destroyContext(Device& device);

    // Streams.cpp
    std::shared_ptr<Queue> queueOf(CUstream stream);
    CUresult enqueue(CUstream stream, Work work);
    std::vector<Mark> allWork(int device);
    bool tryToReach(const std::vector<Mark>& marks);
    CUresult reach(const std::vector<Mark>& marks, int device);
    void runPromptWork();

    // Graphs.cpp
    CUresult forbiddenInCapture();
    CUresult touchLegacy(const Queue& queue);

    // Memory.cpp
    Region* regionOf(std::uintptr_t address, std::size_t bytes = 1);
    void releaseRegion(std::uintptr_t address);

    std::mutex mutex;
    std::condition_variable_any gateOpened;
    bool started = false;
    std::atomic<bool> ended{false};
    std::atomic<bool> forked{false};
    int freesWaiting = 0;
    std::unique_ptr<CallbackThread> userObjects;
    std::uint64_t nextId = 1;
    std::uint64_t wrongWords = 0;
    std::array<Device, 2> devices;
    std::vector<std::shared_ptr<Queue>> streams; ///< A handle is an index, and a free one is given out again first.
    std::map<std::pair<int, std::uint64_t>, std::shared_ptr<Queue>> defaultStreams;
    std::vector<std::shared_ptr<Queue>> queues; ///< Those that have a handle or work.
    std::map<CUevent, std::unique_ptr<Event>> events;
    std::map<const void*, std::shared_ptr<Graph>> graphs; ///< And executables, by handle.
    std::map<std::uintptr_t, Region> regions;
    std::map<std::uintptr_t, std::size_t> reservations;
    std::map<std::uint64_t, std::shared_ptr<void>> pages;
    std::size_t hostBytes = 0;
};

Machine& machine();
ThreadState& thisThread();

/// The current context's device. There must be one.
Device& current();

/// Ends the process unless the caller has kept to CUDA's rules.
void require(bool holds, const char* rule);

/// Refers to the body of a call, without allocating.
class Body {
public:
    template <class Function> Body(const Function& function) : call_(std::cref(function)) {}
    CUresult operator()() const { return call_(); }

private:
    std::function<CUresult()> call_;
};

/// Runs the body of a call that cannot be made to fail.
CUresult reliably(const Body& body);

/// Runs the body of a call, unless it is due to fail or the current device has faulted.
CUresult call(const Body& body);

/// The same for a call that the driver holds up while another thread's free waits for the device.
CUresult unlessHeldUp(const Body& body);
void awaitFrees();

/// Ends a capture without a graph.
CUresult spoil(Graph& graph);

/// Adds a node to the queue's capture.
CUresult addNode(Queue& queue, Node node);

/// The driver's calls on graphs that only programs make, by name; null for any other.
void* graphFunction(const std::string& name, bool perThread);

/// The driver's functions. Each file fills in its own.
using Driver = Mila::Dnn::Compute::Detail::Driver;
const Driver& functions();
void addStreamFunctions(Driver& cu);
void addGraphFunctions(Driver& cu);
void addMemoryFunctions(Driver& cu);
void addModuleFunctions(Driver& cu);

/// Runs the body of a runtime call, with the thread's device current. A failure becomes the last error.
cudaError_t runtime(const Body& body);

} // namespace Simulated
