#include <Mila/Compute/Cuda/CurrentDevice.hpp>
#include <Mila/Compute/Cuda/Pointers.hpp>
#include <Mila/Compute/Platform/ProgressReports.hpp>
#include <Mila/Compute/Pool/Parcels.hpp>
#include <Mila/Compute/Resources/CudaStaging.hpp>
#include <Mila/Compute/Tensor/HostRelay.hpp>

#include <map>

namespace Mila::Dnn::Compute::Detail {
namespace {

/// Runs that go one way, as one transfer.
struct Convoy {
    static constexpr int inPlace = -1; ///< Any other way is the ordinal of a device.
    static constexpr int byHooks = -2;

    std::vector<std::size_t> runs;
    std::vector<Span> spans;
};

std::map<int, Convoy> prepareConvoys(std::span<const MemoryRun> runs, const StreamRef& stream) {
    std::map<int, Convoy> convoys;
    const std::byte* cudaMemory = nullptr;
    for (std::size_t index = 0; index < runs.size(); ++index) {
        const auto& [memory, bytes, owner] = runs[index];
        if (bytes == 0) {
            continue;
        }
        prepareUse(memory, owner, stream);
        if (memory.onCuda()) {
            cudaMemory = memory.start;
        } else if (memory.kind == MemoryKind::cpu) {
            awaitIfPinned({std::span(memory.start, bytes)}, stream);
        }
        Convoy& convoy = convoys[memory.kind <= MemoryKind::pinned ? Convoy::inPlace
                                 : memory.onCuda()                 ? deviceOf(memory.start)
                                                                   : Convoy::byHooks];
        convoy.runs.push_back(index);
        convoy.spans.push_back({toAddress(memory.start), bytes});
    }
    if (cudaMemory != nullptr) {
        awaitQueue(stream, cudaMemory);
    }
    return convoys;
}

} // namespace

void relayThroughHost(std::span<const MemoryRun> runs, bool toHost, const HostSide& side, const StreamRef& stream,
                      const Progress& progress, std::size_t grain) {
    std::size_t total = 0;
    std::ranges::for_each(runs, [&total](const MemoryRun& run) { total += run.bytes; });
    std::size_t before = 0;
    for (const auto& [way, convoy] : prepareConvoys(runs, stream)) {
        const auto serve = [&, &members = convoy](std::size_t span, Span part, std::byte* bytes,
                                                  std::size_t following) {
            side({members.runs[span], part.address - members.spans[span].address, {bytes, part.size}, following});
        };
        const Progress report = asPartOf(progress, before, total);
        const PageSource::Transfer transfer{
            .toHost = toHost, .spans = convoy.spans, .copy = serve, .progress = report, .grain = grain};
        const Parcels parcels(convoy.spans);
        if (way == Convoy::inPlace) {
            transferInPlace(transfer);
        } else if (way != Convoy::byHooks) {
            stage(transfer, way);
        } else {
            const auto relay = hostTemporary(std::min(parcels.bytes(), relayBytes));
            for (std::size_t at = 0; at < parcels.bytes(); at += relayBytes) {
                parcels.forEachPart(at, relayBytes,
                                    [&, &members = convoy](std::size_t span, Span part, std::size_t /*before*/) {
                                        const Bytes memory = runs[members.runs[span]].memory +
                                                             (part.address - members.spans[span].address);
                                        toHost ? copyBytes(memory, {relay.get()}, {part.size, {}}, stream) : void();
                                        serve(span, part, relay.get(), 0);
                                        toHost ? void() : copyBytes({relay.get()}, memory, {part.size, {}}, stream);
                                    });
                report(std::min(at + relayBytes, parcels.bytes()), total);
            }
        }
        before += parcels.bytes();
    }
    if (progress) {
        progress(total, total);
    }
}

} // namespace Mila::Dnn::Compute::Detail
