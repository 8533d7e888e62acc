#pragma once

#include <Mila/Compute/Tensor/AnyView.hpp>
#include <Mila/Compute/Tensor/TensorBuffer.hpp>

#include <functional>
#include <map>
#include <string>

namespace Mila::Dnn::Compute {
namespace Detail {

/// Whatever keeps an `AnyTensor`'s memory.
struct Storage {
    Storage() = default;
    Storage(const Storage&) = delete;
    Storage& operator=(const Storage&) = delete;
    virtual ~Storage() = default;
};

template <class Owner> struct StorageOf final : Storage {
    template <class... Arguments>
    explicit StorageOf(std::in_place_t /*tag*/, Arguments&&... arguments)
        : owner(std::forward<Arguments>(arguments)...) {}
    Owner owner;
};

} // namespace Detail

/// A resource that is chosen at run time.
class AnyResource {
public:
    /// The built-in resource of that kind. With no ordinal, each tensor is on its stream's device, or the current one.
    AnyResource(MemoryKind kind, std::optional<int> device = {});

    /// Any resource. One that is no handle is given by its address, and must outlive the tensors.
    template <IsResourceHandle R> AnyResource(const R& resource) : AnyResource(ResourceRef<R>(resource)) {}
    template <HasMemoryResourceTraits R> AnyResource(R* resource) : AnyResource(ResourceRef<R>(resource)) {}
    template <class R>
    AnyResource(const ResourceRef<R>& resource)
        : allocate_([resource](std::size_t bytes, const StreamRef& stream) {
              auto storage = std::make_unique<Detail::StorageOf<Detail::Allocation<R>>>(std::in_place, resource, stream,
                                                                                        bytes, sizeof(double));
              const auto memory = Detail::Bytes::of<MemoryOf<R>>(storage->owner.get());
              const ViewOwner owner = storage->owner.owner();
              return Block{std::move(storage), memory, owner};
          }) {}

private:
    friend class AnyTensor;

    struct Block {
        std::unique_ptr<Detail::Storage> storage;
        Detail::Bytes memory;
        ViewOwner owner;
    };

    static AnyResource ofCuda(MemoryKind kind, std::optional<int> device);

    std::function<Block(std::size_t, const StreamRef&)> allocate_;
};

/// Owns elements whose type, rank and kind of memory are chosen at run time. A const one gives read-only views.
class AnyTensor : public Detail::ViewCalls<AnyTensor> {
public:
    AnyTensor() = default;

    /// Row-major elements, uninitialised. The stream means what it does for a `TensorBuffer`.
    AnyTensor(ElementType type, const AnyShape& shape, const AnyResource& resource, const StreamRef& stream = {});

    /// Takes a buffer over.
    template <class T, class R, std::size_t Rank>
    AnyTensor(TensorBuffer<T, R, Rank>&& buffer)
        : view_(buffer),
          storage_(std::make_unique<Detail::StorageOf<TensorBuffer<T, R, Rank>>>(std::in_place, std::move(buffer))) {}

    /// For the library's own use.
    AnyTensor(AnyView view, std::unique_ptr<Detail::Storage> storage) noexcept
        : view_(std::move(view)), storage_(std::move(storage)) {}

    /// One that was moved from has no elements.
    AnyTensor(AnyTensor&& other) noexcept = default;
    AnyTensor& operator=(AnyTensor&& other) noexcept = default;
    ~AnyTensor() = default;

    [[nodiscard]] AnyView view() { return storage_ ? view_ : AnyView(); }
    [[nodiscard]] AnyView view() const { return storage_ ? view_.asReadOnly() : AnyView(); }
    operator AnyView() & { return view(); }
    operator AnyView() const& { return view(); }
    operator AnyView() const&& = delete; ///< The view would outlive its memory.

    [[nodiscard]] ElementType type() const noexcept { return view_.type(); }
    [[nodiscard]] MemoryKind kind() const noexcept { return view_.kind(); }
    [[nodiscard]] std::size_t rank() const { return view().rank(); }
    // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): these work on a tensor that was moved from.
    [[nodiscard]] void* data() noexcept { return storage_ ? view_.data() : nullptr; }
    [[nodiscard]] const void* data() const noexcept { return storage_ ? view_.data() : nullptr; }
    // NOLINTEND(bugprone-derived-method-shadowing-base-method)

    /// As `AnyView`'s. The elements of a const tensor are const.
    template <class T, class R, std::size_t Rank = 1> [[nodiscard]] auto as() & { return view().as<T, R, Rank>(); }
    template <class T, class R, std::size_t Rank = 1> [[nodiscard]] auto as() const& {
        return view().as<const T, R, Rank>();
    }
    template <class T, class R, std::size_t Rank = 1> void as() const&& = delete;
    template <std::size_t... Ranks, class Visitor> void visit(Visitor&& visitor) const {
        view().visit<Ranks...>(visitor);
    }
    template <std::size_t... Ranks, class Visitor> void visitToWrite(Visitor&& visitor) {
        view().visitToWrite<Ranks...>(visitor);
    }

    /// Marks the tensor as used by your own kernels on another stream.
    void recordUse(const StreamRef& stream) const {
        if (storage_) {
            view_.owner().recorder(view_.owner().block, stream);
        }
    }

private:
    AnyView view_;
    std::unique_ptr<Detail::Storage> storage_;
};

/// A model: its tensors by their names.
using TensorMap = std::map<std::string, AnyTensor, std::less<>>;

} // namespace Mila::Dnn::Compute
