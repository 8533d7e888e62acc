#pragma once

#include <Mila/Compute/Pool/Recording.hpp>
#include <Mila/Compute/Pool/Rollback.hpp>
#include <Mila/Compute/Pool/Statistics.hpp>
#include <Mila/Compute/Resources/ResourceRef.hpp>

#include <memory_resource>
#include <mutex>
#include <unordered_map>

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
        return charge(bytes, [&] { return resource_.allocate(bytes, alignment, stream); });
    }

    void deallocateAsync(void* pointer, std::size_t bytes, const StreamRef& stream,
                         std::size_t alignment = 1) const noexcept {
        {
            const std::scoped_lock lock(account_->mutex);
            if (const auto block = account_->blocks.find(pointer);
                block != account_->blocks.end() && block->second == bytes) {
                account_->figures.liveBytes -= bytes;
                account_->blocks.erase(block);
            }
        }
        resource_.deallocate(pointer, bytes, alignment, stream); // Which reports a wrong free.
    }

    [[nodiscard]] void* allocateExtensible(std::size_t bytes, std::size_t capacity, const StreamRef& stream = {}) const
        requires requires(R& resource) { resource.canExtend(); }
    {
        return charge(bytes, [&] { return resource_.get().allocateExtensible(bytes, capacity, stream); });
    }

    void extend(void* pointer, std::size_t oldBytes, std::size_t bytes) const {
        charge(bytes - oldBytes, [&] { return resource_.get().extend(pointer, oldBytes, bytes), pointer; });
    }

    [[nodiscard]] bool canExtend() const noexcept { return resource_.canExtend(); }
    void recordUse(const void* pointer, const StreamRef& stream) const { resource_.recordUse(pointer, stream); }
    [[nodiscard]] UseRecorder useRecorder() const noexcept { return resource_.useRecorder(); }

    [[nodiscard]] const std::string& name() const noexcept { return account_->name; }
    [[nodiscard]] BudgetStatistics statistics() const {
        const std::scoped_lock lock(account_->mutex);
        return account_->figures;
    }

private:
    struct Account {
        Account(std::string label, std::size_t limit) : name(std::move(label)), figures{0, 0, limit, 0} {}
        const std::string name;
        std::mutex mutex;
        BudgetStatistics figures;
        std::unordered_map<const void*, std::size_t> blocks;
    };

    template <class Allocate> void* charge(std::size_t bytes, Allocate allocateIt) const {
        std::unique_lock lock(account_->mutex);
        auto& [live, peak, limit, allocations] = account_->figures;
        if (bytes > limit - live) {
            throw OutOfMemory("the budget \"" + name() + '"', {bytes, live, live, limit - live, limit});
        }
        live += bytes;
        lock.unlock(); // The resource may call a handler that frees.
        Detail::Rollback refund([this, bytes] {
            const std::scoped_lock relock(account_->mutex);
            account_->figures.liveBytes -= bytes;
        });
        const Detail::BudgetLabel label(name());
        void* pointer = allocateIt();
        refund.cancel();
        lock.lock();
        const auto [block, fresh] = account_->blocks.try_emplace(pointer);
        block->second += bytes;
        allocations += fresh ? 1 : 0;
        peak = std::max(peak, live);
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
