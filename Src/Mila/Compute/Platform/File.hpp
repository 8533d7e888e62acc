#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

namespace Mila::Dnn::Compute::Detail::System {

/// A path in UTF-8, and back.
inline std::string textOf(const std::filesystem::path& path) {
    const std::u8string text = path.u8string();
    return {text.begin(), text.end()};
}
inline std::filesystem::path pathOf(std::string_view text) { return std::u8string(text.begin(), text.end()); }

/// An open file. Failures throw `std::system_error`, with the path.
class File {
public:
    static File toRead(const std::filesystem::path& path);

    /// Empties the file. If another process is writing it, this one's number is added to the path.
    static File toWrite(const std::filesystem::path& path);

    /// A file that is not there yet, to write at any offset.
    static File create(const std::filesystem::path& path);

    /// Whether a file that `create` made is still open, in any process.
    static bool isBeingWritten(const std::filesystem::path& path);

    /// Gives a file another name. Unless `replace`, it fails if that is taken. Others see either name whole.
    static void rename(const std::filesystem::path& from, const std::filesystem::path& to, bool replace);

    /// Frees a file's name at once, if it is there. On Windows, a file that is open elsewhere lingers as `aside`.
    static void remove(const std::filesystem::path& path, const std::filesystem::path& aside);

    /// Has the names in a folder reach the disk, where the file system can.
    static void flushFolder(const std::filesystem::path& path) noexcept;

    File(File&& other) noexcept
        : path_(std::move(other.path_)), handle_(std::exchange(other.handle_, -1)), direct_(other.direct_) {}
    File& operator=(File&&) = delete;
    ~File();

    [[nodiscard]] std::string name() const { return textOf(path_); }
    [[nodiscard]] std::uint64_t size() const;

    /// The same file, read past the system's cache. Empty if much of it is in that cache, or it cannot be read so.
    [[nodiscard]] std::optional<File> directIfCold() const;

    /// Reads exactly `bytes`. Any thread may call it, as it may `write`. If this thread will go on up to `wantedEnd`, a
    /// direct file asks the disk for more at once.
    void read(void* into, std::size_t bytes, std::uint64_t offset, std::uint64_t wantedEnd = 0) const;
    void write(const void* from, std::size_t bytes, std::uint64_t offset) const;

    /// As `write`, but past the system's cache where that can be done. It is for whole pages that nothing else writes.
    void writeDirect(const void* from, std::size_t bytes, std::uint64_t offset) const;

    /// False where `writeDirect` is only `write`.
    [[nodiscard]] bool canWriteDirect() const;

    /// Takes the disk space for a file of this size, where the file system can. Writes are quicker then.
    void setAside(std::uint64_t bytes) const;

    /// What was appended is in the file even if the process is killed next.
    void append(std::string_view text) const;

    /// It gets the permissions of that file, if it is there.
    void protectAs(const std::filesystem::path& other) const;

    /// Returns once what was written has reached the disk.
    void flush() const;

private:
    File(std::filesystem::path path, std::intptr_t handle);
    [[noreturn]] void fail(const char* action) const;

    std::filesystem::path path_;
    std::intptr_t handle_;
    std::uint64_t direct_ = 0; ///< Each file from `directIfCold` has its own number.
};

} // namespace Mila::Dnn::Compute::Detail::System
