#include <Mila/Compute/Platform/PerThread.hpp>
#include <Mila/Compute/Resources/HostResource.hpp>

namespace Mila::Dnn::Compute {

constinit thread_local Timeline* HostResource::threadTimeline = nullptr;

Timeline& HostResource::timeline() const {
    struct Owner {
        std::shared_ptr<Timeline> timeline = std::make_shared<HostTimeline>();

        Owner() { threadTimeline = timeline.get(); }
        Owner(const Owner&) = delete;
        Owner& operator=(const Owner&) = delete;

        ~Owner() {
            threadTimeline = nullptr;
            timeline->close();
        }
    };
    const Owner* owner = Detail::perThread<Owner>();
    return owner != nullptr ? *owner->timeline : pool().everything();
}

void HostResource::deallocateSlowly(void* pointer, std::size_t bytes) const noexcept {
    pool().deallocate(pointer, bytes, threadTimeline != nullptr ? *threadTimeline : pool().everything());
    if (!pool().reusesMemory()) { // So that a use after the free is seen.
        pool().trim();
    }
}

} // namespace Mila::Dnn::Compute
