#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Pool/Heap/BlockTable.hpp>
#include <Mila/Compute/Pool/Tuning.hpp>

#include <list>

namespace Mila::Dnn::Compute::Detail {

/// One block of a heap, divided into equal slots for tiny blocks.
struct Slab {
    static constexpr std::size_t step = 64; ///< Slots are multiples of it.

    Block* block = nullptr;
    std::list<Slab>::iterator self;
    std::uint64_t freeSlots = 0; ///< A bit for each.
    std::uint64_t allSlots = 0;
    std::uint32_t slotBytes = 0;
    std::array<std::uint8_t, Tuning::slabBytes / step> unusedBytes{}; ///< Of each live slot.
};

/// A lane's slabs. A tiny block's record is one byte. Not thread-safe.
class Slabs {
public:
    /// A live tiny block.
    struct Slot {
        Slab* slab = nullptr;
        std::uint32_t index = 0;

        [[nodiscard]] std::size_t requested() const noexcept { return slab->slotBytes - slab->unusedBytes[index]; }
    };

    /// Zero if no slab has room. `bytes` is from 1 to `Tuning::tinyBytes`.
    [[MILA_COMPUTE_INLINE]] Address take(std::size_t bytes) noexcept {
        auto& withRoom = withRoom_[classOf(bytes)];
        if (withRoom.empty()) [[unlikely]] {
            return 0;
        }
        Slab& slab = withRoom.front();
        const auto index = static_cast<std::size_t>(std::countr_zero(slab.freeSlots)) % slab.unusedBytes.size();
        slab.unusedBytes[index] = static_cast<std::uint8_t>(slab.slotBytes - bytes);
        slab.freeSlots &= slab.freeSlots - 1;
        if (slab.freeSlots == 0) {
            full_.splice(full_.begin(), withRoom, slab.self);
        }
        return slab.block->address + index * slab.slotBytes;
    }

    /// Makes a slab for that size from a used block of `Tuning::slabBytes`. If it throws, the block is untouched.
    void add(Block* block, std::size_t bytes) {
        auto& withRoom = withRoom_[classOf(bytes)];
        Slab& slab = withRoom.emplace_front();
        slab.block = block;
        slab.self = withRoom.begin();
        slab.slotBytes = static_cast<std::uint32_t>(roundUp(bytes, Slab::step));
        slab.freeSlots = slab.allSlots = ~std::uint64_t{0} >> (64 - Tuning::slabBytes / slab.slotBytes);
        block->slab = &slab;
        block->key = block->address / Tuning::slabBytes;
        byStart_.insert(block);
    }

    /// The live block that starts there. Its slab is null if there is none.
    [[nodiscard, MILA_COMPUTE_INLINE]] Slot find(Address address) noexcept {
        const Block* block = *byStart_.find(address / Tuning::slabBytes);
        if (block == nullptr || block->address > address) {
            block = *byStart_.find(address / Tuning::slabBytes - 1);
        }
        if (block == nullptr || address >= block->end()) {
            return {};
        }
        Slab& slab = *block->slab;
        const auto offset = static_cast<std::uint32_t>(address - block->address);
        const std::uint32_t index = offset / slab.slotBytes;
        const bool live = offset % slab.slotBytes == 0 && ((slab.allSlots ^ slab.freeSlots) >> index & 1U) != 0;
        return {live ? &slab : nullptr, index};
    }

    /// Frees a slot. Returns its slab's block if that is no longer needed: the last of each size stays if `keepOne`.
    [[MILA_COMPUTE_INLINE]] Block* give(Slot slot, bool keepOne) noexcept {
        Slab& slab = *slot.slab;
        auto& withRoom = withRoom_[classOf(slab.slotBytes)];
        if (slab.freeSlots == 0) {
            withRoom.splice(withRoom.end(), full_, slab.self);
        }
        slab.freeSlots |= std::uint64_t{1} << slot.index;
        return slab.freeSlots == slab.allSlots && (!keepOne || withRoom.size() > 1) ? remove(slab) : nullptr;
    }

    /// The block of a slab that has no live slot, or null.
    Block* removeEmpty() noexcept {
        for (auto& withRoom : withRoom_) {
            if (!withRoom.empty() && withRoom.front().freeSlots == withRoom.front().allSlots) {
                return remove(withRoom.front());
            }
        }
        return nullptr;
    }

    void absorb(Slabs& other) noexcept {
        other.byStart_.drain([this](Block* block) { byStart_.insert(block); });
        full_.splice(full_.end(), other.full_);
        for (std::size_t index = 0; index < withRoom_.size(); ++index) {
            withRoom_[index].splice(withRoom_[index].end(), other.withRoom_[index]);
        }
    }

    /// Calls `visit(address, bytes)` for each live tiny block.
    template <class Visitor> void forEachLive(Visitor visit) const {
        byStart_.forEach([&](const Block& block) {
            for (std::uint64_t live = block.slab->allSlots ^ block.slab->freeSlots; live != 0; live &= live - 1) {
                const Slot slot{block.slab, static_cast<std::uint32_t>(std::countr_zero(live))};
                visit(block.address + std::size_t{slot.index} * block.slab->slotBytes, slot.requested());
            }
        });
    }

    /// The slabs' own blocks.
    [[nodiscard]] BlockTable& blocks() noexcept { return byStart_; }
    [[nodiscard]] std::size_t bytes() const noexcept { return byStart_.bytes() + byStart_.size() * sizeof(Slab); }

private:
    static std::size_t classOf(std::size_t bytes) noexcept { return (bytes - 1) / Slab::step; }

    [[MILA_COMPUTE_NOINLINE]] Block* remove(Slab& slab) noexcept {
        Block* block = byStart_.erase(byStart_.find(slab.block->key));
        block->slab = nullptr;
        withRoom_[classOf(slab.slotBytes)].erase(slab.self);
        return block;
    }

    BlockTable byStart_; ///< By the 4 KiB in which they start. No two start in the same.
    std::array<std::list<Slab>, Tuning::tinyBytes / Slab::step> withRoom_; ///< Only the first of each can be empty.
    std::list<Slab> full_;
};

} // namespace Mila::Dnn::Compute::Detail
