#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Cuda/Pointers.hpp>
#include <Mila/Compute/Cuda/Stream.hpp>
#include <Mila/Compute/Platform/BriefLock.hpp>
#include <Mila/Compute/Platform/Libraries.hpp>

namespace Mila::Dnn::Compute::Detail {
namespace {

std::optional<CudaMemory> askAt(Address address, Address begin, Address end) {
    unsigned type = 0;
    unsigned managed = 0;
    CUdeviceptr start = 0;
    std::size_t bytes = 0;
    std::array asked{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                     CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    std::array<void*, asked.size()> answers{&type, &managed, &start, &bytes};
    const auto known = [&](unsigned questions) {
        return driver().PointerGetAttributes(questions, asked.data(), answers.data(), address) == CUDA_SUCCESS &&
               type != 0;
    };
    // Most memory is pageable, and one question takes a quarter less time than all four.
    if (!known(1) || !known(asked.size())) {
        return std::nullopt; // A driver that has ended or faulted runs no more work.
    }
    using Kind = CudaMemory::Kind;
    return CudaMemory{managed != 0                 ? Kind::managed
                      : type == CU_MEMORYTYPE_HOST ? Kind::pinned
                                                   : Kind::device,
                      start <= begin && end <= start + bytes};
}

} // namespace

std::optional<CudaMemory> CudaMemory::within(std::span<const std::byte> memory) noexcept {
    if (memory.empty() || !driverIsInUse()) {
        return std::nullopt;
    }
    const Address begin = toAddress(memory.data());
    const Address end = begin + memory.size();

    // The driver answers one thread at a time, and the others sleep at its lock for far longer than an answer takes.
    // A forked child never comes here, so this lock needs no care at a fork.
    static constinit SpinLock turn;
    const std::scoped_lock lock(turn);
    const std::size_t page = System::pageBytes();
    Address askedPage = 0;
    for (const Address address : {begin, roundUp(begin, page), end - page, end - 1}) {
        if (address >= begin && address < end && address / page > askedPage) {
            if (const auto known = askAt(address, begin, end)) {
                return known;
            }
            askedPage = address / page;
        }
    }
    return std::nullopt;
}

void CudaMemory::joinOthers() noexcept {
    if (driverIsInUse() || forked()) {
        return;
    }
    // Asking takes the loader's lock. Starting CUDA takes many milliseconds, so a "no" holds for a tenth of one.
    constexpr std::uint64_t ticksThatNoHolds = 100'000;
    thread_local constinit std::uint64_t asked = 0;
    const std::uint64_t now = System::ticks();
    if (now - asked < ticksThatNoHolds) {
        return;
    }
    asked = now;
    const auto ask = reinterpret_cast<PFN_cuCtxGetCurrent_v4000>(System::functionOfLoadedDriver("cuCtxGetCurrent"));
    if (CUcontext current = nullptr; ask != nullptr && ask(&current) == CUDA_SUCCESS) {
        static_cast<void>(cudaIsAvailable());
    }
}

void awaitIfPinned(std::initializer_list<std::span<const std::byte>> memories, const StreamRef& stream) {
    CudaMemory::joinOthers();
    if (std::ranges::any_of(memories, [](auto memory) { return CudaMemory::within(memory).has_value(); })) {
        if (stream.usable() && capturing(queueOf(stream))) {
            throw std::logic_error("a graph cannot hold the host's work on pinned memory that was given as CPU memory");
        }
        synchronize(stream, deviceOfStream(stream));
    }
}

} // namespace Mila::Dnn::Compute::Detail
