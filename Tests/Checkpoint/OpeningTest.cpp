// Files as they are found: damaged, foreign, or saved in another way.
#include <Checkpoint/CheckpointSuite.hpp>

#include <cstring>

namespace InOpeningTest {

namespace fs = std::filesystem;

std::string fileWith(const std::string& header, std::size_t dataBytes) {
    std::string text(8, 0);
    const std::uint64_t size = header.size();
    std::memcpy(text.data(), &size, sizeof size);
    return text + header + std::string(dataBytes, 'x');
}

std::string entry(const char* name, const char* type, const char* shape, const char* offsets) {
    return std::string("\"") + name + R"(":{"dtype":")" + type + R"(","shape":[)" + shape + R"(],"data_offsets":[)" +
           offsets + "]}";
}

void write(const fs::path& path, const std::string& text) { std::ofstream(path, std::ios::binary) << text; }

const std::string first = entry("a", "F32", "2", "0,8");
const std::string sound = fileWith('{' + first + ',' + entry("b", "U8", "2,2", "8,12") + '}', 12);

void expectRefused(const fs::path& path, const std::string& file, const char* cause) {
    EXPECT_THAT([&] { return Checkpoint(path); },
                ThrowsMessage<CheckpointError>(AllOf(HasSubstr(file), HasSubstr(cause))));
}

TEST(Opening, ADamagedFileIsRefusedWithItsNameAndTheCause) {
    const auto one = [](const char* type, const char* shape, const char* offsets) {
        return fileWith('{' + entry("a", type, shape, offsets) + '}', 8);
    };
    for (const auto& [content, cause] : std::vector<std::pair<std::string, const char*>>{
             {"", "too short"},
             {sound.substr(0, 30), "ends within its header"},
             {sound.substr(0, sound.size() - 1), "ends within tensor \"b\""},
             {sound + "xy", "last 2 bytes"},
             {"version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\n", "Git LFS pointer"},
             {"PK\3\4 and so on", "torch.save"},
             {std::string("\1\0\0\2\0\0\0\0{}", 10), "past the limit of 32.00 MiB"},
             {fileWith("[]", 0), "not a JSON object"},
             {fileWith(std::string(100000, '['), 0), "nested more than"},
             {fileWith(R"({"a":)", 0), "not valid JSON"},
             {fileWith(R"({"a":3})", 0), "no `dtype`"},
             {fileWith(R"({"__metadata__":{"a":1}})", 0), "a text for each name"},
             {fileWith('{' + first + ',' + entry("b", "U8", "4", "4,8") + '}', 8), "\"a\" and \"b\" overlap"},
             {one("U8", "4", "4,8"), "4 bytes before tensor"},
             {one("F128", "1", "0,8"), "unknown type \"F128\""},
             {one("F32", "3", "0,8"), "takes 12 bytes"},
             {one("F32", "-2", "0,8"), "whole numbers"},
             {one("F32", "2", "8,0"), "not a start and an end"},
             {one("F32", "4611686018427387906", "0,8"), "too large"}}) {
        const TemporaryFile file(content);
        expectRefused(file.path, file.path, cause);
    }
    EXPECT_THAT([] { return Checkpoint("/no/such/model"); },
                ThrowsMessage<std::system_error>(HasSubstr("/no/such/model")));
}

TEST(Opening, AnIndexStaysInItsFolderThoughLinksLeadOut) {
    const TemporaryFolder cache;
    const fs::path folder = cache.path / "snapshot";
    fs::create_directory(folder);
    write(cache.path / "blob", sound);
    const auto index = [&](const std::string& shard, const char* tensor = "a") {
        write(folder / "model.safetensors.index.json",
              std::string("\xEF\xBB\xBF{\r\n\r\n\"weight_map\": {\"") + tensor + "\": \"" + shard + "\"}}\r\n");
    };
    for (const std::string& outside : std::vector<std::string>{
             "../blob", "x/../../blob", (cache.path / "blob").generic_string(), R"(..\\blob)", ""}) {
        index(outside);
        expectRefused(folder, "index.json", "not within its folder");
    }
    index("part.safetensors");
    expectRefused(folder, "part.safetensors", "is missing");
    if (Detail::System::isWindows) {
        GTEST_SKIP() << "the rest needs a symbolic link, which MinGW cannot make";
    }
    fs::create_symlink("../blob", folder / "part.safetensors");
    EXPECT_EQ(bytesOf(Checkpoint(folder).load("a", MemoryKind::cpu).view()), "xxxxxxxx");
    index("part.safetensors", "c");
    expectRefused(folder, "part.safetensors", "lacks tensor \"c\"");
}

TEST(Opening, AFolderNeedsExactlyOneCheckpoint) {
    const TemporaryFolder folder;
    expectRefused(folder.path, folder.path.string(), "no .safetensors file");
    write(folder.path / "Adapter.SafeTensors", fileWith('{' + entry("a", "bf16", "4", "0,8") + "}  ", 8));
    EXPECT_EQ(Checkpoint(folder.path).at("a").type, ElementType::bfloat16);
    write(folder.path / "other.safetensors", sound);
    expectRefused(folder.path, "other.safetensors", "several");
    const TemporaryFolder shards;
    write(shards.path / "model-00001-of-00002.safetensors", sound);
    expectRefused(shards.path, shards.path.string(), "index is missing");
}

TEST(Opening, AFileWithRandomDamageLoadsOrIsRefused) {
    std::mt19937 random(3);
    const TemporaryFile file;
    int opened = 0;
    for (int round = 0; round < 1500; ++round) {
        std::string content = sound;
        const std::string_view likely = "0123456789,[]{}\"-e.";
        for (unsigned change = 0; change <= random() % 2; ++change) {
            content[random() % content.size()] =
                random() % 4 != 0 ? likely[random() % likely.size()] : static_cast<char>(random());
        }
        std::filesystem::remove(file.path); // Some file systems flush a file that is emptied and written again.
        write(file.path, content);
        try {
            const Checkpoint checkpoint(file.path);
            EXPECT_EQ(checkpoint.load(MemoryKind::cpu).size(), checkpoint.tensors().size());
            EXPECT_EQ(checkpoint.bytes(), 12U);
            ++opened;
        } catch (const CheckpointError& error) {
            EXPECT_THAT(error.what(), HasSubstr(file.path));
        }
    }
    EXPECT_GT(opened, 20);
}

} // namespace InOpeningTest
