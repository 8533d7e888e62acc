// Simulated streams and events.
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

CUresult recordEvent(CUevent handle, CUstream stream) {
    Event& event = eventOf(handle);
    const auto queue = machine().queueOf(stream);
    require(event.device == queue->device, "an event was recorded on another device's stream");
    const CUresult result = queue->capture ? CUDA_SUCCESS : machine().enqueue(stream, {nullptr, {}, nullptr, true});
    if (result != CUDA_SUCCESS || (queue->capture && queue->capture->spoiled)) {
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    }
    event = {event.device, {endOf(queue)}, queue->capture, queue->ends};
    machine().runPromptWork();
    return CUDA_SUCCESS;
}

CUresult queryEvent(CUevent handle) {
    Event& event = eventOf(handle);
    if (const CUresult result = event.capture ? spoil(*event.capture) : machine().forbiddenInCapture();
        result != CUDA_SUCCESS) {
        return result;
    }
    if (event.stale) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    const auto passed = [](const Mark& mark) { return mark.queue->done >= mark.position; };
    const bool mayRun = std::exchange(event.asked, true) || std::ranges::all_of(event.marks, passed);
    const bool reached = mayRun && machine().tryToReach(event.marks);
    machine().runPromptWork();
    return reached ? current().sticky : CUDA_ERROR_NOT_READY;
}

CUresult waitForEvent(CUstream stream, CUevent handle, unsigned flags) {
    const Event& event = eventOf(handle);
    const auto queue = machine().queueOf(stream);
    if (event.capture) {
        if (queue->legacy || (queue->capture && queue->capture != event.capture)) {
            return spoil(*event.capture);
        }
        queue->capture = event.capture;
        std::ranges::copy(event.ends, std::back_inserter(queue->ends));
        return CUDA_SUCCESS;
    }
    if (queue->capture) {
        return flags == CU_EVENT_WAIT_EXTERNAL ? addNode(*queue, {nullptr, {}, handle}) : spoil(*queue->capture);
    }
    return machine().enqueue(stream, {nullptr, event.marks, nullptr, true});
}

/// Answers a question that ends a capture of the stream, or of one that it joins.
template <class Answer> CUresult ask(CUstream stream, bool evenInCapture, Answer answer) {
    return call([=] {
        const auto queue = machine().queueOf(stream);
        const CUresult result =
            queue->capture && !evenInCapture ? spoil(*queue->capture) : machine().touchLegacy(*queue);
        return result != CUDA_SUCCESS ? result : answer(queue);
    });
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
        return addNode(*queue, {std::move(work.run), {}});
    }
    if (const CUresult result = touchLegacy(*queue); result != CUDA_SUCCESS) {
        return result;
    }
    // Work on the legacy stream, even an event, follows all blocking streams, and they follow it.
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
            if (!tryToReach(work.after) || (work.gate && *work.gate == 0) || (work.ready && !work.ready())) {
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
    const auto until = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    while (!gateOpened.wait_for(mutex, std::chrono::milliseconds(1), [&] { return tryToReach(marks); })) {
        require(std::chrono::steady_clock::now() < until, "the host waits for a kernel that waits for the host");
        // A wait for a value may be for any work of this process's own.
        const auto waitsForValue = [](const auto& queue) { return !queue->work.empty() && queue->work.front().ready; };
        for (const Mark& mark : std::ranges::any_of(queues, waitsForValue) ? allWork(device) : std::vector<Mark>()) {
            tryToReach({mark});
        }
    }
    runPromptWork();
    return devices.at(static_cast<std::size_t>(device)).sticky;
}

void Machine::runPromptWork() {
    const auto passed = [](const Mark& mark) { return mark.queue->done >= mark.position; };
    for (bool ran = true; std::exchange(ran, false);) {
        for (const auto& queue : queues) {
            while (!queue->work.empty() && queue->work.front().prompt &&
                   std::ranges::all_of(queue->work.front().after, passed)) {
                ran = tryToReach({{queue, queue->done + 1}});
            }
        }
    }
}

