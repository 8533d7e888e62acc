#include <Mila/Compute/Pool/Invariant.hpp>
#include <Mila/Compute/Pool/Lanes/BusySpans.hpp>
#include <Mila/Compute/Pool/Tuning.hpp>

#include <bit>
#include <cassert>

namespace Mila::Dnn::Compute::Detail {

// Without a branch on the data, which no processor could predict, and with loads that do not wait for each other.
std::size_t BusySpans::firstEndingAfter(Address address) const noexcept {
    std::size_t first = 0;
    std::size_t count = entries_.size();
    for (; count >= 4; count -= count / 4 * 3) {
        const std::size_t step = count / 4;
        const auto before = [&](std::size_t part) {
            return static_cast<std::size_t>(entries_[first + part * step - 1].end <= address);
        };
        first += step * (before(1) + before(2) + before(3));
    }
    std::size_t index = first;
    for (std::size_t next = first; next < first + count; ++next) {
        index += static_cast<std::size_t>(entries_[next].end <= address);
    }
    return index;
}

Span BusySpans::Filter::fittingRun(Span span, std::size_t size, bool tightest) const noexcept {
    Span best{span.end(), 0};
    Address from = span.address;
    const auto consider = [&](Address to) {
        if (to >= from + size && (best.size == 0 || to - from < best.size)) {
            best = {from, to - from};
        }
    };
    for (const Entry& entry : spans_->all().subspan(spans_->firstEndingAfter(from))) {
        if (entry.start >= span.end()) {
            break;
        }
        if (!passes(entry)) {
            consider(entry.start);
            if (from = entry.end; (best.size != 0 && !tightest) || best.size == size) {
                return best;
            }
        }
    }
    consider(span.end());
    return best;
}

Span BusySpans::bestOwnSpan(const Timeline& timeline, std::size_t size) const noexcept {
    Span best;
    for (const Entry& entry : entries_) {
        const Span span{entry.start, entry.end - entry.start};
        if (entry.work[0].timeline == &timeline && entry.work[1].timeline == nullptr &&
            (best.size < size ? span.size > best.size : span.size >= size && span.size < best.size)) {
            best = span;
        }
    }
    return best;
}

std::span<const BusySpans::Entry> BusySpans::within(Span span) const noexcept {
    const auto rest = all().subspan(firstEndingAfter(span.address));
    return {rest.begin(), std::ranges::find_if(rest, [span](const Entry& entry) { return entry.start >= span.end(); })};
}

std::vector<BusySpans::Kept>::iterator BusySpans::placeOf(const Timeline* timeline) noexcept {
    return std::ranges::lower_bound(timelines_, timeline, {},
                                    [](const Kept& kept) -> const Timeline* { return kept.timeline.get(); });
}

/// From the index of the first entry that ends after the span's start, to that of the first beyond it. Needs room for
/// one more.
std::size_t BusySpans::cutOut(Span span, std::size_t index) noexcept {
    assert(entries_.size() < entries_.capacity());
    auto first = entries_.begin() + static_cast<std::ptrdiff_t>(index);
    if (first != entries_.end() && first->start < span.address) {
        if (first->end > span.end()) {
            first = entries_.insert(first, Entry(*first));
        }
        (first++)->end = span.address;
    }
    const auto last =
        std::find_if(first, entries_.end(), [span](const Entry& entry) { return entry.end > span.end(); });
    if (last != entries_.end()) {
        last->start = std::max(last->start, span.end());
    }
    return static_cast<std::size_t>(entries_.erase(first, last) - entries_.begin());
}

void BusySpans::mark(Span span, const WorkPair& work) {
    if (work[0].reached() && work[1].reached()) {
        return;
    }
    if (timelines_.size() > Tuning::timelinesForEachBusySpan * entries_.size() + Tuning::busySpansWithoutPolling) {
        dropReached();
    }
    entries_.reserve(std::bit_ceil(entries_.size() + 2));
    for (const auto [timeline, ticket] : work) {
        if (const auto place = timeline != nullptr ? placeOf(timeline) : timelines_.end();
            timeline != nullptr && (place == timelines_.end() || place->timeline.get() != timeline)) {
            timelines_.insert(place, {timeline->shared_from_this()});
        }
    }
    const auto next = entries_.begin() + static_cast<std::ptrdiff_t>(cutOut(span, firstEndingAfter(span.address)));
    markedBySeveral_ = hasNewsFor(work[0].timeline) || !work[1].reached();
    markedBy_ = work[0].timeline;
    const bool joinsBefore = next != entries_.begin() && next[-1].end == span.address && next[-1].work == work;
    const bool joinsAfter = next != entries_.end() && next->start == span.end() && next->work == work;
    const Entry marked{joinsBefore ? next[-1].start : span.address, joinsAfter ? next->end : span.end(), work,
                       ++marks_};
    if (!joinsBefore && !joinsAfter) {
        entries_.insert(next, marked);
    } else if (next[joinsBefore ? -1 : 0] = marked; joinsBefore && joinsAfter) {
        entries_.erase(next);
    }
}

void BusySpans::unmark(Span span, std::size_t index) noexcept {
    try {
        entries_.reserve(std::bit_ceil(entries_.size() + 1));
        cutOut(span, index);
    } catch (const std::bad_alloc&) { // NOLINT(bugprone-empty-catch)
    }
}

void BusySpans::dropReached() noexcept {
    std::erase_if(entries_, [](const Entry& entry) { return entry.work[0].reached() && entry.work[1].reached(); });
    entriesAfterDropping_ = entries_.size();
    for (const Entry& entry : entries_) {
        for (const Work& work : entry.work) {
            if (work.timeline != nullptr) {
                placeOf(work.timeline)->needed = true;
            }
        }
    }
    std::erase_if(timelines_, [](const Kept& kept) { return !kept.needed; });
    std::ranges::for_each(timelines_, [](Kept& kept) { kept.needed = false; });
}

std::vector<Fence> BusySpans::toAsk(const Filter& filter, std::size_t most) {
    struct Found {
        Kept* kept = nullptr;
        Timeline::Ticket last = 0;
        std::uint64_t oldest = std::numeric_limits<std::uint64_t>::max();
    };
    dropReached();
    std::vector<Found> found(timelines_.size());
    for (const Entry& entry : entries_) {
        for (const Work& work : entry.work) {
            if (!filter.passes(work)) {
                const auto place = placeOf(work.timeline);
                Found& known = found[static_cast<std::size_t>(place - timelines_.begin())];
                known = {&*place, std::max(known.last, work.ticket), std::min(known.oldest, entry.age)};
            }
        }
    }
    std::erase_if(found, [](const Found& known) { return known.kept == nullptr; });
    const bool all = found.size() <= most;
    std::ranges::sort(found, {},
                      [all](const Found& known) { return std::pair(all ? 0 : known.kept->lastAsked, known.oldest); });
    std::vector<Fence> fences(std::min(most, found.size()));
    ++rounds_;
    markedBy_ = filter.timeline();
    markedBySeveral_ = false;
    for (std::size_t index = 0; index < fences.size(); ++index) {
        found[index].kept->lastAsked = rounds_;
        fences[index] = {found[index].kept->timeline, found[index].last};
    }
    return fences;
}

void BusySpans::shrink() noexcept {
    if (dropReached(); entries_.empty()) {
        *this = {};
    }
}

void BusySpans::validate() const {
    for (Address end = 0; const Entry& entry : entries_) {
        ensure(entry.start >= std::exchange(end, entry.end) && entry.start < entry.end,
               "busy spans lie apart, in order");
        for (const Work& work : entry.work) {
            ensure(work.timeline == nullptr ||
                       std::ranges::count(timelines_, work.timeline,
                                          [](const Kept& kept) { return kept.timeline.get(); }) == 1,
                   "busy spans keep their timelines");
        }
    }
}

} // namespace Mila::Dnn::Compute::Detail
