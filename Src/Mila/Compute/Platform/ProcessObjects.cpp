#include <Mila/Compute/Platform/Once.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/ProcessRoot.hpp>

#include <memory>
#include <string>

namespace Mila::Dnn::Compute::Detail::System {
namespace {

/// An entry of the list that starts at the process's root.
struct ProcessObject {
    std::string name;
    ProcessObject* next = nullptr;
    Once created;
    void* object = nullptr;
};

} // namespace

void* processObject(const char* name, void* (*create)()) {
    static constinit Once found;
    static constinit std::atomic<void*>* ownRoot = nullptr;
    found.run([] { ownRoot = &findProcessRoot(); });
    std::atomic<void*>& root = *ownRoot;
    auto fresh = std::make_unique<ProcessObject>();
    fresh->name = name;
    for (;;) {
        void* first = root.load();
        for (auto* entry = static_cast<ProcessObject*>(first); entry != nullptr; entry = entry->next) {
            if (entry->name == name) {
                entry->created.run([&] { entry->object = create(); });
                return entry->object;
            }
        }
        fresh->next = static_cast<ProcessObject*>(first);
        if (root.compare_exchange_strong(first, fresh.get())) {
            // NOLINTNEXTLINE(bugprone-unused-return-value): the list has it, and the next round finds it.
            static_cast<void>(fresh.release());
        }
    }
}

} // namespace Mila::Dnn::Compute::Detail::System
