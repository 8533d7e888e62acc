import Compute.CudaDeviceMemoryResourceTraits;

using namespace Mila::Dnn::Compute;

static_assert(IsDeviceMemoryResource<CudaDeviceMemoryResource> && !IsHostMemoryResource<CudaDeviceMemoryResource>);
static_assert(MemoryResourceTraits<CudaPinnedMemoryResource>::is_page_locked &&
              SupportsUnifiedMemory<CudaManagedMemoryResource>);

int main() {
    const CudaDeviceMemoryResource resource(0);
    const Stream stream;
    resource.deallocateAsync(resource.allocateAsync(100, stream), 100, stream);
    const Region region("part", resource);
    static_assert(IsDeviceMemoryResource<Region<CudaDeviceMemoryResource>>);
    const Export shared(region, Access::readOnly, stream);
    const Import opened(shared.token(), Access::readOnly);
    return resource.statistics().peakLiveBytes == 100 && opened.blocks().empty() ? 0 : 1;
}
