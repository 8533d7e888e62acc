#pragma once

#include <Mila/Compute/Platform/Fork.hpp>
#include <Mila/Compute/Platform/System.hpp>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

/// What two processes of one machine need to share memory. Failures throw `std::system_error`.
namespace Mila::Dnn::Compute::Detail::System {

/// Owns a file descriptor, or on Windows a handle.
class Descriptor {
public:
    using Number = std::conditional_t<isWindows, std::intptr_t, int>;

    explicit Descriptor(Number number = -1) noexcept : number_(number) {}
    Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
    Descriptor& operator=(Descriptor other) noexcept { return std::swap(number_, other.number_), *this; }
    ~Descriptor();

    [[nodiscard]] Number get() const noexcept { return number_; }
    [[nodiscard]] Descriptor duplicate() const { return copyOf(number_); }
    [[nodiscard]] static Descriptor copyOf(Number number);

private:
    Number number_;
};

/// What the driver needs in order to make a handle that may be shared. Null where it needs nothing.
void* sharingAttributes() noexcept;

/// Memory that another process maps by its descriptor. It starts as zeros.
class CommonMemory {
public:
    explicit CommonMemory(std::size_t bytes);
    CommonMemory(Descriptor file, std::size_t bytes);
    CommonMemory(const CommonMemory&) = delete;
    CommonMemory& operator=(const CommonMemory&) = delete;
    ~CommonMemory();

    [[nodiscard]] void* start() const noexcept { return start_; }
    [[nodiscard]] const Descriptor& file() const noexcept { return file_; }

private:
    Descriptor file_;
    std::size_t bytes_;
    void* start_;
};

/// A socket between processes of one user, or on Windows a named pipe. Its name is no file, and goes with its process.
/// A forked child loses it, so that a hang-up means that the process itself has gone.
class Socket {
public:
    /// In one message. With 64 the system must enlarge both processes' tables of files, which takes 30 ms.
    static constexpr std::size_t mostDescriptors = 8;

    struct Message {
        std::vector<std::uint8_t> bytes;
        std::vector<Descriptor> descriptors{}; ///< Too few arrive if the receiver may open no more.
    };

    static std::unique_ptr<Socket> listen(const std::string& name);

    /// Null if nothing listens under that name.
    static std::unique_ptr<Socket> connect(const std::string& name);

    explicit Socket(Descriptor socket);

    [[nodiscard]] std::unique_ptr<Socket> accept();
    [[nodiscard]] bool peerIsSameUser() const;

    /// For `awaitEnd`. It is empty where the system cannot tell.
    [[nodiscard]] Descriptor peerProcess() const noexcept;

    /// Waits until the process has ended and its files are closed, or for `longest` if that is not known.
    static void awaitEnd(const Descriptor& process, std::chrono::milliseconds longest) noexcept;

    void send(const Message& message) const;

    /// Empty once the peer sends no more.
    [[nodiscard]] std::optional<Message> receive() const;

    /// Ends this side's messages, without hanging up.
    void stopSending() const noexcept;
    void awaitHangUp() const noexcept;

private:
    friend class Detail::ForkGuard;

    void beforeFork() noexcept {}
    void afterFork(bool inChild) noexcept { inChild ? void(socket_ = Descriptor()) : void(); }

    Descriptor socket_;
    Descriptor peer_; ///< On Windows, the other process, whose number could be given out again.
    std::string name_; ///< On Windows, a listener's, which needs a new pipe for each connection.
    ForkGuard forkGuard_{*this};
};

} // namespace Mila::Dnn::Compute::Detail::System
