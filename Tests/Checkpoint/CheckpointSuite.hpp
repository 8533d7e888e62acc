// What loading and saving must do in any memory.
#pragma once

#include <Mila/Compute/Checkpoint/BlockWriter.hpp>
#include <Support/Basics.hpp>

#include <fstream>
#include <numeric>
#include <thread>

/// A folder that is removed with this object.
struct TemporaryFolder {
    TemporaryFolder() { std::filesystem::create_directory(path); }
    TemporaryFolder(const TemporaryFolder&) = delete;
    TemporaryFolder& operator=(const TemporaryFolder&) = delete;
    ~TemporaryFolder() { std::filesystem::remove_all(path); }

    [[nodiscard]] std::vector<std::string> names() const {
        std::vector<std::string> found;
        for (const std::filesystem::path& entry : std::filesystem::directory_iterator(path)) {
            found.push_back(entry.filename().string());
        }
        return std::ranges::sort(found), found;
    }

    std::filesystem::path path = TemporaryFile().path + "-folder";
};

/// A tensor's bytes, in row-major order.
inline std::string bytesOf(const AnyView& view) {
    std::string bytes(view.bytes() + 8, 0);
    const std::size_t lead = -reinterpret_cast<std::uintptr_t>(bytes.data()) % 8;
    copy(view, AnyView(bytes.data() + lead, view.type(), MemoryKind::cpu, view.shape()));
    return bytes.substr(lead, view.bytes());
}

/// Random bytes in many types and shapes. Sizes are odd, so that the threads' parts end within elements.
inline TensorMap randomModel(unsigned seed, std::size_t rows = 1001) {
    TensorMap model;
    std::mt19937_64 random(seed);
    const auto add = [&](const char* name, ElementType type, const AnyShape& shape) {
        AnyTensor& tensor = model.try_emplace(name, type, shape, MemoryKind::cpu).first->second;
        std::generate_n(static_cast<std::uint8_t*>(tensor.data()), tensor.bytes(),
                        [&] { return random() % 119; }); // No NaN.
    };
    add("a.bytes", ElementType::uint8, 7);
    add("b.weight", ElementType::float32, {rows, 333});
    add("c.\"wide\" \xC3\xA9", ElementType::float16, {3, 50, rows * 3});
    add("d.empty", ElementType::bfloat16, {4, 0});
    add("e.step", ElementType::int64, {});
    add("f.packed", ElementType::fp4E2M1, {6, 10});
    add("g.scaled", ElementType::fp8E4M3, {rows, 77});
    return model;
}

inline void expectSame(const TensorMap& loaded, const TensorMap& model) {
    ASSERT_EQ(loaded.size(), model.size());
    for (const auto& [name, tensor] : model) {
        EXPECT_EQ(loaded.at(name).type(), tensor.type());
        EXPECT_EQ(loaded.at(name).shape(), tensor.shape());
        EXPECT_TRUE(bytesOf(loaded.at(name)) == bytesOf(tensor)) << name;
    }
}

