#pragma once

#include <Mila/Compute/Platform/Fork.hpp>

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

/// Owns a file descriptor.
class Descriptor {
public:
    explicit Descriptor(int number = -1) noexcept : number_(number) {}
    Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
    Descriptor& operator=(Descriptor other) noexcept { return std::swap(number_, other.number_), *this; }
    ~Descriptor();

    [[nodiscard]] int get() const noexcept { return number_; }
    [[nodiscard]] Descriptor duplicate() const;

private:
    int number_;
};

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

/// A socket between processes of one user. Its name is no file, and goes with its process. A forked child loses it,
/// so that a hang-up means that the process itself has gone.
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

    explicit Socket(Descriptor socket) : socket_(std::move(socket)) {}

    [[nodiscard]] std::unique_ptr<Socket> accept() const;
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

    [[nodiscard]] bool read(std::span<std::byte> into, std::vector<Descriptor>& descriptors) const;
    void write(std::span<const std::byte> bytes, std::span<const Descriptor> descriptors) const;
    void beforeFork() noexcept {}
    void afterFork(bool inChild) noexcept { inChild ? void(socket_ = Descriptor()) : void(); }

    Descriptor socket_;
    ForkGuard forkGuard_{*this};
};

} // namespace Mila::Dnn::Compute::Detail::System
