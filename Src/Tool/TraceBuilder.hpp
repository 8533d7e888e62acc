#pragma once

#include <Tool/Input.hpp>
#include <Tool/Trace.hpp>

#include <map>

namespace Mila::Tool {

/// Collects what a reader finds, for all memories at once.
class TraceBuilder {
public:
    explicit TraceBuilder(const Lines& lines) noexcept : lines_(&lines) {}

    /// Returns the block's number.
    std::uint32_t allocate(std::uint64_t bytes, std::string_view stream, std::size_t memory = 0, std::size_t budget = 0,
                           std::size_t region = 0);

    /// Gives the region the next number.
    void openRegion(Trace::Region region, std::size_t memory);
    void free(std::uint64_t block, std::string_view stream, bool alone = false);

    /// `other` is the stream that a wait is for.
    void note(Trace::Note note, std::string_view stream, std::string_view other = {});

    /// Frees a block that was made before the recording, and so was live from its start.
    void freeEarlier(std::uint64_t bytes, std::string_view stream);

    [[nodiscard]] bool hasStream(std::string_view stream) const { return streams_.contains(stream); }

    Trace finish(std::string_view memory) &&;

    Trace trace;
    std::vector<std::string> memories{"device memory"};

private:
    struct Block {
        std::uint64_t bytes;
        std::uint16_t stream;
        std::uint16_t memory;
        bool live;
    };

    void checkOpen(std::size_t region, std::size_t memory) const;
    std::uint16_t numberOf(std::string_view stream);
    void checkLive(std::uint64_t block) const;
    void keepNotesOf(std::size_t memory, std::span<const std::uint32_t> newNumber);
    [[nodiscard]] std::size_t choose(std::string_view memory);

    const Lines* lines_;
    std::vector<Block> blocks_;
    std::map<std::size_t, std::size_t> openRegions_; ///< Each with its memory.
    std::vector<Trace::Event> earlier_;
    std::map<std::string, std::uint16_t, std::less<>> streams_;
};

/// Each reads from the file's start, and is false if that is not of its kind.
bool readRecordedTrace(Lines& lines, TraceBuilder& builder);
bool readRmmLog(Lines& lines, TraceBuilder& builder);
bool readPlainTrace(Lines& lines, TraceBuilder& builder);

} // namespace Mila::Tool
