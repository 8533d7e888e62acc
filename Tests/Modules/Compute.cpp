import Compute;

using namespace Mila::Dnn::Compute;

int main() {
    const Budget budget("all", 1000, CpuMemoryResource());
    TensorBuffer<float, Budget<CpuMemoryResource>, 2> matrix({2, 3}, budget);
    Scratch scratch(budget);
    const auto other = scratch.take<float>(3, 2);
    fill(other, 4);
    copy(other.transposed(), matrix);
    GrowingBuffer<Half, CpuMemoryResource> cache(100);
    cache.resize(10);
    const Region region("dry", DryRunMemoryResource());
    TensorBuffer<float, Region<DryRunMemoryResource>> weights(10, region);
    region.sleep(Contents::discard);
    region.wake();
    fill(weights, 1);
    return matrix(1, 2) == 4 && matrix.shape() == Shape(2, 3) && !CudaDeviceProps().supportsFp8() ? 0 : 1;
}
