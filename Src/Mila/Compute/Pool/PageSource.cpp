#include <Mila/Compute/Platform/Parallel.hpp>
#include <Mila/Compute/Pool/PageSource.hpp>
#include <Mila/Compute/Pool/Parcels.hpp>
#include <Mila/Compute/Pool/Tuning.hpp>

namespace Mila::Dnn::Compute {

void PageSource::transfer(const Transfer& transfer) { Detail::transferInPlace(transfer); }

void Detail::transferInPlace(const PageSource::Transfer& transfer) {
    const Parcels parcels(transfer.spans);
    std::atomic<std::size_t> done{0};
    const std::size_t grain = transfer.grain != 0 ? transfer.grain : Tuning::transferChunkBytes;
    forEachChunk(parcels.bytes(), grain, [&](std::size_t offset, std::size_t bytes, std::size_t thread) {
        parcels.forEachPart(offset, bytes, [&](std::size_t span, Span part, std::size_t before) {
            transfer.prepare(part.end());
            transfer.copy(span, part, static_cast<std::byte*>(toPointer(part.address)), bytes - before - part.size);
        });
        if (const std::size_t sum = done += bytes; thread == 0 && transfer.progress) {
            transfer.progress(sum, parcels.bytes());
        }
    });
}

} // namespace Mila::Dnn::Compute
