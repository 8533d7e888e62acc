#pragma once

#include <Mila/Compute/Pool/Backing.hpp>

#include <cstdint>
#include <string>

namespace Mila::Dnn::Compute::Detail {

/// How messages and traces tell a pool from others.
struct PoolName {
    std::string text; ///< For messages.
    std::string memory; ///< The same, or for a region its parent's.
    std::string region{}; ///< Empty unless it is a region.
    std::uint64_t number = 0; ///< Tells regions of one name apart.
    Backing backing = Backing::pages;
};

} // namespace Mila::Dnn::Compute::Detail
