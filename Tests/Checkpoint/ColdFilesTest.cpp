// Files that are not in the system's cache, which Linux reads directly.
#ifdef __linux__
#include <Checkpoint/CheckpointSuite.hpp>
#include <Mila/Compute/Platform/File.hpp>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

namespace InColdFilesTest {

using Detail::System::File;

constexpr const char* noDirectReads = "this system has no direct reads, or cannot tell that a file is cold";

std::optional<File> evict(const std::filesystem::path& path) {
    for (int attempt = 0; attempt < 2; ++attempt) { // Asking whether it is cold brings in a few pages.
        const int file = open(path.c_str(), O_RDONLY);
        EXPECT_EQ(posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED), 0);
        close(file);
        if (auto direct = File::toRead(path).directIfCold()) {
            return direct;
        }
    }
    return std::nullopt;
}

/// Exact, where `directIfCold` takes samples.
std::size_t cachedBytes(const std::filesystem::path& path) {
    const auto page = static_cast<std::size_t>(getpagesize());
    std::vector<unsigned char> cached(std::filesystem::file_size(path) / page);
    const int file = open(path.c_str(), O_RDONLY);
    void* mapping = mmap(nullptr, cached.size() * page, PROT_READ, MAP_SHARED, file, 0);
    EXPECT_EQ(mincore(mapping, cached.size() * page, cached.data()), 0);
    munmap(mapping, cached.size() * page);
    close(file);
    return page *
           static_cast<std::size_t>(std::ranges::count_if(cached, [](unsigned flags) { return flags % 2 != 0; }));
}

TEST(ColdFiles, ReadsAnywhereInTwoFilesGiveTheirOwnBytesWhateverIsReadAhead) {
    const TemporaryFolder folder;
    std::mt19937_64 random(5);
    std::vector<std::pair<File, std::string>> files;
    for (const char* name : {"a", "b"}) {
        std::string text(24 * mebi + 1234, 0);
        std::ranges::generate(
            text, [state = random()]() mutable { return (state = state * 6364136223846793005U + 1) >> 56; });
        const File written = File::create(folder.path / name);
        written.write(text.data(), text.size(), 0);
        written.flush();
        auto direct = evict(folder.path / name);
        if (!direct) {
            GTEST_SKIP() << noDirectReads;
        }
        files.emplace_back(std::move(*direct), std::move(text));
    }
    for (std::size_t round = 0, offset = 0; round < 300; ++round) {
        const auto& [file, text] = files[random() % 4 == 0 ? 1 : 0];
        offset = random() % 4 == 0 ? random() % text.size() : offset;
        std::string read(std::min(random() % (std::size_t{1} << random() % 24), text.size() - offset), 0);
        file.read(read.data(), read.size(), offset, random() % 3 == 0 ? 0 : offset + random() % (8 * mebi));
        ASSERT_TRUE(read == text.substr(offset, read.size())) << "in round " << round;
        offset += read.size();
    }
    std::array<char, 2> last{};
    EXPECT_THAT(([&] { files[0].first.read(last.data(), 2, files[0].second.size() - 1, 99 * mebi); }),
                ThrowsMessage<std::system_error>(HasSubstr("past the end")));
}

TEST(ColdFiles, GiveWhatWarmOnesDoWholeConvertedPickedOrSliced) {
    const TemporaryFolder folder;
    TensorMap model = randomModel(4, 14001);
    for (unsigned layer = 0; layer < 40; ++layer) {
        for (auto& [name, tensor] : randomModel(layer, 1 + layer % 7)) {
            model.try_emplace(std::to_string(layer) + name, std::move(tensor));
        }
    }
    saveCheckpoint(folder.path, model);
    const Checkpoint checkpoint(folder.path);
    evict(checkpoint.files().front());
    expectSame(checkpoint.load(MemoryKind::cpu), model);
    const auto picked = [](const StoredTensor& tensor) { return tensor.bytes % 3 == 0; };
    const auto alongAxis = [](std::size_t axis) {
        return [axis](const StoredTensor& tensor) {
            return tensor.shape.size() == 3 ? std::optional(Slice{axis, 1, 2}) : std::nullopt;
        };
    };
    for (const LoadOptions& options : {LoadOptions{.convertTo = ElementType::bfloat16},
                                       {.select = picked},
                                       {.slice = alongAxis(0)},
                                       {.slice = alongAxis(1)}}) {
        if (!evict(checkpoint.files().front())) {
            GTEST_SKIP() << noDirectReads;
        }
        const TensorMap cold = checkpoint.load(MemoryKind::cpu, options);
        std::string all(std::filesystem::file_size(checkpoint.files().front()), 0);
        File::toRead(checkpoint.files().front()).read(all.data(), all.size(), 0);
        expectSame(cold, checkpoint.load(MemoryKind::cpu, options));
    }
}

TEST(ColdFiles, ASaveLeavesMostOfALargeFileOutOfTheCache) {
    const TemporaryFolder folder;
    AnyTensor zeros(ElementType::uint8, 64 * mebi, MemoryKind::cpu);
    std::memset(zeros.data(), 0, zeros.bytes());
    saveCheckpoint(folder.path, {{"zeros", zeros}});
    const std::filesystem::path path = folder.path / "model.safetensors";
    const std::size_t cached = cachedBytes(path);
    if (!evict(path)) {
        GTEST_SKIP() << noDirectReads;
    }
    EXPECT_LT(cached, zeros.bytes() / 4);
    std::string all(zeros.bytes(), 0);
    File::toRead(path).read(all.data(), all.size(), 0);
    EXPECT_GT(cachedBytes(path), cached);
}

} // namespace InColdFilesTest
#endif
