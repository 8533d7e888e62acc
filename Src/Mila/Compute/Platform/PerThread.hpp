#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

namespace Mila::Dnn::Compute::Detail {

/// This thread's `T`. Null once the thread's end has destroyed it, since other destructors may still call.
template <class T> T* perThread() {
    thread_local constinit bool destroyed = false;
    struct Kept {
        Kept() = default;
        Kept(const Kept&) = delete;
        Kept& operator=(const Kept&) = delete;
        ~Kept() { destroyed = true; }
        T object{};
    };
    if (destroyed) [[unlikely]] {
        return nullptr;
    }
    thread_local Kept kept;
    return &kept.object;
}

} // namespace Mila::Dnn::Compute::Detail
