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
            finishOn(Context::primary(device));
        }
    }
    noteEnded(ticket);
}

// Pinned memory, since the card may be full.
void AllWork::finishOn(const Context& context) {
    constexpr std::size_t bytes = 8;
    finishing_ = true;
    const ScopeExit atEnd([this] { finishing_ = false; });
    while (pauses_ != 0) {
        std::this_thread::yield();
    }
    const ContextScope scope(context);
    if (void* kept = nullptr; !context.keepsPinnedPage && scope->MemHostAlloc(&kept, bytes, 0) == CUDA_SUCCESS) {
        context.keepsPinnedPage = true; // Or the driver would pin a page for each wait. It goes with the context.
    }
    for (int attempt = 0; attempt < 2; ++attempt) {
        if (void* block = nullptr; scope->MemHostAlloc(&block, bytes, 0) == CUDA_SUCCESS) {
            if (scope->MemFreeHost(block) == CUDA_SUCCESS) {
                return;
            }
            context.dispose([block] { return driver().MemFreeHost(block); });
        }
    }
    check(scope->CtxSynchronize(), "cuCtxSynchronize"); // It ends captures, but right data comes first.
}

} // namespace Mila::Dnn::Compute::Detail
