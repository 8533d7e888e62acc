#pragma once

#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>
#include <Mila/Compute/Resources/Region.hpp>

namespace Mila::Dnn::Compute {
namespace Detail {

class Offer;
class ImportedMemory;

} // namespace Detail

/// What another process may do with shared memory.
enum class Access : std::uint8_t { readOnly, readWrite };

/// Memory could not be shared. The message names the cause.
class SharingError : public std::runtime_error {
public:
    enum class Cause : std::uint8_t {
        damaged, ///< The text is no token, or has been changed.
        stale, ///< The export has ended, or its process is gone or out of reach.
        foreign, ///< It is another user's, another release's, or on a GPU that this process does not see.
        refused ///< The export is read-only, its memory sleeps, or its process failed to hand it over.
    };

    SharingError(Cause cause, const std::string& message) : std::runtime_error(message), cause_(cause) {}
    [[nodiscard]] Cause cause() const noexcept { return cause_; }

private:
    Cause cause_;
};

/// Offers device memory to other processes of this user, for as long as it lives. Its blocks may be freed at any
/// time: their memory is not used again until the export and every `Import` of it have ended.
///
/// Whoever opens it follows the work that is queued on `stream` now. With no stream, the constructor waits for all
/// work.
class Export {
public:
    /// One live block, by its start. The token also reaches whatever else lies in the block's first and last page.
    Export(const CudaResource& resource, const void* block, Access access, const StreamRef& stream = {},
           std::string note = {});

    /// The blocks that are live in the region now. The token reaches no memory outside the region.
    Export(const Region<CudaDeviceMemoryResource>& region, Access access, const StreamRef& stream = {},
           std::string note = {});

    Export(Export&&) noexcept = default;
    Export& operator=(Export other) noexcept { return std::swap(offer_, other.offer_), *this; }
    ~Export();

    /// One line of text. Keep it as secret as the memory.
    [[nodiscard]] std::string token() const;

    /// How many `Import`s of it are open.
    [[nodiscard]] std::size_t imports() const;

    /// The next `wait` of another process follows the work that is queued on `stream` now.
    void signal(const StreamRef& stream = {}) const;

    /// Later work on `stream` follows all that the importers have signalled. With no stream, the host waits.
    void wait(const StreamRef& stream = {}) const;

private:
    [[nodiscard]] Detail::Offer& offer() const;

    std::shared_ptr<Detail::Offer> offer_;
};

/// Another process's device memory, mapped into this one with no copy. It stays valid if that process ends.
/// The destructor waits for all queued work.
class Import {
public:
    struct Block {
        void* data = nullptr;
        std::size_t bytes = 0;
        Address origin = 0; ///< Its address in the exporting process.
    };

    /// Later work on `stream` follows all that the exporter has signalled. With no stream, the host waits for that.
    /// Throws `SharingError`.
    Import(std::string_view token, Access access, const StreamRef& stream = {});

    /// In the order of their origins.
    [[nodiscard]] std::span<const Block> blocks() const;

    /// The place here of an address in the exporting process. Throws `std::out_of_range` unless it is in a block.
    template <class T = void> [[nodiscard]] T* translate(Address origin) const {
        return static_cast<T*>(placeOf(origin));
    }

    /// The text that the export was given, such as a table of its tensors.
    [[nodiscard]] const std::string& note() const;

    /// The ordinal that the memory's device has in this process.
    [[nodiscard]] int device() const;

    /// As `Export`'s. A wait ends if the other process does.
    void signal(const StreamRef& stream = {}) const;
    void wait(const StreamRef& stream = {}) const;

private:
    [[nodiscard]] const Detail::ImportedMemory& memory() const;
    [[nodiscard]] void* placeOf(Address origin) const;

    std::shared_ptr<const Detail::ImportedMemory> memory_; ///< Copies share it.
};

} // namespace Mila::Dnn::Compute
