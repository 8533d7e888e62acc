#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <stdexcept>

namespace Mila::Dnn::Compute::Detail {

/// For the `validate` functions, which check in every build.
inline void ensure(bool holds, const char* invariant) {
    if (!holds) {
        throw std::logic_error(std::string("the pool has broken an invariant: ") + invariant);
    }
}

} // namespace Mila::Dnn::Compute::Detail
