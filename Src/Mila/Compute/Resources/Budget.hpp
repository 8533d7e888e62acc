#pragma once

#include <Mila/Compute/Platform/BriefLock.hpp>
#include <Mila/Compute/Platform/Fork.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/Counter.hpp>
#include <Mila/Compute/Pool/OutOfMemory.hpp>
#include <Mila/Compute/Pool/Recording.hpp>
#include <Mila/Compute/Resources/Identity.hpp>
#include <Mila/Compute/Resources/ResourceRef.hpp>

#include <array>
#include <atomic>
#include <memory_resource>
#include <mutex>
#include <unordered_map>

namespace Mila::Dnn::Compute {

/// A budget's figures, in requested bytes; for blocks that grow in place, in whole pages.
struct BudgetStatistics {
    std::size_t liveBytes = 0;
    std::size_t peakLiveBytes = 0;
    std::size_t limitBytes = 0;
    std::uint64_t allocations = 0;
};

/// A named share of a resource, with a hard limit on its live bytes. It is a resource with the same
/// traits, and its copies share the account. Thread-safe.
template <class R> class Budget final : public std::pmr::memory_resource {
public:
    using IsHandle = void;
    using Upstream = R;

    Budget(std::string name, std::size_t limitBytes, ResourceRef<R> resource = {})
        : resource_(std::move(resource)), account_(std::make_shared<Account>(std::move(name), limitBytes)) {}

    /// Throws `OutOfMemory`, with the budget's name, if the limit would be passed.
    [[nodiscard]] void* allocateAsync(std::size_t bytes, const StreamRef& stream, std::size_t alignment = 1) const {
        return open({bytes, bytes}, alignment, stream, [&] { return resource_.allocate(bytes, alignment, stream); });
    }

    /// Frees a block, and refunds its bytes.
    void deallocateAsync(void* pointer, std::size_t bytes, const StreamRef& stream,
                         std::size_t alignment = 1) const noexcept {
        {
            Shard& shard = account_->shardOf(pointer);
            const std::scoped_lock lock(shard.mutex);
            if (const auto block = shard.blocks.find(pointer);
                block != shard.blocks.end() && (block->second.bytes == bytes || bytes == unknownSize)) {
                account_->live -= block->second.charged;
                shard.blocks.erase(block);
            }
        }
        resource_.deallocate(pointer, bytes, alignment, stream); // Which reports a wrong free.
    }

    /// As the resource's. Such a block is charged with the whole pages that it holds.
    [[nodiscard]] void* allocateExtensible(std::size_t bytes, std::size_t capacity, const StreamRef& stream = {}) const
        requires requires(R& resource) { resource.canExtend(); }
    {
        return open({bytes, heldForExtensible(bytes)}, 1, stream,
                    [&] { return resource_.get().allocateExtensible(bytes, capacity, stream); });
    }

    void extend(void* pointer, std::size_t oldBytes, std::size_t bytes) const {
        if (bytes > oldBytes) {
            const std::size_t before = withEntry(pointer, [](const Entry& entry) { return entry.charged; });
            const std::size_t held = std::max(before, heldForExtensible(bytes));
            charge(held - before, {bytes, held},
                   [&] { return resource_.get().extend(pointer, oldBytes, bytes), pointer; });
        }
    }

    std::size_t shrink(void* pointer, std::size_t oldBytes, std::size_t bytes) const // NOLINT(modernize-use-nodiscard)
        requires requires(R& resource) { resource.shrink(pointer, oldBytes, bytes); }
    {
        const std::size_t held = resource_.get().shrink(pointer, oldBytes, bytes);
        return withEntry(pointer, [&](Entry& entry) {
            account_->live -= entry.charged - held;
            entry = {std::min(entry.bytes, bytes), held};
            return held;
        });
    }

    [[nodiscard]] std::size_t heldForExtensible(std::size_t bytes) const noexcept {
        if constexpr (requires(R& resource) { resource.heldForExtensible(bytes); }) {
            return resource_.get().heldForExtensible(bytes);
        } else {
            return bytes;
        }
    }

    [[nodiscard]] int device() const noexcept
        requires requires(R& resource) { resource.device(); }
    {
        return resource_.get().device();
    }

    /// These three are the resource's.
    [[nodiscard]] bool canExtend() const noexcept { return resource_.canExtend(); }
    void recordUse(const void* pointer, const StreamRef& stream) const { resource_.recordUse(pointer, stream); }
    [[nodiscard]] UseRecorder useRecorder() const noexcept { return resource_.useRecorder(); }

    /// Errors and traces give the name.
    [[nodiscard]] const std::string& name() const noexcept { return account_->name; }
    [[nodiscard]] BudgetStatistics statistics() const {
        const std::size_t live = account_->live;
        return {live, account_->peak, account_->limit, account_->allocations};
    }

private:
    struct Entry {
        std::size_t bytes = 0;
        std::size_t charged = 0;
    };

    /// Some of the live blocks, so that threads seldom meet.
    struct alignas(64) Shard {
        Detail::SpinLock mutex;
        std::unordered_map<const void*, Entry> blocks;
    };

    struct Account {
        Account(std::string label, std::size_t most) : name(std::move(label)), limit(most) {}
        Shard& shardOf(const void* pointer) noexcept {
            return shards[Detail::scatter(Detail::toAddress(pointer)) % shards.size()];
        }

        void beforeFork() noexcept {
            for (Shard& shard : shards) {
                shard.mutex.lock();
            }
        }
        void afterFork(bool /*inChild*/) noexcept {
            for (Shard& shard : shards) {
                shard.mutex.unlock();
            }
        }

        const std::string name;
        const std::size_t limit;
        std::atomic<std::size_t> peak{0};
        alignas(64) std::atomic<std::size_t> live{0};
        std::atomic<std::uint64_t> allocations{0};
        std::array<Shard, 128> shards;
        Detail::ForkGuard forkGuard{*this};
    };

    /// Returns `action(entry)`. Throws `std::invalid_argument` unless the block is live in this budget.
    template <class Action> std::size_t withEntry(const void* pointer, const Action& action) const {
        Shard& shard = account_->shardOf(pointer);
        const std::scoped_lock lock(shard.mutex);
        const auto block = shard.blocks.find(pointer);
        return block != shard.blocks.end()
                   ? action(block->second)
                   : throw std::invalid_argument("the budget \"" + name() + "\" has no such block");
    }

    /// Charges for a new block, and gives that back if it cannot be entered.
    template <class Allocate>
    void* open(Entry entry, std::size_t alignment, const StreamRef& stream, Allocate allocateIt) const {
        void* pointer = nullptr;
        Detail::ScopeExit rollback([&] {
            if (pointer != nullptr) {
                resource_.deallocate(pointer, entry.bytes, alignment, stream);
            }
        });
        charge(entry.charged, entry, [&] { return pointer = allocateIt(); });
        rollback.cancel();
        return pointer;
    }

    /// Charges `bytes` more, for the block that `allocateIt` returns, which then has that entry.
    template <class Allocate> void charge(std::size_t bytes, Entry entry, Allocate allocateIt) const {
        Account& account = *account_;
        std::size_t live = account.live;
        do {
            if (bytes > account.limit - live) {
                throw OutOfMemory("the budget \"" + name() + '"',
                                  {bytes, live, live, account.limit - live, account.limit});
            }
        } while (!account.live.compare_exchange_weak(live, live + bytes));
        Detail::ScopeExit refund([&account, bytes] { account.live -= bytes; });
        const Detail::BudgetLabel label(name());
        void* pointer = allocateIt();
        {
            Shard& shard = account.shardOf(pointer);
            const std::scoped_lock lock(shard.mutex);
            const auto [block, fresh] = shard.blocks.insert_or_assign(pointer, entry);
            account.allocations += fresh ? 1 : 0;
        }
        refund.cancel();
        live = std::min<std::size_t>(live + bytes, account.live); // An out-of-memory handler may have freed some.
        Detail::raiseTo(account.peak, live);
    }

    void* do_allocate(std::size_t bytes, std::size_t alignment) override { return allocateAsync(bytes, {}, alignment); }
    void do_deallocate(void* pointer, std::size_t bytes, std::size_t alignment) override {
        deallocateAsync(pointer, bytes, {}, alignment);
    }

    [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
        return Detail::hasSameIdentity(*this, account_.get(), other);
    }

    ResourceRef<R> resource_;
    std::shared_ptr<Account> account_;
};

template <IsResourceHandle R> Budget(std::string, std::size_t, const R&) -> Budget<R>;

template <class R> struct MemoryResourceTraits<Budget<R>> : MemoryResourceTraits<R> {};

} // namespace Mila::Dnn::Compute
