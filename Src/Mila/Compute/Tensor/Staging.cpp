#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Platform/Parallel.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Resources/CudaPinnedMemoryResource.hpp>
#include <Mila/Compute/Tensor/Staging.hpp>

#include <list>

namespace Mila::Dnn::Compute::Detail {
namespace {

constexpr std::size_t sliceBytes = mebibyte / 2; // What a thread copies at a time.
constexpr std::size_t ringSlices = 128; // A millisecond on the link, so that a thread may be late.
constexpr std::size_t longestRun = 16; // Of slices in one transfer, each of which idles the link for microseconds.
constexpr std::size_t runsInFlight = 3;
constexpr std::size_t threadsForLink = 12;

/// What a transfer needs of the driver. It is kept, because making a stream is slow.
struct Channel {
    explicit Channel(int device) : context(&Context::primary(device)), stream(device) {
        std::generate_n(std::back_inserter(ended), runsInFlight, [device] { return Event(device); });
    }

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

/// One transfer. Each slice passes through the ring twice: once with a thread, and once on the link.
class Ring {
public:
    enum class Way : std::uint8_t { toDevice, toHost };

    Ring(Way way, const std::byte* deviceMemory, std::size_t bytes)
        : way_(way), device_(toAddress(deviceMemory)), bytes_(bytes), channel_(takeChannel(deviceOf(deviceMemory))),
          pinned_(channel_->stream.device()),
          ring_(static_cast<std::byte*>(pinned_.allocateAsync(ringBytes(), channel_->stream))) {}

    Ring(const Ring&) = delete;
    Ring& operator=(const Ring&) = delete;
    ~Ring() { pinned_.deallocateAsync(ring_, ringBytes(), channel_->stream); }

    /// Calls `copy(pinned, offset, bytes)` for each slice, from several threads.
    void run(const SliceCopy& copy, const Progress& progress) {
        const ContextScope scope(*channel_->context);
        ScopeExit drain([&] { scope->StreamSynchronize(channel_->stream.get()); }); // Nothing arrives after a failure.
        feedLink();
        std::size_t reported = 0;
        runOnThreads(std::min(threadsFor(bytes_), threadsForLink), failed_, [&](std::size_t thread) {
            const ContextScope inThread(*channel_->context);
            // The first thread stays to the end. The others go when the link alone has work left.
            while (!failed_ && (taken_ < slices_ || (thread == 0 && linked_ < slices_))) {
                feedLink();
                if (!copySlice(copy)) {
                    std::this_thread::yield();
                }
                if (const std::size_t done = linked_; thread == 0 && progress && done > reported && done < slices_) {
                    progress((reported = done) * sliceBytes, bytes_);
                }
            }
        });
        drain.cancel();
    }

private:
    [[nodiscard]] std::size_t ringBytes() const noexcept { return std::min(bytes_, ringSlices * sliceBytes); }
    [[nodiscard]] std::byte* slot(std::size_t slice) const noexcept { return ring_ + slice % ringSlices * sliceBytes; }

    /// Whichever side fills the ring may be a ring ahead of the other.
    [[nodiscard]] std::size_t lead(Way filling) const noexcept { return way_ == filling ? ringSlices : 0; }

    bool copySlice(const SliceCopy& copy) {
        std::size_t slice = taken_;
        do {
            if (slice >= std::min(slices_, linked_ + lead(Way::toDevice))) {
                return false;
            }
        } while (!taken_.compare_exchange_weak(slice, slice + 1));
        copy(slot(slice), slice * sliceBytes, std::min(sliceBytes, bytes_ - slice * sliceBytes));
        copiedUpTo_[slice % ringSlices] = slice + 1;
        return true;
    }

