#include <Mila/Compute/Cuda/KnownStreams.hpp>
#include <Mila/Compute/Cuda/Patience.hpp>
#include <Mila/Compute/CudaTensor/CudaConvertKernel.hpp>
#include <Mila/Compute/CudaTensor/CudaCopyKernel.hpp>
#include <Mila/Compute/Platform/Compiler.hpp>

#include <bit>

namespace Mila::Dnn::Compute::Detail {
namespace {

using namespace std::chrono_literals;
using Work = CopyKernelWork;

static_assert(sizeof(Work) == 368 && offsetof(Work, from) == 16 && offsetof(Work, wordBytes) == 32 &&
              offsetof(Work, inLine) == 40 && offsetof(Work, axes) == 48);
static_assert(sizeof(Work::Axis) == 40 && offsetof(Work::Axis, toStep) == 16 && offsetof(Work::Axis, tiles) == 24 &&
              offsetof(Work::Axis, factor) == 32);
constexpr const char* kernelText = R"(
.version 7.0
.target sm_52
.address_size 64

.visible .entry milaCopy(.param .align 16 .b8 work[368]) {
    .reg .pred outside, more, copies, inLine, is1, is2, is4, is8, is16;
    .reg .b32 block, thread, wordBytes, axesLeft, tiles, tileBits, factor, shift, tile, place, rest, used;
    .reg .b64 low, high, from, to, axis, count, step, index, wide;

    ld.param.v2.b64 {low, high}, [work];
    ld.param.v2.b64 {from, to}, [work + 16];
    ld.param.v2.b32 {wordBytes, axesLeft}, [work + 32];
    setp.ne.u64 copies, from, 0;
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    ld.param.b32 used, [work + 40];
    setp.ne.u32 inLine, used, 0;
    mov.u32 used, %ntid.x;
    @inLine mad.lo.u32 block, block, used, thread;
    mov.u64 axis, work;

nextAxis:
    // index = (block % tiles << tileBits) + thread % (1 << tileBits), and the quotients go to the next axis.
    ld.param.v2.b32 {tiles, tileBits}, [axis + 72];
    ld.param.v2.b32 {factor, shift}, [axis + 80];
    mad.hi.u32 rest, block, factor, block;
    shr.u32 rest, rest, shift;
    mul.lo.u32 used, rest, tiles;
    sub.u32 tile, block, used;
    mov.u32 block, rest;
    shr.u32 rest, thread, tileBits;
    shl.b32 used, rest, tileBits;
    sub.u32 place, thread, used;
    mov.u32 thread, rest;
    cvt.u64.u32 index, tile;
    shl.b64 index, index, tileBits;
    cvt.u64.u32 wide, place;
    add.u64 index, index, wide;

    ld.param.b64 count, [axis + 48];
    setp.ge.u64 outside, index, count;
    @outside ret;
    ld.param.b64 step, [axis + 56];
    mad.lo.u64 from, index, step, from;
    ld.param.b64 step, [axis + 64];
    mad.lo.u64 to, index, step, to;
    add.u64 axis, axis, 40;
    sub.u32 axesLeft, axesLeft, 1;
    setp.ne.u32 more, axesLeft, 0;
    @more bra.uni nextAxis;

    setp.eq.u32 is1, wordBytes, 1;
    setp.eq.u32 is2, wordBytes, 2;
    setp.eq.u32 is4, wordBytes, 4;
    setp.eq.u32 is8, wordBytes, 8;
    setp.eq.u32 is16, wordBytes, 16;
    @!copies bra.uni store;
    @is1 ld.global.u8 low, [from];
    @is2 ld.global.u16 low, [from];
    @is4 ld.global.u32 low, [from];
    @is8 ld.global.u64 low, [from];
    @is16 ld.global.v2.u64 {low, high}, [from];
store:
    @is1 st.global.u8 [to], low;
    @is2 st.global.u16 [to], low;
    @is4 st.global.u32 [to], low;
    @is8 st.global.u64 [to], low;
    @is16 st.global.v2.u64 [to], {low, high};
    ret;
}
)";

/// The kernel of each context; null where the driver cannot compile it.
///
/// Loading waits for every running kernel, and one of those may be waiting for this thread. So a call on a stream loads
/// it only while the streams that the library knows are idle. A program that has CUDA load its own kernels at the start
/// counts on more: there it is loaded with the context, or else only once doing without has become very slow.
class CopyKernels {
public:
    static constexpr const char* processName = "CopyKernels";

