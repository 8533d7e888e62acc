#pragma once

#include <Mila/Compute/Cuda/CudaError.hpp>

#include <cuda.h>
#include <cudaTypedefs.h>

#include <functional>

/// Once started, the library calls the driver and not the runtime, so CUDA's current device and last error stay as they
/// are.
namespace Mila::Dnn::Compute::Detail {

// Each function, with the version of its signature.
#define MILA_COMPUTE_DRIVER_FUNCTIONS(X)      \
    X(CtxEnablePeerAccess, 4000)              \
    X(CtxGetCurrent, 4000)                    \
    X(CtxGetId, 12000)                        \
    X(CtxPopCurrent, 4000)                    \
    X(CtxPushCurrent, 4000)                   \
    X(CtxGetDevice, 2000)                     \
    X(CtxSynchronize, 2000)                   \
    X(DeviceCanAccessPeer, 4000)              \
    X(DeviceGetAttribute, 2000)               \
    X(DevicePrimaryCtxGetState, 7000)         \
    X(DevicePrimaryCtxRelease, 11000)         \
    X(DevicePrimaryCtxRetain, 7000)           \
    X(EventCreate, 2000)                      \
    X(EventDestroy, 4000)                     \
    X(EventElapsedTime, 2000)                 \
    X(EventQuery, 2000)                       \
    X(EventRecord, 2000)                      \
    X(EventSynchronize, 2000)                 \
    X(GetErrorName, 6000)                     \
    X(GetErrorString, 6000)                   \
    X(GraphNodeGetDependencies, 12030)        \
    X(GraphReleaseUserObject, 11030)          \
    X(GraphRetainUserObject, 11030)           \
    X(GraphUpload, 11010)                     \
    X(LaunchHostFunc, 10000)                  \
    X(LaunchKernel, 4000)                     \
    X(MemAddressFree, 10020)                  \
    X(MemAddressReserve, 10020)               \
    X(MemAdvise, 12020)                       \
    X(MemAlloc, 3020)                         \
    X(MemAllocManaged, 6000)                  \
    X(MemCreate, 10020)                       \
    X(MemExportToShareableHandle, 10020)      \
    X(MemFree, 3020)                          \
    X(MemFreeHost, 2000)                      \
    X(MemGetAllocationGranularity, 10020)     \
    X(MemGetInfo, 3020)                       \
    X(MemHostAlloc, 2020)                     \
    X(MemHostGetDevicePointer, 3020)          \
    X(MemHostRegister, 6050)                  \
    X(MemHostUnregister, 4000)                \
    X(MemImportFromShareableHandle, 10020)    \
    X(MemMap, 10020)                          \
    X(MemPrefetchAsync, 12020)                \
    X(MemRelease, 10020)                      \
    X(MemSetAccess, 10020)                    \
    X(MemUnmap, 10020)                        \
    X(Memcpy2DAsync, 3020)                    \
    X(Memcpy3DPeerAsync, 4000)                \
    X(MemcpyPeerAsync, 4000)                  \
    X(MemsetD16Async, 3020)                   \
    X(MemsetD32Async, 3020)                   \
    X(MemsetD8Async, 3020)                    \
    X(ModuleGetFunction, 2000)                \
    X(ModuleGetLoadingMode, 11070)            \
    X(ModuleLoadData, 2000)                   \
    X(PointerGetAttribute, 4000)              \
    X(PointerGetAttributes, 7000)             \
    X(MemcpyAsync, 4000)                      \
    X(StreamAddCallback, 5000)                \
    X(StreamCreateWithPriority, 5050)         \
    X(StreamDestroy, 4000)                    \
    X(StreamGetCaptureInfo, 12030)            \
    X(StreamGetCtx, 9020)                     \
    X(StreamGetGreenCtx, 12040)               \
    X(StreamGetId, 12000)                     \
    X(StreamIsCapturing, 10000)               \
    X(StreamSynchronize, 2000)                \
    X(StreamUpdateCaptureDependencies, 12030) \
    X(StreamWaitEvent, 3020)                  \
    X(StreamWaitValue32, 11070)               \
    X(ThreadExchangeStreamCaptureMode, 10010) \
    X(UserObjectCreate, 11030)                \
    X(UserObjectRelease, 11030)

struct Driver {
#define MILA_COMPUTE_MEMBER(name, version) PFN_cu##name##_v##version name = nullptr;
    MILA_COMPUTE_DRIVER_FUNCTIONS(MILA_COMPUTE_MEMBER)
#undef MILA_COMPUTE_MEMBER
    int deviceCount = 0;
    int version = 0; ///< The newest CUDA that it supports: 13000 for 13.0.
};

/// Throws `CudaError` where CUDA cannot be used.
const Driver& driver();

/// Whether any copy of the library has started CUDA in this process. Asking does not start it.
bool driverIsInUse() noexcept;

/// Whether this process is a child that was forked after CUDA started.
bool forked() noexcept;

void checkOrdinal(int device);

[[noreturn]] void fail(CUresult result, const char* call);

/// Throws `CudaError` unless the call succeeded.
inline void check(CUresult result, const char* call) {
    if (result != CUDA_SUCCESS) [[unlikely]] {
        fail(result, call);
    }
}

/// As `check`, but running out of memory throws `std::bad_alloc`.
void checkAllocation(CUresult result, const char* call);

/// The two halves of `dispose`. The first takes a reference, so that it needs no memory.
bool tryToRelease(const std::function<CUresult()>& release) noexcept;
void retryLater(std::function<CUresult()> release);

/// Releases something. If the driver refuses, `retryDisposals` tries again.
template <class Release> void dispose(const Release& release) noexcept {
    try {
        if (!tryToRelease(std::cref(release))) {
            retryLater(release);
        }
    } catch (const std::bad_alloc&) { // Neither the driver nor the host has anything to spare.
        tryToRelease(std::cref(release));
    }
}

void retryDisposals() noexcept;

} // namespace Mila::Dnn::Compute::Detail
