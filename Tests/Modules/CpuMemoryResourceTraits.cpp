import Compute.CpuMemoryResourceTraits;

using namespace Mila::Dnn::Compute;

static_assert(IsHostMemoryResource<CpuMemoryResource> && MemoryResourceTraits<CpuMemoryResource>::is_cpu_resource);

int main() {
    const CpuMemoryResource resource;
    resource.deallocate(resource.allocate(100), 100);
    static_assert(IsHostMemoryResource<Region<CpuMemoryResource>>);
    Region("part", resource).sleep();
    return resource.statistics().peakLiveBytes == 100 && resource == CpuMemoryResource() ? 0 : 1;
}
