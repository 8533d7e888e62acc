#pragma once

#include <Mila/Compute/Pool/Lanes/DeferredFrees.hpp>
#include <Mila/Compute/Pool/Lanes/Usage.hpp>
#include <Mila/Compute/Pool/Pages/Extensibles.hpp>
#include <Mila/Compute/Pool/PoolName.hpp>

namespace Mila::Dnn::Compute::Detail {

/// Where a block was last seen, by its address. A hint may be wrong.
class HomeHints {
public:
    /// Loans of many lanes lie side by side, so they go by their own address, and other blocks by their neighbourhood.
    [[nodiscard]] std::atomic<Lane*>& ofLoan(Address key) noexcept { return loans_[scatter(key) % loans_.size()]; }
    [[nodiscard]] std::atomic<Lane*>& nearby(Address key) noexcept { return others_[key / mebibyte % others_.size()]; }

private:
    std::array<std::atomic<Lane*>, 2048> loans_{};
    std::array<std::atomic<Lane*>, 1024> others_{};
};

/// What all lanes of a pool share.
struct LaneContext {
    const Pool* pool = nullptr;
    PoolName name;
    std::shared_ptr<Timeline> everything;
    bool inOrder = true; ///< A freed block may serve later work on its timeline at once.
    Usage usage;
    std::atomic<bool> recorded{false};
    Backlog backlog{everything.get()};
    HomeHints homes{};
    Extensibles extensibles{};
};

} // namespace Mila::Dnn::Compute::Detail
