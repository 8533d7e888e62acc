#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Resources/Identity.hpp>

namespace Mila::Dnn::Compute::Detail {
namespace {

/// One of the library's resources that is compared with this tells who it is.
class IdentityProbe : public std::pmr::memory_resource {
public:
    static constexpr const char* processName = "IdentityProbe";
    using Answer = std::pair<const memory_resource*, const void*>;

    /// Virtual, so that every shared object uses the variable of the one that made this.
    virtual Answer& answer() noexcept {
        thread_local constinit Answer given;
        return given;
    }

private:
    void* do_allocate(std::size_t /*bytes*/, std::size_t /*alignment*/) override { throw std::bad_alloc(); }
    void do_deallocate(void* /*pointer*/, std::size_t /*bytes*/, std::size_t /*alignment*/) override {}
    [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

// So that comparing needs no memory.
MILA_COMPUTE_AT_LOAD(makeIdentityProbe) { processWide<IdentityProbe>(); }

} // namespace

bool hasSameIdentity(const std::pmr::memory_resource& self, const void* identity,
                     const std::pmr::memory_resource& other) noexcept {
    auto& probe = processWide<IdentityProbe>();
    IdentityProbe::Answer& answer = probe.answer();
    if (&other == &probe) {
        answer = {&self, identity};
        return false;
    }
    answer = {};
    return !other.is_equal(probe) && answer == IdentityProbe::Answer(&other, identity);
}

} // namespace Mila::Dnn::Compute::Detail
