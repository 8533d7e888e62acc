#include <Mila/Compute/Platform/Limits.hpp>
#include <Mila/Compute/Platform/Parallel.hpp>
#include <Mila/Compute/Platform/System.hpp>
#include <Mila/Compute/Pool/Sleep/SavedBytes.hpp>
#include <Mila/Compute/Pool/Tuning.hpp>

#include <algorithm>
#include <cstring>

namespace Mila::Dnn::Compute::Detail {

void SavedBytes::prepareFor(const std::vector<Span>& spans) {
    std::vector<Entry> entries;
    std::size_t bytes = 0;
    for (const Span span : spans) {
        entries.push_back({span, bytes});
        bytes += span.size;
    }
    bytes = roundUp(bytes, System::hugePageBytes);
    if (bytes > reserved_) { // With addresses to spare, so that a kept copy still serves a pool that has grown.
        release();
        const std::size_t reserved = System::addressRoom() ? bytes : 2 * bytes;
        start_ = static_cast<std::byte*>(System::reserve(reserved));
        reserved_ = reserved;
    }
    if (shrinkTo(bytes); bytes > held_) {
        System::commit(start_ + held_, bytes - held_);
        held_ = bytes;
    }
    entries_ = std::move(entries);
}

template <class Visitor> void SavedBytes::forEachStretch(Span part, Visitor visit) const {
    for (auto entry = std::ranges::upper_bound(entries_, part.address, {}, &Entry::end);
         entry != entries_.end() && entry->address < part.end(); ++entry) {
        const Address from = std::max(part.address, entry->address);
        visit(from - part.address, start_ + entry->offset + (from - entry->address),
              std::min(part.end(), entry->end()) - from);
    }
}

void SavedBytes::save(Span part, const std::byte* bytes) noexcept {
    forEachStretch(part, [bytes](std::size_t at, std::byte* saved, std::size_t count) {
        System::copyPastCache(saved, bytes + at, count);
    });
}

// The gaps must not get what the buffer last carried, since the pages may be shared with another process.
void SavedBytes::restore(Span part, std::byte* bytes) const noexcept {
    std::size_t written = 0;
    forEachStretch(part, [&](std::size_t at, const std::byte* saved, std::size_t count) {
        std::memset(bytes + written, 0, at - written);
        std::memcpy(bytes + at, saved, count);
        written = at + count;
    });
    std::memset(bytes + written, 0, part.size - written);
}

// On one thread the system takes about as long to free the pages as the link does to carry them.
void SavedBytes::shrinkTo(std::size_t bytes) noexcept {
    if (bytes >= held_) {
        return;
    }
    const auto giveBack = [start = start_ + bytes](std::size_t offset, std::size_t count, std::size_t /*thread*/) {
        System::decommit(start + offset, count);
    };
    try {
        forEachChunk(held_ - bytes, Tuning::decommitChunkBytes, giveBack);
    } catch (const std::bad_alloc&) {
        giveBack(0, held_ - bytes, 0);
    }
    held_ = bytes;
}

void SavedBytes::release() noexcept {
    entries_ = std::vector<Entry>();
    if (start_ != nullptr) {
        shrinkTo(0);
        System::unreserve(std::exchange(start_, nullptr), std::exchange(reserved_, 0));
    }
}

} // namespace Mila::Dnn::Compute::Detail
