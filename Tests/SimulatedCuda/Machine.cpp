// The simulated process, its contexts, and failures.
#include <Mila/Compute/Platform/System.hpp>
#include <SimulatedCuda/Machine.hpp>

#include <cstdio>
#include <cstdlib>

namespace Simulated {

Machine::Machine() {
    driverVersion = runtimeVersion = CUDART_VERSION;
    devices[1].ordinal = 1;
}

Machine& machine() {
    static auto* const one = new Machine;
    return *one;
}

// It outlives the thread, since destructors of statics still make calls.
ThreadState& thisThread() {
    thread_local ThreadState* state = nullptr;
    if (state == nullptr) {
        static auto* const all = new std::pair<std::mutex, std::deque<ThreadState>>;
        const std::scoped_lock lock(all->first);
        state = &all->second.emplace_back();
        state->id = all->second.size();
    }
    return *state;
}

void require(bool holds, const char* rule) {
    if (!holds) {
        std::fprintf(stderr, "simulated CUDA: %s\n", rule);
        std::abort();
    }
}

Device& current() {
    require(!thisThread().contexts.empty() && thisThread().contexts.back()->contextId != 0,
            "this call needs a living context to be current");
    return *thisThread().contexts.back();
}

void Machine::start() {
    if (!std::exchange(started, true)) {
        Mila::Dnn::Compute::Detail::System::onFork(nullptr, nullptr, [] { machine().forked = true; });
        std::atexit([] {
            const Unobserved unobserved;
            std::unique_lock lock(machine().mutex, std::defer_lock);
            if (!machine().forked) { // Other threads may still be making calls.
                lock.lock();
            }
            for (Device& device : machine().devices) {
                machine().destroyContext(device);
            }
            machine().ended = true;
        });
    }
}

namespace {

CUresult counted(const Body& body) {
    require(!machine().forked, "a forked child called the driver");
    const ScarceMemory::Exemption exemption;
    ++machine().calls;
    return machine().ended ? CUDA_ERROR_DEINITIALIZED : body();
}

} // namespace

CUresult reliably(const Body& body) {
    Machine& one = machine();
    thisThread();
    const Unobserved unobserved;
    return counted([&] {
        if (one.interleaves && one.calls % 16 == 0) {
            std::this_thread::yield();
        }
        const std::scoped_lock lock(one.mutex);
        one.start();
        return one.ended ? CUDA_ERROR_DEINITIALIZED : body();
    });
}

void awaitFrees() {
    require(machine().gateOpened.wait_for(machine().mutex, std::chrono::seconds(20),
                                          [] { return machine().freesWaiting == 0; }),
            "a call is held up by a free, which waits for a kernel that waits for the host");
}

CUresult unlessHeldUp(const Body& body) {
    return call([&] { return awaitFrees(), body(); });
}

CUresult call(const Body& body) {
    return reliably([&] {
        if (--machine().callsUntilFailure == 0) {
            return static_cast<CUresult>(machine().failure.load());
        }
        const auto& contexts = thisThread().contexts;
        return !contexts.empty() && contexts.back()->sticky != CUDA_SUCCESS ? contexts.back()->sticky : body();
    });
}

Device& Machine::activate(int ordinal) {
    Device& device = devices.at(static_cast<std::size_t>(ordinal));
    device.contextId = device.contextId != 0 ? device.contextId : nextId++;
    return device;
}

// Pages of virtual memory survive this, as they do on a real device.
void Machine::destroyContext(Device& device) {
    const auto onDevice = [&](const auto& object) { return object && object->device == device.ordinal; };
    std::erase_if(events, [&](const auto& entry) { return onDevice(entry.second); });
    std::erase_if(defaultStreams, [&](const auto& entry) { return onDevice(entry.second); });
    std::ranges::replace_if(streams, onDevice, std::shared_ptr<Queue>());
    for (const auto& queue : queues) {
        if (onDevice(queue)) {
            queue->done += std::exchange(queue->work, {}).size();
        }
    }
    std::erase_if(queues, onDevice);
    for (auto at = regions.begin(); at != regions.end();) {
        if (const auto region = at++;
            region->second.device == device.ordinal && region->second.kind != Region::Kind::mapped) {
            releaseRegion(region->first);
        }
    }
    if (forked) {
        static_cast<void>(device.hostFunctions.release()); // NOLINT(bugprone-unused-return-value): its thread is gone.
    }
    device.hostFunctions.reset();
    device.contextId = 0;
    device.sticky = CUDA_SUCCESS;
    device.peers.clear();
}

bool Machine::hasContext(int device) {
    const Unobserved unobserved;
    const std::scoped_lock lock(mutex);
    return devices.at(static_cast<std::size_t>(device)).contextId != 0;
}

namespace {

Device& deviceOf(CUcontext context) { return *reinterpret_cast<Device*>(context); }
CUcontext handleOf(Device& device) { return reinterpret_cast<CUcontext>(&device); }

/// Makes a call that only sets something.
template <class Action> CUresult simply(Action action) {
    return reliably([&] { return action(), CUDA_SUCCESS; });
}

/// Makes a call that concerns this thread alone, and takes no lock.
template <class Action> CUresult locally(Action action) {
    return counted([&] { return action(), CUDA_SUCCESS; });
}

void addContextFunctions(Driver& cu) {
    cu.CtxGetCurrent = [](CUcontext* out) {
        return locally(
            [=] { *out = thisThread().contexts.empty() ? nullptr : handleOf(*thisThread().contexts.back()); });
    };
    cu.CtxPushCurrent = [](CUcontext context) {
        return locally([=] { thisThread().contexts.push_back(&deviceOf(context)); });
    };
    cu.CtxPopCurrent = [](CUcontext* /*out*/) { return locally([] { thisThread().contexts.pop_back(); }); };
    cu.CtxGetDevice = [](CUdevice* out) { return simply([=] { *out = thisThread().contexts.back()->ordinal; }); };
    cu.CtxGetId = [](CUcontext context, unsigned long long* out) {
        return reliably(
            [=] { return (*out = deviceOf(context).contextId) != 0 ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED; });
    };
    cu.CtxSynchronize = [] {
        return call([] {
            for (const auto& queue : machine().queues) {
                if (queue->capture) {
                    return spoil(*queue->capture);
                }
            }
            return machine().reach(machine().allWork(current().ordinal), current().ordinal);
        });
    };
    cu.CtxEnablePeerAccess = [](CUcontext owner, unsigned /*flags*/) {
        return call([=] {
            return deviceOf(owner).peers.insert(current().ordinal).second ? CUDA_SUCCESS
                                                                          : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
        });
    };
    cu.DeviceCanAccessPeer = [](int* can, CUdevice device, CUdevice peer) {
        return simply([=] { *can = device != peer ? 1 : 0; });
    };
    cu.DevicePrimaryCtxRetain = [](CUcontext* out, CUdevice ordinal) {
        return call([=] { return ++deviceOf(*out = handleOf(machine().activate(ordinal))).retained, CUDA_SUCCESS; });
    };
    cu.DevicePrimaryCtxRelease = [](CUdevice ordinal) {
        return simply([=] {
            if (Device& device = machine().activate(ordinal); --device.retained == 0) {
                machine().destroyContext(device);
            }
        });
    };
    cu.DevicePrimaryCtxGetState = [](CUdevice ordinal, unsigned* /*flags*/, int* active) {
        return simply(
            [=] { *active = machine().devices.at(static_cast<std::size_t>(ordinal)).contextId != 0 ? 1 : 0; });
    };
    cu.ThreadExchangeStreamCaptureMode = [](CUstreamCaptureMode* mode) {
        return locally([=] { std::swap(*mode, thisThread().captureMode); });
    };
    cu.GetErrorName = cu.GetErrorString = [](CUresult error, const char** text) {
        *text = error == CUDA_ERROR_LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED" : "a simulated error";
        return CUDA_SUCCESS;
    };
    cu.DeviceGetAttribute = [](int* out, CUdevice_attribute attribute, CUdevice device) {
        constexpr int lastKnown = 135; // As a driver that is older than the toolkit.
        return reliably([=] {
            *out = attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
                       ? int{machine().virtualMemory}
                       : 1000 * (device + 1) + attribute;
            return attribute <= lastKnown ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
        });
    };
}

} // namespace

const Driver& functions() {
    static const Driver table = [] {
        Driver cu;
        addContextFunctions(cu);
        addStreamFunctions(cu);
        addGraphFunctions(cu);
        addMemoryFunctions(cu);
        addModuleFunctions(cu);
        return cu;
    }();
    return table;
}

} // namespace Simulated
