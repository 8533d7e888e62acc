// Two models that do not fit together take turns on one card. Each keeps its pointers and its graph.
#include <Mila/Compute/Compute.hpp>

#include <cuda_runtime_api.h>
#include <fmt/format.h>

using namespace Mila::Dnn::Compute;
using Weights = TensorBuffer<float, Region<CudaDeviceMemoryResource>>;

namespace {

constexpr std::size_t count = 24 << 20;

void check(cudaError_t result) {
    if (result != cudaSuccess) {
        throw std::runtime_error(cudaGetErrorString(result));
    }
}

class Model {
public:
    Model(const std::string& name, float value, const Stream& stream) : region(name), weights_(count, region, stream) {
        fill(weights_, value, stream);
        cudaGraph_t graph = nullptr;
        check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
        {
            Weights activations(1, region, stream); // The graph's own memory is in the region too.
            copy(weights_.view().slice(0, count - 1, 1), activations, stream); // Your kernels go here.
            copy(activations, answer_, stream);
        }
        check(cudaStreamEndCapture(stream.get(), &graph));
        check(cudaGraphInstantiateWithFlags(&step_, graph, 0));
        check(cudaGraphDestroy(graph));
    }

    Model(const Model&) = delete;
    Model& operator=(const Model&) = delete;
    ~Model() { cudaGraphExecDestroy(step_); }

    float run(const Stream& stream) {
        check(cudaGraphLaunch(step_, stream.get()));
        stream.synchronize();
        return std::exchange(answer_(0), 0);
    }

    Region<CudaDeviceMemoryResource> region;

private:
    Weights weights_;
    TensorBuffer<float, CudaPinnedMemoryResource> answer_{1};
    cudaGraphExec_t step_ = nullptr;
};

} // namespace

int main() {
    const CudaDeviceMemoryResource card;
    card.setLimit(128 << 20); // A card with room for one model of 96 MiB.
    const Stream stream;

    Model first("first", 1, stream);
    first.region.sleep();
    Model second("second", 2, stream);
    second.region.sleep();

    float sum = 0;
    for (Model* model : {&first, &second, &first, &second}) {
        model->region.wake(HostCopy::keep);
        const float answer = model->run(stream);
        fmt::print("{} answers {}, with {} MiB on the card\n", model->region.name(), answer,
                   card.statistics().heldBytes >> 20);
        model->region.sleep();
        sum += answer;
    }
    return sum == 6 ? 0 : 1;
}
