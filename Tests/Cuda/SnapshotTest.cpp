#include <Support/Basics.hpp>
#include <Tool/Input.hpp>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace InSnapshotTest {

using Json = nlohmann::json;

std::string recorded() { return Mila::Tool::readFile(besideTests("Data/Devices/h100.v1.json"), mebi); }

TEST(Snapshot, OneFromARealGpuOpensWhole) {
    const CudaDeviceProps props = devicesFromJson(recorded()).at(0);
    EXPECT_THAT(props.getName(), HasSubstr("H100"));
    EXPECT_EQ(props.getComputeCapability(), std::pair(9, 0));
    EXPECT_EQ(props.getComputeCapabilityLabel(), "sm_90");
    EXPECT_EQ(props.attribute(CudaDeviceAttribute::MultiProcessorCount), 132);
    EXPECT_EQ(props.attribute(CudaDeviceAttribute::CooperativeMultiDeviceUnmatchedFunc), std::nullopt);
    EXPECT_EQ(props.peakMemoryBandwidth(), 3'352'320'000'000U);
    EXPECT_EQ(props.largestSharedMemoryPerBlock(), 227 * kibi);
    EXPECT_TRUE(props.supportsClusters());
    EXPECT_THAT(props.summary(), HasSubstr("3352 GB/s"));
#if FMT_VERSION >= 100000
    EXPECT_EQ(fmt::format("{}", props), props.summary());
#endif
    for (const Json& change : Json::diff(Json::parse(recorded()), Json::parse(toJson({&props, 1})))) {
        EXPECT_EQ(change["op"], "add") << change;
    }
}

TEST(Snapshot, SurvivesJsonWithAnyValues) {
    std::mt19937_64 random(1);
    for (int round = 0; round < 20; ++round) {
        CudaDeviceProps props;
        CudaDeviceProps::forEachField(props, [&]<class T>(const char* /*name*/, T& field) {
            if constexpr (std::same_as<T, std::string>) {
                field = "a \"name\"\n<\\>";
            } else if constexpr (std::ranges::range<T>) {
                std::ranges::generate(field, std::ref(random));
            } else if (random() % 4 != 0) {
                field = static_cast<int>(random() % 1'000'000);
            }
        });
        props.setAttribute(CudaDeviceAttribute::ComputeMode, round % 2 == 0 ? std::optional(0) : std::nullopt);
        EXPECT_EQ(devicesFromJson(toJson({&props, 1})).at(0), props);
        EXPECT_NE(props, CudaDeviceProps());
    }
}

TEST(Snapshot, DamageIsReportedByItsKey) {
    const std::vector<std::tuple<const char*, Json, const char*>> cases{
        {"/devices/0/major", "nine", "devices[0].major"},
        {"/devices/0/totalGlobalMem", -1, "totalGlobalMem"},
        {"/devices/0/warpSize", 1.5, "warpSize"},
        {"/devices/0/warpSize", 1LL << 40, "warpSize"},
        {"/devices/0/maxGridSize", {1, 2}, "maxGridSize"},
        {"/devices/0/uuid", "GPU-12", "uuid"},
        {"/devices/0/attributes/WarpSize", true, "attributes.WarpSize"},
        {"/devices/0/name", nullptr, "name"},
        {"/devices", 3, "devices"},
        {"/format_version", 2, "needs a newer release"}};
    for (const auto& [key, value, message] : cases) {
        Json damaged = Json::parse(recorded());
        damaged[Json::json_pointer(key)] = value;
        EXPECT_THAT([&] { devicesFromJson(damaged.dump()); }, ThrowsMessage<std::invalid_argument>(HasSubstr(message)));
    }
    for (const std::string& text : {recorded().substr(0, 500), std::string(100'000, '['), std::string()}) {
        EXPECT_THAT([&] { devicesFromJson(text); },
                    ThrowsMessage<std::invalid_argument>(HasSubstr("not a device snapshot")));
    }
    EXPECT_EQ(devicesFromJson("\xEF\xBB\xBF" + recorded()), devicesFromJson(recorded()));
}

TEST(Snapshot, KnowsEachGenerationsNumberFormats) {
    const auto formats = [](int major, int minor) {
        CudaDeviceProps props;
        props.major = major;
        props.minor = minor;
        return fmt::format("{:d}{:d}{:d}{:d}{:d}", props.supportsFp16(), props.supportsBf16(), props.supportsTf32(),
                           props.supportsFp8(), props.supportsFp4());
    };
    EXPECT_EQ(formats(5, 2), "00000");
    EXPECT_EQ(formats(7, 5), "10000");
    EXPECT_EQ(formats(8, 6), "11100");
    EXPECT_EQ(formats(8, 9), "11110");
    EXPECT_EQ(formats(9, 0), "11110");
    EXPECT_EQ(formats(12, 0), "11111");
    EXPECT_EQ(CudaDeviceProps().peakMemoryBandwidth(), std::nullopt);
}

TEST(Snapshot, ADeviceIsChosenByAPredicate) {
    std::vector<CudaDeviceProps> devices(2);
    devices[1].ordinal = 1;
    devices[1].major = 9;
    EXPECT_EQ(findDevice(std::mem_fn(&CudaDeviceProps::supportsFp8), devices), 1);
    EXPECT_EQ(findDevice(std::mem_fn(&CudaDeviceProps::supportsFp4), devices), std::nullopt);
}

} // namespace InSnapshotTest
