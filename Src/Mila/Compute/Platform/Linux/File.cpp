#include <Mila/Compute/Platform/File.hpp>
#include <Mila/Compute/Platform/HugeBuffer.hpp>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <random>
#include <system_error>

namespace Mila::Dnn::Compute::Detail::System {
namespace {

int openFile(const std::filesystem::path& path, int flags) { return open(path.c_str(), flags | O_CLOEXEC, 0666); }
int openDirect(std::intptr_t handle, int flags) {
    return openFile("/proc/self/fd/" + std::to_string(handle), flags | O_DIRECT);
}
int descriptorOf(std::intptr_t handle) noexcept { return static_cast<int>(handle); }

std::uint64_t downToPage(std::uint64_t offset) noexcept { return offset / leastPageBytes * leastPageBytes; }
std::uint64_t upToPage(std::uint64_t offset) noexcept { return downToPage(offset + leastPageBytes - 1); }

/// Whether a byte is absent from the system's cache. `mincore` calls all pages present unless the caller may write the
/// file. A read that must not wait works for anyone, but it starts the disk, and a quick one then makes it succeed.
bool isCold(int file, off_t place) noexcept {
    unsigned char present = 1;
    if (void* page = mmap(nullptr, 1, PROT_READ, MAP_SHARED, file, place - place % static_cast<off_t>(pageBytes()));
        page != MAP_FAILED) {
        mincore(page, 1, &present);
        munmap(page, 1);
    }
    char byte = 0;
    const iovec one{&byte, 1};
    return present % 2 == 0 || (preadv2(file, &one, 1, place, RWF_NOWAIT) < 0 && errno == EAGAIN);
}

/// What a thread last read directly. Such a read needs its memory, its offset and its size to be whole sectors.
struct Window {
    HugeBuffer bytes;
    std::uint64_t file = 0;
    std::uint64_t start = 0;
    std::uint64_t end = 0;
};

} // namespace

File::File(std::filesystem::path path, std::intptr_t handle) : path_(std::move(path)), handle_(handle) {
    if (handle_ < 0) {
        fail("open");
    }
}

File::~File() {
    if (handle_ >= 0) {
        flock(descriptorOf(handle_), LOCK_UN); // Or a forked child would keep the lock.
        close(descriptorOf(handle_));
    }
}

File File::toRead(const std::filesystem::path& path) {
    return {path, openFile(path, O_RDONLY | O_NONBLOCK)}; // A pipe would hang in `open`.
}

File File::toWrite(const std::filesystem::path& path) {
    File file(path, openFile(path, O_WRONLY | O_CREAT | O_APPEND));
    if (flock(descriptorOf(file.handle_), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        return toWrite(path.native() + "." + std::to_string(processNumber()));
    }
    if (ftruncate(descriptorOf(file.handle_), 0) != 0 && errno != EINVAL) { // A pipe has nothing to empty.
        file.fail("empty");
    }
    return file;
}

File File::create(const std::filesystem::path& path) {
    File file(path, openFile(path, O_WRONLY | O_CREAT | O_EXCL));
    flock(descriptorOf(file.handle_), LOCK_EX);
    return file;
}

bool File::isBeingWritten(const std::filesystem::path& path) {
    return flock(descriptorOf(toRead(path).handle_), LOCK_SH | LOCK_NB) != 0;
}

void File::rename(const std::filesystem::path& from, const std::filesystem::path& to, bool replace) {
    // A file system that cannot refuse a name that is taken says EINVAL.
    if ((replace || renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) != 0) &&
        ((!replace && errno != EINVAL && errno != ENOSYS) || ::rename(from.c_str(), to.c_str()) != 0)) {
        const int error = errno;
        throw std::system_error(error, std::generic_category(), "cannot write " + textOf(to));
    }
}

void File::remove(const std::filesystem::path& path, const std::filesystem::path& /*aside*/) {
    std::filesystem::remove(path);
}

void File::flushFolder(const std::filesystem::path& path) noexcept {
    if (const int folder = openFile(path, O_RDONLY | O_DIRECTORY); folder >= 0) {
        fsync(folder);
        close(folder);
    }
}

std::uint64_t File::size() const {
    struct stat status{};
    if (fstat(descriptorOf(handle_), &status) != 0) {
        fail("read");
    }
    if (!S_ISREG(status.st_mode)) {
        errno = S_ISDIR(status.st_mode) ? EISDIR : ESPIPE;
        fail("read");
    }
    return static_cast<std::uint64_t>(status.st_size);
}

// A sample may bring its page into the cache, so each call takes others.
std::optional<File> File::directIfCold() const {
    constexpr int samples = 8;
    std::minstd_rand random(static_cast<std::uint_fast32_t>(ticks()));
    std::uniform_int_distribution<off_t> place(0, static_cast<off_t>(size()));
    int cold = 0;
    for (int sample = 0; sample < samples; ++sample) {
        cold += isCold(descriptorOf(handle_), place(random)) ? 1 : 0;
    }
    const int direct = cold > samples / 2 ? openDirect(handle_, O_RDONLY) : -1;
    if (direct < 0) {
        return std::nullopt;
    }
    File file(path_, direct);
    static constinit std::atomic<std::uint64_t> opened{0};
    file.direct_ = ++opened;
    alignas(leastPageBytes) std::array<std::byte, leastPageBytes> first{}; // A disk with larger sectors refuses it.
    return pread(direct, first.data(), first.size(), 0) > 0 ? std::optional(std::move(file)) : std::nullopt;
}

void File::read(void* into, std::size_t bytes, std::uint64_t offset, std::uint64_t wantedEnd) const {
    const auto readSome = [this](std::byte* to, std::size_t least, std::size_t most, std::uint64_t from) {
        std::size_t done = 0;
        while (done < least) {
            const ssize_t count = pread(descriptorOf(handle_), to + done, most - done, static_cast<off_t>(from + done));
            if (count == 0) {
                errno = ENODATA;
                fail("read past the end of");
            }
            if (count < 0 && errno != EINTR) {
                fail("read");
            }
            done += count > 0 ? static_cast<std::size_t>(count) : 0;
        }
        return done;
    };
    auto* const out = static_cast<std::byte*>(into);
    if (direct_ == 0) {
        readSome(out, bytes, bytes, offset);
        return;
    }
    thread_local Window window;
    for (std::uint64_t at = offset, end = offset + bytes; at < end;) {
        if (window.file != direct_ || at < window.start || at >= window.end) {
            const auto bytesUpTo = [](std::uint64_t place) {
                return std::min(place - window.start, HugeBuffer::capacity);
            };
            window.file = direct_;
            window.start = window.end = downToPage(at);
            const std::size_t most = upToPage(bytesUpTo(std::max(end, wantedEnd)));
            window.end += readSome(window.bytes.data(), bytesUpTo(end), most, window.start);
        }
        const std::size_t count = std::min(end, window.end) - at;
        std::memcpy(out + (at - offset), window.bytes.data() + (at - window.start), count);
        at += count;
    }
}

void File::write(const void* from, std::size_t bytes, std::uint64_t offset) const {
    for (std::size_t done = 0; done < bytes;) {
        const ssize_t count = pwrite(descriptorOf(handle_), static_cast<const std::byte*>(from) + done, bytes - done,
                                     static_cast<off_t>(offset + done));
        if (count < 0 && errno != EINTR) {
            fail("write");
        }
        done += count > 0 ? static_cast<std::size_t>(count) : 0;
    }
    // The disk starts on the whole pages now, and not only at `flush`.
    const std::uint64_t first = upToPage(offset);
    if (const std::uint64_t end = downToPage(offset + bytes); first + 16 * leastPageBytes <= end) {
        sync_file_range(descriptorOf(handle_), static_cast<off_t>(first), static_cast<off_t>(end - first),
                        SYNC_FILE_RANGE_WRITE);
    }
}

// It opens the file for each call, or a save in many shards would need twice as many descriptors.
void File::writeDirect(const void* from, std::size_t bytes, std::uint64_t offset) const {
    std::size_t done = 0;
    if (const int direct = openDirect(handle_, O_WRONLY); direct >= 0) {
        const ssize_t count = pwrite(direct, from, bytes, static_cast<off_t>(offset));
        done = close(direct) == 0 && count > 0 ? static_cast<std::size_t>(count) : 0;
    }
    write(static_cast<const std::byte*>(from) + done, bytes - done, offset + done); // Which names any fault.
}

bool File::canWriteDirect() const {
    const int direct = openDirect(handle_, O_WRONLY);
    return direct >= 0 && close(direct) == 0;
}

void File::setAside(std::uint64_t bytes) const {
    if (fallocate(descriptorOf(handle_), 0, 0, static_cast<off_t>(bytes)) != 0 &&
        (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
        fail("write");
    }
}

void File::append(std::string_view text) const {
    while (!text.empty()) {
        const ssize_t count = ::write(descriptorOf(handle_), text.data(), text.size());
        if (count < 0 && errno != EINTR) {
            fail("write");
        }
        text.remove_prefix(count > 0 ? static_cast<std::size_t>(count) : 0);
    }
}

void File::protectAs(const std::filesystem::path& other) const {
    if (std::error_code error; std::filesystem::is_regular_file(other, error)) {
        std::filesystem::permissions(path_, std::filesystem::status(other, error).permissions(), error);
    }
}

void File::flush() const {
    if (fsync(descriptorOf(handle_)) != 0 && errno != EINVAL) {
        fail("write");
    }
}

void File::fail(const char* action) const {
    const int error = errno;
    throw std::system_error(error, std::generic_category(), std::string("cannot ") + action + " " + name());
}

} // namespace Mila::Dnn::Compute::Detail::System
