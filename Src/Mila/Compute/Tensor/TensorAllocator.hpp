#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Resources/ResourceRef.hpp>

#include <algorithm>
#include <limits>
#include <new>

namespace Mila::Dnn::Compute {

/// A standard allocator on any resource. Alignment, device binding and the rule for reuse come from
/// the resource's traits, at compile time.
template <class T, class R> class TensorAllocator {
public:
    using value_type = T;
    using propagate_on_container_move_assignment = std::true_type;
    using propagate_on_container_swap = std::true_type;

    static constexpr std::size_t alignment =
        std::max<std::size_t>(alignof(T), Detail::CheckedTraits<R>::preferred_alignment);

    TensorAllocator() = default;

    /// Takes a resource or a pointer to one. Blocks are ordered on `stream`, which they may outlive.
    template <std::convertible_to<ResourceRef<R>> Source = ResourceRef<R>>
    TensorAllocator(Source&& resource, const StreamRef& stream = {}) // NOLINT(bugprone-forwarding-reference-overload)
        : resource_(ResourceRef<R>(std::forward<Source>(resource)).on(stream)), stream_(stream),
          freeStream_(stream.lasting()) {}

    template <class U>
    TensorAllocator(const TensorAllocator<U, R>& other) : TensorAllocator(other.resource(), other.stream()) {}

    // No moves: a container may use an allocator that it has moved from.
    TensorAllocator(const TensorAllocator&) = default;
    TensorAllocator& operator=(const TensorAllocator&) = default;
    ~TensorAllocator() = default;

    [[nodiscard, MILA_COMPUTE_INLINE]] T* allocate(std::size_t count) const {
        if (count > std::numeric_limits<std::size_t>::max() / sizeof(T)) {
            throw std::bad_array_new_length();
        }
        return static_cast<T*>(resource_.allocate(count * sizeof(T), alignment, stream_));
    }

    [[MILA_COMPUTE_INLINE]] void deallocate(T* pointer, std::size_t count) const noexcept {
        resource_.deallocate(pointer, count * sizeof(T), alignment, freeStream_);
    }

    /// Containers build their elements on the host, so this does not compile for device-only memory.
    template <class U, class... Arguments> void construct(U* place, Arguments&&... arguments) const {
        static_assert(checkHostAccess<R>());
        std::construct_at(place, std::forward<Arguments>(arguments)...);
    }

    [[nodiscard]] const ResourceRef<R>& resource() const noexcept { return resource_; }
    [[nodiscard]] const StreamRef& stream() const noexcept { return stream_; }

    template <class U> bool operator==(const TensorAllocator<U, R>& other) const noexcept {
        return resource_ == other.resource();
    }

private:
    ResourceRef<R> resource_;
    StreamRef stream_;
    StreamRef freeStream_;
};

} // namespace Mila::Dnn::Compute
