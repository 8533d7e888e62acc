#include <Checkpoint/CheckpointSuite.hpp>
#include <Mila/Compute/Checkpoint/BlockWriter.hpp>
#include <Mila/Compute/Platform/Parallel.hpp>

#ifdef __linux__
#include <sys/resource.h>
#endif

#include <csignal>
#include <cstring>

namespace InBlockWriterTest {

using Detail::BlockWriter;
using Detail::System::File;

struct Piece {
    std::size_t extent;
    std::size_t offset;
    std::size_t bytes;
};

// Out of order, more blocks are begun than have buffers.
TEST(BlockWriter, PiecesInAnyOrderOnSeveralThreadsGiveWholeFiles) {
    std::mt19937_64 random(8);
    std::vector<std::uint64_t> words((BlockWriter::mostBuffers + 8) * BlockWriter::blockBytes / sizeof(std::uint64_t));
    std::ranges::generate(words, random);
    const auto all = std::as_bytes(std::span(words));
    for (const bool shuffled : {false, true}) {
        const TemporaryFolder folder;
        const std::array files{File::create(folder.path / "a"), File::create(folder.path / "b"),
                               File::create(folder.path / "c")};
        const std::vector<BlockWriter::Extent> extents{
            {&files.at(0), 1234, all.size() - 5},
            {&files.at(1), BlockWriter::blockBytes, 3 * BlockWriter::blockBytes},
            {&files.at(2), 8, 4000}};
        std::vector<Piece> pieces;
        for (std::size_t extent = 0; extent < extents.size(); ++extent) {
            const auto [file, start, end] = extents[extent];
            file->write(all.data(), start, 0);
            file->setAside(end);
            for (std::size_t at = start; at < end; at += pieces.back().bytes) {
                const std::size_t most = random() % 100 == 0 ? 10 * mebi : 200 * kibi;
                pieces.push_back({extent, at, std::min<std::size_t>(random() % most, end - at)});
            }
        }
        if (shuffled) {
            std::ranges::shuffle(pieces, random);
        }
        BlockWriter writer(extents);
        Detail::forEachOnThreads(pieces.size(), 4, [&](std::size_t index, std::size_t /*thread*/) {
            const auto [extent, offset, bytes] = pieces[index];
            writer.write(extent, offset, all.subspan(offset, bytes));
        });
        EXPECT_TRUE(writer.allWritten());
        for (const auto& [file, start, end] : extents) {
            const File written = File::toRead(Detail::System::pathOf(file->name()));
            ASSERT_EQ(written.size(), end);
            std::vector<char> read(end);
            written.read(read.data(), end, 0);
            EXPECT_EQ(std::memcmp(read.data(), all.data(), end), 0) << file->name();
        }
    }
}

TEST(BlockWriter, KnowsOfABlockThatLacksAByte) {
    const TemporaryFolder folder;
    const File file = File::create(folder.path / "a");
    BlockWriter writer({{&file, 0, BlockWriter::blockBytes}});
    const std::vector<std::byte> bytes(BlockWriter::blockBytes - 1);
    writer.write(0, 1, bytes);
    EXPECT_FALSE(writer.allWritten());
    writer.write(0, 0, std::span(bytes).first(1));
    EXPECT_TRUE(writer.allWritten());
    EXPECT_EQ(File::toRead(folder.path / "a").size(), BlockWriter::blockBytes);
}

#ifdef __linux__
TEST(BlockWriter, ABlockThatFitsOnlyInPartIsAnError) {
    inFreshProcess([] {
        const TemporaryFolder folder;
        const File file = File::create(folder.path / "a");
        const rlimit little{mebi, mebi};
        std::signal(SIGXFSZ, SIG_IGN);
        setrlimit(RLIMIT_FSIZE, &little);
        BlockWriter writer({{&file, 0, BlockWriter::blockBytes}});
        EXPECT_THAT([&] { writer.write(0, 0, std::vector<std::byte>(BlockWriter::blockBytes)); },
                    ThrowsMessage<std::system_error>(HasSubstr("too large")));
    });
}
#endif

} // namespace InBlockWriterTest
