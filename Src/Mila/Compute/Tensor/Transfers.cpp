#include <Mila/Compute/Cuda/Pointers.hpp>
#include <Mila/Compute/Tensor/AnyTensor.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

namespace Mila::Dnn::Compute::Detail {
namespace {

void copyByHook(ForeignCalls::Call hook, const char* name, Bytes from, Bytes to, const CopyPlan& plan) {
    if (hook == nullptr) {
        throw std::invalid_argument(std::string("memory that neither the host nor CUDA can reach needs a static ") +
                                    name);
    }
    CopyPlan::forEachOffset(
        plan.axes, [&](std::size_t in, std::size_t out) { hook(to.start + out, from.start + in, plan.runBytes); });
}

void copyApart(Bytes from, Bytes to, const CopyPlan& plan, const StreamRef& stream) {
    const bool fromCpu = from.kind == MemoryKind::cpu;
    const bool toCpu = to.kind == MemoryKind::cpu;
    if ((fromCpu || toCpu) && !from.onCuda() && !to.onCuda()) {
        using Memory = std::span<const std::byte>;
        awaitIfPinned({fromCpu ? plan.spanAt(from.start, &CopyPlan::Axis::fromStep) : Memory(),
                       toCpu ? plan.spanAt(to.start, &CopyPlan::Axis::toStep) : Memory()},
                      stream);
    }
    if (fromCpu && toCpu) {
        copyOnHost(from.start, to.start, plan);
    } else if (from.foreign == nullptr && to.foreign == nullptr) {
        copyWithCuda(from, to, plan, stream);
    } else if (fromCpu) {
        copyByHook(to.foreign->copyFromHost, "copyFromHost", from, to, plan);
    } else if (toCpu) {
        copyByHook(from.foreign->copyToHost, "copyToHost", from, to, plan);
    } else {
        const auto relay = hostTemporary(std::min(plan.bytes(), relayBytes));
        CopyParts(plan, relayBytes).forEach([&](std::size_t in, std::size_t out, const CopyPlan& part) {
            copyApart(from + in, {relay.get()}, part.withDense(&CopyPlan::Axis::toStep), stream);
            copyApart({relay.get()}, to + out, part.withDense(&CopyPlan::Axis::fromStep), stream);
        });
    }
}

} // namespace

void prepareUse(Bytes memory, const ViewOwner& owner, const StreamRef& stream) {
    SleepingMemory::refuse(memory.start);
    owner.use(stream);
}

void copyBytes(Bytes from, Bytes to, const CopyPlan& plan, const StreamRef& stream) {
    const Span source{toAddress(from.start), plan.spanAt(from.start, &CopyPlan::Axis::fromStep).size()};
    if (!source.overlaps({toAddress(to.start), plan.spanAt(to.start, &CopyPlan::Axis::toStep).size()})) [[likely]] {
        return copyApart(from, to, plan, stream);
    }
    const auto through = [&](Bytes temporary) {
        copyApart(from, temporary, plan.withDense(&CopyPlan::Axis::toStep), stream);
        copyApart(temporary, to, plan.withDense(&CopyPlan::Axis::fromStep), stream);
    };
    if (to.onCuda()) {
        through(AnyTensor(ElementType::uint8, plan.bytes(), {MemoryKind::device, deviceOf(to.start)}, stream)
                    .view()
                    .memory());
    } else {
        through({hostTemporary(plan.bytes()).get()});
    }
}

void fillBytes(Bytes to, std::span<const std::byte> element, const CopyPlan& plan, const StreamRef& stream) {
    if (to.onCuda()) {
        fillWithCuda(to, element, plan, stream);
    } else if (to.kind == MemoryKind::cpu) {
        awaitIfPinned({plan.spanAt(to.start, &CopyPlan::Axis::toStep)}, stream);
        fillOnHost(to.start, element, plan);
    } else {
        const std::size_t bytes =
            std::min(plan.runBytes, relayBytes + element.size()) / element.size() * element.size();
        const auto pattern = hostTemporary(bytes);
        fillOnHost(pattern.get(), element, {bytes, {}});
        CopyParts(plan, bytes).forEach([&](std::size_t /*in*/, std::size_t at, const CopyPlan& part) {
            copyApart({pattern.get()}, to + at, {part.runBytes, {}}, stream);
        });
    }
}

} // namespace Mila::Dnn::Compute::Detail
