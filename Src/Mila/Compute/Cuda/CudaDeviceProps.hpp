#pragma once

#include <Mila/Compute/Cuda/CudaError.hpp>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace Mila::Dnn::Compute {

/// A device attribute, by CUDA's own number.
enum class CudaDeviceAttribute : int { // NOLINT(performance-enum-size): CUDA's enum is an int.
#define MILA_ATTRIBUTE(name, number, constant) name = (number),
#define MILA_UNNUMBERED(name, number) name = (number),
#include <Mila/Compute/Cuda/DeviceTable.inc>
    // The CUDA runtime's spellings.
    EccEnabled = ECCEnabled,
    PciBusId = PCIBusID,
    PciDeviceId = PCIDeviceID,
    PciDomainId = PCIDomainID,
    IsMultiGpuBoard = MultiGpuBoard,
};

/// An attribute, with the name that it has in text and JSON.
struct NamedAttribute {
    std::string_view name;
    CudaDeviceAttribute attribute;
};

/// Every attribute, once.
inline constexpr auto cudaDeviceAttributes = std::to_array<NamedAttribute>({
#define MILA_ATTRIBUTE(name, number, constant) {#name, CudaDeviceAttribute::name},
#define MILA_UNNUMBERED(name, number) {#name, CudaDeviceAttribute::name},
#include <Mila/Compute/Cuda/DeviceTable.inc>
});

/// A device's identifiers, as bytes.
using CudaUuid = std::array<std::uint8_t, 16>;
using CudaLuid = std::array<std::uint8_t, 8>;

/// A snapshot of a device, the same on CUDA 12 and 13. It is a plain value.
///
/// The fields have the names and meanings of `cudaDeviceProp`'s. Clocks are in kHz.
class CudaDeviceProps {
    using Int2 = int[2]; // NOLINT(modernize-avoid-c-arrays): as in cudaDeviceProp.
    using Int3 = int[3]; // NOLINT(modernize-avoid-c-arrays)

public:
    /// A blank snapshot, to fill by hand.
    CudaDeviceProps() = default;

    /// A copy of the device's snapshot. Throws `CudaError`.
    explicit CudaDeviceProps(int device_id) : CudaDeviceProps(of(device_id)) {}

    /// The process's one snapshot of the device. Only the first call asks the driver, and none makes
    /// a context. Throws `CudaError`.
    static const CudaDeviceProps& of(int device) {
        static constinit std::array<std::atomic<const CudaDeviceProps*>, 64> known{};
        const auto index = static_cast<std::size_t>(device);
        if (index >= known.size()) {
            return query(device);
        }
        const CudaDeviceProps* props = known[index].load(std::memory_order_acquire);
        if (props == nullptr) [[unlikely]] {
            known[index] = props = &query(device);
        }
        return *props;
    }

#define MILA_FIELD(type, name, member) type name{};
#define MILA_ASKED(type, name, attribute) type name{};
#include <Mila/Compute/Cuda/DeviceTable.inc>

    int ordinal = 0;
    std::optional<std::size_t> freeMemory; ///< Empty until `refresh`.

    /// Calls `visit(name, field)` for every field of `props`.
    template <class Props, class Visitor> static void forEachField(Props& props, Visitor visit) {
        visit("ordinal", props.ordinal);
#define MILA_FIELD(type, name, member) visit(#name, props.name);
#define MILA_ASKED(type, name, attribute) visit(#name, props.name);
#include <Mila/Compute/Cuda/DeviceTable.inc>
        visit("freeMemory", props.freeMemory);
    }

    /// Empty if the driver or the device does not answer it.
    [[nodiscard]] std::optional<int> attribute(CudaDeviceAttribute which) const noexcept {
        const auto index = static_cast<std::size_t>(which);
        return index < attributes_.size() ? attributes_[index] : std::nullopt;
    }

    /// Sets an attribute, and no field. Throws `std::out_of_range` for one that CUDA does not number.
    void setAttribute(CudaDeviceAttribute which, std::optional<int> value) {
        attributes_.at(static_cast<std::size_t>(which)) = value;
    }

    /// Reads this copy again, with the free memory. That needs a context, which is made for the
    /// moment if the device has none. Throws `CudaError`, also if this is another machine's device.
    void refresh();

    /// As the fields `name`, and `major` and `minor`.
    [[nodiscard]] std::string getName() const { return name; }
    [[nodiscard]] std::pair<int, int> getComputeCapability() const noexcept { return {major, minor}; }

