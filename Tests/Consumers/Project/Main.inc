using namespace Mila::Dnn::Compute;

void* allocateInPart();

int main() {
    int unused = 0; // An inherited -Wall would stop the build here.
    void* block = allocateInPart();
    TensorBuffer<float, CpuMemoryResource> buffer(25);
    fill(buffer, 2);
    const bool onePool = CpuMemoryResource().statistics().liveBytes == 107;
    CpuMemoryResource().deallocate(block, 7);
    return onePool && buffer(24) == 2 && !CudaDeviceProps().supportsFp8() ? 0 : 1;
}
