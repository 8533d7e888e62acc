#pragma once

#include <Mila/Compute/Pool/Block.hpp>
#include <Mila/Compute/Pool/Counter.hpp>

#include <utility>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// Finds a block by its key. Chains run through the blocks, so nothing is allocated.
class BlockTable {
public:
    [[gnu::always_inline]] void insert(Block* block) {
        if (count_.add(1) > mostBlocks_) [[unlikely]] {
            grow();
        }
        link(block);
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
    static constexpr unsigned firstBits = 8;

    [[nodiscard]] std::size_t bucketOf(Address key) const noexcept { return scatter(key) & mask_; }

    void link(Block* block) noexcept { block->next = std::exchange(buckets_[bucketOf(block->key)], block); }

    [[gnu::noinline]] void grow() {
        const auto old = std::exchange(buckets_, std::vector<Block*>(buckets_.size() * 2));
        mask_ = buckets_.size() - 1;
        mostBlocks_ *= 2;
        for (Block* block : old) {
            while (block != nullptr) {
                link(std::exchange(block, block->next));
            }
        }
    }

    std::vector<Block*> buckets_ = std::vector<Block*>(std::size_t{1} << firstBits);
    std::size_t mask_ = buckets_.size() - 1;
    Counter count_;
    std::size_t mostBlocks_ = buckets_.size() / bucketsPerBlock;
};

} // namespace Mila::Dnn::Compute::Detail
