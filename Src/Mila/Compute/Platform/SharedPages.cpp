#include <Mila/Compute/Platform/Limits.hpp>
#include <Mila/Compute/Platform/Parallel.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Platform/SharedPages.hpp>
#include <Mila/Compute/Platform/System.hpp>

#include <cassert>

namespace Mila::Dnn::Compute::Detail {
namespace {

std::byte* hugePageAround(std::byte* address) noexcept {
    return address - reinterpret_cast<std::uintptr_t>(address) % System::hugePageBytes;
}

std::byte* hugePageFrom(std::byte* address) noexcept {
    return address + -reinterpret_cast<std::uintptr_t>(address) % System::hugePageBytes;
}

std::size_t bytesBetween(const std::byte* from, const std::byte* to) noexcept {
    return static_cast<std::size_t>(to - from);
}

} // namespace

void SharedPages::dropReservation() noexcept {
    if (std::byte* unused = hugePageFrom(next_); unused != end_) {
        System::unreserve(unused, bytesBetween(unused, end_));
    }
    next_ = end_ = nullptr;
}

// The rest of each reservation's last page is lost, so reservations grow with what is taken.
void SharedPages::reserveAnew(std::size_t bytes) {
    dropReservation();
    const std::size_t pages = (bytes + (System::addressRoom() ? 0 : takenBytes_) - 1) / System::hugePageBytes + 1;
    next_ = static_cast<std::byte*>(System::reserve(pages * System::hugePageBytes));
    end_ = next_ + pages * System::hugePageBytes;
}

std::byte* SharedPages::take(std::size_t bytes) {
    const Mutex::Guard guard(mutex_);
    if (bytesBetween(next_, end_) < bytes) {
        reserveAnew(bytes);
    }
    std::byte* const start = next_;
    std::byte* const fresh = hugePageFrom(start);
    std::byte* const last = hugePageAround(start + bytes - 1);
    ScopeExit rollback([&]() MILA_UNCHECKED_LOCKS { dropReservation(); });
    // Shared memory is freed with the last of its mapping, so a page that may outlive this run is a mapping of its own.
    if (last > fresh) {
        System::commitShared(fresh, bytesBetween(fresh, last));
    }
    if (last >= fresh) {
        System::commitShared(last, System::hugePageBytes);
        const std::size_t pages = bytesBetween(fresh, last) / System::hugePageBytes + 1;
        forEachOnThreads(pages, threadsFor(pages, 1), [fresh](std::size_t page, std::size_t /*thread*/) {
            System::populateShared(fresh + page * System::hugePageBytes);
        });
    }
    ++runsOnPage_[last];
    rollback.cancel();
    if (start != fresh && hugePageAround(start) != last) {
        ++runsOnPage_.at(hugePageAround(start));
    }
    next_ += bytes;
    takenBytes_ += bytes;
    return start;
}

void SharedPages::give(std::byte* start, std::size_t bytes) noexcept {
    const Mutex::Guard guard(mutex_);
    const auto leave = [this](std::byte* page) MILA_UNCHECKED_LOCKS {
        const auto known = runsOnPage_.find(page);
        assert(known != runsOnPage_.end());
        return --known->second == 0 && (runsOnPage_.erase(known), true);
    };
    std::byte* const first = hugePageAround(start);
    std::byte* const last = hugePageAround(start + bytes - 1);
    const bool firstStays = start != first && first != last && !leave(first);
    const bool lastStays = !leave(last);
    std::byte* const from = firstStays ? first + System::hugePageBytes : first;
    std::byte* const to = lastStays ? last : last + System::hugePageBytes;
    takenBytes_ -= bytes;
    if (takenBytes_ == 0 || (from <= next_ && next_ < to)) {
        dropReservation();
    }
    if (from < to) {
        System::unreserve(from, bytesBetween(from, to));
    }
}

} // namespace Mila::Dnn::Compute::Detail
