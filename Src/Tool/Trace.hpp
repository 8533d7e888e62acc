#pragma once

#include <Mila/Compute/Pool/Backing.hpp>
#include <Mila/Compute/Pool/Recording.hpp>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace Mila::Tool {

/// The allocations and frees of one program in one memory. Every block is allocated once and then
/// freed once: those that the program left live are freed at the end.
struct Trace {
    static constexpr std::uintmax_t mostFileBytes = std::uintmax_t{2} << 30;
    static constexpr std::uint64_t largestBlock = std::uint64_t{1} << 47;
    static constexpr std::size_t mostNames = 65535; ///< Of memories and of budgets.
    static constexpr std::size_t mostOpenRegions = 4096;
    static constexpr std::size_t mostStreams = Dnn::Compute::Detail::mostRecordedStreams;

    struct Event {
        std::uint64_t bytes;
        std::uint32_t block;
        std::uint16_t stream;
        bool frees;
        bool alone = false; ///< The free waits for this stream, and not for the block's own.
    };

    /// What else the pool was told, which only a dry run follows.
    struct Note {
        enum class Kind : std::uint8_t {
            hostStream,
            queue,
            allWork,
            graph,
            cut,
            wait,
            foundEnded,
            awaited,
            closed,
            use,
            trim, ///< This and those after it concern a memory, or one of its regions.
            sleep,
            wake,
            regionClosed
        };

        [[nodiscard]] bool concernsPool() const noexcept { return kind >= Kind::trim; }

        Kind kind = Kind::cut;
        std::uint16_t stream = 0;
        std::uint64_t value = 0; ///< A ticket; for `use` a block, and for `trim` and those after it a memory.
        std::uint64_t other = 0; ///< For `wait` the other stream, for `graph` its number, and for a memory the region.
        std::size_t eventsBefore = 0;
    };

    struct Region {
        std::string name;
        Dnn::Compute::Backing backing = Dnn::Compute::Backing::pages;
    };

    std::vector<Event> events;
    std::vector<Note> notes;
    std::size_t timelines = 0; ///< The streams, and after them those that only notes name.
    std::vector<std::uint16_t> budgetOf; ///< For each block.
    std::vector<std::string> budgets{"(none)"};
    std::vector<std::uint32_t> regionOf; ///< For each block.
    std::vector<Region> regions{{"(none)"}};
    std::vector<std::string> streams;
    std::string memory;
    std::vector<std::string> otherMemories;

    std::size_t liveAtEnd = 0;
    std::size_t unmatchedFrees = 0; ///< Of blocks from before the recording, which are allocated first.
    std::size_t failedAllocations = 0;
    bool cutShort = false; ///< The file ends within an event.

    /// Whether it says when the work on its streams ended.
    [[nodiscard]] bool busy() const noexcept {
        return std::ranges::any_of(notes, [](const Note& note) {
            return note.kind == Note::Kind::foundEnded || note.kind == Note::Kind::wait;
        });
    }

    [[nodiscard]] std::size_t blocks() const noexcept { return budgetOf.size(); }
    [[nodiscard]] std::size_t allocations() const noexcept { return blocks() - unmatchedFrees; }
};

/// Makes the calls of some events, and returns the nanoseconds that they took. `pointers` has a place for each block.
template <class Allocator>
double play(std::span<const Trace::Event> events, std::span<void*> pointers, Allocator& allocator) {
    const auto start = std::chrono::steady_clock::now();
    for (const Trace::Event& event : events) {
        if (event.frees) {
            allocator.deallocate(std::exchange(pointers[event.block], nullptr), event.bytes, event.stream);
        } else {
            pointers[event.block] = allocator.allocate(event.bytes, event.stream);
        }
    }
    return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
}

/// As `play`, for `count` of the trace's events from `first` on, with their regions and the notes before each.
template <class Allocator>
double playWithNotes(const Trace& trace, std::size_t first, std::size_t count, std::span<void*> pointers,
                     Allocator& allocator) {
    const auto start = std::chrono::steady_clock::now();
    auto note = std::ranges::lower_bound(trace.notes, first, {}, &Trace::Note::eventsBefore);
    for (std::size_t index = first; index < first + count; ++index) {
        for (; note != trace.notes.end() && note->eventsBefore == index; ++note) {
            allocator.follow(*note, pointers);
        }
        if (const Trace::Event& event = trace.events[index]; event.frees) {
            allocator.deallocate(std::exchange(pointers[event.block], nullptr), event, trace.regionOf[event.block]);
        } else {
            pointers[event.block] = allocator.allocate(trace, event);
        }
    }
    if (first + count == trace.events.size()) { // The next pass is the program's next run.
        allocator.endPass();
    }
    return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
}

/// Reads a trace or an RMM log. Of several memories it takes the one whose name is or contains `memory`, or
/// by default the device memory with the highest peak. Throws `std::invalid_argument`, naming the line.
Trace parseTrace(std::string_view text, std::string_view memory = {});
Trace readTrace(const std::filesystem::path& path, std::string_view memory = {});

} // namespace Mila::Tool
