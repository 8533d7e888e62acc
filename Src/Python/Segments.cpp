#include "Segments.hpp"

#include <Mila/Compute/Resources/PooledResource.hpp>

namespace Mila::Python {

using namespace Dnn::Compute;

std::vector<Segment> segmentsOf(Pool& pool) {
    std::map<Address, std::size_t> live;
    pool.forEachLiveBlock([&live](void* pointer, std::size_t bytes) { live[Detail::toAddress(pointer)] = bytes; });
    const std::size_t step = pool.reusesMemory() ? Detail::cudaAlignment : 1;

    std::vector<Segment> segments;
    for (const auto& [partition, spans] : pool.survey()) {
        for (const Detail::Span span : spans) {
            auto& blocks = segments.emplace_back(Segment{span, partition, {}}).blocks;
            for (Address at = span.address; at < span.end(); at = blocks.back().end()) {
                const auto next = live.lower_bound(at);
                const bool used = next != live.end() && next->first == at;
                const Address end = used                 ? at + Detail::roundUp(std::max(next->second, step), step)
                                    : next != live.end() ? next->first
                                                         : span.end();
                blocks.push_back(
                    {{at, std::min(end, span.end()) - at}, used ? std::optional(next->second) : std::nullopt});
            }
        }
    }
    return segments;
}

std::size_t holesIn(Pool& pool) {
    std::size_t holes = 0;
    for (const Segment& segment : segmentsOf(pool)) {
        holes += static_cast<std::size_t>(
            std::ranges::count(segment.blocks, std::optional<std::size_t>(), &Segment::Block::requested));
    }
    return holes;
}

} // namespace Mila::Python
