#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/Mutex.hpp>
#include <Mila/Compute/Pool/Counter.hpp>
#include <Mila/Compute/Pool/Statistics.hpp>
#include <Mila/Compute/Pool/Tuning.hpp>

#include <algorithm>
#include <utility>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// Owns a pool's figures of what is live. Each lane counts in an account of its own, and has an allowance. The
/// allowances add up to the peak, so the peak is known without a counter that all threads share.
///
/// A pool and its regions have a peak each, and one together. An allowance keeps within both.
class Usage {
public:
    struct Account {
        Counter liveBytes; ///< This and the next two are written under the lane's lock.
        Counter allocations;
        Counter frees;
        Counter allowance; ///< From here on, under the mutex.
        std::size_t allowanceInPool = 0; ///< By its own pool's peak alone.
        const Usage* pool = nullptr;
        std::uint64_t lastAsked = 0;
        std::size_t liveWhenDivided = 0;
    };

    /// `parent` is null, unless this is a region's.
    explicit Usage(Usage* parent) noexcept : family_(parent != nullptr ? parent->family_ : &ownFamily_) {}
    Usage(const Usage&) = delete;
    Usage& operator=(const Usage&) = delete;
    ~Usage() = default;

    void open(Account& account) {
        const Mutex::Guard guard(family_->mutex);
        family_->accounts.push_back(&account);
        account.pool = this;
    }

    /// Moves its figures to `heir`. Both lanes are locked.
    void close(Account& account, Account& heir) noexcept {
        const Mutex::Guard guard(family_->mutex);
        for (Counter Account::* figure :
             {&Account::liveBytes, &Account::allocations, &Account::frees, &Account::allowance}) {
            (heir.*figure).add((account.*figure).get());
            (account.*figure).set(0);
        }
        heir.allowanceInPool += std::exchange(account.allowanceInPool, 0);
        account.lastAsked = 0;
        std::erase(family_->accounts, &account);
    }

    /// Call it before the pool's lanes are destroyed.
    void closeAll() noexcept {
        const Mutex::Guard guard(family_->mutex);
        for (const Account* account : family_->accounts) {
            family_->formerAllocations += account->pool == this ? account->allocations.get() : 0;
        }
        std::erase_if(family_->accounts, [this](const Account* account) { return account->pool == this; });
    }

    /// Call it after an allocation.
    [[MILA_COMPUTE_INLINE]] void watch(Account& account) noexcept {
        if (account.liveBytes.get() > account.allowance.get()) [[unlikely]] {
            divide(&account);
        }
    }

    void resetPeak() noexcept {
        peak_.set(0);
        ownFamily_.peak.set(0);
        divide(nullptr);
    }

    /// These two leave its regions out.
    [[nodiscard]] std::size_t peak() const noexcept { return peak_.get(); }
    [[nodiscard]] std::size_t peakForEachAccount() const noexcept { return peakForEach_.get(); }

    /// All but what is held.
    [[nodiscard]] MemoryStatistics statistics(bool withRegions) {
        const bool all = withRegions && family_ == &ownFamily_;
        const Mutex::Guard guard(family_->mutex);
        MemoryStatistics sum{.allocations = all ? family_->formerAllocations : 0};
        for (const Account* account : family_->accounts) {
            if (all || account->pool == this) {
                const std::size_t frees = account->frees.get();
                sum.liveBlocks += beyond(account->allocations.get(), frees);
                sum.liveBytes += account->liveBytes.get();
                sum.allocations += account->allocations.get();
            }
        }
        sum.peakLiveBytes = std::max(all ? family_->peak.get() : peak(), sum.liveBytes);
        return sum;
    }

    /// For a fork. A region's accounts are under its parent's.
    Mutex& mutex() noexcept { return ownFamily_.mutex; }

private:
    /// What a pool and its regions share.
    struct Family {
        Mutex mutex;
        std::vector<Account*> accounts MILA_GUARDED_BY(mutex);
        std::uint64_t requests MILA_GUARDED_BY(mutex) = 0;
        std::uint64_t formerAllocations MILA_GUARDED_BY(mutex) = 0; ///< Of regions that are gone.
        Counter peak;
    };

    struct Tally {
        void add(const Account& account, bool shares) noexcept {
            live += account.liveWhenDivided;
            sharers += shares ? 1 : 0;
        }

        /// Raises the peak, and returns the room under it for each sharer.
        std::size_t roomUnder(Counter& peak) const noexcept {
            const std::size_t raised = std::max(peak.get(), live);
            peak.set(raised);
            return (raised - live) / std::max<std::size_t>(sharers, 1);
        }

        std::size_t live = 0;
        std::size_t sharers = 0;
    };

    // Lanes that have asked lately divide the room, so that they do not take it from each other in turn.
    [[MILA_COMPUTE_NOINLINE]] void divide(Account* asking) noexcept {
        Family& family = *family_;
        const Mutex::Guard guard(family.mutex);
        if (asking != nullptr) {
            asking->lastAsked = ++family.requests;
        }
        const std::uint64_t lately =
            beyond(family.requests, Tuning::recentRequestsForEachLane * family.accounts.size());
        Tally all;
        Tally own;
        std::size_t used = 0;
        for (Account* account : family.accounts) {
            account->liveWhenDivided = account->liveBytes.get();
            all.add(*account, account->lastAsked > lately);
            if (account->pool == this) {
                own.add(*account, account->lastAsked > lately);
                used += account->allocations.get() != 0 ? 1 : 0;
            }
        }
        const std::size_t roomInFamily = all.roomUnder(family.peak);
        const std::size_t roomInPool = own.roomUnder(peak_);
        peakForEach_.set(peak() / std::max<std::size_t>(used, 1));
        for (Account* account : family.accounts) {
            const auto with = [&](std::size_t room) {
                return account->liveWhenDivided + (account->lastAsked > lately ? room : 0);
            };
            if (account->pool == this) {
                account->allowanceInPool = with(roomInPool);
            }
            account->allowance.set(std::min(account->allowanceInPool, with(roomInFamily)));
        }
    }

    Family ownFamily_; ///< A region leaves it empty.
    Family* family_;
    Counter peak_;
    Counter peakForEach_;
};

} // namespace Mila::Dnn::Compute::Detail
