// Symbols cannot join the copies, since hidden visibility, version scripts and RTLD_LOCAL each keep symbols apart.
// So each copy carries an ELF note that points at its root, and all use the root of the first that was loaded.
#include <Mila/Compute/Platform/ProcessRoot.hpp>

#include <link.h>

#include <string>

MILA_COMPUTE_NOTED_POINTER(MILA_COMPUTE_FAMILY, MILA_COMPUTE_RELEASE);

namespace Mila::Dnn::Compute::Detail::System {
namespace {

// NOLINTBEGIN(performance-no-int-to-ptr): the loader gives addresses as numbers.
int findNotedRoot(dl_phdr_info* loaded, std::size_t /*size*/, void* result) {
    const auto padded = [](std::uintptr_t bytes) { return (bytes + 3) / 4 * 4; };
    for (const auto* segment = loaded->dlpi_phdr; segment != loaded->dlpi_phdr + loaded->dlpi_phnum; ++segment) {
        const std::uintptr_t start = loaded->dlpi_addr + segment->p_vaddr;
        for (auto at = start; segment->p_type == PT_NOTE && segment->p_align <= 4 && at < start + segment->p_memsz;) {
            const auto* note = reinterpret_cast<const ElfW(Nhdr)*>(at);
            const std::string_view owner(reinterpret_cast<const char*>(note + 1), note->n_namesz);
            at += sizeof *note + padded(note->n_namesz);
            if (owner.substr(0, owner.find('\0')) == MILA_COMPUTE_FAMILY &&
                std::to_string(note->n_type) == MILA_COMPUTE_RELEASE) {
                const auto distance = static_cast<std::uintptr_t>(*reinterpret_cast<const std::int32_t*>(at));
                *static_cast<std::atomic<void*>**>(result) = reinterpret_cast<std::atomic<void*>*>(at + distance);
                return 1;
            }
            at += padded(note->n_descsz);
        }
    }
    return 0;
}
// NOLINTEND(performance-no-int-to-ptr)

} // namespace

std::atomic<void*>& findProcessRoot() {
    static std::atomic<void*> own{nullptr}; // For a linker script that discards notes.
    std::atomic<void*>* first = &own;
    dl_iterate_phdr(findNotedRoot, static_cast<void*>(&first));
    return *first;
}

} // namespace Mila::Dnn::Compute::Detail::System
