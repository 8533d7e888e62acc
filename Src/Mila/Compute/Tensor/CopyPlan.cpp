#include <Mila/Compute/Tensor/CopyPlan.hpp>

namespace Mila::Dnn::Compute::Detail {

CopyPlan CopyPlan::reduce(std::vector<Axis> axes, std::size_t elementBits) {
    const auto inBytes = [elementBits](std::size_t elements) {
        if (elementBits < CHAR_BIT && elements % 2 != 0) {
            throw std::invalid_argument("strided packed elements must come in runs of whole bytes");
        }
        return elementBits < CHAR_BIT ? elements / 2 : elements * (elementBits / CHAR_BIT);
    };
    std::erase_if(axes, [](const Axis& axis) { return axis.count == 1; });
    std::ranges::sort(axes, {}, &Axis::toStep);
    if (!axes.empty() && axes.front().toStep == 0) {
        throw std::invalid_argument("a destination must not have a stride of zero");
    }
    std::vector<Axis> merged{{1, 1, 1}};
    for (const Axis& axis : axes) {
        if (Axis& inner = merged.back();
            axis.fromStep == inner.count * inner.fromStep && axis.toStep == inner.count * inner.toStep) {
            inner.count *= axis.count;
        } else {
            merged.push_back(axis);
        }
    }
    CopyPlan plan{inBytes(merged.front().count), {}};
    for (const Axis& axis : std::span(merged).subspan(1)) {
        plan.axes.push_back({axis.count, inBytes(axis.fromStep), inBytes(axis.toStep)});
    }
    return plan;
}

CopyPlan CopyPlan::withDense(std::size_t Axis::* side) const {
    CopyPlan plan = *this;
    for (std::size_t step = runBytes; Axis& axis : plan.axes) {
        axis.*side = std::exchange(step, step * axis.count);
    }
    return plan;
}

} // namespace Mila::Dnn::Compute::Detail
