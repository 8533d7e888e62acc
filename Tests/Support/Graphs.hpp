// What the tests of graphs share.
#pragma once

#include <Support/Cuda.hpp>

/// Allocates, writes, checks and frees. Returns where the block was.
inline void* useBlock(const CudaResource& resource, const StreamRef& order, cudaStream_t stream) {
    constexpr std::size_t bytes = BusyBlock::bytes;
    void* block = resource.allocateAsync(bytes, order);
    Gpu::write(block, bytes, 7, stream);
    Gpu::check(block, bytes, 7, stream);
    resource.deallocateAsync(block, bytes, order);
    return block;
}

/// Runs the graph while other live blocks hold a pattern that it would destroy.
inline void expectOwnMemory(const Graph& graph, const CudaResource& resource, const StreamRef& stream) {
    constexpr std::size_t bytes = BusyBlock::bytes;
    for (int round = 0; round < 2; ++round, resource.trim()) {
        std::array<void*, 4> others{};
        for (void*& other : others) {
            Gpu::write(other = resource.allocateAsync(bytes, stream), bytes, 8, stream.get());
        }
        graph.launch(stream.get());
        for (void* other : others) {
            Gpu::check(other, bytes, 8, stream.get());
            resource.deallocateAsync(other, bytes, stream);
        }
        EXPECT_EQ(Gpu::wrongWords(), 0U);
    }
    graph.launch(stream.get());
    EXPECT_EQ(Gpu::wrongWords(), 0U);
}
