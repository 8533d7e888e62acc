// The calls of the CUDA runtime that the library, the tests and PyTorch's base library make.
#include <SimulatedCuda/Machine.hpp>

#include <cstring>
#include <numeric>

using namespace Simulated;

namespace {

cudaError_t note(CUresult result) {
    return result == CUDA_SUCCESS ? cudaSuccess : thisThread().lastError = static_cast<cudaError_t>(result);
}

cudaError_t runtimeCall(const Body& body) {
    return runtime([&] { return call(body); });
}

} // namespace

cudaError_t Simulated::runtime(const Body& body) {
    reliably([] {
        auto& contexts = thisThread().contexts;
        Device& device = machine().activate(contexts.empty() ? 0 : contexts.back()->ordinal);
        device.retained += 1; // The runtime never lets go.
        contexts.resize(std::max<std::size_t>(contexts.size(), 1), &device);
        return CUDA_SUCCESS;
    });
    return note(body());
}

extern "C" {

cudaError_t cudaDriverGetVersion(int* out) { return *out = machine().driverVersion, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* out) { return *out = machine().runtimeVersion, cudaSuccess; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "a simulated error"; }
cudaError_t cudaGetLastError() { return std::exchange(thisThread().lastError, cudaSuccess); }
cudaError_t cudaGetDevice(int* out) {
    return *out = thisThread().contexts.empty() ? 0 : thisThread().contexts.back()->ordinal, cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* out) {
    return note(reliably([=] { return (*out = machine().deviceCount) != 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* wanted, void** out, unsigned /*version*/,
                                             unsigned long long flags, cudaDriverEntryPointQueryResult* /*status*/) {
#define ADD(name, version) {"cu" #name, reinterpret_cast<void*>(functions().name)},
    *out = graphFunction(wanted, flags == cudaEnablePerThreadDefaultStream);
    *out = *out != nullptr ? *out : std::map<std::string, void*>{MILA_COMPUTE_DRIVER_FUNCTIONS(ADD)}.at(wanted);
#undef ADD
    return cudaSuccess;
}

// Every word differs, so a field that is read from the wrong place shows.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
    std::array<int, sizeof(cudaDeviceProp) / sizeof(int)> words{};
    std::iota(words.begin(), words.end(), 1 + device);
    *out = std::bit_cast<cudaDeviceProp>(words);
    std::snprintf(out->name, sizeof out->name, "Simulated GPU %d", device);
    out->totalGlobalMem = deviceBytes;
    out->concurrentManagedAccess = int{machine().concurrentManagedAccess};
    out->hostRegisterSupported = int{machine().hostRegister};
    out->pageableMemoryAccessUsesHostPageTables = 0;
    return note(reliably([] { return CUDA_SUCCESS; }));
}

cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr attribute, int device) {
    return note(functions().DeviceGetAttribute(out, std::bit_cast<CUdevice_attribute>(attribute), device));
}

cudaError_t cudaSetDevice(int device) {
    reliably([=] { return thisThread().contexts = {&machine().activate(device)}, CUDA_SUCCESS; });
    return runtime([] { return CUDA_SUCCESS; });
}

cudaError_t cudaDeviceSynchronize() {
    return runtimeCall([] { return machine().reach(machine().allWork(current().ordinal), current().ordinal); });
}
cudaError_t cudaDeviceReset() {
    return runtimeCall([] { return machine().destroyContext(current()), CUDA_SUCCESS; });
}
cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
    return runtime([=] { return functions().MemGetInfo(free, total); });
}
cudaError_t cudaMalloc(void** out, std::size_t bytes) {
    return runtime([=] { return functions().MemAlloc(reinterpret_cast<CUdeviceptr*>(out), bytes); });
}
cudaError_t cudaFree(void* block) {
    return runtime([=] { return functions().MemFree(reinterpret_cast<CUdeviceptr>(block)); });
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned flags) {
    return runtime([=] { return functions().StreamCreateWithPriority(out, flags, 0); });
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    return *least = 0, *greatest = -1, cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned flags, int /*priority*/) {
    return cudaStreamCreateWithFlags(out, flags);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* out) {
    return runtime(
        [=] { return functions().StreamIsCapturing(stream, reinterpret_cast<CUstreamCaptureStatus*>(out)); });
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    return note(functions().ThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)));
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return runtime([=] { return functions().StreamDestroy(stream); });
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return runtime([=] { return functions().StreamSynchronize(stream); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return runtime([=] { return functions().StreamWaitEvent(stream, event, flags); });
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned flags) {
    return runtime([=] { return functions().EventCreate(out, flags); });
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return runtime([=] { return functions().EventDestroy(event); });
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return runtime([=] { return functions().EventRecord(event, stream); });
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
    return runtime([=] { return functions().EventQuery(event); });
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return runtime([=] { return functions().EventSynchronize(event); });
}
cudaError_t cudaEventElapsedTime(float* out, cudaEvent_t start, cudaEvent_t end) {
    return runtime([=] { return functions().EventElapsedTime(out, start, end); });
}
cudaError_t cudaHostRegister(void* start, std::size_t bytes, unsigned flags) {
    return runtime([=] { return functions().MemHostRegister(start, bytes, flags); });
}
cudaError_t cudaHostUnregister(void* start) {
    return runtime([=] { return functions().MemHostUnregister(start); });
}
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* out, void* start) {
    return runtimeCall([=] {
        const auto region = machine().regions.find(reinterpret_cast<std::uintptr_t>(start));
        *out = {};
        return region != machine().regions.end() && region->second.kind == Region::Kind::device
                   ? CUDA_SUCCESS
                   : CUDA_ERROR_INVALID_VALUE;
    });
}
cudaError_t cudaMemsetAsync(void* start, int value, std::size_t bytes, cudaStream_t stream) {
    return runtime([=] {
        return functions().MemsetD8Async(reinterpret_cast<CUdeviceptr>(start), static_cast<unsigned char>(value), bytes,
                                         stream);
    });
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
    return runtime([=] {
        return functions().MemcpyAsync(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), bytes,
                                       stream);
    });
}
cudaError_t cudaMemcpyPeerAsync(void* to, int /*toDevice*/, const void* from, int /*fromDevice*/, std::size_t bytes,
                                cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}
}
