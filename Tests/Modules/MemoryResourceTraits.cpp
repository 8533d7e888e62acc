import Compute.MemoryResourceTraits;

using namespace Mila::Dnn::Compute;

struct Mine;

template <> struct Mila::Dnn::Compute::MemoryResourceTraits<Mine> : DefaultMemoryResourceTraits {
    static constexpr bool host_accessible = true;
};

int main() { return IsHostMemoryResource<Mine> && !IsHostMemoryResource<int> && checkMemoryResource<Mine>() ? 0 : 1; }
