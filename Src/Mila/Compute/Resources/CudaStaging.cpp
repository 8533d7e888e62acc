#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Platform/Parallel.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/Parcels.hpp>
#include <Mila/Compute/Resources/CudaPinnedMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaStaging.hpp>

#include <list>

namespace Mila::Dnn::Compute::Detail {
namespace {

constexpr std::size_t leastSliceBytes = mebibyte / 2; // What a thread copies at a time, unless the transfer wants more.
constexpr std::size_t mostRingBytes = 64 * mebibyte; // A millisecond on the link, so that a thread may be late.
constexpr std::size_t mostRunBytes = 8 * mebibyte; // In one transfer, each of which idles the link for microseconds.
constexpr std::size_t runsInFlight = 3;
constexpr std::size_t threadsForLink = 12; // They fill it from memory.
constexpr std::size_t unpinnedRelayBytes = 4 * mebibyte;

/// What a transfer needs of the driver. It is kept, because making a stream is slow.
struct Channel {
    explicit Channel(int device) : context(&Context::primary(device)), stream(device) {
        std::generate_n(std::back_inserter(ended), runsInFlight, [device] { return Event(device); });
    }

    /// So that nothing arrives after a failure.
    void drain() const noexcept { ContextScope(*context)->StreamSynchronize(stream.get()); }

    const Context* context;
    Stream stream;
    std::vector<Event> ended;
};

struct IdleChannels {
    static constexpr const char* processName = "IdleChannels";
    std::mutex mutex;
    std::list<Channel> all;
};

std::shared_ptr<Channel> takeChannel(int device) {
    auto& idle = processWide<IdleChannels>();
    auto taken = std::make_shared<std::list<Channel>>();
    {
        const std::scoped_lock lock(idle.mutex);
        idle.all.remove_if([](const Channel& channel) { return !channel.context->alive(); });
        if (const auto at = std::ranges::find(idle.all, device, [](const Channel& c) { return c.stream.device(); });
            at != idle.all.end()) {
            taken->splice(taken->end(), idle.all, at);
        }
    }
    return {taken->empty() ? &taken->emplace_back(device) : &taken->front(), [&idle, taken](Channel* /*channel*/) {
                const std::scoped_lock lock(idle.mutex);
                idle.all.splice(idle.all.begin(), *taken);
            }};
}

/// The two things that happen to a transfer's bytes from `offset` on, which lie at `relay` on the host meanwhile.
struct Legs {
    explicit Legs(const PageSource::Transfer& whole) : transfer(&whole), parcels(whole.spans) {}

    void copyOnHost(std::byte* relay, std::size_t offset, std::size_t bytes) const {
        parcels.forEachPart(offset, bytes, [&](std::size_t span, Span part, std::size_t before) {
            transfer->copy(span, part, relay + before, bytes - before - part.size);
        });
    }

    void queueOnLink(const std::byte* relay, std::size_t offset, std::size_t bytes, const Channel& channel) const {
        const ContextScope scope(*channel.context); // Only here, so that `progress` finds its caller's device.
        parcels.forEachPart(offset, bytes, [&](std::size_t /*span*/, Span part, std::size_t before) {
            const Address host = toAddress(relay + before);
            transfer->prepare(part.end());
            check(driver().MemcpyAsync(transfer->toHost ? host : part.address, transfer->toHost ? part.address : host,
                                       part.size, channel.stream.get()),
                  "cuMemcpyAsync");
        });
    }

    const PageSource::Transfer* transfer;
    Parcels parcels;
};

/// One transfer. Each slice passes through the ring twice: once with a thread, and once on the link.
class Ring {
public:
    Ring(const Legs& legs, int device)
        : legs_(&legs), bytes_(legs.parcels.bytes()), channel_(takeChannel(device)), pinned_(device),
          ring_(static_cast<std::byte*>(pinned_.allocateAsync(ringBytes(), channel_->stream))) {}

    Ring(const Ring&) = delete;
    Ring& operator=(const Ring&) = delete;
    ~Ring() { pinned_.deallocateAsync(ring_, ringBytes(), channel_->stream); }

    void run() {
        const Progress& progress = legs_->transfer->progress;
        ScopeExit drain([&] { channel_->drain(); });
        feedLink();
        std::size_t reported = 0;
        runOnThreads(threads_, failed_, [&](std::size_t thread) {
            // The first thread stays to the end. The others go when the link alone has work left.
            while (!failed_ && (taken_ < slices_ || (thread == 0 && linked_ < slices_))) {
                feedLink();
                if (!copySlice()) {
                    std::this_thread::yield();
                }
                if (const std::size_t done = linked_; thread == 0 && progress && done > reported && done < slices_) {
                    progress((reported = done) * sliceBytes_, bytes_);
                }
            }
        });
        drain.cancel();
    }

private:
    [[nodiscard]] std::size_t ringBytes() const noexcept { return std::min(bytes_, slots_ * sliceBytes_); }
    [[nodiscard]] std::byte* slot(std::size_t slice) const noexcept { return ring_ + slice % slots_ * sliceBytes_; }

