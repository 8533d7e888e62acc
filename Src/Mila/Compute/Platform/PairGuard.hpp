#pragma once

#include <Mila/Compute/Platform/BiasedLock.hpp>

#include <algorithm>
#include <functional>

namespace Mila::Dnn::Compute::Detail {

/// Holds two locks of the same rank, which it takes in the order of their addresses.
class MILA_LOCKING(scoped_lockable) PairGuard {
public:
    PairGuard(BiasedLock& one, BiasedLock& other) MILA_LOCKING(acquire_capability(one, other)) MILA_UNCHECKED_LOCKS
        : first_(*std::min(&one, &other, std::less())),
          second_(*std::max(&one, &other, std::less())) {}
    PairGuard(const PairGuard&) = delete;
    PairGuard& operator=(const PairGuard&) = delete;
    ~PairGuard() MILA_LOCKING(release_capability()) = default;

private:
    BiasedLock::Guard first_;
    BiasedLock::Guard second_;
};

} // namespace Mila::Dnn::Compute::Detail
