// What Python calls, through ctypes.
#include "Allocator.hpp"
#include "HostAllocator.hpp"

#include <Mila/Compute/Platform/Compiler.hpp>

#include <c10/util/Exception.h>

/// Returns null, or the message of its failure.
extern "C" MILA_COMPUTE_EXPORT const char* milaUseInPyTorch() noexcept {
    constexpr std::uint8_t abovePyTorchs = 1;
    thread_local std::string message;
    try {
        Mila::Python::useInPyTorch();
        at::setHostAllocator(at::kCUDA, &Mila::Python::hostAllocator(*at::getHostAllocator(at::kCUDA)), abovePyTorchs);
        return nullptr;
    } catch (const c10::Error& error) {
        message = error.what_without_backtrace();
    } catch (const std::exception& error) {
        message = error.what();
    }
    return message.c_str();
}
