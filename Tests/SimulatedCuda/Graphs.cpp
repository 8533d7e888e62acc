// Simulated captures, graphs and user objects.
#include <SimulatedCuda/Machine.hpp>

#include <random>

namespace Simulated {
namespace {

using UserObject = std::shared_ptr<void>;

Node& nodeOf(CUgraphNode handle) { return *reinterpret_cast<Node*>(handle); }
CUgraphNode handleOf(Node& node) { return reinterpret_cast<CUgraphNode>(&node); }

CUstreamCaptureStatus statusOf(const Queue& queue) {
    if (!queue.capture) {
        return CU_STREAM_CAPTURE_STATUS_NONE;
    }
    return queue.capture->spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

/// Visits the nodes and all that they follow, each once and after those that it follows. Among branches it draws lots.
void inAnyOrder(std::vector<CUgraphNode> nodes, std::set<CUgraphNode>& done, const std::function<void(Node&)>& visit) {
    static std::minstd_rand lots;
    std::ranges::shuffle(nodes, lots);
    for (CUgraphNode node : nodes) {
        if (done.insert(node).second) {
            inAnyOrder(nodeOf(node).follows, done, visit);
            visit(nodeOf(node));
        }
    }
}

template <class Handle> Handle keep(const std::shared_ptr<Graph>& graph) {
    return reinterpret_cast<Handle>((machine().graphs[graph.get()] = graph).get());
}

CUresult endCapture(CUstream stream, CUgraph* out) {
    return reliably([=] {
        const auto origin = machine().queueOf(stream);
        const auto graph = origin->capture;
        require(graph != nullptr, "a capture was ended that had not begun");
        std::set<CUgraphNode> joined;
        inAnyOrder(origin->ends, joined, [](const Node& /*node*/) {});
        for (const auto& queue : machine().queues) {
            if (queue->capture == graph) {
                queue->capture.reset();
                queue->ends.clear();
            }
        }
        for (const auto& [handle, event] : machine().events) {
            if (event->capture == graph) {
                *event = {event->device, {}, nullptr, {}, false, true};
            }
        }
        const CUresult result = graph->spoiled                         ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                                : joined.size() != graph->nodes.size() ? CUDA_ERROR_STREAM_CAPTURE_UNJOINED
                                                                       : CUDA_SUCCESS;
        *out = result == CUDA_SUCCESS ? keep<CUgraph>(graph) : nullptr;
        return result;
    });
}

CUresult endOwnCapture(CUstream stream, CUgraph* out) {
    return endCapture(stream != nullptr ? stream : CU_STREAM_PER_THREAD, out);
}

CUresult create(CUgraph* out, unsigned /*flags*/) {
    return reliably([=] { return *out = keep<CUgraph>(std::make_shared<Graph>()), CUDA_SUCCESS; });
}

template <class Handle, class... Options> CUresult copy(Handle* out, CUgraph graph, Options... /*options*/) {
    return reliably(
        [=] { return *out = keep<Handle>(std::make_shared<Graph>(*machine().graphs.at(graph))), CUDA_SUCCESS; });
}

CUresult update(CUgraphExec executable, CUgraph graph, void* /*info*/) {
    return reliably([=] {
        Graph& updated = *machine().graphs.at(executable);
        updated.nodes = machine().graphs.at(graph)->nodes;
        updated.userObjects = machine().graphs.at(graph)->userObjects;
        return CUDA_SUCCESS;
    });
}

template <class Handle> CUresult destroy(Handle graph) {
    return reliably([=] { return require(machine().graphs.erase(graph) == 1, "no such graph"), CUDA_SUCCESS; });
}

CUresult launch(CUgraphExec handle, CUstream stream) {
    awaitFrees();
    Graph& executable = *machine().graphs.at(handle);
    machine().launchesWithUserObjects += executable.userObjects.empty() ? 0 : 1;
    Work work{[nodes = executable.nodes, kept = executable.userObjects] {
                  std::vector<CUgraphNode> all;
                  std::ranges::transform(nodes, std::back_inserter(all),
                                         [](const auto& node) { return handleOf(*node); });
                  std::set<CUgraphNode> done;
                  inAnyOrder(all, done, [](const Node& node) { node.run ? node.run() : void(); });
              },
              executable.launches, nullptr};
    for (const auto& node : executable.nodes) {
        if (node->awaited != nullptr) {
            require(machine().events.contains(node->awaited), "a graph waits for a destroyed event");
            std::ranges::copy(machine().events[node->awaited]->marks, std::back_inserter(work.after));
        }
    }
    const CUresult result = machine().enqueue(stream, std::move(work));
    executable.launches = {endOf(machine().queueOf(stream))};
    return result;
}

} // namespace

CUresult spoil(Graph& graph) {
    graph.spoiled = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult addNode(Queue& queue, Node node) {
    if (queue.capture->spoiled) {
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    }
    node.follows = std::move(queue.ends);
    queue.ends = {handleOf(*queue.capture->nodes.emplace_back(std::make_shared<Node>(std::move(node))))};
    return CUDA_SUCCESS;
}

CUresult Machine::forbiddenInCapture() {
    const ThreadState& thread = thisThread();
    CUresult result = CUDA_SUCCESS;
    for (const auto& queue : queues) {
        const Graph* graph = queue->capture.get();
        if (graph != nullptr && graph->mode != cudaStreamCaptureModeRelaxed &&
            thread.captureMode != CU_STREAM_CAPTURE_MODE_RELAXED &&
            (graph->thread == thread.id ||
             (graph->mode == cudaStreamCaptureModeGlobal && thread.captureMode == CU_STREAM_CAPTURE_MODE_GLOBAL))) {
            result = spoil(*queue->capture);
        }
    }
    return result;
}

CUresult Machine::touchLegacy(const Queue& queue) {
    for (const auto& other : queues) {
        if (queue.legacy && other->capture && other->blocking && other->device == queue.device) {
            return spoil(*other->capture), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
        }
    }
    return CUDA_SUCCESS;
}

void* graphFunction(const std::string& name, bool perThread) {
    const auto address = [](auto* function) { return reinterpret_cast<void*>(function); };
    return std::map<std::string, void*>{
        {"cuStreamEndCapture", address(perThread ? endOwnCapture : endCapture)},
        {"cuGraphCreate", address(create)},
        {"cuGraphClone", address(&copy<CUgraph>)},
        {"cuGraphInstantiateWithFlags", address(&copy<CUgraphExec, unsigned long long>)},
        {"cuGraphInstantiateWithParams", address(&copy<CUgraphExec, CUDA_GRAPH_INSTANTIATE_PARAMS*>)},
        {"cuGraphExecUpdate",
         address(+[](CUgraphExec e, CUgraph g, CUgraphExecUpdateResultInfo* info) { return update(e, g, info); })},
        {"cuGraphDestroy", address(&destroy<CUgraph>)},
        {"cuGraphExecDestroy", address(&destroy<CUgraphExec>)}}[name];
}

void addGraphFunctions(Driver& cu) {
    cu.StreamIsCapturing = [](CUstream stream, CUstreamCaptureStatus* out) {
        return call([=] { return *out = statusOf(*machine().queueOf(stream)), CUDA_SUCCESS; });
    };
    cu.StreamGetCaptureInfo = [](CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                 const CUgraphNode** nodes, const CUgraphEdgeData** /*edges*/, std::size_t* count) {
        return call([=] {
            const auto queue = machine().queueOf(stream);
            *status = statusOf(*queue);
            *id = queue->capture ? queue->capture->id : 0;
            *graph = reinterpret_cast<CUgraph>(queue->capture.get());
            *nodes = queue->ends.data();
            *count = queue->ends.size();
            return CUDA_SUCCESS;
        });
    };
    cu.StreamUpdateCaptureDependencies = [](CUstream stream, CUgraphNode* nodes, const CUgraphEdgeData* /*edges*/,
                                            std::size_t count, unsigned /*add*/) {
        return call([=] {
            return std::copy_n(nodes, count, std::back_inserter(machine().queueOf(stream)->ends)), CUDA_SUCCESS;
        });
    };
    cu.GraphNodeGetDependencies = [](CUgraphNode node, CUgraphNode* out, CUgraphEdgeData* /*edges*/,
                                     std::size_t* count) {
        return call([=] {
            *count = nodeOf(node).follows.size();
            std::copy_n(nodeOf(node).follows.begin(), out != nullptr ? *count : 0, out);
            return CUDA_SUCCESS;
        });
    };
    cu.GraphUpload = [](CUgraphExec executable, CUstream stream) {
        return unlessHeldUp([=] {
            return machine().enqueue(stream, {nullptr, machine().graphs.at(executable)->launches, nullptr, true});
        });
    };
    cu.UserObjectCreate = [](CUuserObject* out, void* pointer, CUhostFn destroy, unsigned /*count*/,
                             unsigned /*flags*/) {
        const auto callback = Callback::given(destroy, pointer);
        return call([=] {
            auto& thread = machine().userObjects;
            thread = thread ? std::move(thread) : std::make_unique<CallbackThread>();
            *out = reinterpret_cast<CUuserObject>(
                new UserObject(pointer, [&thread, callback](void* /*pointer*/) { thread->run(callback); }));
            return CUDA_SUCCESS;
        });
    };
    cu.UserObjectRelease = [](CUuserObject object, unsigned /*count*/) {
        return call([=] { return delete reinterpret_cast<UserObject*>(object), CUDA_SUCCESS; });
    };
    cu.GraphRetainUserObject = [](CUgraph graph, CUuserObject object, unsigned /*count*/, unsigned /*flags*/) {
        return call([=] {
            reinterpret_cast<Graph*>(graph)->userObjects[object].reset(reinterpret_cast<UserObject*>(object));
            return CUDA_SUCCESS;
        });
    };
    cu.GraphReleaseUserObject = [](CUgraph graph, CUuserObject object, unsigned /*count*/) {
        return call([=] {
            require(machine().graphs.at(graph)->userObjects.erase(object) != 0,
                    "a graph lost a user object that it did not have");
            return CUDA_SUCCESS;
        });
    };
}

} // namespace Simulated

using namespace Simulated;

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    return runtime([=] {
        return reliably([=] {
            Graph& graph = *(machine().queueOf(stream)->capture = std::make_shared<Graph>());
            graph.id = machine().nextId++;
            graph.thread = thisThread().id;
            graph.mode = mode;
            return CUDA_SUCCESS;
        });
    });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, std::size_t* count) {
    return runtime(
        [=] { return reliably([=] { return *count = machine().graphs.at(graph)->nodes.size(), CUDA_SUCCESS; }); });
}

// clang-format off
#define FORWARD(name, parameters, result) cudaError_t name parameters { return runtime([=] { return result; }); }
FORWARD(cudaStreamEndCapture, (cudaStream_t s, cudaGraph_t* out), endCapture(s, out))
FORWARD(cudaStreamEndCapture_ptsz, (cudaStream_t s, cudaGraph_t* out), endOwnCapture(s, out))
FORWARD(cudaGraphCreate, (cudaGraph_t* out, unsigned flags), create(out, flags))
FORWARD(cudaGraphClone, (cudaGraph_t* out, cudaGraph_t g), copy(out, g))
FORWARD(cudaGraphInstantiate, (cudaGraphExec_t* out, cudaGraph_t g, unsigned long long), copy(out, g))
FORWARD(cudaGraphInstantiateWithFlags, (cudaGraphExec_t* out, cudaGraph_t g, unsigned long long), copy(out, g))
FORWARD(cudaGraphInstantiateWithParams, (cudaGraphExec_t* out, cudaGraph_t g, cudaGraphInstantiateParams*), copy(out, g))
FORWARD(cudaGraphInstantiateWithParams_ptsz, (cudaGraphExec_t* out, cudaGraph_t g, cudaGraphInstantiateParams*), copy(out, g))
FORWARD(cudaGraphExecUpdate, (cudaGraphExec_t e, cudaGraph_t g, cudaGraphExecUpdateResultInfo* info), update(e, g, info))
FORWARD(cudaGraphDestroy, (cudaGraph_t g), destroy(g))
FORWARD(cudaGraphExecDestroy, (cudaGraphExec_t e), destroy(e))
FORWARD(cudaGraphLaunch, (cudaGraphExec_t e, cudaStream_t s), reliably([=] { return launch(e, s); }))
// clang-format on
}
