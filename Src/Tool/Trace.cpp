#include <Tool/TraceBuilder.hpp>

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <tuple>

namespace Mila::Tool {

std::uint16_t TraceBuilder::numberOf(std::string_view stream) {
    if (const auto known = streams_.find(stream); known != streams_.end()) {
        return known->second;
    }
    if (streams_.size() == Trace::mostStreams) {
        lines_->fail(fmt::format("a trace may have {} streams at most", Trace::mostStreams));
    }
    trace.streams.emplace_back(stream);
    return streams_.emplace(stream, streams_.size()).first->second;
}

std::uint32_t TraceBuilder::allocate(std::uint64_t bytes, std::string_view stream, std::size_t memory,
                                     std::size_t budget, std::size_t region) {
    checkOpen(region, memory);
    trace.regionOf.push_back(static_cast<std::uint32_t>(region));
    const auto block = static_cast<std::uint32_t>(blocks_.size()); // The limit on a file's size keeps it in range.
    blocks_.push_back({bytes, numberOf(stream), static_cast<std::uint16_t>(memory), true});
    trace.budgetOf.push_back(static_cast<std::uint16_t>(budget));
    trace.events.push_back({bytes, block, blocks_.back().stream, false});
    return block;
}

void TraceBuilder::openRegion(Trace::Region region, std::size_t memory) {
    if (openRegions_.size() == Trace::mostOpenRegions) {
        lines_->fail(fmt::format("a trace may have {} regions open at once at most", Trace::mostOpenRegions));
    }
    openRegions_[trace.regions.size()] = memory;
    trace.regions.push_back(std::move(region));
}

void TraceBuilder::checkOpen(std::size_t region, std::size_t memory) const {
    if (region != 0 && (!openRegions_.contains(region) || openRegions_.at(region) != memory)) {
        lines_->fail(fmt::format("memory {} has no open region {}", memory, region));
    }
}

void TraceBuilder::checkLive(std::uint64_t block) const {
    if (block >= blocks_.size() || !blocks_[block].live) {
        lines_->fail(
            fmt::format("block {} {}", block, block < blocks_.size() ? "was freed before" : "has not been allocated"));
    }
}

void TraceBuilder::note(Trace::Note note, std::string_view stream, std::string_view other) {
    if (note.kind == Trace::Note::Kind::use) {
        checkLive(note.value);
    } else if (note.concernsPool()) {
        checkOpen(note.other, note.value);
    }
    if (note.kind == Trace::Note::Kind::sleep && trace.regions[note.other].backing == Dnn::Compute::Backing::segments) {
        lines_->fail("a region of segments cannot sleep");
    }
    if (note.kind == Trace::Note::Kind::regionClosed) {
        openRegions_.erase(note.other);
    }
    note.stream = !stream.empty() ? numberOf(stream) : 0;
    note.other = !other.empty() ? numberOf(other) : note.other;
    note.eventsBefore = trace.events.size();
    trace.notes.push_back(note);
}

// Drops the notes on other memories, and counts only this one's events.
void TraceBuilder::keepNotesOf(std::size_t memory, std::span<const std::uint32_t> newNumber) {
    using Kind = Trace::Note::Kind;
    std::erase_if(trace.notes, [&](const Trace::Note& note) {
        return (note.kind == Kind::use && blocks_[note.value].memory != memory) ||
               (note.concernsPool() && note.value != memory);
    });
    std::size_t passed = 0;
    std::size_t kept = 0;
    for (Trace::Note& note : trace.notes) {
        for (; passed < note.eventsBefore; ++passed) {
            kept += blocks_[trace.events[passed].block].memory == memory ? 1 : 0;
        }
        note.eventsBefore = kept;
        note.value = note.kind == Kind::use ? newNumber[note.value] : note.value;
    }
}

void TraceBuilder::free(std::uint64_t block, std::string_view stream, bool alone) {
    checkLive(block);
    trace.events.push_back({blocks_[block].bytes, static_cast<std::uint32_t>(block), numberOf(stream), true, alone});
    blocks_[block].live = false;
}

void TraceBuilder::freeEarlier(std::uint64_t bytes, std::string_view stream) {
    const std::uint32_t block = allocate(bytes, stream);
    earlier_.push_back(trace.events.back());
    trace.events.pop_back();
    free(block, stream);
    ++trace.unmatchedFrees;
}

std::size_t TraceBuilder::choose(std::string_view memory) {
    std::vector<double> live(memories.size());
    std::vector<std::optional<double>> peak(memories.size());
    for (const Trace::Event& event : trace.events) {
        const std::size_t index = blocks_[event.block].memory;
        live[index] += event.frees ? -static_cast<double>(event.bytes) : static_cast<double>(event.bytes);
        peak[index] = std::max(peak[index].value_or(0), live[index]);
    }
    const auto merit = [&](std::size_t index) {
        return std::tuple(memories[index] == memory, memories[index].starts_with("device"), peak[index]);
    };
    std::optional<std::size_t> best;
    for (std::size_t index = 0; index < memories.size(); ++index) {
        if (peak[index]) {
            trace.otherMemories.push_back(memories[index]);
            best = memories[index].find(memory) != std::string::npos && (!best || merit(index) > merit(*best)) ? index
                                                                                                               : best;
        }
    }
    if (!best) {
        throw std::invalid_argument(
            blocks_.empty() ? "the trace has no allocation"
                            : fmt::format("the trace has no memory named {:?}, only {}", memory, trace.otherMemories));
    }
    std::erase(trace.otherMemories, trace.memory = memories[*best]);
    return *best;
}

Trace TraceBuilder::finish(std::string_view memory) && {
    trace.events.insert(trace.events.begin(), earlier_.begin(), earlier_.end());
    const std::size_t chosen = choose(memory);
    std::vector<std::uint32_t> newNumber(blocks_.size());
    std::uint32_t count = 0;
    for (std::uint32_t number = 0; const Block& block : blocks_) {
        if (block.memory == chosen) {
            trace.budgetOf[count] = trace.budgetOf[number];
            trace.regionOf[count] = trace.regionOf[number];
            newNumber[number] = count++;
            if (block.live) {
                trace.events.push_back({block.bytes, number, block.stream, true});
                ++trace.liveAtEnd;
            }
        }
        ++number;
    }
    trace.budgetOf.resize(count);
    trace.regionOf.resize(count);
    keepNotesOf(chosen, newNumber);
    std::erase_if(trace.events, [&](const Trace::Event& event) { return blocks_[event.block].memory != chosen; });
    const auto names = std::exchange(trace.streams, {});
    streams_.clear();
    for (Trace::Event& event : trace.events) {
        event.block = newNumber[event.block];
        event.stream = numberOf(names[event.stream]);
    }
    const std::size_t used = trace.streams.size();
    for (Trace::Note& note : trace.notes) {
        note.stream = numberOf(names[note.stream]);
        note.other = note.kind == Trace::Note::Kind::wait ? numberOf(names[note.other]) : note.other;
    }
    trace.timelines = trace.streams.size();
    trace.streams.resize(used);
    return std::move(trace);
}

Trace parseTrace(std::string_view text, std::string_view memory) {
    if (text.starts_with('\x80')) {
        throw std::invalid_argument(
            "this is a pickle: convert a PyTorch snapshot with `python -m mila_compute SNAPSHOT TRACE`");
    }
    Lines lines(text);
    TraceBuilder builder(lines);
    for (const auto read : {readRecordedTrace, readRmmLog, readPlainTrace}) {
        if (lines = Lines(text); read(lines, builder)) {
            break;
        }
    }
    return std::move(builder).finish(memory);
}

Trace readTrace(const std::filesystem::path& path, std::string_view memory) {
    return parseTrace(readFile(path, Trace::mostFileBytes), memory);
}

} // namespace Mila::Tool
