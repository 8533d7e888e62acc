// How a pool joins and leaves a recording.
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Pool/Pool.hpp>
#include <Mila/Compute/Pool/Recorder.hpp>

namespace Mila::Dnn::Compute {

using namespace Detail;

void Pool::record(PoolEvent event) const noexcept {
    if (context_.recorded) {
        processWide<Recorder>().happened(context_.name, event);
    }
}

// A recording may start or end meanwhile, so it asks until the answer stays.
void Pool::followRecording() noexcept {
    auto& recorder = processWide<Recorder>();
    for (bool covered = recorder.covers(context_.name), known = !covered; covered != known;
         covered = recorder.covers(context_.name)) {
        context_.recorded = known = covered;
        divert(recorded, covered);
    }
}

void Pool::joinRecording() {
    ForkGuard::forEachOwner(forkKind, [](void* owner) {
        Pool& pool = *static_cast<Pool*>(owner);
        if (pool.followRecording(); pool.context_.recorded && !pool.lost_) {
            pool.partitions_.forEachLane([&pool](Lane& lane) {
                lane.forEachLive([&pool](void* pointer, std::size_t bytes, const Timeline& timeline) {
                    processWide<Recorder>().allocated(pool.context_.name, pointer, bytes, timeline);
                });
            });
        }
    });
}

} // namespace Mila::Dnn::Compute
