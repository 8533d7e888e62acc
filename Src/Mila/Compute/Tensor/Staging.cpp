#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Platform/Parallel.hpp>
#include <Mila/Compute/Pool/Rollback.hpp>
#include <Mila/Compute/Resources/CudaPinnedMemoryResource.hpp>
#include <Mila/Compute/Tensor/Staging.hpp>

#include <list>

namespace Mila::Dnn::Compute::Detail {
namespace {

constexpr std::size_t chunkBytes = 2 * mebibyte;

/// What one thread needs of the driver. It is kept, because making a stream is slow.
struct Channel {
    explicit Channel(int device)
        : context(&Context::primary(device)), stream(device), arrived{Event(device), Event(device)} {}

    /// Queues a copy that uses one of the two chunks.
    void send(void* to, const void* from, std::size_t bytes, std::size_t turn) {
        check(ContextScope(*context)->MemcpyAsync(toAddress(to), toAddress(from), bytes, stream.get()),
              "cuMemcpyAsync");
        arrived[turn].record(stream);
    }

    const Context* context;
    Stream stream;
    std::array<Event, 2> arrived;
};

struct IdleChannels {
    static constexpr const char* processName = "IdleChannels";
    std::mutex mutex;
    std::list<Channel> all;
};

std::list<Channel> takeChannels(int device, std::size_t count) {
    auto& idle = processWide<IdleChannels>();
    std::list<Channel> taken;
    {
        const std::scoped_lock lock(idle.mutex);
        idle.all.remove_if([](const Channel& channel) { return !channel.context->alive(); });
        for (auto at = idle.all.begin(); at != idle.all.end() && taken.size() < count;) {
            if (const auto candidate = at++; candidate->stream.device() == device) {
                taken.splice(taken.end(), idle.all, candidate);
            }
        }
    }
    while (taken.size() < count) {
        taken.emplace_back(device);
    }
    return taken;
}

using Chunks = std::array<std::byte*, 2>;

void stage(int device, std::size_t bytes,
           const std::function<void(SharedWork&, Channel&, Chunks, bool first)>& worker) {
    SharedWork work(bytes, chunkBytes);
    auto channels = takeChannels(device, work.threads());
    const Rollback giveBack([&] {
        auto& idle = processWide<IdleChannels>();
        const std::scoped_lock lock(idle.mutex);
        idle.all.splice(idle.all.begin(), channels);
    });
    const CudaPinnedMemoryResource pinned(device);
    const std::size_t pinnedBytes = channels.size() * 2 * chunkBytes;
    auto* memory = static_cast<std::byte*>(pinned.allocateAsync(pinnedBytes, channels.front().stream));
    const Rollback freeIt([&] { pinned.deallocateAsync(memory, pinnedBytes, channels.front().stream); });
    work.run(channels.size(), [&](std::size_t thread) {
        Channel& channel = *std::next(channels.begin(), static_cast<std::ptrdiff_t>(thread));
        const ContextScope scope(*channel.context);
        Rollback drain([&] { scope->StreamSynchronize(channel.stream.get()); }); // Nothing may arrive after a failure.
        worker(work, channel, {memory + 2 * thread * chunkBytes, memory + (2 * thread + 1) * chunkBytes}, thread == 0);
        channel.stream.synchronize();
        drain.cancel();
    });
}

} // namespace

void stageToDevice(const ChunkSource& source, std::byte* to, std::size_t bytes, const Progress& progress) {
    std::atomic<std::size_t> done{0};
    stage(deviceOf(to), bytes, [&](SharedWork& work, Channel& channel, Chunks chunks, bool first) {
        for (std::size_t turn = 0; const auto chunk = work.next(); turn ^= 1U) {
            channel.arrived[turn].synchronize();
            source(chunks[turn], chunk.offset, chunk.bytes);
            channel.send(to + chunk.offset, chunks[turn], chunk.bytes, turn);
            if (const std::size_t now = done += chunk.bytes; first && progress && now < bytes) {
                progress(now, bytes);
            }
        }
    });
}

void stageToHost(const std::byte* from, std::byte* to, std::size_t bytes) {
    stage(deviceOf(from), bytes, [&](SharedWork& work, Channel& channel, Chunks chunks, bool /*first*/) {
        SharedWork::Chunk earlier;
        for (std::size_t turn = 0;; turn ^= 1U) {
            const auto chunk = work.next();
            if (chunk) {
                channel.send(chunks[turn], from + chunk.offset, chunk.bytes, turn);
            }
            if (earlier) {
                channel.arrived[turn ^ 1U].synchronize();
                System::copyPastCache(to + earlier.offset, chunks[turn ^ 1U], earlier.bytes);
            }
            if (!chunk) {
                return;
            }
            earlier = chunk;
        }
    });
}

} // namespace Mila::Dnn::Compute::Detail
