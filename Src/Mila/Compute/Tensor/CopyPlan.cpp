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
    Axis run{1, 1, 1};
    std::size_t kept = 0; // Merged in place: a small copy would feel another allocation.
    for (const Axis axis : axes) {
        if (Axis& inner = kept != 0 ? axes[kept - 1] : run;
            axis.fromStep == inner.count * inner.fromStep && axis.toStep == inner.count * inner.toStep) {
            inner.count *= axis.count;
        } else {
            axes[kept++] = axis;
        }
    }
    axes.resize(kept);
    for (Axis& axis : axes) {
        axis = {axis.count, inBytes(axis.fromStep), inBytes(axis.toStep)};
    }
    return {inBytes(run.count), std::move(axes)};
}

CopyPlan CopyPlan::withDense(std::size_t Axis::* side) const {
    CopyPlan plan = *this;
    for (std::size_t step = runBytes; Axis& axis : plan.axes) {
        axis.*side = std::exchange(step, step * axis.count);
    }
    return plan;
}

} // namespace Mila::Dnn::Compute::Detail
