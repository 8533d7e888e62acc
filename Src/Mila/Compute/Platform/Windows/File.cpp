#include <Mila/Compute/Platform/File.hpp>
#include <Mila/Compute/Platform/Windows/Calls.hpp>

#include <winioctl.h>

#include <cstring>

namespace Mila::Dnn::Compute::Detail::System {
namespace {

// Others may read, write, rename and remove it meanwhile, as on Linux.
std::intptr_t openFile(const std::filesystem::path& path, DWORD access, DWORD disposition) noexcept {
    return numberOf(CreateFileW(path.c_str(), access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, nullptr,
                                disposition, FILE_FLAG_OVERLAPPED | FILE_FLAG_BACKUP_SEMANTICS, nullptr));
}

// A lock keeps others from the bytes that it covers, so this one lies past the end of any file.
bool isLockedByOthers(std::intptr_t file, DWORD kind) noexcept {
    constexpr std::uint64_t place = std::uint64_t{1} << 62;
    const auto lock = [&](OVERLAPPED* state) {
        return LockFileEx(handleOf(file), kind | LOCKFILE_FAIL_IMMEDIATELY, 0, 1, 0, state);
    };
    return !completed(handleOf(file), place, lock) && GetLastError() == ERROR_LOCK_VIOLATION;
}

/// Replaces a file that is open, or read-only. NTFS can, and not every file system.
bool replaceOpenFile(const std::filesystem::path& from, const std::filesystem::path& to) {
    const Descriptor file(openFile(from, DELETE, OPEN_EXISTING));
    const std::wstring name = std::filesystem::absolute(to);
    std::vector<FILE_RENAME_INFO> request(2 + name.size() * sizeof(wchar_t) / sizeof(FILE_RENAME_INFO));
    constexpr DWORD evenIfReadOnly = 0x40;
    request[0].Flags = FILE_RENAME_FLAG_REPLACE_IF_EXISTS | FILE_RENAME_FLAG_POSIX_SEMANTICS | evenIfReadOnly;
    request[0].FileNameLength = oneCallOf(name.size() * sizeof(wchar_t));
    std::memcpy(reinterpret_cast<std::byte*>(request.data()) + offsetof(FILE_RENAME_INFO, FileName), name.data(),
                request[0].FileNameLength);
    return SetFileInformationByHandle(handleOf(file), FileRenameInfoEx, request.data(),
                                      oneCallOf(std::span(request).size_bytes()));
}

} // namespace

File::File(std::filesystem::path path, std::intptr_t handle) : path_(std::move(path)), handle_(handle) {
    if (handle_ == -1) {
        fail("open");
    }
}

File::~File() { const Descriptor closed(handle_); }

File File::toRead(const std::filesystem::path& path) { return {path, openFile(path, GENERIC_READ, OPEN_EXISTING)}; }

File File::toWrite(const std::filesystem::path& path) {
    File file(path, openFile(path, GENERIC_WRITE, OPEN_ALWAYS));
    if (isLockedByOthers(file.handle_, LOCKFILE_EXCLUSIVE_LOCK)) {
        return toWrite(path.native() + L"." + std::to_wstring(processNumber()));
    }
    if (FILE_END_OF_FILE_INFO empty{};
        GetFileType(handleOf(file.handle_)) == FILE_TYPE_DISK &&
        !SetFileInformationByHandle(handleOf(file.handle_), FileEndOfFileInfo, &empty, sizeof empty)) {
        file.fail("empty");
    }
    return file;
}

File File::create(const std::filesystem::path& path) {
    File file(path, openFile(path, GENERIC_WRITE, CREATE_NEW));
    while (isLockedByOthers(file.handle_, LOCKFILE_EXCLUSIVE_LOCK)) { // By `isBeingWritten`, for a moment.
        Sleep(1);
    }
    // Or NTFS would first fill the gap before each thread's part with zeros.
    completed(handleOf(file.handle_), 0, [&file](OVERLAPPED* state) {
        return DeviceIoControl(handleOf(file.handle_), FSCTL_SET_SPARSE, nullptr, 0, nullptr, 0, nullptr, state);
    });
    return file;
}

bool File::isBeingWritten(const std::filesystem::path& path) { return isLockedByOthers(toRead(path).handle_, 0); }

void File::rename(const std::filesystem::path& from, const std::filesystem::path& to, bool replace) {
    if (!MoveFileExW(from.c_str(), to.c_str(), MOVEFILE_WRITE_THROUGH | (replace ? MOVEFILE_REPLACE_EXISTING : 0))) {
        if (const DWORD error = GetLastError(); !replace || !replaceOpenFile(from, to)) {
            failWith(error, "cannot write " + textOf(to) + (replace ? " (is it open, or read-only?)" : ""));
        }
    }
}

void File::remove(const std::filesystem::path& path, const std::filesystem::path& aside) {
    if (std::filesystem::is_regular_file(path)) {
        rename(path, aside, false);
        DeleteFileW(aside.c_str());
    } else {
        std::filesystem::remove(path);
    }
}

void File::flushFolder(const std::filesystem::path& /*path*/) noexcept {} // `rename` waits for the disk.

std::uint64_t File::size() const {
    BY_HANDLE_FILE_INFORMATION about{};
    if (!GetFileInformationByHandle(handleOf(handle_), &about)) {
        fail("read");
    }
    if ((about.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0) {
        throw std::system_error(std::make_error_code(std::errc::is_a_directory), "cannot read " + name());
    }
    return std::uint64_t{about.nFileSizeHigh} << 32 | about.nFileSizeLow;
}

std::optional<File> File::directIfCold() const { return std::nullopt; } // Windows does not say what it has cached.

void File::read(void* into, std::size_t bytes, std::uint64_t offset, std::uint64_t /*wantedEnd*/) const {
    for (std::size_t done = 0; done < bytes;) {
        const auto count = completed(handleOf(handle_), offset + done, [&](OVERLAPPED* state) {
            return ReadFile(handleOf(handle_), static_cast<std::byte*>(into) + done, oneCallOf(bytes - done), nullptr,
                            state);
        });
        if (!count || *count == 0) {
            fail(count || GetLastError() == ERROR_HANDLE_EOF ? "read past the end of" : "read");
        }
        done += *count;
    }
}

void File::write(const void* from, std::size_t bytes, std::uint64_t offset) const {
    if (!writeAll(handleOf(handle_), {static_cast<const std::byte*>(from), bytes}, offset)) {
        fail("write");
    }
}

void File::writeDirect(const void* from, std::size_t bytes, std::uint64_t offset) const { write(from, bytes, offset); }

bool File::canWriteDirect() const { return false; }

void File::setAside(std::uint64_t bytes) const {
    FILE_ALLOCATION_INFO space{};
    space.AllocationSize.QuadPart = static_cast<LONGLONG>(bytes);
    if (!SetFileInformationByHandle(handleOf(handle_), FileAllocationInfo, &space, sizeof space) &&
        GetLastError() == ERROR_DISK_FULL) {
        fail("write");
    }
}

void File::append(std::string_view text) const { write(text.data(), text.size(), fileEnd); }

void File::protectAs(const std::filesystem::path& other) const {
    DWORD bytes = 0;
    GetFileSecurityW(other.c_str(), DACL_SECURITY_INFORMATION, nullptr, 0, &bytes);
    if (std::vector<std::byte> rights(bytes);
        GetFileSecurityW(other.c_str(), DACL_SECURITY_INFORMATION, rights.data(), bytes, &bytes)) {
        SetFileSecurityW(path_.c_str(), DACL_SECURITY_INFORMATION, rights.data());
    }
}

void File::flush() const {
    if (!FlushFileBuffers(handleOf(handle_))) {
        fail("write");
    }
}

void File::fail(const char* action) const {
    const DWORD error = GetLastError();
    failWith(error, std::string("cannot ") + action + " " + name());
}

} // namespace Mila::Dnn::Compute::Detail::System
