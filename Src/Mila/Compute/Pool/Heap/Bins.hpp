#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Pool/Heap/Block.hpp>

#include <array>
#include <bit>
#include <utility>

namespace Mila::Dnn::Compute::Detail {

/// Lists of free blocks by size, 32 for each doubling, with a bitmap of those that hold any.
///
/// Every list ends at one empty block and not at null, so that adding and removing need no branch.
class Bins {
public:
    using Index = std::size_t;

    /// A list that no search reaches.
    static constexpr Index aside = 0;

    /// A list above that of any size.
    static constexpr Index top = 26 * 64 - 1;

    Bins() noexcept { firsts_.fill(&end_); }
    Bins(const Bins&) = delete;
    Bins& operator=(const Bins&) = delete;
    ~Bins() = default;

    /// The exponent and the first five bits of the mantissa. `size` is from 1 to below 2^51.
    static Index of(std::size_t size) noexcept {
        constexpr unsigned mantissaBits = 52;
        constexpr unsigned stepBits = 5;
        constexpr Index exponentOfHalf = 1022;
        const auto bits = std::bit_cast<std::uint64_t>(static_cast<double>(static_cast<std::int64_t>(size)));
        return (bits >> (mantissaBits - stepBits)) - (exponentOfHalf << stepBits);
    }

    [[MILA_COMPUTE_INLINE]] void add(Block* block, Index bin) noexcept {
        block->bin = static_cast<std::uint16_t>(bin);
        block->link = &firsts_[bin];
        block->next = std::exchange(firsts_[bin], block);
        block->next->link = &block->next;
        filled_[bin / 64] |= std::uint64_t{1} << (bin % 64);
        filledWords_ |= 1U << (bin / 64);
    }

    [[MILA_COMPUTE_INLINE]] void remove(Block* block) noexcept {
        const Index bin = block->bin;
        Block* const next = block->next;
        *(next->link = block->link) = next;
        filled_[bin / 64] ^= std::uint64_t{firsts_[bin] == &end_} << (bin % 64);
    }

    /// The list runs through `next`, up to `end()`.
    [[nodiscard]] Block* first(Index bin) const noexcept { return firsts_[bin]; }
    [[nodiscard]] const Block* end() const noexcept { return &end_; }

    /// The first block of the next list that has one, or null.
    [[nodiscard, MILA_COMPUTE_INLINE]] Block* firstAbove(Index bin) noexcept {
        Index word = bin / 64;
        std::uint64_t bits = filled_[word] & (~std::uint64_t{1} << (bin % 64));
        while (bits == 0) {
            const std::uint32_t later = filledWords_ & (~1U << word);
            if (later == 0) {
                return nullptr;
            }
            word = static_cast<unsigned>(std::countr_zero(later));
            if (bits = filled_[word]; bits == 0) {
                filledWords_ ^= 1U << word;
            }
        }
        return firsts_[word * 64 + static_cast<unsigned>(std::countr_zero(bits))];
    }

    /// The first block of the previous list that has one, or null.
    [[nodiscard]] Block* firstBelow(Index bin) const noexcept {
        for (Index word = bin / 64 + 1; word-- > 0;) {
            const std::uint64_t below = word == bin / 64 ? (std::uint64_t{1} << (bin % 64)) - 1 : ~std::uint64_t{0};
            if (const std::uint64_t bits = filled_[word] & below; bits != 0) {
                const Index found = word * 64 + static_cast<unsigned>(std::bit_width(bits)) - 1;
                return found != aside ? firsts_[found] : nullptr;
            }
        }
        return nullptr;
    }

private:
    static constexpr std::size_t words = top / 64 + 1;

    std::uint32_t filledWords_ = 0; ///< A word that has become empty keeps its bit until a search meets it.
    std::array<std::uint64_t, words> filled_{};
    Block end_;
    std::array<Block*, words * 64> firsts_{};
};

} // namespace Mila::Dnn::Compute::Detail
