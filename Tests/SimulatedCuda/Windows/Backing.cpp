// Each page is a section. A section cannot be mapped into a plain reservation, and Wine 8 has no placeholders. So
// addresses are only counted off, from a range far above those that the system gives out.
#include <SimulatedCuda/Backing.hpp>
#include <SimulatedCuda/Machine.hpp>

#include <Mila/Compute/Platform/Windows/Calls.hpp>
#include <Mila/Compute/Pool/Address.hpp>

namespace Simulated {
namespace {

using Mila::Dnn::Compute::Detail::roundUp;
using Mila::Dnn::Compute::Detail::toPointer;
using Mila::Dnn::Compute::Detail::System::CommonMemory;
using Mila::Dnn::Compute::Detail::System::handleOf;
using Mila::Dnn::Compute::Detail::System::numberOf;

constexpr DWORD labelBytes = 64 << 10; // The label comes first, and a view starts on a multiple of this.

/// The start and the end of each range that is taken. The machine's mutex guards it.
std::map<std::uintptr_t, std::uintptr_t>& taken() {
    static auto* const ranges = new std::map<std::uintptr_t, std::uintptr_t>;
    return *ranges;
}

} // namespace

std::uintptr_t takeAddresses(std::size_t bytes, bool usable) {
    std::uintptr_t start = std::uintptr_t{1} << 44;
    for (auto range = taken().begin(); range != taken().end() && range->first < start + bytes; ++range) {
        start = range->second;
    }
    taken()[start] = start + roundUp(bytes, pageBytes);
    require(!usable || VirtualAlloc(toPointer(start), bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE) != nullptr,
            "the system has no memory left");
    return start;
}

void giveAddresses(std::uintptr_t address, std::size_t /*bytes*/) {
    VirtualFree(toPointer(address), 0, MEM_RELEASE);
    taken().erase(address);
}

PageBacking::PageBacking(const Label& label)
    : label_(label), file_(numberOf(CreateFileMappingW(INVALID_HANDLE_VALUE, nullptr, PAGE_READWRITE,
                                                       static_cast<DWORD>((label.bytes + labelBytes) >> 32),
                                                       static_cast<DWORD>(label.bytes + labelBytes), nullptr))) {
    require(file_.get() != -1, "the system has no shared memory");
}

PageBacking::PageBacking(Descriptor file) : file_(std::move(file)), shared_(true) {
    label_ = *static_cast<const Label*>(CommonMemory(file_.duplicate(), labelBytes).start());
}

PageBacking::~PageBacking() = default;

Descriptor::Number PageBacking::share() {
    *static_cast<Label*>(CommonMemory(file_.duplicate(), labelBytes).start()) = label_;
    HANDLE copy = nullptr;
    DuplicateHandle(GetCurrentProcess(), handleOf(file_), GetCurrentProcess(), &copy, 0, FALSE, DUPLICATE_SAME_ACCESS);
    return numberOf(copy);
}

void PageBacking::map(std::uintptr_t address) {
    DWORD before = 0;
    require(MapViewOfFileEx(handleOf(file_), FILE_MAP_WRITE, 0, labelBytes, label_.bytes, toPointer(address)) !=
                    nullptr &&
                VirtualProtect(toPointer(address), label_.bytes, PAGE_NOACCESS, &before),
            "the system has no mappings left");
}

void PageBacking::allow(std::uintptr_t address, std::size_t bytes, bool writes) {
    DWORD before = 0;
    VirtualProtect(toPointer(address), bytes, writes ? PAGE_READWRITE : PAGE_READONLY, &before);
}

void PageBacking::unmap(std::uintptr_t address, std::size_t /*bytes*/) { UnmapViewOfFile(toPointer(address)); }

} // namespace Simulated
