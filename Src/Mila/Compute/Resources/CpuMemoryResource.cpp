#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/Limits.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Resources/Checking.hpp>
#include <Mila/Compute/Resources/CpuMemoryResource.hpp>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;

class SystemPages final : public PageSource {
public:
    SystemPages()
        : PageSource({.layout = Layout::range,
                      .granularity = System::hugePageBytes,
                      .capacity = System::totalMemory(),
                      .sleep = Sleep::withContents}) {}

    Address reserve(std::size_t bytes) override {
        countCalls();
        return toAddress(System::reserve(bytes));
    }

    void unreserve(Address address, std::size_t bytes) noexcept override {
        countCalls();
        System::unreserve(toPointer(address), bytes);
    }

    void map(Address address, std::size_t bytes, Handle /*page*/) override {
        countCalls();
        System::commit(toPointer(address), bytes);
    }

    void unmap(Address address, std::size_t bytes) noexcept override {
        countCalls();
        System::decommit(toPointer(address), bytes);
    }

    void discard(Address address, std::size_t bytes) noexcept override { System::discard(toPointer(address), bytes); }

    std::optional<std::size_t> freeBytes() override { return System::availableMemory(); }
    std::optional<std::size_t> addressRoom() override { return System::addressRoom(); }
};

/// For checking: AddressSanitizer watches `operator new`.
class HeapBlocks final : public PageSource {
public:
    HeapBlocks() : PageSource({Layout::exact, 1, System::totalMemory()}) {}

    Address reserve(std::size_t bytes) override {
        countCalls();
        return toAddress(::operator new(bytes, alignment));
    }

    void unreserve(Address address, std::size_t /*bytes*/) noexcept override {
        countCalls();
        ::operator delete(toPointer(address), alignment);
    }

private:
    static constexpr std::align_val_t alignment{MemoryResourceTraits<CpuMemoryResource>::preferred_alignment};
};

struct CpuPool {
    static constexpr const char* processName = "CpuPool";

    static std::unique_ptr<PageSource> source() {
        return checking() ? std::unique_ptr<PageSource>(std::make_unique<HeapBlocks>())
                          : std::make_unique<SystemPages>();
    }

    CpuPool() { listLeaksAtExit(pool); }

    Pool pool{poolSettings<CpuMemoryResource>("CPU memory"), source()};
};

// Before any thread can fork while another is half-way through making these. And before the program's own fork
// handlers, so that those take their locks first, as they do with `malloc`.
MILA_COMPUTE_BEFORE_STATICS(makeCpuPool) { processWide<CpuPool>(); }

} // namespace

CpuMemoryResource::CpuMemoryResource() : ImmediateResource(processWide<CpuPool>().pool) {}

std::shared_ptr<Pool> CpuMemoryResource::openRegion(std::string name, Backing backing) const {
    if (backing != Backing::pages) {
        throw std::invalid_argument("large pages and cudaMalloc segments are for regions of device memory");
    }
    return pool().openRegion(std::move(name), std::make_unique<SystemPages>());
}

} // namespace Mila::Dnn::Compute
