#include "TorchStream.hpp"

#include "Events.hpp"

#include <Mila/Compute/Cuda/Context.hpp>

namespace Mila::Python {
namespace {

bool isExternal(c10::cuda::CUDAStream stream) {
    return stream.id() != 0 && static_cast<Address>(stream.id()) == Detail::toAddress(stream.stream());
}

const StreamRef& adopt(c10::cuda::CUDAStream stream) {
    static std::mutex mutex;
    static auto* const adopted = new std::unordered_map<c10::Stream, Stream>; // Tensors outlive static objects.
    const std::scoped_lock lock(mutex);
    auto known = adopted->find(stream);
    if (known == adopted->end()) {
        known = adopted->emplace(stream, Stream::adopt(stream.stream(), stream.device_index())).first;
    }
    if (adopted->size() > 1) { // So a program with one stream pays nothing for it.
        followTorchEvents();
    }
    return known->second;
}

} // namespace

TorchStream::TorchStream(c10::cuda::CUDAStream stream) {
    struct Last { // Trivially destructible, since tensors are made and freed as threads end.
        std::optional<c10::Stream> key;
        cudaStream_t handle = nullptr;
        const StreamRef* adopted = nullptr;
    };
    thread_local constinit Last last;
    if (last.key != stream.unwrap()) {
        last = {stream, stream.stream(), isExternal(stream) ? (followTorchEvents(), nullptr) : &adopt(stream)};
    }
    handle_ = last.handle;
    adopted_ = last.adopted;
}

bool TorchStream::capturing() const { return handle_ != nullptr && Detail::capturing(handle_); }

} // namespace Mila::Python
