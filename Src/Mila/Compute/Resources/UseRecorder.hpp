#pragma once

#include <Mila/Compute/Cuda/StreamRef.hpp>

namespace Mila::Dnn::Compute {

/// Tells a resource that a stream is about to use one of its blocks. It is trivially copyable, so
/// that views can carry it.
struct UseRecorder {
    void* resource = nullptr;
    void (*record)(void* resource, const void* block, const StreamRef& stream) = nullptr;
    int device = -1; ///< The resource's, where it is known.

    void operator()(const void* block, const StreamRef& stream) const {
        if (record != nullptr && block != nullptr) {
            record(resource, block, stream);
        }
    }
};

} // namespace Mila::Dnn::Compute
