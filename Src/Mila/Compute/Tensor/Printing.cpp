#include <Mila/Compute/Tensor/Printing.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

#include <fmt/ranges.h>

#include <cstring>

namespace Mila::Dnn::Compute {

using namespace Detail;

namespace {

/// Writes a tensor's elements in nested brackets.
class TensorPrinter {
public:
    explicit TensorPrinter(const AnyView& view) : view_(&view) {}

    std::string text() && {
        print(0, 0);
        return std::move(text_);
    }

private:
    static constexpr std::size_t mostElements = 256;
    static constexpr std::size_t edge = 3; ///< So many are shown at each end of a long axis.

    void print(std::size_t axis, std::size_t offset) {
        if (axis == view_->rank()) {
            return printElement(offset);
        }
        const std::size_t extent = view_->extent(axis);
        const std::string separator = axis + 1 == view_->rank() ? ", " : ",\n" + std::string(axis + 1, ' ');
        text_ += '[';
        for (std::size_t index = 0; index < extent; ++index) {
            text_ += index != 0 ? separator : "";
            if (printed_ >= mostElements) {
                text_ += "...";
                break;
            }
            if (view_->size() > mostElements && extent > 2 * edge && index == edge) {
                text_ += "..." + separator;
                index = extent - edge;
            }
            print(axis + 1, offset + index * view_->stride(axis));
        }
        text_ += ']';
    }

    void printElement(std::size_t offset) {
        ++printed_;
        withElementType(view_->type(), [&]<class T>(std::type_identity<T>) {
            std::conditional_t<std::same_as<T, bool>, std::uint8_t, T> value{};
            copyBytes(view_->memory() + (IsPacked<T> ? offset / 2 : offset * sizeof(T)),
                      {reinterpret_cast<std::byte*>(&value)}, {sizeof(T), {}}, {});
            if constexpr (std::is_arithmetic_v<T>) {
                text_ += fmt::to_string(static_cast<T>(value));
            } else {
                text_ += fmt::to_string(static_cast<float>(IsPacked<T> ? T(value.bits >> (offset % 2 * 4)) : value));
            }
        });
    }

    const AnyView* view_;
    std::string text_;
    std::size_t printed_ = 0;
};

} // namespace

std::string Detail::bytesAsText(std::size_t bytes) {
    constexpr std::array units{"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    const auto unit = static_cast<std::size_t>(std::bit_width(bytes | 1U) - 1) / 10;
    return fmt::format("{:.{}f} {}", static_cast<double>(bytes) / static_cast<double>(std::size_t{1} << (10 * unit)),
                       unit == 0 ? 0 : 2, units[unit]);
}

std::string Detail::describe(const AnyView& view) {
    return fmt::format("{}{} in {} memory", toString(view.type()), toString(view.shape()), toString(view.kind()));
}

std::string Detail::tensorAsText(const AnyView& view) {
    if (view.size() == 0 || isDryRun(view.memory())) {
        return describe(view);
    }
    SleepingMemory::refuse(view.data());
    return describe(view) + '\n' + TensorPrinter(view).text();
}

std::string toString(ElementType type) { return std::string(infoOf(type).name); }

std::string toString(MemoryKind kind) {
    return std::array{"CPU", "pinned", "managed", "device", "foreign"}.at(static_cast<std::size_t>(kind));
}

std::string toString(const AnyShape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::string toString(const MemoryStatistics& statistics) {
    return fmt::format("{} live in {} blocks (peak {}), {} held (peak {}), {} allocations, {} driver calls",
                       bytesAsText(statistics.liveBytes), statistics.liveBlocks, bytesAsText(statistics.peakLiveBytes),
                       bytesAsText(statistics.heldBytes), bytesAsText(statistics.peakHeldBytes), statistics.allocations,
                       statistics.driverCalls);
}

std::string toString(const BudgetStatistics& statistics) {
    return fmt::format("{} live of {} (peak {}), {} allocations", bytesAsText(statistics.liveBytes),
                       bytesAsText(statistics.limitBytes), bytesAsText(statistics.peakLiveBytes),
                       statistics.allocations);
}

} // namespace Mila::Dnn::Compute
