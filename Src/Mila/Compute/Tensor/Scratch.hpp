#pragma once

#include <Mila/Compute/Tensor/TensorBuffer.hpp>

#include <vector>

namespace Mila::Dnn::Compute {

/// Temporary tensors that are all freed, in the stream's order, when the scope ends.
template <class R> class Scratch {
public:
    explicit Scratch(ResourceRef<R> resource = {}, StreamRef stream = {})
        : resource_(std::move(resource)), stream_(std::move(stream)) {}

    /// Uninitialised elements: `scratch.take<float>(rows, columns)`.
    template <class T, std::integral... Sizes> [[nodiscard]] auto take(Sizes... sizes) {
        const Shape<sizeof...(Sizes)> shape(sizes...);
        return taken_.emplace_back(resource_, stream_, Detail::bytesOfShape<T>(shape), alignof(T))
            .template view<T>(shape);
    }

private:
    ResourceRef<R> resource_;
    StreamRef stream_;
    std::vector<Detail::Allocation<R>> taken_;
};

template <IsResourceHandle R, class... Stream> Scratch(const R&, const Stream&...) -> Scratch<R>;

} // namespace Mila::Dnn::Compute
