// Who waits for freed blocks whose work may still run. The *backlog* is those that wait for all work: a device may be
// unable to say that this has ended, except by waiting for it.
#include <Mila/Compute/Pool/Pool.hpp>

#include <thread>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;
using namespace std::chrono_literals;

constexpr auto idleDeviceAnswers = 200us;
constexpr auto patienceWithOwnFrees = 50ms;

// Shares of the live peak, as divisors, and their floors.
constexpr std::size_t backlogShare = 8;
constexpr std::size_t leastBacklog = 64 * mebibyte;
constexpr std::size_t backlogShareBeforeGrowing = 256;
constexpr std::size_t leastBacklogBeforeGrowing = 16 * mebibyte;

} // namespace

std::size_t Pool::toleratedBacklog() const noexcept {
    return std::max(leastBacklog, std::bit_floor(lanes_.peakLive()) / backlogShare);
}

void Pool::settle() {
    everything_->finish();
    for (Lane& lane : lanes_) {
        if (lane.deferred.bytesAfterEverything() != 0) {
            lane.collect();
        }
    }
}

// The fast path has found no hole. When to settle depends on the calls alone, so a workload repeats its layout.
void Pool::collect(const Request& request) {
    Lane& lane = request.lane;
    lane.collect();
    const std::size_t backlog = lanes_.bytesAfterEverything();
    if (!request.mayWait) {
        if (backlog > leastBacklog) {
            backlogHurts_ = true;
        }
        return;
    }
    if (backlog > std::max(leastBacklogBeforeGrowing, std::bit_floor(lanes_.peakLive()) / backlogShareBeforeGrowing)) {
        settle();
    }
    const Lane::Guard guard(lane.lock);
    lane.collectAbove = lane.streamless ? lane.deferred.bytes() + toleratedBacklog() : lane.collectAbove;
}

void Pool::clearBacklog() {
    if (backlogHurts_.load(std::memory_order_relaxed) && lanes_.bytesAfterEverything() > toleratedBacklog()) {
        settle();
    }
}

// Memory that the host writes is reused only after its work, so a host that runs ahead would grow the pool with every
// block that it frees. The wait is bounded, because the work may be waiting for this very thread.
void* Pool::awaitOwnFrees(const Request& request) {
    Lane& lane = request.lane;
    const auto awaited = reuse_ == Reuse::afterCompletion ? lane.deferredFences() : std::vector<Fence>();
    if (awaited.empty()) {
        return nullptr;
    }
    lane.patience.await(awaited, idleDeviceAnswers); // Growing takes longer.
    const std::size_t tolerated = std::max({leastBacklog, request.size, lanes_.peakLive()});
    for (const auto until = Clock::now() + patienceWithOwnFrees; Clock::now() < until; std::this_thread::yield()) {
        std::vector<Fence> fences;
        if (const Lane::Guard guard(lane.lock); lane.deferred.bytes() > tolerated) {
            fences = lane.deferred.fences();
        }
        const bool pending = anyPending(fences);
        lane.collect();
        if (void* pointer = serve(request); pointer != nullptr || !pending) {
            return pointer;
        }
    }
    return nullptr;
}

} // namespace Mila::Dnn::Compute
