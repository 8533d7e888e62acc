// The bits are those that PyTorch gives on the device. They differ from the host's only in which NaN results.
#include <Mila/Compute/CudaTensor/CudaConvertKernel.hpp>
#include <Mila/Compute/CudaTensor/CudaCopyKernel.hpp>
#include <Mila/Compute/Tensor/SmallFloat.hpp>

#include <fmt/format.h>

namespace Mila::Dnn::Compute::Detail {
namespace {

static_assert(sizeof(ConvertKernelWork) == 48 && offsetof(ConvertKernelWork, count) == 16 &&
              offsetof(ConvertKernelWork, fromType) == 32);

constexpr std::array convertibleTypes{ElementType::float32, ElementType::float16, ElementType::bfloat16,
                                      ElementType::fp8E4M3, ElementType::fp8E5M2};

/// Turns the code in register `v` into a float's bits.
std::string wideningText(ElementType type, const std::string& v) {
    switch (type) {
    case ElementType::float16:
        return fmt::format("cvt.u16.u32 half, {0}; cvt.f32.f16 {0}, half;\n", v);
    case ElementType::bfloat16:
        return fmt::format("shl.b32 {0}, {0}, 16;\n", v);
    case ElementType::fp8E4M3: // With its bits in a half's places, it is 256 times too small.
        return fmt::format("and.b32 magnitude, {0}, 0x7F; shl.b32 sign, {0}, 24; and.b32 sign, sign, 0x80000000;\n"
                           "shl.b32 {0}, magnitude, 7; cvt.u16.u32 half, {0}; cvt.f32.f16 {0}, half;\n"
                           "mul.f32 {0}, {0}, 0f43800000; setp.eq.u32 p, magnitude, 0x7F;\n"
                           "selp.b32 {0}, 0x7FF00000, {0}, p; or.b32 {0}, {0}, sign;\n",
                           v);
    case ElementType::fp8E5M2: // It is the first byte of a half.
        return fmt::format("shl.b32 sign, {0}, 24; and.b32 sign, sign, 0x80000000; shl.b32 {0}, {0}, 8;\n"
                           "cvt.u16.u32 half, {0}; cvt.f32.f16 {0}, half; or.b32 {0}, {0}, sign;\n",
                           v);
    default:
        return {};
    }
}

/// The reverse.
std::string narrowingText(ElementType type, const std::string& v) {
    if (type == ElementType::float32) {
        return {};
    }
    if (type == ElementType::float16) {
        return fmt::format("cvt.rn.f16.f32 half, {0}; cvt.u32.u16 {0}, half;\n", v);
    }
    if (type == ElementType::bfloat16) {
        return fmt::format("setp.nan.f32 p, {0}, {0}; bfe.u32 odd, {0}, 16, 1; add.u32 {0}, {0}, odd;\n"
                           "add.u32 {0}, {0}, 0x7FFF; shr.u32 {0}, {0}, 16; selp.b32 {0}, 0x7FFF, {0}, p;\n",
                           v);
    }
    // Integer instructions would hold the kernel below the memory's speed, so a sum of floats does the rounding. The
    // value is added to a float whose last bit is worth its last kept one, and whose last byte undoes the bias.
    const SmallFloat format = type == ElementType::fp8E4M3 ? e4m3Format : e5m2Format;
    const int dropped = format.droppedBits();
    const std::uint32_t most = (format.overflow << dropped) + format.rebias();
    const std::uint32_t scale =
        (127U + static_cast<std::uint32_t>(dropped)) << 23 | (-(format.leastNormal() >> dropped) & 0xFF);
    return fmt::format("setp.nan.f32 p, {0}, {0}; shr.u32 sign, {0}, 24;\n"
                       "abs.f32 magnitude, {0}; min.f32 magnitude, magnitude, 0f{1:08X};\n"
                       "and.b32 power, magnitude, 0x7F800000; max.u32 power, power, {2:#x};\n"
                       "fma.rn.f32 {0}, power, 0f{3:08X}, magnitude; shr.u32 power, power, {4};\n"
                       "add.u32 {0}, {0}, power; selp.b32 {0}, 0x7F, {0}, p;\n"
                       "lop3.b32 {0}, {0}, sign, 0x7F, 0xE4;\n", // Seven bits of the first, and the rest of the second.
                       v, most, format.leastNormal(), scale, dropped);
}

/// Loads the elements from `index` on into the registers v0, v1 and so on, as floats.
std::string loadingText(ElementType type, std::size_t lanes) {
    const std::size_t bits = bitsOf(type);
    std::string text = fmt::format("mad.lo.u64 at, index, {}, from;\n", bits / CHAR_BIT);
    text += lanes == 1   ? fmt::format("ld.global.u{} v0, [at];\n", bits)
            : bits == 32 ? "ld.global.v4.b32 {v0, v1, v2, v3}, [at]; ld.global.v4.b32 {v4, v5, v6, v7}, [at + 16];\n"
            : bits == 16 ? "ld.global.v4.b32 {w0, w1, w2, w3}, [at];\n"
                         : "ld.global.v2.b32 {w0, w1}, [at];\n";
    for (std::size_t lane = 0; lane < lanes; ++lane) {
        if (lanes != 1 && bits != 32) {
            text += fmt::format("bfe.u32 v{}, w{}, {}, {};\n", lane, lane * bits / 32, lane * bits % 32, bits);
        }
        text += wideningText(type, fmt::format("v{}", lane));
    }
    return text;
}

std::string storingText(ElementType type, std::size_t lanes) {
    const std::size_t bits = bitsOf(type);
    std::string text = fmt::format("mad.lo.u64 at, index, {}, to;\n", bits / CHAR_BIT);
    for (std::size_t lane = 0; lane < lanes; ++lane) {
        text += narrowingText(type, fmt::format("v{}", lane));
        if (const std::size_t shift = lane * bits % 32; lanes != 1 && bits != 32) {
            text += shift == 0
                        ? fmt::format("mov.b32 w{}, v{};\n", lane * bits / 32, lane)
                        : fmt::format("mad.lo.u32 w{0}, v{1}, {2}, w{0};\n", lane * bits / 32, lane, 1U << shift);
        }
    }
    return text + (lanes == 1 ? fmt::format("st.global.u{} [at], v0;\n", bits)
                   : bits == 32
                       ? "st.global.v4.b32 [at], {v0, v1, v2, v3}; st.global.v4.b32 [at + 16], {v4, v5, v6, v7};\n"
                   : bits == 16 ? "st.global.v4.b32 [at], {w0, w1, w2, w3};\n"
                                : "st.global.v2.b32 [at], {w0, w1};\n");
}

/// Runs the text of whichever type the register names.
std::string switchText(const char* type, std::string (*textOf)(ElementType, std::size_t), std::size_t lanes) {
    std::string text;
    for (const ElementType each : convertibleTypes) {
        text +=
            fmt::format("setp.ne.u32 p, {0}, {1}; @p bra.uni {0}{2}Not{1};\n{3}bra.uni {0}{2}Done;\n{0}{2}Not{1}:\n",
                        type, static_cast<int>(each), lanes, textOf(each, lanes));
    }
    return text + fmt::format("ret;\n{}{}Done:\n", type, lanes);
}

} // namespace

std::string convertKernelText() {
    const auto convert = [](std::size_t lanes) {
        return switchText("fromType", loadingText, lanes) + switchText("toType", storingText, lanes);
    };
    return fmt::format(R"(
.visible .entry milaConvert(.param .align 16 .b8 work[48]) {{
    .reg .pred p;
    .reg .b16 half;
    .reg .b32 v<8>, w<4>, fromType, toType, block, threads, thread, sign, magnitude, power, odd;
    .reg .b64 from, to, count, inVectors, index, end, at;

    ld.param.v2.b64 {{from, to}}, [work];
    ld.param.v2.b64 {{count, inVectors}}, [work + 16];
    ld.param.v2.b32 {{fromType, toType}}, [work + 32];
    mov.u32 block, %ctaid.x;
    mov.u32 threads, %ntid.x;
    mov.u32 thread, %tid.x;
    cvt.u64.u32 index, thread;
    mad.wide.u32 index, block, threads, index;
    mul.lo.u64 index, index, {0};
    setp.ge.u64 p, index, inVectors;
    @p bra oneByOne;
{1}
    ret;
oneByOne:
    add.u64 end, index, {0};
    min.u64 end, end, count;
next:
    setp.ge.u64 p, index, end;
    @p ret;
{2}
    add.u64 index, index, 1;
    bra next;
}}
)",
                       ConvertKernelWork::lanes, convert(ConvertKernelWork::lanes), convert(1));
}

void convertByKernel(const CudaQueue& queue, const Conversion& conversion) {
    constexpr std::size_t lanes = ConvertKernelWork::lanes;
    constexpr unsigned threads = 256;
    const auto aligned = [](const std::byte* start, ElementType type) {
        return toAddress(start) % std::min<std::size_t>(bytesOfElements(type, lanes), 16) == 0;
    };
    const auto [from, fromType, to, toType, count] = conversion;
    ConvertKernelWork work{toAddress(from),
                           toAddress(to),
                           count,
                           aligned(from, fromType) && aligned(to, toType) ? count / lanes * lanes : 0,
                           static_cast<std::uint32_t>(fromType),
                           static_cast<std::uint32_t>(toType)};
    const Context& context = queue.ownContext();
    const ContextScope scope(context.forStream(queue.get()));
    void* argument = &work;
    check(scope->LaunchKernel(convertKernelIn(context), static_cast<unsigned>((count - 1) / (lanes * threads) + 1), 1,
                              1, threads, 1, 1, 0, queue.get(), &argument, nullptr),
          "cuLaunchKernel");
}

} // namespace Mila::Dnn::Compute::Detail