    /// As "sm_86".
    [[nodiscard]] std::string getComputeCapabilityLabel() const;

    /// As `nvidia-smi` prints it: "GPU-0123abcd-...".
    [[nodiscard]] std::string getUuid() const;

    /// As `nvidia-smi` prints it: "00000000:06:00.0".
    [[nodiscard]] std::string getPciAddress() const;

    /// In bytes a second. Empty if the memory clock is unknown, or is the host's, as on an integrated GPU.
    [[nodiscard]] std::optional<std::uint64_t> peakMemoryBandwidth() const noexcept {
        if (memoryClockRate <= 0 || memoryBusWidth <= 0 || integrated != 0) {
            return std::nullopt;
        }
        constexpr std::uint64_t transfersPerKilohertz = 2000;
        return transfersPerKilohertz / 8 * static_cast<std::uint64_t>(memoryClockRate) *
               static_cast<std::uint64_t>(memoryBusWidth);
    }

    /// Whether the hardware computes in each format, and launches thread-block clusters.
    [[nodiscard]] bool supportsFp16() const noexcept { return atLeast(5, 3); }
    [[nodiscard]] bool supportsBf16() const noexcept { return atLeast(8, 0); }
    [[nodiscard]] bool supportsTf32() const noexcept { return atLeast(8, 0); }
    [[nodiscard]] bool supportsFp8() const noexcept { return atLeast(8, 9); }
    [[nodiscard]] bool supportsFp4() const noexcept { return atLeast(10, 0); }
    [[nodiscard]] bool supportsClusters() const noexcept { return clusterLaunch != 0; }

    /// Whether the device pool can stitch.
    [[nodiscard]] bool supportsVirtualMemory() const noexcept {
        return attribute(CudaDeviceAttribute::VirtualMemoryManagementSupported).value_or(0) != 0;
    }

    /// Whether managed memory migrates, and the host may touch it while other kernels run.
    [[nodiscard]] bool supportsManagedMigration() const noexcept {
        return managedMemory != 0 && concurrentManagedAccess != 0;
    }

    /// The most that a kernel can ask for, if it opts in.
    [[nodiscard]] std::size_t largestSharedMemoryPerBlock() const noexcept {
        return sharedMemPerBlockOptin > sharedMemPerBlock ? sharedMemPerBlockOptin : sharedMemPerBlock;
    }

    /// A summary of a few lines.
    [[nodiscard]] std::string summary() const;

    /// Every field and attribute, a line each.
    [[nodiscard]] std::string details() const;

    friend std::string format_as(const CudaDeviceProps& props) { return props.summary(); }
    bool operator==(const CudaDeviceProps&) const = default;

private:
    static const CudaDeviceProps& query(int device);
    [[nodiscard]] bool atLeast(int wantedMajor, int wantedMinor) const noexcept {
        return major > wantedMajor || (major == wantedMajor && minor >= wantedMinor);
    }

    std::array<std::optional<int>, cudaDeviceAttributes.size()> attributes_{};
};

/// How many devices CUDA shows. Throws `CudaError` with the reason where there is none.
int cudaDeviceCount();

/// Whether there is a usable device.
bool cudaIsAvailable() noexcept;

/// The snapshots of all devices. Throws `CudaError` where there is none.
std::vector<CudaDeviceProps> allDevices();

/// Whether kernels on `device` can be given access to memory on `peer`.
bool canAccessPeer(int device, int peer);

/// The ordinal of the first device for which `test(props)` holds.
template <class Test> std::optional<int> findDevice(Test test, std::span<const CudaDeviceProps> devices) {
    for (const CudaDeviceProps& props : devices) {
        if (test(props)) {
            return props.ordinal;
        }
    }
    return std::nullopt;
}

template <class Test> std::optional<int> findDevice(Test test) { return findDevice(test, allDevices()); }

/// The ordinal of the device with the most free memory now. Devices that refuse a context are passed over.
int deviceWithMostFreeMemory();

/// Snapshots as versioned JSON.
std::string toJson(std::span<const CudaDeviceProps> devices);

/// Reads what `toJson` wrote. Throws `std::invalid_argument`, naming the key that is wrong.
std::vector<CudaDeviceProps> devicesFromJson(std::string_view json);

} // namespace Mila::Dnn::Compute