/// Tensors are made while earlier ones are filled. `meanwhile()` runs before each is made.
inline void expectLoadingInBatches(const AnyResource& resource, const StreamRef& stream,
                                   const std::function<void()>& meanwhile) {
    constexpr int count = 30;
    constexpr std::size_t elements = 5 * mebi / 4 + 1;
    const TemporaryFolder folder;
    AnyTensor values(ElementType::int32, elements + count, MemoryKind::cpu);
    std::iota(static_cast<int*>(values.data()), static_cast<int*>(values.data()) + elements + count, 0);
    ViewMap model;
    for (std::size_t index = 0; index < count; ++index) {
        model.emplace(std::to_string(index), values.slice(0, index, elements));
    }
    saveCheckpoint(folder.path, model);

    TensorMap loaded;
    std::vector<std::size_t> left;
    std::size_t reportsBeforeLast = 0;
    const auto make = [&, own = std::this_thread::get_id()](const StoredTensor& stored, ElementType type,
                                                            const AnyShape& shape) {
        EXPECT_EQ(std::this_thread::get_id(), own);
        meanwhile();
        reportsBeforeLast = left.size();
        return loaded.try_emplace(stored.name, type, shape, resource, stream).first->second.view();
    };
    const auto progress = [&left](std::size_t done, std::size_t total) { left.push_back(total - done); };
    const auto loadAndCompare = [&] {
        loaded.clear();
        left.clear();
        Checkpoint(folder.path).loadWith(make, {.stream = stream, .progress = progress});
        EXPECT_TRUE(std::ranges::is_sorted(left, std::greater()) && std::ranges::count(left, 0) == 1);
        for (const auto& [name, view] : model) {
            EXPECT_TRUE(bytesOf(loaded.at(name)) == bytesOf(view)) << name;
        }
    };
    loadAndCompare(); // On Linux, a save leaves the file out of the system's cache.
    std::ifstream(folder.path / "model.safetensors", std::ios::binary)
        .ignore(std::numeric_limits<std::streamsize>::max());
    loadAndCompare();
    EXPECT_GT(reportsBeforeLast, 0U);

    const auto failLate = [&, made = 0](const StoredTensor& stored, ElementType, const AnyShape&) mutable {
        return ++made < count / 2 ? loaded.at(stored.name).view() : throw std::range_error("no room");
    };
    EXPECT_THROW(Checkpoint(folder.path).loadWith(failLate, {.stream = stream}), std::range_error);
}

/// Loads whole, saves in shards from there, and loads converted slices along each axis.
inline void expectCheckpointsIn(const AnyResource& resource, const StreamRef& stream) {
    const TemporaryFolder folder;
    const TensorMap model = randomModel(1);
    saveCheckpoint(folder.path, model);
    std::vector<std::size_t> left;
    const auto progress = [&left](std::size_t done, std::size_t total) { left.push_back(total - done); };
    const TensorMap loaded = Checkpoint(folder.path).load(resource, {.stream = stream, .progress = progress});
    expectSame(loaded, model);
    EXPECT_TRUE(std::ranges::is_sorted(left, std::greater()) && std::ranges::count(left, 0) == 1);

    saveCheckpoint(folder.path, loaded, {.shardBytes = mebi, .stream = stream});
    const Checkpoint sharded(folder.path);
    EXPECT_EQ(sharded.files().size(), 3U);
    expectSame(sharded.load(MemoryKind::cpu), model);

    const TensorMap large = randomModel(2, 4001);
    const std::filesystem::path other = folder.path / "large" / "model.safetensors";
    saveCheckpoint(other, large);
    ASSERT_GT(file_size(other), 2 * Detail::BlockWriter::blockBytes); // A whole block is written directly.
    saveCheckpoint(other.parent_path() / "again", Checkpoint(other).load(resource, {.stream = stream}),
                   {.stream = stream});
    expectSame(Checkpoint(other.parent_path() / "again").load(MemoryKind::cpu), large);

    for (const std::optional<ElementType> type :
         {std::optional<ElementType>(), {ElementType::float32}, {ElementType::bfloat16}}) {
        for (const std::size_t axis : {0U, 1U, 2U}) {
            const auto middle = [axis](const StoredTensor& tensor) {
                const std::size_t third = axis < tensor.shape.size() ? tensor.shape[axis] / 3 : 0;
                return third != 0 && bitsOf(tensor.type) > 4 ? std::optional(Slice{axis, third, third}) : std::nullopt;
            };
            for (const auto& [name, part] :
                 sharded.load(resource, {.slice = middle, .convertTo = type, .stream = stream})) {
                const auto slice = middle(sharded.at(name));
                const AnyView whole = model.at(name);
                AnyTensor wanted(isConvertible(whole.type()) ? type.value_or(whole.type()) : whole.type(), part.shape(),
                                 MemoryKind::cpu);
                copy(slice ? whole.slice(axis, slice->first, slice->count) : whole, wanted);
                EXPECT_TRUE(bytesOf(part) == bytesOf(wanted)) << name << " along " << axis;
            }
        }
    }
}
