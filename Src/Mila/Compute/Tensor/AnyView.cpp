#include <Mila/Compute/Tensor/AnyTensor.hpp>
#include <Mila/Compute/Tensor/Managed.hpp>
#include <Mila/Compute/Tensor/Printing.hpp>

#include <fmt/format.h>

namespace Mila::Dnn::Compute {

using namespace Detail;

const ElementInfo& Detail::infoOf(ElementType type) {
    static constexpr auto all = [] {
        std::array<ElementInfo, static_cast<std::size_t>(ElementType::uint4) + 1> table{};
        findElementType([&](auto /*type*/, const ElementInfo& info) {
            return table.at(static_cast<std::size_t>(info.type)) = info, false;
        });
        return table;
    }();
    const auto number = static_cast<std::size_t>(type);
    return number < all.size() ? all[number] : throw std::invalid_argument(fmt::format("{} is no ElementType", number));
}

AnyView::AnyView(Bytes memory, ElementType type, Layout<AnyShape> layout, const ViewOwner& owner, bool readOnly)
    : memory_(memory), type_(type), readOnly_(readOnly), layout_(std::move(layout)), owner_(owner) {
    if (strides().size() != rank()) {
        throw std::invalid_argument(fmt::format("a shape of rank {} cannot have {} strides", rank(), strides().size()));
    }
    const std::size_t elementBytes = bytesOfElements(type, 1);
    layout_.check(elementBytes);
    if (size() != 0 && toAddress(data()) % elementBytes != 0) {
        throw std::invalid_argument(fmt::format("{} is not aligned for {}", data(), toString(type)));
    }
}

Bytes AnyView::memoryAt(const void* data, MemoryKind kind) {
    if (kind >= MemoryKind::foreign) {
        throw std::invalid_argument(
            "a view of foreign memory must be made from a TensorView, which knows its resource");
    }
    return {static_cast<std::byte*>(const_cast<void*>(data)), kind, kind == MemoryKind::pinned};
}

AnyView AnyView::slice(std::size_t axis, std::size_t first, std::size_t count) const {
    AnyView part = *this;
    part.memory_ = memory_ + part.layout_.narrow(axis, first, count, bitsOf(type_));
    return part;
}

AnyView AnyView::select(std::size_t axis, std::size_t index) const {
    AnyView part = slice(axis, index, 1);
    for (AnyShape* sizes : {&part.layout_.shape, &part.layout_.strides}) {
        sizes->erase(sizes->begin() + static_cast<std::ptrdiff_t>(axis));
    }
    return part;
}

AnyView AnyView::transposed(std::size_t first, std::size_t second) const {
    AnyView turned = *this;
    turned.layout_.exchange(first, second);
    return turned;
}

AnyView AnyView::reshaped(const AnyShape& sizes) const {
    AnyView result(memory_, type_, {sizes, denseStrides(sizes)}, owner_, readOnly_);
    layout_.checkReshapeTo(result.size());
    return result;
}

void AnyView::refuseAs(ElementType wantedType, MemoryKind wantedKind, std::size_t wantedRank, bool writes) const {
    throw std::invalid_argument(fmt::format("{} is not {}", describe(*this),
                                            type_ != wantedType    ? "of " + toString(wantedType)
                                            : rank() != wantedRank ? fmt::format("of rank {}", wantedRank)
                                            : kind() != wantedKind ? fmt::format("in {} memory", toString(wantedKind))
                                            : writes && readOnly_
                                                ? "writable, so its static view's elements must be const"
                                                : "of that resource"));
}

void AnyView::refuseVisit(bool writes) const {
    throw std::invalid_argument(writes && readOnly_ ? describe(*this) + " is read-only"
                                                    : "the visitor does not take " + describe(*this));
}

AnyResource::AnyResource(MemoryKind kind, std::optional<int> device) {
    if (kind >= MemoryKind::foreign) {
        throw std::invalid_argument("foreign memory has no default resource: give the resource itself");
    }
    *this = kind == MemoryKind::cpu ? AnyResource(CpuMemoryResource()) : ofCuda(kind, device);
}

AnyTensor::AnyTensor(ElementType type, const AnyShape& shape, const AnyResource& resource, const StreamRef& stream) {
    Layout<AnyShape> layout{shape, denseStrides(shape)};
    layout.check(bytesOfElements(type, 1));
    auto block = resource.allocate_(bytesOfElements(type, layout.size()), stream);
    view_ = {block.memory, type, std::move(layout), block.owner, false};
    storage_ = std::move(block.storage);
}

void prefetch(const AnyView& view, int device, const StreamRef& stream) {
    if (view.kind() == MemoryKind::managed && view.size() != 0) {
        view.owner().use(stream);
        prefetchBytes(view.data(), view.spannedBytes(), device, stream);
    }
}

void advise(const AnyView& view, Advice advice, int device) {
    if (view.kind() == MemoryKind::managed && view.size() != 0) {
        adviseBytes(view.data(), view.spannedBytes(), advice, device);
    }
}

} // namespace Mila::Dnn::Compute