    /// `callsWithout` is how many driver calls the work would take otherwise.
    CUfunction in(const Context& context, const CudaQueue& queue, std::size_t callsWithout) {
        constexpr std::size_t mostCallsWithout = 1 << 16;
        if (const auto kernels = known(context)) {
            return kernels->copy;
        }
        const std::unique_lock alone(loading_, std::try_to_lock);
        if (!alone || capturing(queue.get())) {
            return nullptr;
        }
        if (const auto kernels = known(context)) {
            return kernels->copy;
        }
        callsWithout_ += callsWithout;
        const bool due = !loadsEagerly() || callsWithout_ > mostCallsWithout;
        return queue.blocking() || (due && fallsIdle(context, queue.get())) ? load(context).copy : nullptr;
    }

    CUfunction toConvertIn(const Context& context) {
        auto kernels = known(context);
        if (!kernels) {
            const std::scoped_lock alone(loading_);
            kernels = known(context);
            kernels = kernels ? kernels : load(context);
        }
        check(kernels->result, "loading the kernel that converts");
        return kernels->convert;
    }

    static void onCreation(const Context& context) noexcept {
        try {
            if (loadsEagerly()) {
                processWide<CopyKernels>().load(context);
            }
        } catch (const std::bad_alloc&) { // NOLINT(bugprone-empty-catch): it is tried again when it is needed.
        }
    }

private:
    struct Loaded {
        CUresult result = CUDA_SUCCESS;
        CUfunction copy = nullptr;
        CUfunction convert = nullptr;
    };

    static bool loadsEagerly() {
        CUmoduleLoadingMode mode = CU_MODULE_LAZY_LOADING;
        driver().ModuleGetLoadingMode(&mode);
        return mode == CU_MODULE_EAGER_LOADING;
    }

    std::optional<Loaded> known(const Context& context) {
        const std::scoped_lock lock(mutex_);
        return loaded_.contains(&context) ? std::optional(loaded_[&context]) : std::nullopt;
    }

    Loaded load(const Context& context) {
        const ContextScope scope(context);
        CUmodule module = nullptr; // The context owns it.
        Loaded kernels{scope->ModuleLoadData(&module, (kernelText + convertKernelText()).c_str())};
        for (const auto& [function, name] : {std::pair{&kernels.copy, "milaCopy"}, {&kernels.convert, "milaConvert"}}) {
            if (kernels.result == CUDA_SUCCESS) {
                kernels.result = scope->ModuleGetFunction(function, module, name);
            }
        }
        if (const std::scoped_lock lock(mutex_); kernels.result != CUDA_ERROR_OUT_OF_MEMORY) { // Which may pass.
            loaded_[&context] = kernels;
        }
        return kernels;
    }

    bool fallsIdle(const Context& context, CUstream stream) {
        const auto own = processWide<KnownStreams>().find(stream);
        const StreamTimeline::Visit visit(own.get());
        return patience_.await(processWide<KnownStreams>().fences(context), 200us);
    }

