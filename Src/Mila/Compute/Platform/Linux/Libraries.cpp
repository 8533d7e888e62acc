#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/Fork.hpp>
#include <Mila/Compute/Platform/Libraries.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>

#include <dlfcn.h>
#include <link.h>

#include <mutex>
#include <utility>

namespace Mila::Dnn::Compute::Detail::System {
namespace {

struct LoadedDriver {
    static constexpr const char* processName = "LoadedDriver";

    void beforeFork() noexcept { mutex.lock(); } // A fork would leave the loader's own lock held.
    void afterFork(bool /*inChild*/) noexcept { mutex.unlock(); }

    std::mutex mutex;
    void* handle = nullptr;
    unsigned long long loads = 0; ///< The loader's count, when the driver was last looked for.
    ForkGuard forkGuard{*this};
};

MILA_COMPUTE_AT_LOAD(makeLoadedDriver) { processWide<LoadedDriver>(); }

} // namespace

void* functionOfLoadedDriver(const char* name) noexcept {
    auto& driver = processWide<LoadedDriver>();
    std::unique_lock lock(driver.mutex);
    unsigned long long loads = 0;
    dl_iterate_phdr([](dl_phdr_info* first, std::size_t /*size*/,
                       void* out) { return *static_cast<unsigned long long*>(out) = first->dlpi_adds, 1; },
                    &loads);
    void* handle = driver.handle;
    if (handle == nullptr && driver.loads != loads) {
        lock.unlock(); // Another library's constructor may hold the loader's lock, and call this.
        handle = dlopen(driverFile, RTLD_LAZY | RTLD_NOLOAD);
        lock.lock();
        driver.handle = handle != nullptr ? handle : driver.handle;
        driver.loads = loads;
    }
    lock.unlock();
    return handle != nullptr ? dlsym(handle, name) : nullptr;
}

} // namespace Mila::Dnn::Compute::Detail::System
