// Wrong code. The tests compile it with one case switched on, and expect that case's one message.
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>
#include <Mila/Compute/Tensor/Copy.hpp>
#include <Mila/Compute/Tensor/TensorAllocator.hpp>

using namespace Mila::Dnn::Compute;

struct Mine {
    void* allocate(std::size_t bytes, std::size_t alignment);
    void deallocate(void* pointer, std::size_t bytes, std::size_t alignment);
};

#ifndef NO_TRAITS
template <>
struct Mila::Dnn::Compute::MemoryResourceTraits<Mine>
#ifndef MISSING_TRAIT
    : DefaultMemoryResourceTraits
#endif
{
    static constexpr bool host_accessible = true;
#ifdef CONTRADICTION
    static constexpr bool supports_zero_copy = true;
#endif
};
#endif

float* allocateMine() { return TensorAllocator<float, Mine>().allocate(1); }

#ifdef HOST_ELEMENT
float read(TensorBuffer<float, CudaDeviceMemoryResource>& buffer) { return buffer(0); }
#endif
#ifdef HOST_CONTAINER
auto make() { return std::vector<float, TensorAllocator<float, CudaDeviceMemoryResource>>(10); }
#endif
#ifdef FORGOTTEN_RANK
auto make() { return TensorBuffer<float, CpuMemoryResource>({2, 3}, CpuMemoryResource()); }
#endif
#ifdef NO_CONVERSION
void convert(TensorBuffer<int, CpuMemoryResource>& from, TensorBuffer<float, CpuMemoryResource>& to) { copy(from, to); }
#endif
#ifdef CONST_TARGET
void write(const std::vector<float>& values) { copy(values, values); }
#endif
#ifdef SHAPE_OF_OTHER_RANK
auto make() { return TensorBuffer<float, CpuMemoryResource>(Shape(2, 3)); }
#endif
