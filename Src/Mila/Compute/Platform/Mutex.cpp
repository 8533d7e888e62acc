#include <Mila/Compute/Platform/BriefLock.hpp>
#include <Mila/Compute/Platform/Mutex.hpp>

namespace Mila::Dnn::Compute::Detail {

// While a thread sleeps at a mutex, each unlocking is a system call.
void Mutex::lockAfterOthers() noexcept {
    if (!tryEverMoreRarely([this] { return mutex_.try_lock(); })) {
        mutex_.lock();
    }
}

} // namespace Mila::Dnn::Compute::Detail
