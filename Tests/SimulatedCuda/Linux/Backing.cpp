// All pages lie in one file, since a process may have only so many open.
#include <Mila/Compute/Pool/Address.hpp>
#include <SimulatedCuda/Backing.hpp>
#include <SimulatedCuda/Machine.hpp>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

namespace Simulated {
namespace {

using Mila::Dnn::Compute::Detail::roundUp;
using Mila::Dnn::Compute::Detail::toAddress;
using Mila::Dnn::Compute::Detail::toPointer;

constexpr int anonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

int physicalMemory() {
    static const int file = [] {
        const int made = memfd_create("simulated-gpu", MFD_CLOEXEC);
        require(ftruncate(made, off_t{1} << 60) == 0, "the system has no shared memory");
        return made;
    }();
    return file;
}

off_t offsetOf(const PageBacking::Label& page) { return static_cast<off_t>(page.id * 2 * deviceBytes); }

} // namespace

std::uintptr_t takeAddresses(std::size_t bytes, bool usable) {
    bytes = roundUp(bytes, pageBytes);
    void* raw = mmap(nullptr, bytes + pageBytes, usable ? PROT_READ | PROT_WRITE : PROT_NONE, anonymous, -1, 0);
    require(raw != MAP_FAILED, "the system has no address space left");
    const std::uintptr_t start = roundUp(toAddress(raw), pageBytes);
    munmap(raw, start - toAddress(raw));
    munmap(toPointer(start + bytes), toAddress(raw) + pageBytes - start);
    return start;
}

void giveAddresses(std::uintptr_t address, std::size_t bytes) { munmap(toPointer(address), roundUp(bytes, pageBytes)); }

PageBacking::PageBacking(const Label& label) : label_(label) {}

PageBacking::PageBacking(Descriptor file) : file_(std::move(file)), shared_(true) {
    require(pread(file_.get(), &label_, sizeof label_, lseek(file_.get(), 0, SEEK_CUR)) > 0, "this is no page");
}

PageBacking::~PageBacking() {
    if (!shared_) {
        fallocate(physicalMemory(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offsetOf(label_),
                  static_cast<off_t>(label_.bytes));
    }
}

// The label lies behind the page's own bytes, and the descriptor's position is there.
Descriptor::Number PageBacking::share() {
    const int file = open(("/proc/self/fd/" + std::to_string(physicalMemory())).c_str(), O_RDWR | O_CLOEXEC);
    const off_t at = offsetOf(label_) + static_cast<off_t>(label_.bytes);
    shared_ = true;
    return pwrite(file, &label_, sizeof label_, at) > 0 && lseek(file, at, SEEK_SET) == at ? file : -1;
}

void PageBacking::map(std::uintptr_t address) {
    require(mmap(toPointer(address), label_.bytes, PROT_NONE, MAP_SHARED | MAP_FIXED,
                 file_.get() != -1 ? file_.get() : physicalMemory(), offsetOf(label_)) != MAP_FAILED,
            "the system has no mappings left");
    file_ = Descriptor();
}

void PageBacking::allow(std::uintptr_t address, std::size_t bytes, bool writes) {
    mprotect(toPointer(address), bytes, PROT_READ | (writes ? PROT_WRITE : 0));
}

void PageBacking::unmap(std::uintptr_t address, std::size_t bytes) {
    require(mmap(toPointer(address), bytes, PROT_NONE, anonymous | MAP_FIXED, -1, 0) != MAP_FAILED,
            "the system has no mappings left");
}

} // namespace Simulated
