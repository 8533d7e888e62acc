#pragma once

#include <Mila/Compute/Pool/Pool.hpp>
#include <Tool/Trace.hpp>

namespace Mila::Tool {

/// The regions of a replay, by their numbers in the trace. A `Handle` has `pool()`, and closes its region when it goes.
template <class Handle> class ReplayedRegions {
public:
    using Open = std::function<Handle(const Trace::Region&)>;

    ReplayedRegions(Handle whole, Open open) : whole_(std::move(whole)), open_(std::move(open)) {}

    /// Where a block goes. A recording that began during a sleep shows none, so what sleeps is woken.
    const Handle& forAllocation(const Trace& trace, std::uint32_t block) {
        const std::uint32_t number = trace.regionOf[block];
        if (number != 0 && !regions_.contains(number)) {
            regions_.emplace(number, open_(trace.regions[number]));
        }
        const Handle& handle = forFree(number);
        if (handle.pool().asleep()) {
            handle.pool().wake(Dnn::Compute::HostCopy::release, {});
        }
        return handle;
    }

    /// The whole pool frees the blocks of a region that has been closed.
    [[nodiscard]] const Handle& forFree(std::uint64_t number) const noexcept {
        const auto region = regions_.find(number);
        return region != regions_.end() ? region->second : whole_;
    }

    /// For a note that concerns a pool.
    void follow(const Trace::Note& note) {
        using Kind = Trace::Note::Kind;
        if (note.kind == Kind::regionClosed) {
            regions_.erase(note.other);
        } else if (Dnn::Compute::Pool& pool = forFree(note.other).pool();
                   note.other == 0 || regions_.contains(note.other)) {
            note.kind == Kind::trim    ? pool.trim()
            : note.kind == Kind::sleep ? pool.sleep(Dnn::Compute::Contents::discard, {})
                                       : pool.wake(Dnn::Compute::HostCopy::release, {});
        }
    }

    void endPass() {
        regions_.clear();
        whole_.pool().wake(Dnn::Compute::HostCopy::release, {});
    }

private:
    Handle whole_;
    Open open_;
    std::map<std::uint64_t, Handle> regions_;
};

} // namespace Mila::Tool
