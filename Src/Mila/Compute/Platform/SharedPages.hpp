#pragma once

#include <Mila/Compute/Platform/Mutex.hpp>

#include <cstddef>
#include <map>

namespace Mila::Dnn::Compute::Detail {

/// Populated memory on huge pages, which a forked child shares. Runs lie back to back, so two may share a huge page and
/// none is rounded up to one. Thread-safe.
class SharedPages {
public:
    /// `bytes` is a multiple of the system's page. Throws `std::bad_alloc`.
    std::byte* take(std::size_t bytes);

    /// A huge page goes back with the last run on it.
    void give(std::byte* start, std::size_t bytes) noexcept;

private:
    void reserveAnew(std::size_t bytes) MILA_REQUIRES(mutex_);
    void dropReservation() noexcept MILA_REQUIRES(mutex_);

    Mutex mutex_;
    std::byte* next_ MILA_GUARDED_BY(mutex_) = nullptr; ///< From here to `end_`, addresses are reserved for runs.
    std::byte* end_ MILA_GUARDED_BY(mutex_) = nullptr;
    std::size_t takenBytes_ MILA_GUARDED_BY(mutex_) = 0;
    std::map<std::byte*, std::size_t> runsOnPage_ MILA_GUARDED_BY(mutex_); ///< For each page in which a run ends.
};

} // namespace Mila::Dnn::Compute::Detail
