#pragma once

#include <Mila/Compute/Pool/Heap/Arena.hpp>

#include <map>

namespace Mila::Dnn::Compute::Detail {

/// Finds the addresses at which the memory of some arenas lies. Each byte counts once: that of a stitched block at the
/// block's address, and not at its pieces'.
class Survey {
public:
    void add(Arena& arena) {
        arena.heap().forEachExtent([this](Span extent) { count(extent, 1); });
        arena.stitches().forEachUsed([this](Block* first) {
            Span view{first->stitch->view.address, 0};
            forEachPiece(first, [&](const Block* piece) {
                count(*piece, -1);
                view.size += piece->size;
            });
            count(view, 1);
        });
    }

    /// In order of address. No two touch.
    [[nodiscard]] std::vector<Span> spans() const {
        std::vector<Span> found;
        for (int depth = 0; const auto& [address, step] : steps_) {
            const bool wasInside = depth > 0;
            if (depth += step; !wasInside && depth > 0) {
                found.push_back({address, 0});
            } else if (wasInside) {
                found.back().size = address - found.back().address;
            }
        }
        return found;
    }

private:
    void count(Span span, int times) {
        steps_[span.address] += times;
        steps_[span.end()] -= times;
    }

    std::map<Address, int> steps_;
};

} // namespace Mila::Dnn::Compute::Detail
