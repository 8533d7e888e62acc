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

DryRun::Handle DryRun::openRegion(const Trace::Region& region) {
    auto made = pool_.openRegion(
        region.name, std::make_unique<DryRunSource>(static_cast<const DryRunSource&>(pool_.source()), region.backing));
    return {{made.get(), [made](Pool* pool) { pool->close(); }}};
}

double DryRun::play(const Trace& trace, std::size_t first, std::size_t count, std::span<void*> pointers) {
    return trace.notes.empty() && trace.regions.size() == 1
               ? Tool::play(std::span(trace.events).subspan(first, count), pointers, *this)
               : playWithNotes(trace, first, count, pointers, *this);
}

void* DryRun::allocate(const Trace& trace, const Trace::Event& event) {
    return allocateIn(regions_.forAllocation(trace, event.block).pool(), event.bytes, *streams_[event.stream]);
}

void DryRun::deallocate(void* pointer, const Trace::Event& event, std::uint32_t region) noexcept {
    Pool& pool = regions_.forFree(region).pool();
    event.alone ? pool.deallocateOnTimelineAlone(pointer, event.bytes, *streams_[event.stream])
                : deallocateIn(pool, pointer, event.bytes, *streams_[event.stream]);
}

void DryRun::endPass() {
    allWork_->finish();
    std::ranges::for_each(
        streams_, [this](const auto& stream) { stream != allWork_ && !stream->ended() ? stream->end() : void(); });
    regions_.endPass();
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
    case Kind::sleep:
    case Kind::wake:
    case Kind::regionClosed:
        return regions_.follow(note);
    }
}

} // namespace Mila::Tool
