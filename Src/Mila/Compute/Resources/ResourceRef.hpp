#pragma once

#include <Mila/Compute/Cuda/Stream.hpp>
#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/Once.hpp>
#include <Mila/Compute/Resources/UseRecorder.hpp>
#include <Mila/Compute/Traits/MemoryResourceTraits.hpp>

#include <type_traits>

namespace Mila::Dnn::Compute {

/// Copies of `R` share their memory, and bind their device themselves.
template <class R>
concept IsResourceHandle = requires { typename R::IsHandle; };

/// `R` orders its blocks on streams itself.
template <class R>
concept IsStreamOrdered = requires(R& resource, void* pointer, std::size_t size, const StreamRef& stream) {
    resource.allocateAsync(size, stream, size);
    resource.deallocateAsync(pointer, size, stream, size);
    resource.recordUse(pointer, stream);
};

/// Any resource, called as its traits ask. It holds a handle by value, and else points at the
/// resource, which must then outlive it.
template <class R> class ResourceRef {
    using Traits = Detail::CheckedTraits<R>;
    static_assert(sizeof(Traits) != 0); // Reports wrong traits here, once.

public:
    /// A default-constructed resource. One that is no handle is made once, and kept.
    ResourceRef() : ResourceRef(byDefault()) { defaulted_ = true; }

    ResourceRef(R* resource) : ResourceRef(*resource) {}
    ResourceRef(R& resource)
        requires(!IsResourceHandle<R>)
        : held_(&resource) {}
    ResourceRef(const R& resource)
        requires IsResourceHandle<R>
        : held_(resource) {}

    /// This; or, where no resource was named, the one on the stream's device.
    [[nodiscard]] ResourceRef on(const StreamRef& stream) const {
        if constexpr (Traits::is_cuda_resource && IsResourceHandle<R> && std::constructible_from<R, int>) {
            if (defaulted_ && stream.timeline() != nullptr) {
                return R(Detail::deviceOfStream(stream));
            }
        }
        return *this;
    }

    /// The resource itself.
    [[nodiscard]] R& get() const noexcept {
        if constexpr (IsResourceHandle<R>) {
            return held_;
        } else {
            return *held_;
        }
    }

    /// Stream-ordered if the resource is, and with its device current if it needs that.
    [[nodiscard, MILA_COMPUTE_INLINE]] void* allocate(std::size_t bytes, std::size_t alignment,
                                                      const StreamRef& stream) const {
        [[maybe_unused]] const auto bound = bind();
        if constexpr (!HasMemoryResourceTraits<R>) {
            return nullptr;
        } else if constexpr (IsStreamOrdered<R>) {
            return get().allocateAsync(bytes, stream, alignment);
        } else {
            return get().allocate(bytes, alignment);
        }
    }

    /// Waits for the device first, if the resource cannot order the free itself.
    [[MILA_COMPUTE_INLINE]] void deallocate(void* pointer, std::size_t bytes, std::size_t alignment,
                                            const StreamRef& stream) const noexcept {
        [[maybe_unused]] const auto bound = prepareFree();
        if constexpr (IsStreamOrdered<R>) {
            get().deallocateAsync(pointer, bytes, stream, alignment);
        } else if constexpr (HasMemoryResourceTraits<R>) {
            get().deallocate(pointer, bytes, alignment);
        }
    }

    /// Does nothing for a resource that knows no streams.
    void recordUse(const void* pointer, const StreamRef& stream) const {
        if constexpr (IsStreamOrdered<R>) {
            get().recordUse(const_cast<void*>(pointer), stream);
        }
    }

    [[nodiscard]] UseRecorder useRecorder() const noexcept {
        if constexpr (requires(R& resource) { resource.useRecorder(); }) {
            return get().useRecorder();
        } else if constexpr (IsStreamOrdered<R>) {
            static_assert(!IsResourceHandle<R>, "A stream-ordered handle needs a useRecorder()");
            return {held_, [](void* resource, const void* block, const StreamRef& stream) {
                        ResourceRef(static_cast<R*>(resource)).recordUse(block, stream);
                    }};
        } else {
            return {};
        }
    }

    [[nodiscard]] bool canExtend() const noexcept {
        if constexpr (requires(R& resource) { resource.canExtend(); }) {
            return get().canExtend();
        } else {
            return false;
        }
    }

    /// Whether one can free what the other allocated.
    bool operator==(const ResourceRef& other) const noexcept {
        if constexpr (std::equality_comparable<R>) {
            return get() == other.get();
        } else {
            return &get() == &other.get();
        }
    }

private:
    static constexpr bool bindsDevice = Traits::is_cuda_resource && Traits::requires_context_binding &&
                                        !IsResourceHandle<R> && requires(R& resource) { resource.device(); };
    static constexpr bool waitsToFree = Traits::requires_host_synchronization && !IsStreamOrdered<R>;

    static decltype(auto) byDefault() {
        if constexpr (IsResourceHandle<R>) {
            return R();
        } else {
            static constinit Detail::Once made;
            static constinit R* shared = nullptr;
            made.run([] { shared = new R(); });
            return *shared;
        }
    }

    [[nodiscard]] auto bind() const {
        if constexpr (bindsDevice) {
            return Detail::bindDevice(get().device());
        } else {
            return nullptr;
        }
    }

    // A resource that knows no streams may reuse the block at once, so the work must end first.
    [[nodiscard]] auto prepareFree() const noexcept
        -> std::conditional_t<bindsDevice, std::shared_ptr<void>, std::nullptr_t> {
        try {
            if constexpr (waitsToFree && requires(R& resource) { resource.synchronize(); }) {
                get().synchronize();
            } else if constexpr (waitsToFree && Traits::is_cuda_resource) {
                Detail::awaitAllWork();
            }
            return bind();
        } catch (const std::exception&) { // A faulted device runs nothing more, and its next call reports the fault.
            return nullptr;
        }
    }

    mutable std::conditional_t<IsResourceHandle<R>, R, R*> held_;
    bool defaulted_ = false;
};

} // namespace Mila::Dnn::Compute
