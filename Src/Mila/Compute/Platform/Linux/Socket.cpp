#include <Mila/Compute/Platform/Socket.hpp>

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cassert>
#include <cstring>
#include <system_error>

namespace Mila::Dnn::Compute::Detail::System {
namespace {

[[noreturn]] void failTo(const char* action) {
    const int error = errno;
    throw std::system_error(error, std::generic_category(), std::string("cannot ") + action);
}

/// Makes a system call, again if a signal interrupts it.
template <class Call> auto uninterrupted(Call call) {
    for (;;) {
        if (const auto result = call(); result >= 0 || errno != EINTR) {
            return result;
        }
    }
}

Descriptor opened(int number, const char* action) {
    if (number < 0) {
        failTo(action);
    }
    return Descriptor(number);
}

/// An address in the abstract namespace.
struct SocketName {
    explicit SocketName(const std::string& name)
        : size(static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size())) {
        assert(name.size() < sizeof address.sun_path);
        address.sun_family = AF_UNIX;
        name.copy(&address.sun_path[1], name.size());
    }

    [[nodiscard]] const sockaddr* get() const noexcept { return reinterpret_cast<const sockaddr*>(&address); }

    sockaddr_un address{};
    socklen_t size;
};

Descriptor newSocket() { return opened(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "make a socket"); }

std::optional<ucred> peerOf(const Descriptor& socket) noexcept {
    ucred peer{};
    socklen_t size = sizeof peer;
    return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? std::optional(peer) : std::nullopt;
}

/// Some bytes, with room for descriptors beside them.
struct Envelope {
    Envelope(const std::byte* start, std::size_t bytes) : content{const_cast<std::byte*>(start), bytes} {
        header.msg_iov = &content;
        header.msg_iovlen = 1;
        header.msg_control = control.data();
    }

    alignas(cmsghdr) std::array<char, CMSG_SPACE(Socket::mostDescriptors * sizeof(int))> control{};
    iovec content;
    msghdr header{};
};

Descriptor newMemoryFile(std::size_t bytes) {
    Descriptor file = opened(memfd_create("mila-compute", MFD_CLOEXEC), "make shared memory");
    if (ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
        failTo("make shared memory");
    }
    return file;
}

void sendAll(const Descriptor& socket, std::span<const std::byte> bytes, std::span<const Descriptor> descriptors) {
    assert(descriptors.size() <= Socket::mostDescriptors);
    for (; !bytes.empty(); descriptors = {}) {
        Envelope envelope(bytes.data(), bytes.size());
        envelope.header.msg_controllen = descriptors.empty() ? 0 : CMSG_SPACE(descriptors.size() * sizeof(int));
        if (cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
            rights->cmsg_level = SOL_SOCKET;
            rights->cmsg_type = SCM_RIGHTS;
            rights->cmsg_len = CMSG_LEN(descriptors.size() * sizeof(int));
            std::ranges::transform(descriptors, reinterpret_cast<int*>(CMSG_DATA(rights)), &Descriptor::get);
        }
        const ssize_t count = uninterrupted([&] { return sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL); });
        if (count < 0) {
            failTo("send to the other process");
        }
        bytes = bytes.subspan(static_cast<std::size_t>(count));
    }
}

bool receiveAll(const Descriptor& socket, std::span<std::byte> into, std::vector<Descriptor>& descriptors) {
    while (!into.empty()) {
        descriptors.reserve(descriptors.size() + Socket::mostDescriptors);
        Envelope envelope(into.data(), into.size());
        envelope.header.msg_controllen = envelope.control.size();
        const ssize_t count = uninterrupted([&] { return recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC); });
        if (count == 0 || (count < 0 && errno == ECONNRESET)) {
            return false;
        }
        if (count < 0) {
            failTo("receive from the other process");
        }
        if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
            const std::span numbers(reinterpret_cast<const int*>(CMSG_DATA(rights)),
                                    (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
            std::ranges::for_each(numbers, [&descriptors](int number) { descriptors.emplace_back(number); });
        }
        into = into.subspan(static_cast<std::size_t>(count));
    }
    return true;
}

} // namespace

Descriptor::~Descriptor() {
    if (number_ >= 0) {
        close(number_);
    }
}

Descriptor Descriptor::copyOf(Number number) { return opened(fcntl(number, F_DUPFD_CLOEXEC, 0), "copy a descriptor"); }

void* sharingAttributes() noexcept { return nullptr; }

CommonMemory::CommonMemory(std::size_t bytes) : CommonMemory(newMemoryFile(bytes), bytes) {}

CommonMemory::CommonMemory(Descriptor file, std::size_t bytes)
    : file_(std::move(file)), bytes_(bytes),
      start_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0)) {
    if (start_ == MAP_FAILED) {
        failTo("map shared memory");
    }
}

CommonMemory::~CommonMemory() { munmap(start_, bytes_); }

Socket::Socket(Descriptor socket) : socket_(std::move(socket)) {}

std::unique_ptr<Socket> Socket::listen(const std::string& name) {
    auto made = std::make_unique<Socket>(newSocket());
    const SocketName own(name);
    if (bind(made->socket_.get(), own.get(), own.size) != 0 || ::listen(made->socket_.get(), SOMAXCONN) != 0) {
        failTo("listen on a Unix socket");
    }
    return made;
}

std::unique_ptr<Socket> Socket::connect(const std::string& name) {
    auto made = std::make_unique<Socket>(newSocket());
    const SocketName other(name);
    if (uninterrupted([&] { return ::connect(made->socket_.get(), other.get(), other.size); }) == 0) {
        return made;
    }
    if (errno != ECONNREFUSED && errno != ENOENT) {
        failTo("connect to a Unix socket");
    }
    return nullptr;
}

std::unique_ptr<Socket> Socket::accept() {
    const int number = uninterrupted([this] { return accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC); });
    return std::make_unique<Socket>(opened(number, "accept a connection"));
}

bool Socket::peerIsSameUser() const {
    const auto peer = peerOf(socket_);
    return peer && peer->uid == geteuid();
}

Descriptor Socket::peerProcess() const noexcept {
    constexpr long openProcess = 434; // Older headers lack pidfd_open.
    const auto peer = peerOf(socket_);
    return Descriptor(peer ? static_cast<int>(syscall(openProcess, peer->pid, 0)) : -1);
}

void Socket::awaitEnd(const Descriptor& process, std::chrono::milliseconds longest) noexcept {
    pollfd ended{process.get(), POLLIN, 0};
    uninterrupted([&] { return poll(&ended, 1, static_cast<int>(longest.count())); });
}

void Socket::send(const Message& message) const {
    const std::uint64_t size = message.bytes.size();
    sendAll(socket_, std::as_bytes(std::span(&size, 1)), message.descriptors);
    sendAll(socket_, std::as_bytes(std::span(message.bytes)), {});
}

std::optional<Socket::Message> Socket::receive() const {
    Message message;
    std::uint64_t size = 0;
    if (!receiveAll(socket_, std::as_writable_bytes(std::span(&size, 1)), message.descriptors)) {
        return std::nullopt;
    }
    message.bytes.resize(size);
    return receiveAll(socket_, std::as_writable_bytes(std::span(message.bytes)), message.descriptors)
               ? std::optional(std::move(message))
               : std::nullopt;
}

void Socket::stopSending() const noexcept { shutdown(socket_.get(), SHUT_WR); }

void Socket::awaitHangUp() const noexcept {
    pollfd gone{socket_.get(), POLLHUP, 0};
    while (poll(&gone, 1, -1) <= 0) {
    }
}

} // namespace Mila::Dnn::Compute::Detail::System
