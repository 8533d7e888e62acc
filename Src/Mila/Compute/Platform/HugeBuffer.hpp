#pragma once

#include <Mila/Compute/Platform/System.hpp>

#include <memory>

namespace Mila::Dnn::Compute::Detail::System {

/// For direct reads and writes, which are up to three times as fast on a huge page: the disk takes it in one piece.
/// A small page follows it, for a read that starts within a sector.
class HugeBuffer {
public:
    static constexpr std::size_t capacity = hugePageBytes + leastPageBytes;

    HugeBuffer() { commit(data(), capacity); }
    [[nodiscard]] std::byte* data() const noexcept { return bytes_.get(); }

private:
    static constexpr std::size_t reserved = 2 * hugePageBytes;

    struct Unreserve {
        void operator()(std::byte* start) const noexcept { unreserve(start, reserved); }
    };

    std::unique_ptr<std::byte, Unreserve> bytes_{static_cast<std::byte*>(reserve(reserved))};
};

} // namespace Mila::Dnn::Compute::Detail::System
