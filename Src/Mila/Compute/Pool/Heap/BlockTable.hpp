#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Pool/Heap/Block.hpp>
#include <Mila/Compute/Pool/Tuning.hpp>

#include <array>
#include <bit>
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

    [[MILA_COMPUTE_INLINE]] void insert(Block* block) noexcept {
        if (count_ >= mostBlocks_) [[unlikely]] {
            rehash(count_ + 1);
        }
        link(block);
        ++count_;
    }

    /// Readies the cache for inserting a block with that key.
    [[MILA_COMPUTE_INLINE]] void prefetch(Address key) const noexcept {
        prefetchToWrite(static_cast<const void*>(&buckets_[bucketOf(key)]));
    }

    /// The link that points at the block, or at null if there is none.
    [[MILA_COMPUTE_INLINE]] Block** find(Address key) noexcept {
        Block** link = &buckets_[bucketOf(key)];
        while (*link != nullptr && (*link)->key != key) [[unlikely]] {
            link = &(*link)->next;
        }
        return link;
    }

    [[MILA_COMPUTE_INLINE]] Block* erase(Block** link) noexcept {
        --count_;
        return std::exchange(*link, (*link)->next);
    }

    template <class Visitor> void forEach(Visitor visit) const {
        for (Block* first : buckets_) {
            for (Block* block = first; block != nullptr; block = block->next) {
                visit(*block);
            }
        }
    }

    /// Empties the table, and passes each block to `take`, which may put it in another.
    template <class Take> void drain(Take take) noexcept {
        for (Block*& first : buckets_) {
            while (first != nullptr) {
                take(erase(&first));
            }
        }
    }

    /// Returns the memory of buckets that its blocks do not need.
    void shrink() noexcept { rehash(count_); }

    [[nodiscard]] std::size_t size() const noexcept { return count_; }
    [[nodiscard]] std::size_t bytes() const noexcept { return grown_.size() * sizeof(void*); }

private:
    // A sparse table keeps the search loop predictable. Once it outgrows the cache, its size matters more.
    static constexpr std::size_t bucketsFor(std::size_t blocks) noexcept {
        return blocks * (blocks <= Tuning::mostBlocksInSparseTable ? 8 : 2);
    }

    [[nodiscard]] std::size_t bucketOf(Address key) const noexcept { return scatter(key) & mask_; }

    void link(Block* block) noexcept { block->next = std::exchange(buckets_[bucketOf(block->key)], block); }

    [[MILA_COMPUTE_NOINLINE]] void rehash(std::size_t blocks) noexcept {
        const std::size_t most = std::max(firstBlocks, std::bit_ceil(blocks));
        if (std::exchange(mostBlocks_, most) == most) {
            return;
        }
        std::vector<Block*> fresh;
        try {
            fresh.resize(most > firstBlocks ? bucketsFor(most) : 0);
        } catch (const std::bad_alloc&) { // The chains grow longer instead.
            return;
        }
        if (fresh.empty() && grown_.empty()) {
            return;
        }
        const std::span old = std::exchange(buckets_, fresh.empty() ? std::span<Block*>(first_) : fresh);
        mask_ = buckets_.size() - 1;
        for (Block*& block : old) {
            while (block != nullptr) {
                link(std::exchange(block, block->next));
            }
        }
        grown_.swap(fresh);
    }

    static constexpr std::size_t firstBlocks = 4;
    static constexpr std::size_t firstBuckets = 32;

    std::span<Block*> buckets_;
    std::size_t mask_ = firstBuckets - 1;
    std::size_t count_ = 0;
    std::size_t mostBlocks_ = firstBlocks;
    std::vector<Block*> grown_;
    std::array<Block*, firstBuckets> first_{};
};

} // namespace Mila::Dnn::Compute::Detail
