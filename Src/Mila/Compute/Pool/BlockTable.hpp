#pragma once

#include <Mila/Compute/Pool/Block.hpp>
#include <Mila/Compute/Pool/Counter.hpp>

#include <array>
#include <span>

#include <utility>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// Finds a block by its key. Chains run through the blocks, so no call can fail.
class BlockTable {
public:
    BlockTable() noexcept { buckets_ = first_; }
    BlockTable(const BlockTable&) = delete;
    BlockTable& operator=(const BlockTable&) = delete;
    ~BlockTable() = default;

    [[gnu::always_inline]] void insert(Block* block) noexcept {
        if (count_.add(1) > mostBlocks_) [[unlikely]] {
            grow();
        }
        link(block);
    }

    /// Readies the cache for inserting a block with that key.
    [[gnu::always_inline]] void prefetch(Address key) const noexcept {
        __builtin_prefetch(static_cast<const void*>(&buckets_[bucketOf(key)]), 1);
    }

    /// The link that points at the block, or at null if there is none.
    [[gnu::always_inline]] Block** find(Address key) noexcept {
        Block** link = &buckets_[bucketOf(key)];
        while (*link != nullptr && (*link)->key != key) [[unlikely]] {
            link = &(*link)->next;
        }
        return link;
    }

    [[gnu::always_inline]] Block* erase(Block** link) noexcept {
        count_.subtract(1);
        return std::exchange(*link, (*link)->next);
    }

    template <class Visitor> void forEach(Visitor visit) const {
        for (Block* first : buckets_) {
            for (Block* block = first; block != nullptr; block = block->next) {
                visit(*block);
            }
        }
    }

    [[nodiscard]] std::size_t size() const noexcept { return count_.get(); }
    [[nodiscard]] std::size_t bytes() const noexcept { return buckets_.size() * sizeof(void*); }

private:
    // A sparse table keeps the search loop predictable.
    static constexpr std::size_t bucketsPerBlock = 8;

    [[nodiscard]] std::size_t bucketOf(Address key) const noexcept { return scatter(key) & mask_; }

    void link(Block* block) noexcept { block->next = std::exchange(buckets_[bucketOf(block->key)], block); }

    [[gnu::noinline]] void grow() noexcept {
        mostBlocks_ *= 2;
        std::vector<Block*> larger;
        try {
            larger.resize(mostBlocks_ * bucketsPerBlock);
        } catch (const std::bad_alloc&) { // The chains grow longer instead.
            return;
        }
        const std::span old = std::exchange(buckets_, larger);
        mask_ = buckets_.size() - 1;
        for (Block* block : old) {
            while (block != nullptr) {
                link(std::exchange(block, block->next));
            }
        }
        grown_.swap(larger);
    }

    static constexpr std::size_t firstBuckets = 256;

    std::span<Block*> buckets_;
    std::size_t mask_ = firstBuckets - 1;
    Counter count_;
    std::size_t mostBlocks_ = firstBuckets / bucketsPerBlock;
    std::vector<Block*> grown_;
    std::array<Block*, firstBuckets> first_{};
};

} // namespace Mila::Dnn::Compute::Detail
