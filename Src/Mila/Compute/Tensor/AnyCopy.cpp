// Copies between views whose types are known only at run time, and all that convert.
#include <Mila/Compute/Cuda/Pointers.hpp>
#include <Mila/Compute/Tensor/Copy.hpp>
#include <Mila/Compute/Tensor/Printing.hpp>

#include <fmt/format.h>

namespace Mila::Dnn::Compute::Detail {
namespace {

Span addressesOf(const AnyView& view) { return {toAddress(view.data()), view.spannedBytes()}; }

/// Converts contiguous elements in one place, the host or a device. Others pass through temporaries there.
class Converter {
public:
    Converter(const AnyView& from, const AnyView& to, const StreamRef& stream) : stream_(&stream) {
        const AnyView& further = from.kind() > to.kind() ? from : to;
        const bool queued = from.kind() == MemoryKind::pinned && to.kind() == MemoryKind::pinned && stream.usable();
        if (queued || further.kind() == MemoryKind::managed || further.kind() == MemoryKind::device) {
            device_ = deviceOfQueue(stream, further.data());
        }
    }

    void convert(const AnyView& from, const AnyView& to) const {
        if (addressesOf(from).overlaps(addressesOf(to))) {
            return inParts(relayed(from).view(), to);
        }
        inParts(from, to);
    }

private:
    /// Bounds the temporaries.
    static constexpr std::size_t mostElements = 16 << 20;

    [[nodiscard]] bool reaches(const AnyView& view) const {
        return view.contiguous() &&
               (!device_ ? view.kind() <= MemoryKind::pinned
                         : view.kind() == MemoryKind::managed ||
                               (view.kind() == MemoryKind::device && deviceOf(view.data()) == *device_));
    }

    [[nodiscard]] AnyTensor temporaryLike(const AnyView& view) const {
        return {view.type(), view.shape(), {device_ ? MemoryKind::device : MemoryKind::cpu, device_}, *stream_};
    }

    [[nodiscard]] AnyTensor relayed(const AnyView& view) const {
        AnyTensor temporary = temporaryLike(view);
        copyAny(view, temporary, *stream_);
        return temporary;
    }

    void inParts(const AnyView& from, const AnyView& to) const {
        if (reaches(from) && reaches(to)) {
            convertDirectly(from, to);
        } else if (to.size() > mostElements) {
            const auto axis = static_cast<std::size_t>(
                std::ranges::find_if(to.shape(), [](std::size_t extent) { return extent > 1; }) - to.shape().begin());
            const std::size_t half = to.extent(axis) / 2;
            for (const auto [first, count] :
                 {std::array{std::size_t{0}, half}, std::array{half, to.extent(axis) - half}}) {
                inParts(from.slice(axis, first, count), to.slice(axis, first, count));
            }
        } else if (!reaches(from)) {
            inParts(relayed(from).view(), to);
        } else {
            AnyTensor temporary = temporaryLike(to);
            convertDirectly(from, temporary);
            copyAny(temporary, to, *stream_);
        }
    }

    void convertDirectly(const AnyView& from, const AnyView& to) const {
        prepareUse(from.memory(), from.owner(), *stream_);
        prepareUse(to.memory(), to.owner(), *stream_);
        const Conversion conversion{from.memory().start, from.type(), to.memory().start, to.type(), to.size()};
        if (device_) {
            return convertWithCuda(conversion, *stream_, (from.kind() > to.kind() ? from : to).data());
        }
        awaitIfPinned({std::span(conversion.from, from.bytes()), std::span(conversion.to, to.bytes())}, *stream_);
        convertOnHost(conversion);
    }

    const StreamRef* stream_;
    std::optional<int> device_; ///< Empty for the host.
};

} // namespace

void checkWritable(const AnyView& view) {
    if (view.readOnly()) {
        throw std::invalid_argument("the destination, " + describe(view) + ", is read-only");
    }
}

void refuseShapes(const AnyShape& from, const AnyShape& to) {
    throw std::invalid_argument(
        fmt::format("a copy needs tensors of one shape, not {} and {}", toString(from), toString(to)));
}

void copyAny(const AnyView& from, const AnyView& to, const StreamRef& stream) {
    if (from.type() == to.type()) {
        return copyElements(from, to, bitsOf(to.type()), stream);
    }
    if (!isConvertible(from.type()) || !isConvertible(to.type())) {
        throw std::invalid_argument(
            fmt::format("a copy cannot convert {} to {}: only float32, float16, bfloat16, fp8E4M3 and fp8E5M2",
                        toString(from.type()), toString(to.type())));
    }
    if (from.shape() != to.shape()) {
        refuseShapes(from.shape(), to.shape());
    }
    if (to.size() != 0) {
        SleepingMemory::refuse(from.data());
        SleepingMemory::refuse(to.data());
        Converter(from, to, stream).convert(from, to);
    }
}

} // namespace Mila::Dnn::Compute::Detail
