#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/Libraries.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Platform/System.hpp>

#include <cuda_runtime_api.h>
#include <fmt/format.h>

#include <list>
#include <mutex>
#include <vector>

namespace Mila::Dnn::Compute::Detail {
namespace {

using Cause = CudaError::Cause;

constexpr int oldestDriver = 12050;

struct DriverState {
    static constexpr const char* processName = "Driver";

    DriverState() {
        System::onFork(nullptr, nullptr, [] {
            if (auto& state = processWide<DriverState>(); state.started || state.starting != 0) {
                state.forked = true;
            }
        });
    }

    std::atomic<int> starting{0}; ///< Threads that may hold the locks of the first call.
    std::atomic<bool> started{false};
    std::atomic<bool> usable{false};
    std::atomic<bool> forked{false};
    std::mutex mutex;
    std::list<std::function<CUresult()>> refused;
};

// Before any thread can fork while another is half-way through making it.
MILA_COMPUTE_AT_LOAD(makeDriverState) { processWide<DriverState>(); }

std::string versionText(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

// The versions come first: asking for them works without a driver, and sets no error.
int checkVersions() {
    int runtime = 0;
    int installed = 0;
    if (cudaDriverGetVersion(&installed) != cudaSuccess || installed == 0) {
        throw CudaError(Cause::noDriver,
                        fmt::format("no NVIDIA driver is installed ({} was not found)", System::driverFile));
    }
    if (const int needed = std::max(oldestDriver, CUDART_VERSION / 1000 * 1000); installed < needed) {
        throw CudaError(Cause::oldDriver,
                        fmt::format("the NVIDIA driver is too old: it supports CUDA {}, and this program needs {}",
                                    versionText(installed), versionText(needed)));
    }
    if (cudaRuntimeGetVersion(&runtime) == cudaSuccess && runtime / 1000 != CUDART_VERSION / 1000) {
        throw CudaError(
            Cause::otherToolkit,
            fmt::format(
                "MilaCompute was built with CUDA {} but is linked with the CUDA {} runtime: build both with one toolkit",
                versionText(CUDART_VERSION), versionText(runtime)));
    }
    return installed;
}

template <class Function> void load(Function& function, const char* name, unsigned version) {
    void* address = nullptr;
    if (cudaGetDriverEntryPointByVersion(name, &address, version, cudaEnableLegacyStream, nullptr) != cudaSuccess ||
        address == nullptr) {
        throw CudaError(Cause::oldDriver, fmt::format("the NVIDIA driver is too old: it has no {}", name));
    }
    function = reinterpret_cast<Function>(address);
}

Driver start() {
    Driver loaded;
    loaded.version = checkVersions();
    processWide<DriverState>().started = true;
    const cudaError_t result = cudaGetDeviceCount(&loaded.deviceCount);
    if (result == cudaErrorNoDevice || (result == cudaSuccess && loaded.deviceCount == 0)) {
        throw CudaError(Cause::noDevice, "the NVIDIA driver shows no GPU (see CUDA_VISIBLE_DEVICES)", result);
    }
    if (result != cudaSuccess) {
        throw CudaError(Cause::call, fmt::format("CUDA cannot start: {}", cudaGetErrorString(result)), result);
    }
#define MILA_COMPUTE_LOAD(name, version) load(loaded.name, "cu" #name, version);
    MILA_COMPUTE_DRIVER_FUNCTIONS(MILA_COMPUTE_LOAD)
#undef MILA_COMPUTE_LOAD
    processWide<DriverState>().usable = true;
    return loaded;
}

[[MILA_COMPUTE_NOINLINE]] const Driver& startOnce() {
    ++processWide<DriverState>().starting;
    const ScopeExit atEnd([] { --processWide<DriverState>().starting; });
    static const Driver loaded = start();
    return loaded;
}

} // namespace

bool forked() noexcept { return processWide<DriverState>().forked.load(std::memory_order_relaxed); }

bool driverIsInUse() noexcept { return processWide<DriverState>().usable.load(std::memory_order_relaxed) && !forked(); }

const Driver& driver() {
    if (forked()) [[unlikely]] {
        throw CudaError(
            Cause::forked,
            "CUDA cannot be used in a process that was forked after CUDA started: start the child with exec, or fork earlier");
    }
    static constinit std::atomic<const Driver*> known{nullptr};
    const Driver* loaded = known.load(std::memory_order_acquire);
    return loaded != nullptr ? *loaded : *(known = &startOnce());
}

void checkOrdinal(int device) {
    if (const int count = driver().deviceCount; device < 0 || device >= count) {
        throw CudaError(Cause::badOrdinal,
                        fmt::format("there is no CUDA device {}: the ordinals here are 0 to {}", device, count - 1));
    }
}

void fail(CUresult result, const char* call) {
    const char* name = nullptr;
    const char* text = nullptr;
    if (driver().GetErrorName(result, &name) != CUDA_SUCCESS ||
        driver().GetErrorString(result, &text) != CUDA_SUCCESS) {
        name = text = "unknown error";
    }
    const bool sticky = result == CUDA_ERROR_ILLEGAL_ADDRESS || result == CUDA_ERROR_LAUNCH_TIMEOUT ||
                        result == CUDA_ERROR_ASSERT ||
                        (result >= CUDA_ERROR_HARDWARE_STACK_ERROR && result <= CUDA_ERROR_LAUNCH_FAILED);
    throw CudaError(
        Cause::call,
        fmt::format("{} failed with {}: {}{}", call, name, text,
                    sticky ? " (an earlier kernel faulted, and the process cannot use this device again)" : ""),
        result);
}

void checkAllocation(CUresult result, const char* call) {
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
        throw std::bad_alloc();
    }
    check(result, call);
}

bool tryToRelease(const std::function<CUresult()>& release) noexcept {
    if (forked()) {
        return true;
    }
    const RelaxedCapture relaxed;
    const CUresult result = release();
    return result == CUDA_SUCCESS || result == CUDA_ERROR_DEINITIALIZED;
}

void retryLater(std::function<CUresult()> release) {
    auto& state = processWide<DriverState>();
    const std::scoped_lock lock(state.mutex);
    state.refused.push_back(std::move(release));
}

void retryDisposals() noexcept {
    auto& state = processWide<DriverState>();
    std::unique_lock lock(state.mutex);
    std::list<std::function<CUresult()>> refused = std::exchange(state.refused, {});
    lock.unlock();
    refused.remove_if(tryToRelease);
    lock.lock();
    state.refused.splice(state.refused.begin(), refused);
}

} // namespace Mila::Dnn::Compute::Detail
