#pragma once

#include <Mila/Compute/Cuda/Pointers.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>
#include <Mila/Compute/Tensor/TensorBuffer.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

namespace Mila::Dnn::Compute {
namespace Detail {

/// Stands for any pageable memory.
struct Pageable;

} // namespace Detail

template <> struct MemoryResourceTraits<Detail::Pageable> : DefaultMemoryResourceTraits {
    static constexpr bool host_accessible = true;
};

namespace Detail {

// NOLINTNEXTLINE(modernize-avoid-c-arrays)
inline auto hostTemporary(std::size_t bytes) { return std::make_unique_for_overwrite<std::byte[]>(bytes); }

/// Copies between two kinds of memory that do not overlap.
template <class From, class To>
void transfer(std::byte* from, std::byte* to, const CopyPlan& plan, const StreamRef& stream) {
    constexpr Place source = placeOf<From>();
    constexpr Place target = placeOf<To>();
    if constexpr (std::min(source, target) == Place::pageable && !onCuda<From> && !onCuda<To>) {
        using Memory = std::span<const std::byte>;
        awaitIfPinned({source == Place::pageable ? plan.spanAt(from, &CopyPlan::Axis::fromStep) : Memory(),
                       target == Place::pageable ? plan.spanAt(to, &CopyPlan::Axis::toStep) : Memory()},
                      stream);
    }
    if constexpr (source == Place::pageable && target == Place::pageable) {
        copyOnHost(from, to, plan);
    } else if constexpr (source != Place::foreign && target != Place::foreign) {
        copyWithCuda({from, source, CheckedTraits<From>::is_page_locked},
                     {to, target, CheckedTraits<To>::is_page_locked}, plan, stream);
    } else if constexpr (source == Place::pageable) {
        static_assert(
            requires { To::copyFromHost(to, from, 1); },
            "Memory that neither the host nor CUDA can reach needs a static copyFromHost(to, from, bytes)");
        CopyPlan::forEachOffset(
            plan.axes, [&](std::size_t in, std::size_t out) { To::copyFromHost(to + out, from + in, plan.runBytes); });
    } else if constexpr (target == Place::pageable) {
        static_assert(
            requires { From::copyToHost(to, from, 1); },
            "Memory that neither the host nor CUDA can reach needs a static copyToHost(to, from, bytes)");
        CopyPlan::forEachOffset(
            plan.axes, [&](std::size_t in, std::size_t out) { From::copyToHost(to + out, from + in, plan.runBytes); });
    } else {
        const auto relay = hostTemporary(std::min(plan.bytes(), relayBytes));
        CopyParts(plan, relayBytes).forEach([&](std::size_t in, std::size_t out, const CopyPlan& part) {
            transfer<From, Pageable>(from + in, relay.get(), part.withDense(&CopyPlan::Axis::toStep), stream);
            transfer<Pageable, To>(relay.get(), to + out, part.withDense(&CopyPlan::Axis::fromStep), stream);
        });
    }
}

/// For tensors that share memory.
template <class From, class To>
void transferByTemporary(std::byte* from, std::byte* to, const CopyPlan& plan, const StreamRef& stream) {
    const auto through = [&]<class Via>(std::byte* temporary, Via* /*kind*/) {
        transfer<From, Via>(from, temporary, plan.withDense(&CopyPlan::Axis::toStep), stream);
        transfer<Via, To>(temporary, to, plan.withDense(&CopyPlan::Axis::fromStep), stream);
    };
    if constexpr (onCuda<To>) {
        TensorBuffer<std::byte, CudaDeviceMemoryResource> temporary(plan.bytes(),
                                                                    CudaDeviceMemoryResource(deviceOf(to)), stream);
        through(temporary.data(), static_cast<CudaDeviceMemoryResource*>(nullptr));
    } else {
        through(hostTemporary(plan.bytes()).get(), static_cast<Pageable*>(nullptr));
    }
}

template <class View> void checkWritable(const View& view) {
    static_assert(!std::is_const_v<std::remove_pointer_t<decltype(view.data())>>, "The destination is const");
}

/// Call it before work on the stream touches the view.
template <class View> void prepareUse(const View& view, const StreamRef& stream) {
    SleepingMemory::refuse(view.data());
    view.owner().use(stream);
}

struct Copy {
    template <IsTensor From, IsTensor To>
    void operator()(const From& from, To&& to, const StreamRef& stream = {}) const {
        const auto& source = from.view();
        const auto& target = to.view();
        using Source = std::remove_cvref_t<decltype(source)>;
        using Target = std::remove_cvref_t<decltype(target)>;
        static_assert(std::same_as<typename Source::value_type, typename Target::value_type>,
                      "A copy does not convert: the element types must be the same");
        static_assert(Source::rank == Target::rank, "A copy needs tensors of one rank: use reshaped");
        checkWritable(target);
        if (source.shape() != target.shape()) {
            throw std::invalid_argument("a copy needs tensors of one shape");
        }
        if (target.size() == 0) {
            return;
        }
        const auto plan = CopyPlan::between(source, target);
        prepareUse(source, stream);
        prepareUse(target, stream);
        std::byte* const in = startOf(source);
        std::byte* const out = startOf(target);
        if (std::less()(in, out + target.spannedBytes()) && std::less()(out, in + source.spannedBytes())) [[unlikely]] {
            transferByTemporary<typename Source::Resource, typename Target::Resource>(in, out, plan, stream);
        } else {
            transfer<typename Source::Resource, typename Target::Resource>(in, out, plan, stream);
        }
    }
};

struct Fill {
    template <IsTensor To>
    void operator()(To&& to, typename std::remove_cvref_t<decltype(to.view())>::value_type value,
                    const StreamRef& stream = {}) const {
        using T = decltype(value);
        const auto& target = to.view();
        using R = typename std::remove_cvref_t<decltype(target)>::Resource;
        checkWritable(target);
        if (target.size() == 0) {
            return;
        }
        if constexpr (IsPacked<T>) {
            value.bits = static_cast<std::uint8_t>((value.bits & 0xFU) * 0x11U);
        }
        const auto plan = CopyPlan::between(target, target);
        prepareUse(target, stream);
        std::byte* const out = startOf(target);
        if constexpr (onCuda<R>) {
            fillWithCuda({out, placeOf<R>()}, std::as_bytes(std::span(&value, 1)), plan, stream);
        } else if constexpr (IsHostMemoryResource<R>) {
            awaitIfPinned({std::span(out, target.spannedBytes())}, stream);
            fillOnHost(out, plan, sizeof(T), [&value](std::byte* start, const CopyPlan& part) {
                const std::size_t count = part.runBytes / sizeof(T);
                CopyPlan::forEachOffset(part.axes, [start, count, value](std::size_t /*in*/, std::size_t at) {
                    std::fill_n(reinterpret_cast<T*>(start + at), count, value);
                });
            });
        } else {
            const std::size_t count = std::min(plan.runBytes, relayBytes + sizeof(T)) / sizeof(T);
            const auto pattern =
                std::make_unique_for_overwrite<T[]>(count); // NOLINT(modernize-avoid-c-arrays): a vector packs bool.
            std::fill_n(pattern.get(), count, value);
            CopyParts(plan, count * sizeof(T)).forEach([&](std::size_t /*in*/, std::size_t at, const CopyPlan& part) {
                transfer<Pageable, R>(reinterpret_cast<std::byte*>(pattern.get()), out + at, {part.runBytes, {}},
                                      stream);
            });
        }
    }
};

} // namespace Detail

// These are objects, so that a tensor of `std::byte` does not bring `std::copy` and `std::fill` into the call.

/// `copy(from, to, stream)` copies elements between tensors of one shape, in any two kinds of memory. They may overlap.
///
/// The copy is ordered on `stream`; with none, it follows all earlier work and has ended on return.
/// Either buffer may be dropped at once. A pageable source may be changed, and a pageable destination
/// read, on return.
inline constexpr Detail::Copy copy;

/// `fill(to, value, stream)` sets every element of a tensor. It is ordered as `copy` is.
inline constexpr Detail::Fill fill;

} // namespace Mila::Dnn::Compute
