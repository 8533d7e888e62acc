// Tensors of the default pool on several streams.
#include <Torch/Support.hpp>

namespace {

using Streams = InPyTorch;

TEST_F(Streams, ARecordedTensorComesBackOnceTheHostHasWaitedForItsUser) {
    const CUDAStream user = newStream();
    const CUDAStreamGuard onStream(newStream());
    std::vector<c10::DataPtr> kept;
    for (const std::size_t others : {1U, 20U}) { // As a loan, and then from the stream's own heap.
        std::generate_n(std::back_inserter(kept), others, [] { return tensor(16); });
        c10::DataPtr block = tensor(16);
        void* address = block.get();
        Gpu::Gate gate(user);
        Torch::recordStream(block, user);
        block.clear();
        EXPECT_NE(kept.emplace_back(tensor(16)).get(), address);
        EXPECT_TRUE(gate.open());
        c10::cuda::stream_synchronize(user);
        EXPECT_EQ(kept.emplace_back(tensor(16)).get(), address) << others;
    }
}

} // namespace
