// A socket is a named pipe. The sender copies each handle into the receiving process, and sends its number there.
#include <Mila/Compute/Platform/Windows/Calls.hpp>

#include <winternl.h>

#include <array>
#include <cassert>

namespace Mila::Dnn::Compute::Detail::System {
namespace {

/// What comes before each message's bytes.
struct Heading {
    static constexpr std::uint64_t last = ~std::uint64_t{0}; ///< A pipe cannot be half closed, so this size says so.

    std::uint64_t size = last;
    std::uint64_t count = 0;
    std::array<HANDLE, Socket::mostDescriptors> handles{};
};

std::string pipeName(const std::string& name) { return R"(\\.\pipe\)" + name; }

Descriptor newPipe(const std::string& name, DWORD flags) {
    constexpr DWORD bufferBytes = 64 << 10;
    return opened(CreateNamedPipeA(pipeName(name).c_str(), PIPE_ACCESS_DUPLEX | FILE_FLAG_OVERLAPPED | flags,
                                   PIPE_REJECT_REMOTE_CLIENTS, PIPE_UNLIMITED_INSTANCES, bufferBytes, bufferBytes, 0,
                                   nullptr),
                  "make a named pipe");
}

Descriptor processAtOtherEnd(HANDLE pipe) noexcept {
    DWORD end = 0;
    ULONG number = 0;
    GetNamedPipeInfo(pipe, &end, nullptr, nullptr, nullptr);
    ((end & PIPE_SERVER_END) != 0 ? GetNamedPipeClientProcessId : GetNamedPipeServerProcessId)(pipe, &number);
    return Descriptor(
        numberOf(OpenProcess(PROCESS_DUP_HANDLE | PROCESS_QUERY_LIMITED_INFORMATION | SYNCHRONIZE, FALSE, number)));
}

/// The identifier of a process's user. Empty if it may not be read.
std::vector<std::byte> userOf(HANDLE process) {
    HANDLE token = nullptr;
    OpenProcessToken(process, TOKEN_QUERY, &token);
    const Descriptor owner(numberOf(token));
    alignas(TOKEN_USER) std::array<std::byte, sizeof(TOKEN_USER) + SECURITY_MAX_SID_SIZE> user{};
    if (DWORD size = 0; !GetTokenInformation(token, TokenUser, user.data(), oneCallOf(user.size()), &size)) {
        return {};
    }
    auto* const start = static_cast<std::byte*>(reinterpret_cast<TOKEN_USER*>(user.data())->User.Sid);
    return {start, start + GetLengthSid(start)};
}

bool isHangUp(DWORD error) noexcept {
    return error == ERROR_BROKEN_PIPE || error == ERROR_NO_DATA || error == ERROR_PIPE_NOT_CONNECTED;
}

bool hasHungUp(HANDLE pipe) noexcept {
    return !PeekNamedPipe(pipe, nullptr, 0, nullptr, nullptr, nullptr) && isHangUp(GetLastError());
}

[[noreturn]] void failToSend(bool peerIsGone) {
    if (peerIsGone) {
        throw std::system_error(std::make_error_code(std::errc::broken_pipe), "cannot send to the other process");
    }
    failTo("send to the other process");
}

bool receiveAll(HANDLE pipe, std::span<std::byte> into) {
    while (!into.empty()) {
        const auto count = completed(pipe, 0, [&](OVERLAPPED* state) {
            return ReadFile(pipe, into.data(), oneCallOf(into.size()), nullptr, state);
        });
        if (!count) {
            return isHangUp(GetLastError()) ? false : (failTo("receive from the other process"), false);
        }
        into = into.subspan(*count);
    }
    return true;
}

HANDLE copyInto(HANDLE process, Descriptor::Number number) noexcept {
    HANDLE copy = nullptr;
    DuplicateHandle(GetCurrentProcess(), handleOf(number), process, &copy, 0, FALSE, DUPLICATE_SAME_ACCESS);
    return copy;
}

} // namespace

Descriptor::~Descriptor() {
    if (number_ != -1) {
        CloseHandle(handleOf(number_));
    }
}

Descriptor Descriptor::copyOf(Number number) { return opened(copyInto(GetCurrentProcess(), number), "copy a handle"); }

// With no security descriptor, the object gets the process's default: its user's alone.
void* sharingAttributes() noexcept {
    static OBJECT_ATTRIBUTES attributes = [] {
        OBJECT_ATTRIBUTES plain{};
        plain.Length = sizeof plain;
        return plain;
    }();
    return &attributes;
}

CommonMemory::CommonMemory(std::size_t bytes)
    : CommonMemory(opened(CreateFileMappingW(INVALID_HANDLE_VALUE, nullptr, PAGE_READWRITE,
                                             static_cast<DWORD>(bytes >> 32), static_cast<DWORD>(bytes), nullptr),
                          "make shared memory"),
                   bytes) {}

CommonMemory::CommonMemory(Descriptor file, std::size_t bytes)
    : file_(std::move(file)), bytes_(bytes), start_(MapViewOfFile(handleOf(file_), FILE_MAP_WRITE, 0, 0, bytes_)) {
    if (start_ == nullptr) {
        failTo("map shared memory");
    }
}

CommonMemory::~CommonMemory() { UnmapViewOfFile(start_); }

Socket::Socket(Descriptor socket) : socket_(std::move(socket)), peer_(processAtOtherEnd(handleOf(socket_))) {}

std::unique_ptr<Socket> Socket::listen(const std::string& name) {
    auto made = std::make_unique<Socket>(newPipe(name, FILE_FLAG_FIRST_PIPE_INSTANCE));
    made->name_ = name;
    return made;
}

std::unique_ptr<Socket> Socket::connect(const std::string& name) {
    const std::string path = pipeName(name);
    for (;;) {
        HANDLE pipe = CreateFileA(path.c_str(), GENERIC_READ | GENERIC_WRITE, 0, nullptr, OPEN_EXISTING,
                                  FILE_FLAG_OVERLAPPED | SECURITY_SQOS_PRESENT | SECURITY_ANONYMOUS, nullptr);
        const DWORD error = pipe == INVALID_HANDLE_VALUE ? GetLastError() : ERROR_SUCCESS;
        if (error == ERROR_FILE_NOT_FOUND) {
            return nullptr;
        }
        if (error != ERROR_PIPE_BUSY) {
            auto made = std::make_unique<Socket>(opened(pipe, "connect to a named pipe"));
            const bool gone = made->peer_.get() == -1 && hasHungUp(pipe);
            return gone ? nullptr : std::move(made);
        }
        WaitNamedPipeA(path.c_str(), NMPWAIT_USE_DEFAULT_WAIT);
    }
}

// A peer that came early, or has already gone, counts as connected. The next pipe is made before this one can close,
// so that the name never lapses.
std::unique_ptr<Socket> Socket::accept() {
    HANDLE pipe = handleOf(socket_);
    if (!completed(pipe, 0, [pipe](OVERLAPPED* state) { return ConnectNamedPipe(pipe, state); }) &&
        GetLastError() != ERROR_PIPE_CONNECTED && GetLastError() != ERROR_NO_DATA) {
        failTo("accept a connection");
    }
    return std::make_unique<Socket>(std::exchange(socket_, newPipe(name_, 0)));
}

bool Socket::peerIsSameUser() const {
    const auto own = userOf(GetCurrentProcess());
    return peer_.get() != -1 && !own.empty() && userOf(handleOf(peer_)) == own; // -1 would mean this process.
}

Descriptor Socket::peerProcess() const noexcept {
    return Descriptor(peer_.get() != -1 ? numberOf(copyInto(GetCurrentProcess(), peer_.get())) : -1);
}

void Socket::awaitEnd(const Descriptor& process, std::chrono::milliseconds longest) noexcept {
    WaitForSingleObject(handleOf(process), static_cast<DWORD>(longest.count()));
}

void Socket::send(const Message& message) const {
    assert(message.descriptors.size() <= mostDescriptors);
    Heading heading{message.bytes.size()};
    for (const Descriptor& descriptor : message.descriptors) {
        heading.handles.at(heading.count) = copyInto(handleOf(peer_), descriptor.get());
        if (heading.handles.at(heading.count++) == nullptr) {
            failToSend(GetLastError() == ERROR_ACCESS_DENIED); // A process that is ending takes no more.
        }
    }
    if (!writeAll(handleOf(socket_), std::as_bytes(std::span(&heading, 1))) ||
        !writeAll(handleOf(socket_), std::as_bytes(std::span(message.bytes)))) {
        failToSend(isHangUp(GetLastError()));
    }
}

std::optional<Socket::Message> Socket::receive() const {
    Message message;
    message.descriptors.reserve(mostDescriptors);
    Heading heading;
    if (!receiveAll(handleOf(socket_), std::as_writable_bytes(std::span(&heading, 1))) ||
        heading.size == Heading::last) {
        return std::nullopt;
    }
    for (std::size_t index = 0; index < heading.count; ++index) {
        message.descriptors.emplace_back(numberOf(heading.handles.at(index)));
    }
    message.bytes.resize(heading.size);
    return receiveAll(handleOf(socket_), std::as_writable_bytes(std::span(message.bytes)))
               ? std::optional(std::move(message))
               : std::nullopt;
}

void Socket::stopSending() const noexcept {
    const Heading last;
    writeAll(handleOf(socket_), std::as_bytes(std::span(&last, 1)));
}

// Only a read can wait for a pipe's end, and another thread may be reading. The process's end is seen at once.
void Socket::awaitHangUp() const noexcept {
    constexpr DWORD millisecondsBetweenLooks = 100;
    while (WaitForSingleObject(handleOf(peer_), millisecondsBetweenLooks) != WAIT_OBJECT_0 &&
           !hasHungUp(handleOf(socket_))) {
    }
}

} // namespace Mila::Dnn::Compute::Detail::System
