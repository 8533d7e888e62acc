// Eight threads on sixteen streams. A kernel fills every block, and another checks it before the free.
// Each thread also has a region that it puts to sleep, and exports blocks.
#include <Support/Cuda.hpp>

#include <future>
#include <list>

namespace InCudaStress {

struct Block {
    const CudaResource* resource;
    void* pointer;
    std::size_t bytes;
    std::uint64_t seed;
};

/// Blocks on their way to another thread, each with the event after its write.
struct Mailbox {
    std::mutex mutex;
    std::list<std::pair<Block, Event>> blocks;
};

class Worker {
public:
    Worker(unsigned seed, Mailbox& mailbox) : random_(seed), mailbox_(&mailbox) {}

    /// An operation is an allocation or a free.
    void run(std::size_t operations) {
        while (operations_ < operations) {
            const std::size_t side = random_() % 2;
            const std::uint64_t choice = random_() % 4000;
            if (choice == 0) {
                trimAll();
            } else if (choice < 6) {
                captureGraph(side);
            } else if (choice < 8) {
                region_.sleep();
                region_.wake(choice == 6 ? HostCopy::keep : HostCopy::release);
            } else if (choice < 10 && !live_[side].empty()) {
                share(take(side), side);
            } else if (choice < 30 && !graphs_.empty()) {
                graphs_.front().launch(owned_.get());
            } else if (choice < 200 && !live_[side].empty()) {
                send(side);
            } else if (choice < 400) {
                receive(side);
            } else if (random_() % 48 < live_[side].size()) {
                retire(take(side), side);
            } else {
                live_[side].push_back(make(side));
            }
        }
        for (const std::size_t side : {0U, 1U}) {
            std::ranges::for_each(live_[side], [&](const Block& block) { retire(block, side); });
        }
    }

    bool receive(std::size_t side) {
        std::list<std::pair<Block, Event>> mail;
        if (const std::scoped_lock lock(mailbox_->mutex); !mailbox_->blocks.empty()) {
            mail.splice(mail.end(), mailbox_->blocks, mailbox_->blocks.begin());
        }
        for (const auto& [block, written] : mail) {
            if (side == 0) {
                owned_.wait(written);
            } else {
                EXPECT_CUDA(cudaStreamWaitEvent(raw_.get(), written.get(), 0));
            }
            retire(block, side);
        }
        return !mail.empty();
    }

private:
    Block make(std::size_t side, bool mayOmitStream = true) {
        const std::uint64_t kind = random_() % 16;
        const std::array<const CudaResource*, 2> resident{&device_, &region_};
        const CudaResource* resource = kind == 0 ? &pinned_ : resident[random_() % 4 == 0 ? 1 : 0];
        const std::size_t bytes = randomSize(random_, kind == 1 ? 16 * mebi : 256 * kibi);
        const Block block{resource,
                          resource->allocateAsync(bytes, kind == 2 && mayOmitStream ? StreamRef() : streams_[side]),
                          bytes, random_()};
        Gpu::write(block.pointer, bytes, block.seed, streams_[side].get());
        ++operations_;
        return block;
    }

    void retire(const Block& block, std::size_t side) {
        Gpu::check(block.pointer, block.bytes, block.seed, streams_[side].get());
        block.resource->deallocateAsync(block.pointer, block.bytes, random_() % 16 == 0 ? StreamRef() : streams_[side]);
        ++operations_;
    }

    Block take(std::size_t side) {
        std::swap(live_[side][random_() % live_[side].size()], live_[side].back());
        const Block block = live_[side].back();
        live_[side].pop_back();
        return block;
    }

    /// Frees a block, and checks it through a second mapping on the other stream.
    void share(const Block& block, std::size_t side) {
        if (block.resource->pool().source().shape().layout != PageSource::Layout::stitchedRange) {
            return retire(block, side);
        }
        const Export shared(*block.resource, block.pointer, Access::readOnly, streams_[side]);
        retire(block, side);
        const Import opened(shared.token(), Access::readOnly, streams_[1 - side]);
        Gpu::check(opened.blocks()[0].data, block.bytes, block.seed, streams_[1 - side].get());
    }

    void send(std::size_t side) {
        if (live_[side].back().resource == &region_) { // It may sleep while another thread uses the block.
            return;
        }
        Event written;
        written.record(streams_[side]);
        const std::scoped_lock lock(mailbox_->mutex);
        mailbox_->blocks.emplace_back(live_[side].back(), std::move(written));
        live_[side].pop_back();
    }

    void captureGraph(std::size_t side) {
        const auto body = [&] {
            const Block first = make(side, false); // A call without a stream must not be the first of a capture.
            retire(make(side), side);
            retire(make(side), side);
            retire(first, side);
        };
        // Half are the work of code that is not linked with the library.
        graphs_
            .emplace_back(streams_[side].get(), body, cudaStreamCaptureModeThreadLocal,
                          random_() % 2 == 0 ? GraphCalls() : GraphCalls::foreign())
            .launch(owned_.get());
        if (graphs_.size() > 2) {
            graphs_.pop_front();
        }
    }

    std::mt19937_64 random_;
    Mailbox* mailbox_;
    std::size_t operations_ = 0;
    CudaDeviceMemoryResource device_;
    Region<CudaDeviceMemoryResource> region_{"worker"};
    CudaPinnedMemoryResource pinned_;
    Stream owned_;
    RawStream raw_;

    std::array<StreamRef, 2> streams_{owned_, raw_};
    std::array<std::vector<Block>, 2> live_;
    std::list<Graph> graphs_;
};

using StressFaults = GpuTest;

TEST_F(StressFaults, NoByteIsWrongAndAllMemoryGoesBack) {
    const char* asked = std::getenv("MILA_STRESS_OPERATIONS");
    const std::size_t operations = asked != nullptr ? std::stoul(asked) : 60'000;
    if (Gpu::simulation() != nullptr) {
        Gpu::simulation()->interleaves = true;
    }
    Mailbox mailbox;
    std::list<Worker> workers;
    std::vector<std::future<void>> running;
    for (unsigned thread = 0; thread < 8; ++thread) {
        running.push_back(std::async(std::launch::async, &Worker::run,
                                     &workers.emplace_back(thread + 8 * GTEST_FLAG_GET(random_seed), mailbox),
                                     operations / 8));
    }
    std::ranges::for_each(running, &std::future<void>::get);
    while (workers.front().receive(0)) {
    }
    EXPECT_EQ(Gpu::wrongWords(), 0U);
    EXPECT_EQ(CudaDeviceMemoryResource().statistics().liveBytes, 0U);
    std::printf("%zu operations; device memory peaked at %zu bytes live and %zu held\n", operations,
                CudaDeviceMemoryResource().statistics().peakLiveBytes,
                CudaDeviceMemoryResource().statistics().peakHeldBytes);
}

} // namespace InCudaStress
