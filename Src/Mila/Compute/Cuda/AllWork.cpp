#include <Mila/Compute/Cuda/AllWork.hpp>
#include <Mila/Compute/Platform/BriefLock.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>

#include <thread>

namespace Mila::Dnn::Compute::Detail {

void AllWork::finish() {
    const int devices = driver().deviceCount;
    const auto served = [this, asked = now()] { return reached(asked); }; // By another thread's wait.
    const auto lock = lockBriefly(mutex_, served);
    if (served()) {
        return;
    }
    const Ticket ticket = cut();
    for (int device = 0; device < devices; ++device) {
        if (Context::active(device)) {
            waitFor(Context::primary(device));
        }
    }
    advance(ticket);
}

// Pinned memory, since the card may be full.
void AllWork::waitFor(const Context& context) {
    constexpr std::size_t bytes = 8;
    finishing_ = true;
    const ScopeExit atEnd([this] { finishing_ = false; });
    while (pauses_ != 0) {
        std::this_thread::yield();
    }
    const ContextScope scope(context);
    if (void*& kept = kept_[&context]; kept == nullptr) {
        check(scope->MemHostAlloc(&kept, bytes, 0), "cuMemHostAlloc");
    }
    void* block = nullptr;
    check(scope->MemHostAlloc(&block, bytes, 0), "cuMemHostAlloc");
    check(scope->MemFreeHost(block), "cuMemFreeHost");
}

} // namespace Mila::Dnn::Compute::Detail
