#pragma once

#include <Mila/Compute/Platform/Mutex.hpp>
#include <Mila/Compute/Pool/Counter.hpp>
#include <Mila/Compute/Pool/Statistics.hpp>

#include <algorithm>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// Owns a pool's figures of what is live. Each lane counts in an account of its own, and has an allowance. The
/// allowances add up to the peak, so the peak is known without a counter that all threads share.
class Usage {
public:
    struct Account {
        Counter liveBytes; ///< This and the next two are written under the lane's lock.
        Counter allocations;
        Counter frees;
        Counter allowance; ///< From here on, under the mutex.
        std::uint64_t lastAsked = 0;
        std::size_t liveWhenDivided = 0;
    };

    void open(Account& account) {
        const Mutex::Guard guard(mutex_);
        accounts_.push_back(&account);
    }

    /// Moves its figures to `heir`. Both lanes are locked.
    void close(Account& account, Account& heir) noexcept {
        const Mutex::Guard guard(mutex_);
        for (Counter Account::* figure :
             {&Account::liveBytes, &Account::allocations, &Account::frees, &Account::allowance}) {
            (heir.*figure).add((account.*figure).get());
            (account.*figure).set(0);
        }
        account.lastAsked = 0;
        std::erase(accounts_, &account);
    }

    /// Call it after an allocation.
    [[gnu::always_inline]] void watch(Account& account) noexcept {
        if (account.liveBytes.get() > account.allowance.get()) [[unlikely]] {
            divide(&account);
        }
    }

    void resetPeak() noexcept {
        peak_.set(0);
        divide(nullptr);
    }

    [[nodiscard]] std::size_t peak() const noexcept { return peak_.get(); }

    [[nodiscard]] std::size_t peakForEachAccount() const noexcept { return peakForEach_.get(); }

    /// All but what is held.
    [[nodiscard]] MemoryStatistics statistics() {
        MemoryStatistics sum;
        const Mutex::Guard guard(mutex_);
        for (const Account* account : accounts_) {
            const std::size_t frees = account->frees.get();
            sum.liveBlocks += std::max(account->allocations.get(), frees) - frees;
            sum.liveBytes += account->liveBytes.get();
            sum.allocations += account->allocations.get();
        }
        sum.peakLiveBytes = std::max(peak(), sum.liveBytes);
        return sum;
    }

    /// For a fork.
    Mutex& mutex() noexcept { return mutex_; }

private:
    // Lanes that have asked lately divide the room, so that they do not take it from each other in turn.
    [[gnu::noinline]] void divide(Account* asking) noexcept {
        const Mutex::Guard guard(mutex_);
        if (asking != nullptr) {
            asking->lastAsked = ++requests_;
        }
        const std::uint64_t lately = requests_ - std::min<std::uint64_t>(requests_, 4 * accounts_.size());
        std::size_t live = 0;
        std::size_t sharers = 0;
        std::size_t used = 0;
        for (Account* account : accounts_) {
            live += account->liveWhenDivided = account->liveBytes.get();
            used += account->allocations.get() != 0 ? 1 : 0;
            sharers += account->lastAsked > lately ? 1 : 0;
        }
        peak_.set(std::max(peak(), live));
        peakForEach_.set(peak() / std::max<std::size_t>(used, 1));
        const std::size_t room = (peak() - live) / std::max<std::size_t>(sharers, 1);
        for (Account* account : accounts_) {
            account->allowance.set(account->liveWhenDivided + (account->lastAsked > lately ? room : 0));
        }
    }

    Mutex mutex_;
    std::vector<Account*> accounts_ MILA_GUARDED_BY(mutex_);
    std::uint64_t requests_ MILA_GUARDED_BY(mutex_) = 0;
    Counter peak_;
    Counter peakForEach_;
};

} // namespace Mila::Dnn::Compute::Detail
