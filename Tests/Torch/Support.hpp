// PyTorch's allocator interface, as its operators and graphs call it.
#pragma once

#include <Mila/Compute/Cuda/Context.hpp>
#include <Python/Torch/Allocator.hpp>
#include <Python/Torch/Versions.hpp>
#include <Support/Cuda.hpp>

#include <c10/cuda/CUDAGuard.h>

namespace c10::cuda::_internal {
/// PyTorch's upper library calls it as it loads. No header declares it.
void setHasPrimaryContext(bool (*answer)(DeviceIndex));
} // namespace c10::cuda::_internal

namespace Torch = c10::cuda::CUDACachingAllocator;
using c10::cuda::CUDAStream;
using c10::cuda::CUDAStreamGuard;
using Action = Torch::TraceEntry::Action;

class InPyTorch : public SimulationTest {
protected:
    void SetUp() override {
        static const bool started = [] {
            c10::cuda::_internal::setHasPrimaryContext(
                [](c10::DeviceIndex device) { return machine().hasContext(device); });
            Mila::Python::useInPyTorch();
            Torch::init(machine().deviceCount);
            return true;
        }();
        ASSERT_TRUE(started);
        SimulationTest::SetUp();
        Torch::resetPeakStats(0);
        Torch::resetAccumulatedStats(0);
    }

    void TearDown() override {
        Torch::recordHistory(false, nullptr, 1, Torch::RecordContext::NEVER, true, {});
        Torch::setMemoryFraction(1, 0);
        EXPECT_CUDA(cudaDeviceSynchronize());
        Torch::emptyCache();
        EXPECT_EQ(stats().active.front().current, 0);
        EXPECT_EQ(stats().reserved_bytes.front().current, 0);
        SimulationTest::TearDown();
    }

    static c10::DataPtr tensor(std::size_t bytes) { return Torch::get()->allocate(bytes); }
    static Torch::DeviceStats stats() { return Torch::getDeviceStats(0); }
    static std::size_t reserved() { return static_cast<std::size_t>(stats().reserved_bytes.front().current); }

    static void limitTo(std::size_t bytes) {
        Torch::setMemoryFraction(
            static_cast<double>(bytes) / static_cast<double>(CudaDeviceProps::of(0).totalGlobalMem), 0);
    }

    static CUDAStream newStream() { return c10::cuda::getStreamFromPool(); }
};

/// As `torch.cuda.MemPool`.
struct MemPool {
    explicit MemPool(std::shared_ptr<Torch::CUDAAllocator> segments = nullptr) {
        Torch::createOrIncrefPool(0, id, std::move(segments));
    }
    MemPool(const MemPool&) = delete;
    MemPool& operator=(const MemPool&) = delete;
    ~MemPool() { Torch::releasePool(0, id); }

    /// As `use_mem_pool`.
    template <class Body> auto use(const Body& body) const {
        Torch::beginAllocateToPool(0, id, [own = std::this_thread::get_id()](cudaStream_t /*any*/) {
            return own == std::this_thread::get_id();
        });
        const Detail::ScopeExit atEnd([this] { Torch::endAllocateToPool(0, id), Torch::releasePool(0, id); });
        return body();
    }

    /// As `torch.cuda.graph(pool=...)`, which does not end its route if the capture fails.
    template <class Body> std::unique_ptr<Graph> capture(CUDAStream stream, const Body& body) const {
        const CUDAStreamGuard onStream(stream);
        Torch::beginAllocateToPool(0, id, [](cudaStream_t asked) { return Detail::capturing(asked); });
        auto graph = std::make_unique<Graph>(stream.stream(), body);
        Torch::endAllocateToPool(0, id);
        Torch::releasePool(0, id);
        return graph;
    }

    static inline c10::CaptureId_t made = 0;
    c10::MempoolId_t id{0, ++made};
};

/// Frees every other one of eight blocks, and returns a block that only a stitch of those can serve, with the rest.
inline std::vector<c10::DataPtr> stitchedAndWalls() {
    std::vector<c10::DataPtr> blocks(8);
    std::ranges::generate(blocks, [] { return Torch::get()->allocate(8 * mebi); });
    for (std::size_t index = 0; index < blocks.size(); index += 2) {
        blocks[index].clear();
    }
    blocks.front() = Torch::get()->allocate(32 * mebi);
    std::erase_if(blocks, [](const c10::DataPtr& block) { return !block; });
    return blocks;
}
