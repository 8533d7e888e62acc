#include <Support/UserResources.hpp>

#include <map>

namespace InTraitsTest {

template <class R> void addColumn(std::map<std::string, std::string>& table) {
    forEachTrait<R>([&](const char* name, auto value) {
        static_assert(std::same_as<decltype(value), bool> || std::same_as<decltype(value), std::size_t>);
        table[name] += (table[name].empty() ? "" : " ") + std::to_string(value);
    });
}

TEST(Traits, HaveThePromisedValuesForCpuDevicePinnedAndManaged) {
    std::map<std::string, std::string> table;
    addColumn<CpuMemoryResource>(table);
    addColumn<CudaDeviceMemoryResource>(table);
    addColumn<CudaPinnedMemoryResource>(table);
    addColumn<CudaManagedMemoryResource>(table);
    const std::map<std::string, std::string> promised{{"is_cpu_resource", "1 0 0 0"},
                                                      {"is_cuda_resource", "0 1 1 1"},
                                                      {"is_metal_resource", "0 0 0 0"},
                                                      {"is_opencl_resource", "0 0 0 0"},
                                                      {"is_vulkan_resource", "0 0 0 0"},
                                                      {"host_accessible", "1 0 1 1"},
                                                      {"device_accessible", "0 1 1 1"},
                                                      {"preferred_alignment", "64 256 64 256"},
                                                      {"warp_size", "1 32 32 32"},
                                                      {"high_bandwidth", "0 1 0 1"},
                                                      {"low_latency_access", "1 0 1 0"},
                                                      {"requires_context_binding", "0 1 0 1"},
                                                      {"requires_host_synchronization", "0 1 1 1"},
                                                      {"supports_async_operations", "0 1 1 1"},
                                                      {"supports_concurrent_kernels", "0 1 1 1"},
                                                      {"supports_atomic_operations", "1 1 1 1"},
                                                      {"supports_constant_memory", "0 1 0 1"},
                                                      {"supports_shared_memory", "0 1 0 1"},
                                                      {"supports_texture_memory", "0 1 0 1"},
                                                      {"supports_peer_access", "0 1 0 1"},
                                                      {"supports_unified_memory", "0 0 0 1"},
                                                      {"supports_zero_copy", "0 0 1 1"},
                                                      {"is_page_locked", "0 0 1 0"},
                                                      {"supports_prefetching", "0 0 0 1"},
                                                      {"supports_memory_advise", "0 0 0 1"}};
    EXPECT_EQ(table, promised);
}

template <class R> std::string concepts() {
    std::string met;
    for (const bool holds :
         {IsHostMemoryResource<R>, IsDeviceMemoryResource<R>, SupportsUnifiedMemory<R>, SupportsPeerAccess<R>,
          IsHighBandwidth<R>, RequiresContextBinding<R>, SupportsTextureMemory<R>, SupportsConcurrentKernels<R>}) {
        met += holds ? 'y' : '-';
    }
    return met;
}

TEST(Traits, ConceptsFollowThemAndAreFalseWithoutThem) {
    EXPECT_EQ(concepts<CpuMemoryResource>(), "y-------");
    EXPECT_EQ(concepts<CudaDeviceMemoryResource>(), "-y-yyyyy");
    EXPECT_EQ(concepts<CudaPinnedMemoryResource>(), "yy-----y");
    EXPECT_EQ(concepts<CudaManagedMemoryResource>(), "yyyyyyyy");
    EXPECT_EQ(concepts<ForeignResource>(), "-y------");
    EXPECT_EQ(concepts<int>(), "--------");
}

TEST(Traits, GiveAUsersBackEndItsAlignment) {
    CountingResource resource;
    {
        std::vector<char, TensorAllocator<char, CountingResource>> text(3, 'x', resource);
        EXPECT_EQ(Detail::toAddress(text.data()) % 512, 0U);
        EXPECT_EQ(resource.live, 3U);
    }
    EXPECT_EQ(resource.live, 0U);
}

TEST(Traits, MakeAFreeWaitForAUsersDeviceThatKnowsNoStreams) {
    ForeignResource resource;
    const TensorAllocator<float, ForeignResource> allocator(&resource);
    allocator.deallocate(allocator.allocate(10), 10);
    EXPECT_EQ(resource.waits, 1);
}

} // namespace InTraitsTest
