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
    TensorMap model;
    AnyTensor& tensor =
        model.try_emplace("weight", ElementType::bfloat16, matrix.shape(), Budget("some", 12, CpuMemoryResource()))
            .first->second;
    copy(matrix, tensor);
    float seen = 0;
    tensor.visit<2>([&seen]<IsHostMemoryResource R>(TensorView<const BFloat16, R, 2> view) { seen = view(1, 1); });
    const bool anyWorks =
        seen == 4 && toVector<float>(tensor.select(0, 1))[2] == 4 && toString(tensor.shape()) == "[2, 3]";
    return anyWorks && matrix(1, 2) == 4 && matrix.shape() == Shape(2, 3) && !CudaDeviceProps().supportsFp8() ? 0 : 1;
}
