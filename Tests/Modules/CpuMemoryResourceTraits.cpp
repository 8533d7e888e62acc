import Compute.CpuMemoryResourceTraits;

using namespace Mila::Dnn::Compute;

static_assert(IsHostMemoryResource<CpuMemoryResource> && MemoryResourceTraits<CpuMemoryResource>::is_cpu_resource);

int main() {
    const CpuMemoryResource resource;
    resource.deallocate(resource.allocate(100), 100);
    return resource.statistics().peakLiveBytes == 100 && resource == CpuMemoryResource() ? 0 : 1;
}
