// Simulated streams, events and captures.
#include <SimulatedCuda/Machine.hpp>

namespace Simulated {
namespace {

constexpr std::uintptr_t firstHandle = 0x100;

Event& eventOf(CUevent handle) {
    require(machine().events.contains(handle), "a destroyed event was used");
    return *machine().events[handle];
}

std::shared_ptr<Queue> makeQueue(bool blocking, bool legacy) {
    std::erase_if(machine().queues, [](const auto& queue) { return queue.use_count() == 1 && queue->work.empty(); });
    auto queue = machine().queues.emplace_back(std::make_shared<Queue>());
    queue->id = machine().nextId++;
    queue->device = current().ordinal;
    queue->blocking = blocking;
    queue->legacy = legacy;
    return queue;
}

CUresult spoil(Graph& graph) {
    graph.spoiled = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult recordEvent(CUevent handle, CUstream stream) {
    Event& event = eventOf(handle);
    const auto queue = machine().queueOf(stream);
    require(event.device == queue->device, "an event was recorded on another device's stream");
    if (!queue->capture) {
        machine().enqueue(stream, {});
    }
    event = {event.device, {endOf(queue)}, queue->capture};
    return CUDA_SUCCESS;
}

CUresult recordContext(CUcontext context, CUevent handle) {
    const int device = reinterpret_cast<Device*>(context)->ordinal;
    for (const auto& queue : machine().queues) {
        if (queue->capture && queue->device == device) {
            return spoil(*queue->capture);
        }
    }
    eventOf(handle) = {device, machine().allWork(device), nullptr};
    return CUDA_SUCCESS;
}

CUresult queryEvent(CUevent handle) {
    Event& event = eventOf(handle);
    if (const CUresult result = event.capture ? spoil(*event.capture) : machine().forbiddenInCapture();
        result != CUDA_SUCCESS) {
        return result;
    }
    const auto passed = [](const Mark& mark) {
        const auto idle = [](const Work& work) { return !work.run && !work.gate && work.after.empty(); };
        const auto& work = mark.queue->work;
        return mark.queue->done >= mark.position ||
               std::all_of(work.begin(), work.begin() + static_cast<std::ptrdiff_t>(mark.position - mark.queue->done),
                           idle);
    };
    const bool mayRun = std::exchange(event.asked, true) || std::ranges::all_of(event.marks, passed);
    return mayRun && machine().tryToReach(event.marks) ? current().sticky : CUDA_ERROR_NOT_READY;
}

CUresult waitForEvent(CUstream stream, CUevent handle) {
    const Event& event = eventOf(handle);
    const auto queue = machine().queueOf(stream);
    if (event.capture) {
        queue->capture = event.capture;
        return CUDA_SUCCESS;
    }
    return queue->capture ? spoil(*queue->capture) : machine().enqueue(stream, {nullptr, event.marks, nullptr});
}

CUstreamCaptureStatus statusOf(const Queue& queue) {
    if (!queue.capture) {
        return CU_STREAM_CAPTURE_STATUS_NONE;
    }
    return queue.capture->spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

} // namespace

std::shared_ptr<Queue> Machine::queueOf(CUstream stream) {
    if (const auto number = reinterpret_cast<std::uintptr_t>(stream); number >= firstHandle) {
        require(streams.at(number - firstHandle) != nullptr, "a destroyed stream was used");
        return streams[number - firstHandle];
    }
    const bool legacy = stream != CU_STREAM_PER_THREAD;
    auto& queue = defaultStreams[{current().ordinal, legacy ? 0 : thisThread().id}];
    return queue = queue ? queue : makeQueue(true, legacy);
}

CUresult Machine::enqueue(CUstream stream, Work work) {
    const auto queue = queueOf(stream);
    if (queue->capture) {
        queue->capture->nodes.push_back(std::move(work.run));
        return queue->capture->spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
    }
    for (const auto& other : queues) {
        if (other != queue && other->device == queue->device && other->blocking && queue->blocking &&
            (other->legacy || queue->legacy) && !other->work.empty()) {
            work.after.push_back(endOf(other));
        }
    }
    queue->work.push_back(std::move(work));
    return CUDA_SUCCESS;
}

std::vector<Mark> Machine::allWork(int device) {
    std::vector<Mark> marks;
    for (const auto& queue : queues) {
        if (queue->device == device && !queue->work.empty()) {
            marks.push_back(endOf(queue));
        }
    }
    return marks;
}

bool Machine::tryToReach(const std::vector<Mark>& marks) {
    for (const auto& [queue, position] : marks) {
        for (; queue->done < position; ++queue->done, queue->work.pop_front()) {
            const Work& work = queue->work.front();
            if (!tryToReach(work.after) || (work.gate && *work.gate == 0)) {
                return false;
            }
            if (work.run) {
                work.run();
            }
        }
    }
    return true;
}

CUresult Machine::reach(const std::vector<Mark>& marks, int device) {
    if (const CUresult result = forbiddenInCapture(); result != CUDA_SUCCESS) {
        return result;
    }
    require(gateOpened.wait_for(mutex, std::chrono::seconds(20), [&] { return tryToReach(marks); }),
            "the host waits for a kernel that waits for the host");
    return devices.at(static_cast<std::size_t>(device)).sticky;
}

CUresult Machine::forbiddenInCapture() {
    for (const auto& queue : queues) {
        if (queue->capture && queue->capture->mode == cudaStreamCaptureModeGlobal &&
            thisThread().captureMode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
            return spoil(*queue->capture);
        }
    }
    return CUDA_SUCCESS;
}

void addStreamFunctions(Driver& cu) {
    cu.StreamCreateWithPriority = [](CUstream* out, unsigned flags, int /*priority*/) {
        return call([=] {
            auto& streams = machine().streams;
            const auto index =
                static_cast<std::size_t>(std::ranges::find(streams, std::shared_ptr<Queue>()) - streams.begin());
            (index < streams.size() ? streams[index] : streams.emplace_back()) =
                makeQueue((flags & CU_STREAM_NON_BLOCKING) == 0, false);
            *out = reinterpret_cast<CUstream>(firstHandle + index); // NOLINT(performance-no-int-to-ptr)
            return CUDA_SUCCESS;
        });
    };
    cu.StreamDestroy = [](CUstream stream) {
        return call([=] {
            const auto queue = machine().queueOf(stream);
            queue->capture.reset();
            std::ranges::replace(machine().streams, queue, std::shared_ptr<Queue>());
            return CUDA_SUCCESS;
        });
    };
    cu.StreamGetCtx = [](CUstream stream, CUcontext* out) {
        return call([=] {
            return *out = reinterpret_cast<CUcontext>(&machine().activate(machine().queueOf(stream)->device)),
                   CUDA_SUCCESS;
        });
    };
    cu.StreamGetId = [](CUstream stream, unsigned long long* out) {
        return call([=] {
            const auto queue = machine().queueOf(stream);
            *out = queue->id;
            return queue->capture ? spoil(*queue->capture) : CUDA_SUCCESS;
        });
    };
    cu.StreamIsCapturing = [](CUstream stream, CUstreamCaptureStatus* out) {
        return call([=] { return *out = statusOf(*machine().queueOf(stream)), CUDA_SUCCESS; });
    };
    cu.StreamGetCaptureInfo = [](CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                 const CUgraphNode** /*nodes*/, const CUgraphEdgeData** /*edges*/,
                                 std::size_t* /*count*/) {
        return call([=] {
            const auto queue = machine().queueOf(stream);
            *status = statusOf(*queue);
            *id = queue->capture ? queue->capture->id : 0;
            *graph = reinterpret_cast<CUgraph>(queue->capture.get());
            return CUDA_SUCCESS;
        });
    };
    cu.StreamSynchronize = [](CUstream stream) {
        return call([=] {
            const auto queue = machine().queueOf(stream);
            return queue->capture ? spoil(*queue->capture) : machine().reach({endOf(queue)}, queue->device);
        });
    };
    cu.StreamWaitEvent = [](CUstream stream, CUevent event, unsigned /*flags*/) {
        return call([=] { return waitForEvent(stream, event); });
    };
    cu.EventCreate = [](CUevent* out, unsigned /*flags*/) {
        return call([=] {
            *out = reinterpret_cast<CUevent>(machine().nextId++); // NOLINT(performance-no-int-to-ptr)
            (machine().events[*out] = std::make_unique<Event>())->device = current().ordinal;
            return CUDA_SUCCESS;
        });
    };
    cu.EventDestroy = [](CUevent event) {
        return call([=] { return eventOf(event), machine().events.erase(event), CUDA_SUCCESS; });
    };
    cu.EventRecord = [](CUevent event, CUstream stream) { return call([=] { return recordEvent(event, stream); }); };
    cu.CtxRecordEvent = [](CUcontext context, CUevent event) {
        return call([=] { return recordContext(context, event); });
    };
    cu.EventQuery = [](CUevent event) { return call([=] { return queryEvent(event); }); };
    cu.EventSynchronize = [](CUevent event) {
        return call([=] { return machine().reach(std::vector(eventOf(event).marks), eventOf(event).device); });
    };
    cu.EventElapsedTime = [](float* out, CUevent start, CUevent end) {
        return call([=] {
            return *out = static_cast<float>(eventOf(end).marks.at(0).position - eventOf(start).marks.at(0).position),
                   CUDA_SUCCESS;
        });
    };
    using UserObject = std::shared_ptr<void>;
    cu.UserObjectCreate = [](CUuserObject* out, void* pointer, CUhostFn destroy, unsigned /*count*/,
                             unsigned /*flags*/) {
        return call(
            [=] { return *out = reinterpret_cast<CUuserObject>(new UserObject(pointer, destroy)), CUDA_SUCCESS; });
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
            return machine().graphs.at(graph)->userObjects.erase(object) != 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
        });
    };
}

} // namespace Simulated
