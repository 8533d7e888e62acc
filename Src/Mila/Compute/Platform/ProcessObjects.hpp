#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <atomic>

namespace Mila::Dnn::Compute::Detail::System {

/// The one object of this name in the process, whichever shared object asks. It is never destroyed.
void* processObject(const char* name, void* (*create)());

} // namespace Mila::Dnn::Compute::Detail::System

namespace Mila::Dnn::Compute::Detail {

/// The process's one `T`, which is found by `T::processName`.
template <class T> T& processWide() {
    static constinit std::atomic<T*> known{nullptr}; // A guarded static could be left locked by a fork.
    T* object = known.load(std::memory_order_acquire);
    if (object == nullptr) [[unlikely]] {
        known = object = static_cast<T*>(System::processObject(T::processName, []() -> void* { return new T; }));
    }
    return *object;
}

} // namespace Mila::Dnn::Compute::Detail
