#pragma once

#include <Mila/Compute/Pool/Recording.hpp>
#include <Mila/Compute/Pool/Rollback.hpp>
#include <Mila/Compute/Pool/Statistics.hpp>
#include <Mila/Compute/Resources/ResourceRef.hpp>

#include <memory_resource>

namespace Mila::Dnn::Compute {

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
        return charge(bytes, 1, [&] { return resource_.allocate(bytes, alignment, stream); });
    }

    void deallocateAsync(void* pointer, std::size_t bytes, const StreamRef& stream,
                         std::size_t alignment = 1) const noexcept {
        resource_.deallocate(pointer, bytes, alignment, stream);
        account_->live -= pointer != nullptr ? bytes : 0;
    }

    [[nodiscard]] void* allocateExtensible(std::size_t bytes, std::size_t capacity, const StreamRef& stream = {}) const
        requires requires(R& resource) { resource.canExtend(); }
    {
        return charge(bytes, 1, [&] { return resource_.get().allocateExtensible(bytes, capacity, stream); });
    }

    void extend(void* pointer, std::size_t oldBytes, std::size_t bytes) const {
        charge(bytes - oldBytes, 0, [&] { return resource_.get().extend(pointer, oldBytes, bytes), pointer; });
    }

    [[nodiscard]] bool canExtend() const noexcept { return resource_.canExtend(); }
    void recordUse(const void* pointer, const StreamRef& stream) const { resource_.recordUse(pointer, stream); }
    [[nodiscard]] UseRecorder useRecorder() const noexcept { return resource_.useRecorder(); }

    [[nodiscard]] const std::string& name() const noexcept { return account_->name; }
    [[nodiscard]] BudgetStatistics statistics() const noexcept {
        return {account_->live, account_->peak, account_->limit, account_->allocations};
    }

private:
    struct Account {
        Account(std::string label, std::size_t bytes) : name(std::move(label)), limit(bytes) {}
        const std::string name;
        const std::size_t limit;
        std::atomic<std::size_t> live{0};
        std::atomic<std::size_t> peak{0};
        std::atomic<std::uint64_t> allocations{0};
    };

    template <class Allocate> void* charge(std::size_t bytes, unsigned blocks, Allocate allocateIt) const {
        Account& account = *account_;
        std::size_t before = account.live;
        do {
            if (bytes > account.limit - before) {
                throw OutOfMemory("the budget \"" + account.name + '"',
                                  {bytes, before, before, account.limit - before, account.limit});
            }
        } while (!account.live.compare_exchange_weak(before, before + bytes));
        Detail::Rollback refund([&] { account.live -= bytes; });
        const Detail::BudgetLabel label(account.name);
        void* pointer = allocateIt();
        refund.cancel();
        account.allocations += blocks;
        for (std::size_t peak = account.peak;
             peak < before + bytes && !account.peak.compare_exchange_weak(peak, before + bytes);) {
        }
        return pointer;
    }

    void* do_allocate(std::size_t bytes, std::size_t alignment) override { return allocateAsync(bytes, {}, alignment); }
    void do_deallocate(void* pointer, std::size_t bytes, std::size_t alignment) override {
        deallocateAsync(pointer, bytes, {}, alignment);
    }

    [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
        const auto* budget = dynamic_cast<const Budget*>(&other);
        return budget != nullptr && budget->account_ == account_;
    }

    ResourceRef<R> resource_;
    std::shared_ptr<Account> account_;
};

template <IsResourceHandle R> Budget(std::string, std::size_t, const R&) -> Budget<R>;

template <class R> struct MemoryResourceTraits<Budget<R>> : MemoryResourceTraits<R> {};

} // namespace Mila::Dnn::Compute
