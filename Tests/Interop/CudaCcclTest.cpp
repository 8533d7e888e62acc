#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#include <Mila/Compute/Interop/Cccl.hpp>
#include <Mila/Compute/Interop/Mdspan.hpp>
#include <Support/Cuda.hpp>

namespace InCudaCcclTest {

using Cccl = GpuTest;

template <class R>
constexpr bool hasItsProperties =
    cuda::mr::resource<CcclResource<R>> &&
    cuda::mr::resource_with<CcclResource<R>, cuda::mr::host_accessible> == IsHostMemoryResource<R> &&
    cuda::mr::resource_with<CcclResource<R>, cuda::mr::device_accessible> == IsDeviceMemoryResource<R>;

static_assert(hasItsProperties<CpuMemoryResource> && hasItsProperties<CudaDeviceMemoryResource>);
static_assert(hasItsProperties<CudaPinnedMemoryResource> && hasItsProperties<CudaManagedMemoryResource>);

TEST_F(Cccl, ATypeErasedReferenceReachesThePool) {
    CcclResource resource{CudaDeviceMemoryResource()};
    const RawStream stream;
#if CCCL_VERSION < 3001000
    cuda::mr::async_resource_ref<cuda::mr::device_accessible> erased(resource);
    erased.deallocate_async(erased.allocate_async(1000, 256, stream.get()), 1000, 256, stream.get());
#else
    cuda::mr::resource_ref<cuda::mr::device_accessible> erased(resource);
    erased.deallocate(stream.get(), erased.allocate(stream.get(), 1000, 256), 1000, 256);
#endif
    EXPECT_EQ(CudaDeviceMemoryResource().statistics().peakLiveBytes, 1000U);
}

TEST_F(Cccl, AViewIsAnMdspanAndBack) {
    TensorBuffer<int, CpuMemoryResource, 2> matrix({2, 3});
    const auto span = toMdspan(matrix.view().transposed());
    span(2, 1) = 9;
    EXPECT_EQ(matrix(1, 2), 9);
    EXPECT_EQ(fromMdspan<CpuMemoryResource>(span).strides(), Shape(1, 3));
}

} // namespace InCudaCcclTest