    /// Whichever side fills the ring, the link or the threads, may be a ring ahead of the other.
    [[nodiscard]] std::size_t lead(bool link) const noexcept { return legs_->transfer->toHost == link ? slots_ : 0; }

    bool copySlice() {
        std::size_t slice = taken_;
        do {
            if (slice >= std::min(slices_, linked_ + lead(false))) {
                return false;
            }
        } while (!taken_.compare_exchange_weak(slice, slice + 1));
        legs_->copyOnHost(slot(slice), slice * sliceBytes_, sliceBytes_);
        copiedUpTo_[slice % slots_] = slice + 1;
        return true;
    }

    void feedLink() {
        const std::unique_lock lock(linkMutex_, std::try_to_lock);
        if (!lock || linkBroken_) {
            return;
        }
        linkBroken_ = true; // Until the end, or another thread would send a run whose pages could not be prepared.
        for (; runsEnded_ < runsSent_ && channel_->ended[runsEnded_ % runsInFlight].ready(); ++runsEnded_) {
            linked_ = runEnds_[runsEnded_ % runsInFlight];
        }
        while (copiedUpTo_[copied_ % slots_] == copied_ + 1) {
            ++copied_;
        }
        const std::size_t ready = std::min(slices_, copied_ + lead(true));
        while (sent_ < ready && runsSent_ - runsEnded_ < runsInFlight) {
            // Runs shorten towards the end, since the threads cannot start on the last before it has arrived.
            const std::size_t longest = std::clamp<std::size_t>((slices_ - sent_) / 4, 2, mostRunBytes / sliceBytes_);
            send(std::min({ready - sent_, longest, slots_ - sent_ % slots_}));
        }
        linkBroken_ = false;
    }

    void send(std::size_t count) {
        legs_->queueOnLink(slot(sent_), sent_ * sliceBytes_, count * sliceBytes_, *channel_);
        channel_->ended[runsSent_ % runsInFlight].record(channel_->stream);
        runEnds_[runsSent_++ % runsInFlight] = sent_ += count;
    }

    const Legs* legs_;
    std::size_t bytes_;
    std::size_t sliceBytes_ = std::clamp(legs_->transfer->grain, leastSliceBytes, mostRunBytes / 2);
    /// Threads that read a file are slower than the link. So all of them work, and in a ring so small that it stays in
    /// the processor's cache. On a busy host, that loads 1.7 times as fast as 12 threads in the whole ring.
    bool fromFile_ = legs_->transfer->grain != 0;
    /// Half of the slots are left for slices that wait for a late one, or for the link.
    std::size_t threads_ = std::min({threadsFor(bytes_), mostRingBytes / sliceBytes_ / 2,
                                     fromFile_ || legs_->transfer->toNewPages ? unbounded : threadsForLink});
    std::size_t slots_ = fromFile_ ? 2 * threads_ : mostRingBytes / sliceBytes_;
    std::size_t slices_ = (bytes_ + sliceBytes_ - 1) / sliceBytes_;
    std::shared_ptr<Channel> channel_;
    CudaPinnedMemoryResource pinned_;
    std::byte* ring_;

    std::atomic<bool> failed_{false};
    std::atomic<std::size_t> taken_{0}; ///< Slices that a thread has begun.
    std::atomic<std::size_t> linked_{0}; ///< Slices that have crossed the link.
    /// For each slot, one past its last copied slice.
    std::array<std::atomic<std::size_t>, mostRingBytes / leastSliceBytes> copiedUpTo_{};

    std::mutex linkMutex_; ///< Guards the rest.
    bool linkBroken_ = false;
    std::size_t copied_ = 0;
    std::size_t sent_ = 0;
    std::size_t runsSent_ = 0;
    std::size_t runsEnded_ = 0;
    std::array<std::size_t, runsInFlight> runEnds_{};
};

/// Slice by slice through pageable memory, for when none can be pinned.
void relayUnpinned(const Legs& legs, int device) {
    const auto channel = takeChannel(device);
    const std::size_t bytes = legs.parcels.bytes();
    std::vector<std::byte> relay(std::min(bytes, unpinnedRelayBytes));
    const ScopeExit drain([&] { channel->drain(); });
    for (std::size_t at = 0; at < bytes; at += relay.size()) {
        const bool down = legs.transfer->toHost;
        down ? void() : legs.copyOnHost(relay.data(), at, relay.size());
        legs.queueOnLink(relay.data(), at, relay.size(), *channel);
        channel->stream.synchronize();
        down ? legs.copyOnHost(relay.data(), at, relay.size()) : void();
        if (legs.transfer->progress && at + relay.size() < bytes) {
            legs.transfer->progress(at + relay.size(), bytes);
        }
    }
}

} // namespace

void stage(const PageSource::Transfer& transfer, int device) {
    const Legs legs(transfer);
    std::optional<Ring> ring;
    try {
        ring.emplace(legs, device);
    } catch (const OutOfMemory&) {
        return relayUnpinned(legs, device);
    }
    ring->run();
}

} // namespace Mila::Dnn::Compute::Detail
