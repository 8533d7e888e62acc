#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Pool/Heap/Block.hpp>
#include <Mila/Compute/Pool/Tuning.hpp>

#include <algorithm>
#include <list>
#include <utility>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// Recycles block records. A record stays readable until `shrink`, so a stale hint is harmless.
class BlockStore {
public:
    /// Records come back with their flags, `stitch`, `slab` and `fences` clear.
    Block* get() {
        if (spare_ == nullptr) [[unlikely]] {
            refill();
        }
        Block* block = spare_;
        spare_ = block->next;
        return block;
    }

    /// Makes sure that the next `count` calls of `get` do not throw.
    void reserve(std::size_t count) {
        std::size_t spares = 0;
        for (const Block* block = spare_; block != nullptr && spares < count; block = block->next) {
            ++spares;
        }
        while (spares < count) {
            spares += refill();
        }
    }

    void put(Block* block) noexcept {
        block->free = false;
        block->next = spare_;
        spare_ = block;
    }

    /// Takes over all of another store's records, which stay where they are.
    void absorb(BlockStore& other) noexcept {
        while (other.spare_ != nullptr) {
            put(std::exchange(other.spare_, other.spare_->next));
        }
        batches_.splice(batches_.end(), other.batches_);
        records_ += std::exchange(other.records_, 0);
    }

    /// Frees the batches in which no record is used.
    void shrink() noexcept {
        for (Block* block = std::exchange(spare_, nullptr); block != nullptr; block = block->next) {
            block->after = block; // No record in use is its own neighbour.
        }
        const auto isSpare = [](const Block& block) { return block.after == &block; };
        batches_.remove_if([&](const auto& batch) { return std::ranges::all_of(batch, isSpare); });
        records_ = 0;
        for (auto& batch : batches_) {
            records_ += batch.size();
            for (Block& block : batch) {
                if (isSpare(block)) {
                    block.after = nullptr;
                    put(&block);
                }
            }
        }
    }

    [[nodiscard]] std::size_t bytes() const noexcept { return records_ * sizeof(Block); }

private:
    [[MILA_COMPUTE_NOINLINE]] std::size_t refill() {
        const std::size_t count = std::clamp(records_, Tuning::leastRecordsInBatch, Tuning::mostRecordsInBatch);
        for (Block& block : batches_.emplace_back(count)) {
            put(&block);
        }
        records_ += count;
        return count;
    }

    Block* spare_ = nullptr;
    std::size_t records_ = 0;
    std::list<std::vector<Block>> batches_;
};

} // namespace Mila::Dnn::Compute::Detail
