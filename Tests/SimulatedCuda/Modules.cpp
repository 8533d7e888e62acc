// The library's one kernel, thread by thread. Only a real GPU runs its PTX.
#include <Mila/Compute/Tensor/CudaCopyKernel.hpp>
#include <SimulatedCuda/Machine.hpp>

#include <cstring>

namespace Simulated {
namespace {

using Mila::Dnn::Compute::Detail::CopyKernelWork;
using Mila::Dnn::Compute::Detail::toAddress;
using Mila::Dnn::Compute::Detail::toPointer;

void runThread(const CopyKernelWork& work, unsigned block, unsigned thread) {
    std::uintptr_t from = work.from != 0 ? work.from : toAddress(work.value.data());
    std::uintptr_t to = work.to;
    for (const auto* axis = work.axes.data(); axis != work.axes.data() + work.axisCount; ++axis) {
        const unsigned rest = (block + static_cast<unsigned>(std::uint64_t{block} * axis->factor >> 32)) >> axis->shift;
        const std::uint64_t index =
            (std::uint64_t{block - rest * axis->tiles} << axis->tileBits) + thread % (1U << axis->tileBits);
        if (index >= axis->count) {
            return;
        }
        block = rest;
        thread >>= axis->tileBits;
        from += index * axis->fromStep;
        to += index * axis->toStep;
    }
    require((from | to) % work.wordBytes == 0, "a kernel's access was misaligned");
    std::memcpy(toPointer(to), toPointer(from), work.wordBytes);
}

void requireInReach(std::uintptr_t address, int device) {
    const Region* region = machine().regionOf(address);
    require(region != nullptr && (region->kind > Region::Kind::device || region->device == device),
            "a kernel was given memory that its device cannot reach");
}

} // namespace

void addModuleFunctions(Driver& cu) {
    cu.ModuleLoadData = [](CUmodule* out, const void* /*text*/) {
        return call([=] {
            *out = static_cast<CUmodule>(toPointer(current().contextId));
            return machine().compilesPtx ? machine().reach(machine().allWork(current().ordinal), current().ordinal)
                                         : CUDA_ERROR_JIT_COMPILER_NOT_FOUND;
        });
    };
    cu.ModuleGetLoadingMode = [](CUmoduleLoadingMode* out) {
        return *out = machine().loadsEagerly ? CU_MODULE_EAGER_LOADING : CU_MODULE_LAZY_LOADING, CUDA_SUCCESS;
    };
    cu.ModuleGetFunction = [](CUfunction* out, CUmodule module, const char* /*name*/) {
        return call([=] { return *out = reinterpret_cast<CUfunction>(module), CUDA_SUCCESS; });
    };
    cu.LaunchKernel = [](CUfunction kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                         unsigned, CUstream stream, void** arguments, void**) {
        return unlessHeldUp([=] {
            const auto work = *static_cast<CopyKernelWork*>(arguments[0]);
            require(toAddress(kernel) == current().contextId && machine().queueOf(stream)->device == current().ordinal,
                    "a kernel was launched outside its context");
            requireInReach(work.to, current().ordinal);
            requireInReach(work.from != 0 ? work.from : work.to, current().ordinal);
            const auto run = [=] {
                for (unsigned block = 0; block < blocks; ++block) {
                    for (unsigned thread = 0; thread < threads; ++thread) {
                        runThread(work, work.inLine != 0 ? block * threads + thread : block, thread);
                    }
                }
            };
            return machine().enqueue(stream, {run, {}, nullptr});
        });
    };
}

} // namespace Simulated
