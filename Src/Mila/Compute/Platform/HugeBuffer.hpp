#pragma once

#include <Mila/Compute/Platform/System.hpp>

#include <memory>

namespace Mila::Dnn::Compute::Detail::System {

/// For direct reads and writes, which are up to three times as fast on huge pages: the disk takes those in one piece.
class HugeBuffer {
public:
    /// The most that Linux sends to a disk at once. A virtual disk can spend as long on a request as on moving 0.5 MiB.
    static constexpr std::size_t capacity = 2 * hugePageBytes;

    HugeBuffer() { commit(data(), capacity); }
    [[nodiscard]] std::byte* data() const noexcept { return bytes_.get(); }

private:
    struct Unreserve {
        void operator()(std::byte* start) const noexcept { unreserve(start, capacity); }
    };

    std::unique_ptr<std::byte, Unreserve> bytes_{static_cast<std::byte*>(reserve(capacity))};
};

} // namespace Mila::Dnn::Compute::Detail::System
