// Models on disk, as safetensors files.
#pragma once

#include <Mila/Compute/Platform/Progress.hpp>
#include <Mila/Compute/Tensor/AnyTensor.hpp>

#include <filesystem>
#include <span>

namespace Mila::Dnn::Compute {
namespace Detail {

struct CheckpointFiles;

} // namespace Detail

/// A checkpoint is damaged, or is none. The message names the file and the cause.
class CheckpointError : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

/// One tensor of a checkpoint.
struct StoredTensor {
    std::string name;
    ElementType type = ElementType::float32;
    AnyShape shape;
    std::uint64_t bytes = 0;
    std::size_t file = 0; ///< Its place in `Checkpoint::files()`.
    std::uint64_t offset = 0; ///< Of its first byte in that file.
};

/// `count` positions of an axis, from `first` on.
struct Slice {
    std::size_t axis = 0;
    std::size_t first = 0;
    std::size_t count = 0;
};

/// Views by their names, to load into or to save.
using ViewMap = std::map<std::string, AnyView, std::less<>>;

/// The texts that a safetensors file carries beside its tensors.
using Metadata = std::map<std::string, std::string, std::less<>>;

/// Gives the place for a stored tensor: a contiguous view of that type and shape.
using MakeTarget = std::function<AnyView(const StoredTensor&, ElementType, const AnyShape&)>;

struct LoadOptions {
    /// Which tensors to load; by default, all.
    std::function<bool(const StoredTensor&)> select{};
    /// The part of a tensor to load; by default, and where it returns none, the whole.
    std::function<std::optional<Slice>(const StoredTensor&)> slice{};
    /// What the tensors whose type `isConvertible` become. Others keep their type.
    std::optional<ElementType> convertTo{};
    /// The new tensors are for work on it. Loading follows its earlier work; with none, all earlier work.
    StreamRef stream{};
    Progress progress{};
};

struct SaveOptions {
    /// The most bytes of tensors in one file. A larger tensor gets a file to itself.
    std::uint64_t shardBytes = unknownSize;
    Metadata metadata{{"format", "pt"}};
    /// Saving follows its earlier work; with none, all earlier work.
    StreamRef stream{};
    Progress progress{};
};

/// An open checkpoint. It keeps its files open, so a later save does not disturb it. Copies share them. Thread-safe.
///
/// Loading has ended on return. It checks all that it was given before it writes anything.
class Checkpoint {
public:
    /// The largest header of a file, and the largest index.
    static constexpr std::size_t mostHeaderBytes = 32 << 20;

    /// Opens a safetensors file, an index of shards, or a model's folder, and checks every header.
    /// Throws `CheckpointError`, or `std::system_error` for a path that cannot be read.
    explicit Checkpoint(const std::filesystem::path& path);

    // One that was moved from is still a copy.
    Checkpoint(const Checkpoint&) = default;
    Checkpoint& operator=(const Checkpoint&) = default;
    ~Checkpoint() = default;

    /// In the order of their names.
    [[nodiscard]] std::span<const StoredTensor> tensors() const noexcept;

    /// Null if it has none of that name; `at` then throws `std::out_of_range`.
    [[nodiscard]] const StoredTensor* find(std::string_view name) const noexcept;
    [[nodiscard]] const StoredTensor& at(std::string_view name) const;

    [[nodiscard]] std::span<const std::filesystem::path> files() const noexcept;
    [[nodiscard]] const Metadata& metadata() const noexcept;

    /// The sum of its tensors' sizes.
    [[nodiscard]] std::uint64_t bytes() const noexcept;

    /// Loads into new tensors. Throws `std::out_of_range` for a slice that does not lie in its tensor.
    [[nodiscard]] TensorMap load(const AnyResource& resource, const LoadOptions& options = {}) const;

    /// The same for one tensor, which `select` does not concern.
    [[nodiscard]] AnyTensor load(std::string_view name, const AnyResource& resource,
                                 const LoadOptions& options = {}) const;

    /// Loads into tensors of your own kind. It calls `make` for each, on this thread, while earlier ones are being
    /// filled. Throws `std::invalid_argument` for a view that does not match.
    void loadWith(const MakeTarget& make, const LoadOptions& options = {}) const;

    /// Loads the named tensors into contiguous views, and converts them to the views' types. `select` and `convertTo`
    /// do not concern it. Throws `std::invalid_argument` for a view that does not match.
    void loadInto(const ViewMap& targets, const LoadOptions& options = {}) const;

    /// The same for tensors that are there already.
    template <std::same_as<TensorMap> Tensors> void loadInto(Tensors& targets, const LoadOptions& options = {}) const {
        ViewMap views;
        for (auto& [name, tensor] : targets) {
            views.emplace(name, tensor.view());
        }
        loadInto(views, options);
    }

private:
    std::shared_ptr<const Detail::CheckpointFiles> files_;
};

/// Saves tensors to a path that ends in `.safetensors`, or else to `model.safetensors` in that folder. With several
/// shards, an index takes that file's place. The files have reached the disk on return.
///
/// If it throws or the process is killed, the checkpoint that was there before is whole.
void saveCheckpoint(const std::filesystem::path& path, const ViewMap& tensors, const SaveOptions& options = {});

template <std::same_as<TensorMap> Tensors>
void saveCheckpoint(const std::filesystem::path& path, const Tensors& tensors, const SaveOptions& options = {}) {
    saveCheckpoint(path, ViewMap(tensors.begin(), tensors.end()), options);
}

} // namespace Mila::Dnn::Compute
