#include <Support/Basics.hpp>
#include <Tool/Report.hpp>

#include <fmt/format.h>

#include <regex>

namespace InTraceTest {

using namespace Mila::Tool;

std::string describe(const Trace& trace) {
    std::string text;
    for (const auto& event : trace.events) {
        text += fmt::format("{}{}:{}@{} ", event.frees ? '-' : '+', event.block, event.bytes, event.stream);
    }
    return text;
}

std::string replaced(const std::string& text, const char* pattern, const char* by) {
    return std::regex_replace(text, std::regex(pattern), by);
}

const std::string plain = "a 100\na 0\nf 0\ns\na 300\nf 2\n";
const std::string recorded =
    "mila-trace 1\nm 1 \"device memory on device 0\"\nb 1 \"<script>&\\\"\"\na 100 0 1 1\nm 2 \"device memory on device 1\"\n"
    "a 50 7 2 0\na 200 12 1 0\nf 0 12\ns\nf 1 7\n";
const std::string rmmLog =
    "Thread,Time,Action,Pointer,Size,Stream\n1,10:00:00.1,free,0x7f00,64,0\n1,10:00:00.2,allocate,0x7fa0,100,0\n"
    "2,10:00:00.3,allocate,0x7fb0,200,0x55aa\n1,10:00:00.4,allocate failure,(nil),999,0\n"
    "1,10:00:00.5,allocate,(nil),0,0\n1,10:00:00.6,free,0x7fa0,100,0x55aa\n1,10:00:00.7,allocate,0x7fa0,300,0\n";

TEST(Trace, ThePlainFormatIsRead) {
    EXPECT_EQ(describe(parseTrace(plain)), "+0:100@0 +1:0@0 -0:100@0 +2:300@0 -2:300@0 -1:0@0 ");
}

TEST(Trace, VersionOneIsReadForEachMemory) {
    EXPECT_EQ(describe(parseTrace(recorded)), "+0:100@0 +1:200@1 -0:100@1 -1:200@1 ");
    EXPECT_EQ(describe(parseTrace(recorded, "device 1")), "+0:50@0 -0:50@0 ");
    EXPECT_THAT([] { parseTrace(recorded, "pinned"); }, ThrowsMessage<std::invalid_argument>(HasSubstr("on device 1")));
}

TEST(Trace, AnRmmLogIsReadWithAllThatRealOnesHold) {
    const Trace trace = parseTrace(rmmLog);
    EXPECT_EQ(describe(trace), "+0:64@0 -0:64@0 +1:100@0 +2:200@1 -1:100@1 +3:300@0 -2:200@1 -3:300@0 ");
    EXPECT_EQ(std::tuple(trace.unmatchedFrees, trace.failedAllocations, trace.liveAtEnd), std::tuple(1, 1, 2));
}

TEST(Trace, ABlockFromBeforeAnRmmLogIsLiveFromItsStart) {
    const Trace trace = parseTrace(rmmLog + "1,10:00:01,free,0x9000,5000,0\n");
    EXPECT_EQ(trace.allocations(), 3U);
    EXPECT_EQ(replay(trace, {}).statistics.peakLiveBytes, 5500U);
}

TEST(Trace, StreamsAreToldApartAsTheProgramHadThem) {
    EXPECT_THAT(
        parseTrace(rmmLog +
                   "1,t,allocate,0xa,1,0x1\n1,t,allocate,0xb,1,0x2\n2,t,allocate,0xc,1,0x2\n2,t,free,0xc,1,0x0055AA\n")
            .streams,
        testing::ElementsAre("0", "0x55aa", "default of thread 1", "default of thread 2"));
    EXPECT_EQ(parseTrace("mila-trace 1\na 1 7 0 0\na 1 07 0 0\n").streams.size(), 1U);
}

TEST(Trace, AnRmmLogThatEndsWithinARowIsCutShort) {
    for (const std::string row :
         {"2,10:00:01,allocate,0x7fc0,400,0x55aa", "2,10:00:01,allocate,0x7fc0,400,0x7f3a5c0012f0"}) {
        for (std::size_t size = 1; size <= row.size(); ++size) {
            const Trace trace = parseTrace(rmmLog + row.substr(0, size));
            const bool whole = size == row.size() || row.substr(0, size).ends_with("400,0"); // The default stream.
            EXPECT_EQ(std::pair(trace.cutShort, trace.allocations()), std::pair(!whole, std::size_t{whole ? 4U : 3U}))
                << size;
        }
    }
}

TEST(Trace, FilesAsUsersSaveThemReadAsCleanOnes) {
    for (const std::string& clean : {plain, recorded, rmmLog}) {
        for (const std::string& saved :
             {replaced(clean, "\n", "\r\n"), replaced(clean, "\n", "\r"), "\xEF\xBB\xBF" + clean,
              "\n" + replaced(clean, "\n", "\n \n,,,\n"), clean.substr(0, clean.size() - 1),
              clean + std::string(9, '\0'), "# a note\n" + clean}) {
            EXPECT_EQ(describe(parseTrace(saved)), describe(parseTrace(clean))) << saved;
        }
    }
    for (const std::string& saved : {replaced(plain, " ", "\t"), replaced(plain, " ", ";"), replaced(plain, "a", "A"),
                                     replaced(plain, "(.+)", "\"$1\",")}) {
        EXPECT_EQ(describe(parseTrace(saved)), describe(parseTrace(plain))) << saved;
    }
    for (const std::string& saved :
         {replaced(rmmLog, ",", ";"), replaced(rmmLog, ",", "\t"), "My run, Monday\n" + rmmLog,
          replaced(rmmLog, "([^,\n]+)", "\"$1\""), replaced(rmmLog, "10:00:00\\.(.)", "\"00:00,$1\""),
          replaced(replaced(rmmLog, "free,0x7fa0", "FREE,0X7FA0"), "Size", "SIZE")}) {
        EXPECT_EQ(describe(parseTrace(saved)), describe(parseTrace(rmmLog))) << saved;
    }
}

TEST(Trace, AMalformedOneIsReportedWithItsLine) {
    const std::vector<std::pair<std::string, const char*>> cases{
        {"a 1\r\n\r\nx 2\r\n", "line 3: expected"},
        {"a -1\n", "line 1: a size"},
        {"a 1,024\n", "line 1: expected"},
        {"a 99999999999999999999\n", "line 1: a size"},
        {"a 1\nf 1\n", "line 2: block 1 has not"},
        {"a 1\nf 0\nf 0\n", "line 3: block 0 was freed"},
        {"", "no allocation"},
        {"mila-trace 4\n", "newer release"},
        {"mila-trace 2\nz 0\n", "line 2: expected"},
        {"mila-trace 3\na 1 0 0 0 1\n", "line 2: memory 0 has no open region 1"},
        {"mila-trace 3\nr 1 0 stone \"a\"\n", "line 2: a region's kind"},
        {"mila-trace 3\nr 1 0 segments \"a\"\nz 0 1\n", "line 3: a region of segments cannot"},
        {"mila-trace 3\nr 1 0 pages \"a\"\nd 0 1\nk 0 1\n", "line 4: memory 0 has no open region 1"},
        {"mila-trace 1\na 1 0 0 5\n", "line 2: a budget"},
        {"mila-trace 1\nc 0 1\n", "line 2: expected"},
        {"mila-trace 2\nn 0 river 1 0\n", "line 2: a stream's kind"},
        {"mila-trace 2\nu 0 0\n", "line 2: block 0 has not"},
        {"mila-trace 2\nw 0 1 -1\n", "line 2: a ticket"},
        {std::string(70'000, 'a'), "line 1: a line may"},
        {"\x80\x04", "PyTorch snapshot"},
        {replaced(rmmLog, ",200,", ",2.1E+09,"),
         "line 4: a size must be a whole number from 0 to 140737488355328, in plain digits (a spreadsheet"},
        {rmmLog + "####,t,allocate,0xa,1,0\n", "line 9: this is a row"},
        {"#,t,allocate,0xa,1,0\n" + rmmLog, "line 1: this is a row"},
        {"1,t,allocate,0xa,1,0\n" + rmmLog, "line 1: an RMM log's header must come before"},
        {rmmLog + "1,t,allocate,0xa,1,0,t,allocate,0xb,1,0\n", "line 9: a row needs 6 columns"},
        {rmmLog + "1,t,allocate,0,1,0\n", "line 9: an allocation that has a size"},
        {rmmLog + "1,t,free,0x7f00,64,0\n", "line 9: this pointer was freed before"},
        {replaced(rmmLog, "Size", "Bytes"), "column named \"size\""},
        {replaced(rmmLog, "0x7fb0", "0x7fa0"), "line 4: this pointer is still live"}};
    for (const auto& [text, message] : cases) {
        EXPECT_THAT([&] { parseTrace(text); }, ThrowsMessage<std::invalid_argument>(HasSubstr(message)));
    }
}

TEST(Trace, ItsNotesDecideWhetherASecondStreamGetsTheFirstOnesMemory) {
    const auto heldWith = [](const std::string& between) {
        const Trace trace = parseTrace("mila-trace 2\nn 0 queue 5 0\nn 1 queue 1 0\na 67108864 0 0 0\nf 0 0\n" +
                                       between + "a 67108864 1 0 0\n");
        return replay(trace, {.passes = 2, .limit = {}}).statistics.peakHeldBytes / (64 * mebi);
    };
    EXPECT_EQ(heldWith(""), 2U);
    EXPECT_EQ(heldWith("c 0 5\nw 1 0 4\ne 0 4\n"), 2U);
    EXPECT_EQ(heldWith("c 0 5\nw 1 0 5\n"), 1U);
    EXPECT_EQ(heldWith("c 0 5\ne 0 5\n"), 1U);
    EXPECT_EQ(heldWith("c 0 5\ny 0 5\n"), 1U);
    EXPECT_EQ(heldWith("n 2 queue 1 0\nc 0 5\nw 2 0 5\nc 2 1\nw 1 2 1\n"), 1U);
    EXPECT_EQ(heldWith("t 0\n"), 1U);
}

TEST(Trace, AFilePastTheLimitIsRefusedUnread) {
    const TemporaryFile file;
    std::filesystem::resize_file(file.path, Trace::mostFileBytes + 1);
    EXPECT_THAT([&] { readTrace(file.path); }, ThrowsMessage<std::invalid_argument>(HasSubstr("limit of 2048 MiB")));
}

TEST(Trace, ARecordingOpensUpToItsLastWholeEvent) {
    const std::size_t whole = recorded.find("a 200");
    for (std::size_t size = whole + 1; size < whole + std::string_view("a 200 12 1 0").size(); ++size) {
        const Trace trace = parseTrace(recorded.substr(0, size));
        EXPECT_TRUE(trace.cutShort && trace.allocations() == 1) << size;
    }
    EXPECT_TRUE(parseTrace("mila-trace 1\na 5 17 0 0\nf 0 1").cutShort);
}

TEST(Trace, RandomDamageIsReadOrReported) {
    std::mt19937_64 random(5);
    int read = 0;
    for (int round = 0; round < 6000; ++round) {
        std::string text = std::array{plain, recorded, rmmLog}[round % 3];
        for (auto edits = random() % 3 + 1; edits > 0; --edits) {
            text.replace(random() % text.size(), random() % 4,
                         random() % 2 == 0 ? text.substr(random() % text.size(), random() % 12)
                                           : std::string(1, static_cast<char>(random())));
        }
        try {
            const Trace trace = parseTrace(text);
            EXPECT_EQ(replay(trace, {.passes = 1, .limit = {}}).statistics.invalidFrees, 0U) << text;
            ++read;
        } catch (const std::invalid_argument& error) {
            EXPECT_THAT(error.what(),
                        testing::AnyOf(testing::StartsWith("line "), HasSubstr("no allocation"), HasSubstr("pickle")));
        }
    }
    EXPECT_GT(read, 100);
}

TEST(Replay, TheShippedTracesHaveTheirKnownPeaksAndSettle) {
    const std::vector<std::tuple<const char*, std::size_t, std::size_t>> traces{
        {"gpt2_train", 9046, 25'379'906'248},
        {"llama_finetune_varlen", 37224, 20'437'586'840},
        {"llama_generate", 89650, 8'663'634'328},
        {"resnet50_multiscale", 11945, 9'900'587'184},
        {"moe_train", 27554, 25'183'252'840}};
    for (const auto& [name, allocations, peak] : traces) {
        const Trace trace = readTrace(besideTests("Data/Traces") / (std::string(name) + ".trace"));
        const ReplayResult result = replay(trace, {});
        EXPECT_EQ(trace.allocations(), allocations);
        EXPECT_EQ(result.statistics.peakLiveBytes, peak);
        EXPECT_EQ(result.passes.at(2).driverCalls, 0U) << name;
        EXPECT_TRUE(replay(trace, {.passes = 1, .limit = peak - 1}).refusal) << name;
    }
}

TEST(Report, ShowsSharesAndKeepsNamesAsText) {
    const Trace trace = parseTrace(recorded);
    const std::string page = reportPage("<img src=x>", trace, {}, replay(trace, {}));
    EXPECT_THAT(page, AllOf(HasSubstr("<td>&#60;script&#62;&#38;&#34;<td>100 bytes"), HasSubstr("33.3%"),
                            Not(HasSubstr("<script")), Not(HasSubstr("<img"))));
}

} // namespace InTraceTest
