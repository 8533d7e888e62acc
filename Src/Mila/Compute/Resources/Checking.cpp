#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Resources/Checking.hpp>

#include <cstdio>

namespace Mila::Dnn::Compute::Detail {
namespace {

struct Checks {
    static constexpr const char* processName = "Checks";

    Checks() {
        System::onFork(nullptr, nullptr,
                       [] { processWide<Checks>().copies = -1; }); // A child's blocks are the parent's.
    }

    std::string setting{System::environment("MILA_COMPUTE_CHECK")};
    std::atomic<int> copies{0}; ///< Of this library, in the process's shared objects.
    std::mutex mutex;
    std::vector<Pool*> pools;
};

MILA_COMPUTE_AT_LOAD(countThisCopy) { ++processWide<Checks>().copies; }

MILA_COMPUTE_AFTER_STATICS(listLeaks) {
    auto& checks = processWide<Checks>();
    if (--checks.copies != 0) {
        return;
    }
    const std::scoped_lock lock(checks.mutex);
    for (Pool* pool : checks.pools) {
        pool->forEachLiveBlock([pool](void* pointer, std::size_t bytes) {
            std::fprintf(stderr, "MilaCompute: leaked %zu bytes at %p in %s\n", bytes, pointer, pool->name().c_str());
        });
    }
}

} // namespace

bool checking() {
    const std::string& setting = processWide<Checks>().setting;
    return !setting.empty() && setting != "0";
}

void listLeaksAtExit(Pool& pool) {
    if (checking()) {
        auto& checks = processWide<Checks>();
        const std::scoped_lock lock(checks.mutex);
        checks.pools.push_back(&pool);
    }
}

} // namespace Mila::Dnn::Compute::Detail
