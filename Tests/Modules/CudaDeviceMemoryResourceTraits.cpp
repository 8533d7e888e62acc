import Compute.CudaDeviceMemoryResourceTraits;

using namespace Mila::Dnn::Compute;

static_assert(IsDeviceMemoryResource<CudaDeviceMemoryResource> && !IsHostMemoryResource<CudaDeviceMemoryResource>);
static_assert(MemoryResourceTraits<CudaPinnedMemoryResource>::is_page_locked &&
              SupportsUnifiedMemory<CudaManagedMemoryResource>);

int main() {
    const CudaDeviceMemoryResource resource(0);
    const Stream stream;
    resource.deallocateAsync(resource.allocateAsync(100, stream), 100, stream);
    return resource.statistics().peakLiveBytes == 100 ? 0 : 1;
}
