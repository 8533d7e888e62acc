// The library's kernels: the copy thread by thread, and the conversion by the host's. Only a real GPU runs their PTX.
#include <Mila/Compute/CudaTensor/CudaConvertKernel.hpp>
#include <Mila/Compute/CudaTensor/CudaCopyKernel.hpp>
#include <SimulatedCuda/Machine.hpp>

#include <cstring>

namespace Simulated {
namespace {

using Mila::Dnn::Compute::Detail::ConvertKernelWork;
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

CUresult convert(const ConvertKernelWork& work, std::size_t threads, CUstream stream) {
    using Mila::Dnn::Compute::ElementType;
    requireInReach(work.from, current().ordinal);
    requireInReach(work.to, current().ordinal);
    require(threads * ConvertKernelWork::lanes >= work.count, "a conversion had too few threads");
    const Mila::Dnn::Compute::Detail::Conversion conversion{
        static_cast<std::byte*>(toPointer(work.from)), static_cast<ElementType>(work.fromType),
        static_cast<std::byte*>(toPointer(work.to)), static_cast<ElementType>(work.toType), work.count};
    return machine().enqueue(stream, {[=] { convertHere(conversion); }, {}, nullptr});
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
    cu.ModuleGetFunction = [](CUfunction* out, CUmodule module, const char* name) {
        const std::size_t converts = std::string_view(name) == "milaConvert" ? 1 : 0;
        return call(
            [=] { return *out = static_cast<CUfunction>(toPointer(2 * toAddress(module) + converts)), CUDA_SUCCESS; });
    };
    cu.LaunchKernel = [](CUfunction kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                         unsigned, CUstream stream, void** arguments, void**) {
        return unlessHeldUp([=] {
            require(toAddress(kernel) / 2 == current().contextId &&
                        machine().queueOf(stream)->device == current().ordinal,
                    "a kernel was launched outside its context");
            if (toAddress(kernel) % 2 != 0) {
                return convert(*static_cast<ConvertKernelWork*>(arguments[0]), std::size_t{blocks} * threads, stream);
            }
            const auto work = *static_cast<CopyKernelWork*>(arguments[0]);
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
