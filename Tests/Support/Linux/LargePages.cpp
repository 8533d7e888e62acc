// Preloaded, it gives a program the calls of a Linux with pages of 64 KiB, as some Arm hosts have. QEMU cannot.
// An address within such a page ends the program. The C library's own calls are not affected.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr std::size_t pageBytes = 64 << 10;

std::size_t wholePages(std::size_t bytes) { return (bytes + pageBytes - 1) / pageBytes * pageBytes; }

void requireAligned(const char* call, std::uintptr_t place) {
    if (place % pageBytes != 0) {
        std::fprintf(stderr, "%s was given a place within a page of 64 KiB\n", call);
        std::abort();
    }
}

template <class Function> Function* original(const char* name) {
    return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

template <class... Rest> int onWholePages(const char* call, void* start, std::size_t bytes, Rest... rest) {
    requireAligned(call, reinterpret_cast<std::uintptr_t>(start));
    return original<int(void*, std::size_t, Rest...)>(call)(start, wholePages(bytes), rest...);
}

} // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
long sysconf(int name) noexcept {
    return name == _SC_PAGESIZE ? long{pageBytes} : original<long(int)>("sysconf")(name);
}
int munmap(void* start, std::size_t bytes) noexcept { return onWholePages("munmap", start, bytes); }
int madvise(void* start, std::size_t bytes, int advice) noexcept {
    return onWholePages("madvise", start, bytes, advice);
}
int mprotect(void* start, std::size_t bytes, int access) noexcept {
    return onWholePages("mprotect", start, bytes, access);
}

void* mmap(void* start, std::size_t bytes, int access, int flags, int file, off_t offset) noexcept {
    const auto map = original<void*(void*, std::size_t, int, int, int, off_t)>("mmap");
    const auto unmap = original<int(void*, std::size_t)>("munmap");
    requireAligned("mmap", reinterpret_cast<std::uintptr_t>(start) | static_cast<std::uintptr_t>(offset));
    bytes = wholePages(bytes);
    if (start != nullptr) {
        return map(start, bytes, access, flags, file, offset);
    }
    auto* room = static_cast<char*>(
        map(nullptr, bytes + pageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (room == MAP_FAILED) {
        return room;
    }
    const std::size_t lead = -reinterpret_cast<std::uintptr_t>(room) % pageBytes;
    unmap(room, lead);
    unmap(room + lead + bytes, pageBytes - lead);
    void* mapped = map(room + lead, bytes, access, flags | MAP_FIXED, file, offset);
    if (mapped == MAP_FAILED) {
        unmap(room + lead, bytes);
    }
    return mapped;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
