#pragma once

#include <Mila/Compute/Pool/Tuning.hpp>

#include <unordered_map>

namespace Mila::Dnn::Compute::Detail {

/// Where blocks went at earlier moments of the workload, so that one which repeats can make the same choices.
class PlaceMemory {
public:
    /// Zero if it knows of none. The place may have gone since.
    [[nodiscard]] Address find(std::uint64_t moment, std::size_t size) const noexcept {
        const auto known = places_.find(keyOf(moment, size));
        return known != places_.end() ? known->second : 0;
    }

    /// If the host has no memory for it, it is not remembered.
    void remember(std::uint64_t moment, std::size_t size, Address place) noexcept {
        if (places_.size() >= Tuning::mostRememberedPlaces) {
            places_.clear();
        }
        try {
            places_[keyOf(moment, size)] = place;
        } catch (const std::bad_alloc&) { // NOLINT(bugprone-empty-catch)
        }
    }

    [[nodiscard]] std::size_t bytes() const noexcept { return places_.size() * 4 * sizeof(Address); }

private:
    static std::uint64_t keyOf(std::uint64_t moment, std::size_t size) noexcept {
        return moment * 0xC2B2AE3D27D4EB4FU + size;
    }

    std::unordered_map<std::uint64_t, Address> places_;
};

} // namespace Mila::Dnn::Compute::Detail
