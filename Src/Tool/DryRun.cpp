#include <Mila/Compute/Pool/DryRunSource.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>
#include <Tool/DryRun.hpp>

namespace Mila::Tool {
namespace {

// So that the sums of a dry run without a limit stay in range.
constexpr std::size_t largestDryRun = std::size_t{1} << 50;

Pool::Settings settingsWith(std::shared_ptr<Timeline> allWork) {
    auto settings = poolSettings<CudaDeviceMemoryResource>("device memory");
    settings.everything = std::move(allWork);
    return settings;
}

} // namespace

DryRun::DryRun(std::size_t streams) : pool_(settingsWith(allWork_), std::make_unique<DryRunSource>()) {
    std::generate_n(std::back_inserter(streams_), streams,
                    [] { return std::make_shared<RecordedTimeline>(Trace::Note::Kind::hostStream); });
    pool_.setLimit(largestDryRun);
}

double DryRun::play(const Trace& trace, std::size_t first, std::size_t count, std::span<void*> pointers) {
    if (trace.notes.empty()) {
        return Tool::play(std::span(trace.events).subspan(first, count), pointers, *this);
    }
    const auto start = std::chrono::steady_clock::now();
    auto note = std::ranges::lower_bound(trace.notes, first, {}, &Trace::Note::eventsBefore);
    for (std::size_t index = first; index < first + count; ++index) {
        for (; note != trace.notes.end() && note->eventsBefore == index; ++note) {
            follow(*note, pointers);
        }
        if (const Trace::Event& event = trace.events[index]; !event.frees) {
            pointers[event.block] = allocate(event.bytes, event.stream);
        } else if (void* pointer = std::exchange(pointers[event.block], nullptr); event.alone) {
            pool_.deallocateOnTimelineAlone(pointer, event.bytes, *streams_[event.stream]);
        } else {
            deallocate(pointer, event.bytes, event.stream);
        }
    }
    if (first + count == trace.events.size()) { // The next pass is the program's next run.
        allWork_->finish();
        std::ranges::for_each(
            streams_, [this](const auto& stream) { stream != allWork_ && !stream->ended() ? stream->end() : void(); });
    }
    return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
}

void DryRun::follow(const Trace::Note& note, std::span<void*> pointers) {
    using Kind = Trace::Note::Kind;
    auto& stream = streams_[note.stream];
    switch (note.kind) {
    case Kind::hostStream:
    case Kind::queue:
    case Kind::graph:
    case Kind::allWork:
        if (stream != allWork_) {
            stream->end();
        }
        stream =
            note.kind == Kind::allWork
                ? allWork_
                : std::make_shared<RecordedTimeline>(note.kind, note.value, note.kind == Kind::graph ? note.other : 0);
        return;
    case Kind::cut:
        return stream != allWork_ ? stream->replayCut(note.value) : void();
    case Kind::wait:
        return stream != allWork_ ? stream->replayWait(*streams_[note.other], note.value) : void();
    case Kind::foundEnded:
    case Kind::awaited:
        return stream != allWork_ ? stream->replayEnd(note.value, note.kind == Kind::awaited) : stream->finish();
    case Kind::closed:
        return stream != allWork_ ? stream->close() : void();
    case Kind::use:
        pool_.recordUse(pointers[note.value], *stream);
        return;
    case Kind::trim:
        return pool_.trim();
    }
}

} // namespace Mila::Tool