    std::mutex loading_; ///< Guards the next two.
    Patience patience_;
    std::size_t callsWithout_ = 0;
    std::mutex mutex_;
    std::map<const Context*, Loaded> loaded_;
};

MILA_COMPUTE_AT_LOAD(loadWithEachContext) { Context::onCreation(CopyKernels::onCreation); }

bool inReach(const Context& context, Bytes memory) {
    if (memory.kind == MemoryKind::device) {
        return deviceOf(memory.start) == context.device;
    }
    CUdeviceptr seen = 0;
    driver().PointerGetAttribute(&seen, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, toAddress(memory.start));
    return seen == toAddress(memory.start);
}

constexpr std::uint32_t blockBits = 8;
constexpr std::uint64_t mostBlocks = std::numeric_limits<int>::max();

using Side = std::uint64_t Work::Axis::*;

struct Grid {
    std::uint64_t blocks = 1;
    unsigned threads = 1U << blockBits;
};

void setTiles(Work::Axis& axis, std::uint64_t tiles) {
    axis.tiles = static_cast<std::uint32_t>(tiles);
    axis.shift = static_cast<std::uint32_t>(std::bit_width(axis.tiles - 1));
    axis.factor = static_cast<std::uint32_t>((((std::uint64_t{1} << axis.shift) - tiles) << 32) / tiles + 1);
}

/// Spreads a block's threads over the axes: a warp along the side that is `near`, and the rest along the other, so
/// that both sides use whole sectors.
Grid inTiles(std::span<Work::Axis> axes, Side near, Side other) {
    constexpr std::uint32_t warpBits = 5;
    std::uint32_t bits = 0;
    for (const auto& [side, most] : {std::pair{near, warpBits}, {other, blockBits}}) {
        std::ranges::sort(axes, {}, side);
        for (Work::Axis& axis : axes) {
            const auto useful = static_cast<std::uint32_t>(std::bit_width(axis.count - 1));
            const std::uint32_t more = std::min(most - bits, useful - axis.tileBits);
            axis.tileBits += more;
            bits += more;
        }
    }
    std::ranges::sort(axes, {}, near);
    Grid grid{.threads = 1U << bits};
    for (Work::Axis& axis : axes) {
        const std::uint64_t tiles = ((axis.count - 1) >> axis.tileBits) + 1;
        setTiles(axis, tiles);
        grid.blocks *= tiles;
    }
    return grid;
}

/// Numbers the words in the order of the side that is `near`. Where that is dense, each warp has whole, aligned
/// lines of it, whatever the length of a row.
Grid inOneLine(std::span<Work::Axis> axes, Side near, std::uint64_t words) {
    Grid grid;
    grid.blocks = (words + grid.threads - 1) / grid.threads;
    std::ranges::sort(axes, {}, near);
    for (Work::Axis& axis : axes) { // The threads to spare fall past the last axis's end.
        setTiles(axis, axis.count + (&axis == &axes.back() ? grid.threads : 0));
    }
    return grid;
}

bool launchCopyKernel(const CudaQueue& queue, Work work, Bytes from, Bytes to, const CopyPlan& plan,
                      std::size_t leastWordBytes) {
    const bool copies = from.start != nullptr;
    work.from = toAddress(from.start);
    work.to = toAddress(to.start);
    std::size_t offsets = work.from | work.to | plan.runBytes | work.value.size();
    for (const CopyPlan::Axis& axis : plan.axes) {
        offsets |= axis.fromStep | axis.toStep;
    }
    work.wordBytes = 1U << std::countr_zero(offsets);
    if (work.wordBytes < leastWordBytes || plan.axes.size() >= work.axes.size()) {
        return false;
    }
    if (plan.runBytes > work.wordBytes || plan.axes.empty()) {
        work.axes[work.axisCount++] = {plan.runBytes / work.wordBytes, work.wordBytes, work.wordBytes};
    }
    for (const CopyPlan::Axis& axis : plan.axes) {
        work.axes[work.axisCount++] = {axis.count, axis.fromStep, axis.toStep};
    }
    const std::span axes(work.axes.data(), work.axisCount);
    const auto [near, other] = from.kind == MemoryKind::pinned ? std::pair(&Work::Axis::fromStep, &Work::Axis::toStep)
                                                               : std::pair(&Work::Axis::toStep, &Work::Axis::fromStep);
    // Tiles pay only for short runs within the device. The link is so much slower that only its side matters.
    constexpr std::size_t sectorBytes = 32;
    const bool overLink = from.kind == MemoryKind::pinned || to.kind == MemoryKind::pinned;
    const std::size_t words = plan.bytes() / work.wordBytes;
    work.inLine = (overLink || plan.runBytes >= sectorBytes) && words < mostBlocks / 2 ? 1 : 0;
    const auto [blocks, threads] = work.inLine != 0 ? inOneLine(axes, near, words) : inTiles(axes, near, other);
    for (Work::Axis& axis : axes) {
        axis.fromStep = copies ? axis.fromStep : 0;
    }
    const Context* context = queue.context();
    if (blocks > mostBlocks || context == nullptr || !inReach(*context, to) || (copies && !inReach(*context, from))) {
        return false;
    }
    const std::size_t rows = plan.axes.empty() ? 1 : std::ranges::max(plan.axes, {}, &CopyPlan::Axis::count).count;
    CUfunction kernel = processWide<CopyKernels>().in(*context, queue, plan.bytes() / plan.runBytes / rows);
    if (void* argument = &work; kernel != nullptr) {
        check(queue->LaunchKernel(kernel, static_cast<unsigned>(blocks), 1, 1, threads, 1, 1, 0, queue.get(), &argument,
                                  nullptr),
              "cuLaunchKernel");
    }
    return kernel != nullptr;
}

} // namespace

CUfunction convertKernelIn(const Context& context) { return processWide<CopyKernels>().toConvertIn(context); }

bool copyByKernel(const CudaQueue& queue, Bytes from, Bytes to, const CopyPlan& plan) {
    return launchCopyKernel(queue, {}, from, to, plan, 1);
}

bool fillByKernel(const CudaQueue& queue, Bytes to, std::span<const std::byte> element, const CopyPlan& plan) {
    Work work;
    for (std::size_t at = 0; at < work.value.size(); ++at) {
        work.value[at] = element[at % element.size()];
    }
    return std::has_single_bit(element.size()) &&
           launchCopyKernel(queue, work, {nullptr, MemoryKind::device}, to, plan, element.size());
}

} // namespace Mila::Dnn::Compute::Detail
