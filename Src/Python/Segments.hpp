#pragma once

#include <Mila/Compute/Pool/Pool.hpp>

namespace Mila::Python {

/// A run of addresses with memory behind them, as PyTorch and CuPy speak of it.
struct Segment : Dnn::Compute::Detail::Span {
    struct Block : Span {
        std::optional<std::size_t> requested; ///< Empty for a hole.
    };

    std::uint64_t partition = 0;
    std::vector<Block> blocks; ///< They tile it.
};

/// All that a pool of CUDA memory holds. Blocks that come or go meanwhile may be missing.
std::vector<Segment> segmentsOf(Dnn::Compute::Pool& pool);

/// How many runs of free memory it has.
std::size_t holesIn(Dnn::Compute::Pool& pool);

} // namespace Mila::Python