    void feedLink() {
        const std::unique_lock lock(linkMutex_, std::try_to_lock);
        if (!lock) {
            return;
        }
        for (; runsEnded_ < runsSent_ && channel_->ended[runsEnded_ % runsInFlight].ready(); ++runsEnded_) {
            linked_ = runEnds_[runsEnded_ % runsInFlight];
        }
        while (copiedUpTo_[copied_ % ringSlices] == copied_ + 1) {
            ++copied_;
        }
        const std::size_t ready = std::min(slices_, copied_ + lead(Way::toHost));
        while (sent_ < ready && runsSent_ - runsEnded_ < runsInFlight) {
            // Runs shorten towards the end, since the threads cannot start on the last before it has arrived.
            const std::size_t longest = std::clamp<std::size_t>((slices_ - sent_) / 4, 2, longestRun);
            send(std::min({ready - sent_, longest, ringSlices - sent_ % ringSlices}));
        }
    }

    void send(std::size_t count) {
        const std::size_t offset = sent_ * sliceBytes;
        Address from = toAddress(slot(sent_));
        Address to = device_ + offset;
        if (way_ == Way::toHost) {
            std::swap(from, to);
        }
        check(driver().MemcpyAsync(to, from, std::min(count * sliceBytes, bytes_ - offset), channel_->stream.get()),
              "cuMemcpyAsync");
        channel_->ended[runsSent_ % runsInFlight].record(channel_->stream);
        runEnds_[runsSent_++ % runsInFlight] = sent_ += count;
    }

    Way way_;
    Address device_;
    std::size_t bytes_;
    std::size_t slices_ = (bytes_ + sliceBytes - 1) / sliceBytes;
    std::shared_ptr<Channel> channel_;
    CudaPinnedMemoryResource pinned_;
    std::byte* ring_;

    std::atomic<bool> failed_{false};
    std::atomic<std::size_t> taken_{0}; ///< Slices that a thread has begun.
    std::atomic<std::size_t> linked_{0}; ///< Slices that have crossed the link.
    std::array<std::atomic<std::size_t>, ringSlices> copiedUpTo_{}; ///< One past the slot's last copied slice.

    std::mutex linkMutex_; ///< Guards the rest.
    std::size_t copied_ = 0;
    std::size_t sent_ = 0;
    std::size_t runsSent_ = 0;
    std::size_t runsEnded_ = 0;
    std::array<std::size_t, runsInFlight> runEnds_{};
};

/// Slice by slice through pageable memory, for when none can be pinned.
void relayUnpinned(Ring::Way way, const std::byte* deviceMemory, std::size_t bytes, const SliceCopy& copy,
                   const Progress& progress) {
    const auto channel = takeChannel(deviceOf(deviceMemory));
    const ContextScope scope(*channel->context);
    std::vector<std::byte> relay(std::min(bytes, relayBytes));
    for (std::size_t at = 0; at < bytes; at += relay.size()) {
        const std::size_t count = std::min(relay.size(), bytes - at);
        const Address host = toAddress(relay.data());
        const Address device = toAddress(deviceMemory + at);
        const bool up = way == Ring::Way::toDevice;
        up ? copy(relay.data(), at, count) : void();
        check(scope->MemcpyAsync(up ? device : host, up ? host : device, count, channel->stream.get()),
              "cuMemcpyAsync");
        channel->stream.synchronize();
        up ? void() : copy(relay.data(), at, count);
        if (progress && at + count < bytes) {
            progress(at + count, bytes);
        }
    }
}

void stage(Ring::Way way, const std::byte* deviceMemory, std::size_t bytes, const SliceCopy& copy,
           const Progress& progress) {
    std::optional<Ring> ring;
    try {
        ring.emplace(way, deviceMemory, bytes);
    } catch (const OutOfMemory&) {
        return relayUnpinned(way, deviceMemory, bytes, copy, progress);
    }
    ring->run(copy, progress);
}

} // namespace

void stageToDevice(const SliceCopy& source, std::byte* to, std::size_t bytes, const Progress& progress) {
    stage(Ring::Way::toDevice, to, bytes, source, progress);
}

void stageToHost(const std::byte* from, std::byte* to, std::size_t bytes) {
    const auto drain = [to](std::byte* pinned, std::size_t offset, std::size_t count) {
        System::copyPastCache(to + offset, pinned, count);
    };
    stage(Ring::Way::toHost, from, bytes, drain, {});
}

} // namespace Mila::Dnn::Compute::Detail
