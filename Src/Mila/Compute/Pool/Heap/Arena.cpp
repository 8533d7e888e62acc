#include <Mila/Compute/Pool/Heap/Arena.hpp>

namespace Mila::Dnn::Compute::Detail {

std::uint64_t Arena::stateOf(const Search& search) const noexcept {
    return search.moment * 0x9E3779B97F4A7C15U + heap_.frontier();
}

// Ties go by position, so that the choice does not depend on the order in which the holes were freed.
Run Arena::findRun(std::size_t size, const SpanFilter& filter, std::size_t mostHoles) {
    Run best;
    const Block* tail = heap_.tail();
    heap_.findIf(size, mostHoles, [&](Block& hole) {
        if (best.hole != nullptr && (&hole == tail || hole.bin != best.hole->bin)) {
            return true;
        }
        const Span run = hole.size >= size ? filter.tightestRun(hole, size) : Span();
        if (run.size != 0 && (best.hole == nullptr || Run{run, &hole}.tighterThan(best))) {
            best = {run, &hole};
        }
        return false;
    });
    return best;
}

Run Arena::findLowest(std::size_t size, const SpanFilter& filter) {
    Run best;
    heap_.findIf(size, Tuning::holesInStitchSearch, [&](Block& hole) {
        if (hole.size >= size && (best.hole == nullptr || Run{hole, &hole}.position() < best.position())) {
            filter.forEachRun(
                hole, [&](Span run) { best = run.size >= size && best.hole != &hole ? Run{run, &hole} : best; });
        }
        return false;
    });
    return best;
}

Arena::Fit Arena::find(const Search& search) {
    const bool exhaustive = search.effort == Effort::exhaustive;
    const Run run = findRun(search.size, *search.filter, search.holes(Tuning::holesInThoroughSearch));
    if (run.hole != nullptr && run.hole != heap_.tail()) {
        return {run};
    }
    const bool stitchable = search.size >= Tuning::smallBytes;
    if (Stitch* stitch = stitchable ? stitches_.findAt(stitchChoices_.find(stateOf(search), search.size), search.size,
                                                       *search.filter)
                                    : nullptr) {
        return {{}, stitch, true};
    }
    if (run.hole != nullptr && (exhaustive || run.end() != run.hole->end() || run.size >= footprint(search.size))) {
        return {run};
    }
    return {{},
            stitchable && search.effort != Effort::quick ? stitches_.findAny(search.size, *search.filter) : nullptr};
}

Arena::Fit Arena::findAt(Address key, const Search& search) {
    if (Stitch* stitch =
            stitches_.findAt(key, search.size, *search.filter, search.holes(Tuning::holesInStitchSearch))) {
        return {{}, stitch, true};
    }
    const Span span{key, search.size};
    Block* hole = heap_.holeAround(span, search.holes(Tuning::holesInThoroughSearch));
    return {{span, hole != nullptr && search.filter->allows(span) ? hole : nullptr}};
}

Block* Arena::take(const Fit& fit, const Search& search) {
    if (fit.stitch == nullptr) {
        return place(fit.run.hole, fit.run, search.size);
    }
    if (!fit.remembered) {
        stitches_.note(*fit.stitch);
        stitchChoices_.remember(stateOf(search), search.size, fit.stitch->view.address);
    }
    return stitches_.take(*fit.stitch, search.size);
}

Block* Arena::align(Block* block, std::size_t size, std::size_t alignment) {
    const Address aligned = roundUp(block->key, alignment);
    if (block->stitch == nullptr) {
        block = heap_.take(heap_.give(block), Span{aligned, size});
    }
    block->key = aligned;
    return block;
}

std::vector<Run> Arena::largestRuns(std::size_t least, std::size_t bytes, const SpanFilter& filter) {
    std::vector<Run> runs;
    std::size_t more = Tuning::holesInStitchSearch;
    const Block* tail = heap_.tail();
    heap_.visitLargest([&](Block& hole) {
        const std::size_t before = runs.size();
        filter.forEachRun(hole, [&](Span run) {
            if (run.size >= least || (&hole == tail && run.end() == hole.end())) {
                runs.push_back({run, &hole});
                bytes -= std::min(bytes, run.size);
            }
        });
        const bool counts = bytes == 0 || runs.size() == before;
        return &hole == tail || (hole.bin >= Bins::of(std::max<std::size_t>(least, 1)) &&
                                 (!counts || bytes > unbounded / 2 || --more != 0));
    });
    std::ranges::sort(runs, &Run::tighterThan);
    return runs;
}

void Arena::absorb(Arena& other) noexcept {
    Stitches moved;
    other.stitches_.removeAll(moved);
    stitches_.add(moved);
    heap_.absorb(other.heap_);
    if (heap_.recordBytes() > 2 * recordsAfterShrinking_ + sizeof(Arena)) { // Each brings spare records.
        shrinkRecords();
    }
}

void Arena::shrinkRecords() noexcept {
    stitches_.forgetHints();
    if (stitches_.bytes() == 0) {
        stitchChoices_ = {};
    }
    heap_.shrinkRecords();
    recordsAfterShrinking_ = heap_.recordBytes();
}

} // namespace Mila::Dnn::Compute::Detail
