// Every program and shared object that links the library has its own copy of this file. Symbols cannot
// join them, since hidden visibility, version scripts and RTLD_LOCAL each keep symbols apart. So each copy
// carries an ELF note that points at its list, and all use the list of the first that was loaded.
// Copies of different releases or ABIs stay apart, because their objects' layouts may differ.
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/System.hpp>

#include <link.h>

#include <atomic>
#include <memory>
#include <mutex>

#define MILA_COMPUTE_QUOTE(text) #text
#define MILA_COMPUTE_QUOTE_VALUE(macro) MILA_COMPUTE_QUOTE(macro)
#ifdef MILA_COMPUTE_ABI
#define MILA_COMPUTE_NOTE_OWNER "MilaCompute" MILA_COMPUTE_QUOTE_VALUE(MILA_COMPUTE_ABI)
#else
#define MILA_COMPUTE_NOTE_OWNER "MilaCompute"
#endif

asm(R"(
    .pushsection .bss.milaComputeProcessObjects,"aw",%nobits
    .balign 8
.LmilaComputeProcessObjects:
    .zero 8
    .popsection
    .pushsection .note.milacompute,"a",%note
    .balign 4
    .long 2f - 1f, 4, )" MILA_COMPUTE_RELEASE R"(
1:  .asciz ")" MILA_COMPUTE_NOTE_OWNER R"("
2:  .balign 4
    .long .LmilaComputeProcessObjects - .
    .popsection
)");

namespace Mila::Dnn::Compute::Detail::System {
namespace {

struct ProcessObject {
    std::string name;
    ProcessObject* next = nullptr;
    std::once_flag created;
    void* object = nullptr;
};

using ObjectList = std::atomic<ProcessObject*>;

// NOLINTBEGIN(performance-no-int-to-ptr): the loader gives addresses as numbers.
int findList(dl_phdr_info* loaded, std::size_t /*size*/, void* result) {
    const auto padded = [](std::uintptr_t bytes) { return (bytes + 3) / 4 * 4; };
    for (const auto* segment = loaded->dlpi_phdr; segment != loaded->dlpi_phdr + loaded->dlpi_phnum; ++segment) {
        const std::uintptr_t start = loaded->dlpi_addr + segment->p_vaddr;
        for (auto at = start; segment->p_type == PT_NOTE && segment->p_align <= 4 && at < start + segment->p_memsz;) {
            const auto* note = reinterpret_cast<const ElfW(Nhdr)*>(at);
            const std::string_view owner(reinterpret_cast<const char*>(note + 1), note->n_namesz);
            at += sizeof *note + padded(note->n_namesz);
            if (owner.substr(0, owner.find('\0')) == MILA_COMPUTE_NOTE_OWNER &&
                std::to_string(note->n_type) == MILA_COMPUTE_RELEASE) {
                const auto distance = static_cast<std::uintptr_t>(*reinterpret_cast<const std::int32_t*>(at));
                *static_cast<ObjectList**>(result) = reinterpret_cast<ObjectList*>(at + distance);
                return 1;
            }
            at += padded(note->n_descsz);
        }
    }
    return 0;
}
// NOLINTEND(performance-no-int-to-ptr)

ObjectList& objects() {
    static ObjectList own{nullptr}; // For a linker script that discards notes.
    static ObjectList* const shared = [] {
        ObjectList* first = &own;
        dl_iterate_phdr(findList, static_cast<void*>(&first));
        return first;
    }();
    return *shared;
}

} // namespace

void* processObject(const char* name, void* (*create)()) {
    auto fresh = std::make_unique<ProcessObject>();
    fresh->name = name;
    for (;;) {
        ProcessObject* first = objects().load();
        for (ProcessObject* entry = first; entry != nullptr; entry = entry->next) {
            if (entry->name == name) {
                std::call_once(entry->created, [&] { entry->object = create(); });
                return entry->object;
            }
        }
        fresh->next = first;
        if (objects().compare_exchange_strong(first, fresh.get())) {
            // NOLINTNEXTLINE(bugprone-unused-return-value): the list has it, and the next round finds it.
            static_cast<void>(fresh.release());
        }
    }
}

} // namespace Mila::Dnn::Compute::Detail::System
