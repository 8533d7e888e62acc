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
    std::vector<Axis> steps{{runBytes, 1, 1}};
    for (std::size_t step = runBytes; Axis axis : axes) {
        axis.*side = std::exchange(step, step * axis.count);
        steps.push_back(axis);
    }
    return reduce(std::move(steps), CHAR_BIT);
}

CopyParts::CopyParts(const CopyPlan& plan, std::size_t most) : plan_(&plan), positions_(most) {
    for (; cut_ < plan.axes.size() && positions_ >= axis(cut_).count; ++cut_) {
        positions_ /= axis(cut_).count;
    }
    size_ = (axis(cut_).count + positions_ - 1) / positions_;
    for (std::size_t outer = cut_ + 1; outer <= plan.axes.size(); ++outer) {
        size_ *= axis(outer).count;
    }
}

CopyPlan::Axis CopyParts::axis(std::size_t number) const {
    return number == 0 ? CopyPlan::Axis{plan_->runBytes, 1, 1} : plan_->axes[number - 1];
}

CopyParts::Part CopyParts::operator[](std::size_t index) const {
    Part part{.plan = *plan_};
    part.plan.axes.resize(cut_);
    for (std::size_t number = cut_; number <= plan_->axes.size(); ++number) {
        const auto [count, fromStep, toStep] = axis(number);
        const std::size_t each = number == cut_ ? positions_ : 1;
        const std::size_t pieces = (count + each - 1) / each;
        const std::size_t first = std::exchange(index, index / pieces) % pieces * each;
        part.from += first * fromStep;
        part.to += first * toStep;
        if (number == cut_) {
            (cut_ == 0 ? part.plan.runBytes : part.plan.axes.back().count) = std::min(each, count - first);
        }
    }
    return part;
}

} // namespace Mila::Dnn::Compute::Detail
