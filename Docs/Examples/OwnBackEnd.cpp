// A back end of your own: two calls, and its traits.
#include <Mila/Compute/Compute.hpp>

using namespace Mila::Dnn::Compute;

struct PageAligned {
    static void* allocate(std::size_t bytes, std::size_t alignment) {
        return ::operator new(bytes, std::align_val_t{alignment});
    }
    static void deallocate(void* block, std::size_t /*bytes*/, std::size_t alignment) {
        ::operator delete(block, std::align_val_t{alignment});
    }
};

template <> struct Mila::Dnn::Compute::MemoryResourceTraits<PageAligned> : DefaultMemoryResourceTraits {
    static constexpr bool host_accessible = true;
    static constexpr std::size_t preferred_alignment = 4096;
};

static_assert(checkMemoryResource<PageAligned>());

int main() {
    TensorBuffer<int, PageAligned> buffer(10);
    fill(buffer, 3);
    return reinterpret_cast<std::uintptr_t>(buffer.data()) % 4096 == 0 && buffer(9) == 3 ? 0 : 1;
}