void addStreamFunctions(Driver& cu) {
    cu.StreamCreateWithPriority = [](CUstream* out, unsigned flags, int /*priority*/) {
        return unlessHeldUp([=] {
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
            queue->ends.clear();
            std::ranges::replace(machine().streams, queue, std::shared_ptr<Queue>());
            return CUDA_SUCCESS;
        });
    };
    cu.StreamGetCtx = [](CUstream stream, CUcontext* out) {
        return ask(stream, true, [=](const auto& queue) {
            return *out = reinterpret_cast<CUcontext>(&machine().activate(queue->device)), CUDA_SUCCESS;
        });
    };
    cu.StreamGetGreenCtx = [](CUstream stream, CUgreenCtx* out) {
        return ask(stream, true, [=](const auto& /*queue*/) { return *out = nullptr, CUDA_SUCCESS; });
    };
    cu.StreamGetId = [](CUstream stream, unsigned long long* out) {
        return ask(stream, false, [=](const auto& queue) { return *out = queue->id, CUDA_SUCCESS; });
    };
    cu.StreamSynchronize = [](CUstream stream) {
        return ask(stream, false, [=](const auto& queue) {
            machine().enqueue(stream, {}); // So that it follows what the stream follows.
            return machine().reach({endOf(queue)}, queue->device);
        });
    };
    cu.StreamWaitEvent = [](CUstream stream, CUevent event, unsigned flags) {
        return call([=] { return waitForEvent(stream, event, flags); });
    };
    cu.LaunchHostFunc = [](CUstream stream, CUhostFn function, void* argument) {
        const auto callback = Callback::given(function, argument);
        return unlessHeldUp([=] {
            auto& thread = machine().activate(machine().queueOf(stream)->device).hostFunctions;
            thread = thread ? std::move(thread) : std::make_unique<CallbackThread>();
            const CUresult result =
                machine().enqueue(stream, {[&thread, callback] { thread->run(callback); }, {}, nullptr, true});
            return machine().runPromptWork(), result;
        });
    };
    cu.StreamAddCallback = [](CUstream stream, CUstreamCallback function, void* argument, unsigned /*flags*/) {
        using Call = std::pair<CUstreamCallback, void*>;
        auto bound = (ScarceMemory::Exemption(), std::make_unique<Call>(function, argument));
        const auto run = [](void* own) {
            const std::unique_ptr<Call> call(static_cast<Call*>(own));
            call->first(nullptr, CUDA_SUCCESS, call->second);
        };
        const CUresult result = functions().LaunchHostFunc(stream, run, bound.get());
        std::ignore = result == CUDA_SUCCESS ? bound.release() : nullptr;
        return result;
    };
    cu.StreamWaitValue32 = [](CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned /*flags*/) {
        return unlessHeldUp([=] {
            require(machine().regionOf(address) != nullptr, "a stream waits on memory that the device cannot reach");
            const auto* word =
                reinterpret_cast<const std::atomic<cuuint32_t>*>(address); // NOLINT(performance-no-int-to-ptr)
            return machine().enqueue(stream, {.run = {}, .after = {}, .gate = {}, .ready = [=] {
                                                  return static_cast<std::int32_t>(*word - value) >= 0;
                                              }});
        });
    };
    cu.EventCreate = [](CUevent* out, unsigned /*flags*/) {
        return unlessHeldUp([=] {
            *out = reinterpret_cast<CUevent>(machine().nextId++); // NOLINT(performance-no-int-to-ptr)
            (machine().events[*out] = std::make_unique<Event>())->device = current().ordinal;
            return CUDA_SUCCESS;
        });
    };
    cu.EventDestroy = [](CUevent event) {
        return call([=] { return eventOf(event), machine().events.erase(event), CUDA_SUCCESS; });
    };
    cu.EventRecord = [](CUevent event, CUstream stream) {
        return unlessHeldUp([=] { return recordEvent(event, stream); });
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
}

} // namespace Simulated
