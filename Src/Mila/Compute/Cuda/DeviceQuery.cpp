// Fills a snapshot from CUDA. All that differs between toolkits is in DeviceTable.inc.
#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>

#include <cuda_runtime_api.h>
#include <fmt/format.h>

#include <cstring>
#include <map>
#include <mutex>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;

// A toolkit that has the constant must agree on its number, and one that lacks it must end below it.
#define MILA_ATTRIBUTE(name, number, constant)                                  \
    static_assert(                                                              \
        []<class Enum>(Enum end) {                                              \
            if constexpr (requires { Enum::CU_DEVICE_ATTRIBUTE_##constant; }) { \
                return Enum::CU_DEVICE_ATTRIBUTE_##constant == (number);        \
            } else {                                                            \
                return end <= (number);                                         \
            }                                                                   \
        }(CU_DEVICE_ATTRIBUTE_MAX),                                             \
        #name " does not have CUDA's number");
#include <Mila/Compute/Cuda/DeviceTable.inc>

struct Snapshots {
    static constexpr const char* processName = "Snapshots";
    std::mutex mutex;
    std::map<int, CudaDeviceProps> byDevice;
};

template <class To, class From> void assign(To& to, const From& from) {
    if constexpr (std::is_same_v<To, std::string>) {
        to.assign(from, strnlen(from, sizeof from));
    } else {
        static_assert(sizeof to == sizeof from);
        std::memcpy(&to, &from, sizeof to);
    }
}

void assignAnswer(int& to, std::optional<int> answer) { to = answer.value_or(0); }
template <class T> void assignAnswer(std::optional<T>& to, std::optional<int> answer) { to = answer; }

CudaDeviceProps read(int device) {
    CudaDeviceProps props;
    props.ordinal = device;
    cudaDeviceProp raw{};
    if (const cudaError_t result = cudaGetDeviceProperties(&raw, device); result != cudaSuccess) {
        throw CudaError(
            CudaError::Cause::call,
            fmt::format("cudaGetDeviceProperties failed for device {}: {}", device, cudaGetErrorString(result)),
            result);
    }
    // The driver's call gives what cudaDeviceGetAttribute does, but also knows the attributes that
    // the runtime hides, and sets no last error when it has no answer.
    for (const auto& [name, attribute] : cudaDeviceAttributes) {
        int value = 0;
        const auto number = static_cast<int>(attribute);
        if (number > 0 &&
            driver().DeviceGetAttribute(&value, std::bit_cast<CUdevice_attribute>(number), device) == CUDA_SUCCESS) {
            props.setAttribute(attribute, value);
        }
    }
#define MILA_FIELD(type, name, member) assign(props.name, raw.member);
#define MILA_ASKED(type, name, which) assignAnswer(props.name, props.attribute(CudaDeviceAttribute::which));
#include <Mila/Compute/Cuda/DeviceTable.inc>
    return props;
}

} // namespace

const CudaDeviceProps& CudaDeviceProps::query(int device) {
    checkOrdinal(device);
    auto& snapshots = processWide<Snapshots>();
    const std::scoped_lock lock(snapshots.mutex);
    const auto known = snapshots.byDevice.find(device);
    return known != snapshots.byDevice.end() ? known->second : snapshots.byDevice[device] = read(device);
}

void CudaDeviceProps::refresh() {
    if (of(ordinal).uuid != uuid) {
        throw CudaError(CudaError::Cause::badOrdinal,
                        fmt::format("this snapshot is of {}, which is not device {} here", getUuid(), ordinal));
    }
    CudaDeviceProps fresh = read(ordinal);
    CUcontext context = nullptr;
    check(driver().DevicePrimaryCtxRetain(&context, ordinal), "cuDevicePrimaryCtxRetain");
    const ScopeExit atEnd([device = ordinal] { driver().DevicePrimaryCtxRelease(device); });
    std::size_t total = 0;
    check(ContextScope(context)->MemGetInfo(&fresh.freeMemory.emplace(), &total), "cuMemGetInfo");
    *this = std::move(fresh);
}

int cudaDeviceCount() { return driver().deviceCount; }

bool canAccessPeer(int device, int peer) {
    checkOrdinal(device);
    checkOrdinal(peer);
    int can = device == peer ? 1 : 0;
    if (can == 0) {
        check(driver().DeviceCanAccessPeer(&can, device, peer), "cuDeviceCanAccessPeer");
    }
    return can != 0;
}

} // namespace Mila::Dnn::Compute
