#include <Checkpoint/CheckpointSuite.hpp>
#include <Mila/Compute/Platform/File.hpp>
#include <Support/UserResources.hpp>

#ifdef __linux__
#include <sys/resource.h>
#endif

#include <csignal>

namespace InCheckpointTest {

using testing::ElementsAre;
namespace fs = std::filesystem;

TEST(Checkpoint, GoesThroughCpuMemory) { expectCheckpointsIn(MemoryKind::cpu, {}); }

TEST(Checkpoint, FillsTensorsWhileLaterOnesAreMade) {
    expectLoadingInBatches(MemoryKind::cpu, {}, [] {});
}

TEST(Checkpoint, RefusesATargetThatWasMadeWrongly) {
    const TemporaryFolder folder;
    saveCheckpoint(folder.path, randomModel(2));
    AnyTensor made;
    const auto asHalf = [&made](const StoredTensor& /*stored*/, ElementType /*type*/, const AnyShape& shape) {
        return (made = AnyTensor(ElementType::float16, shape, MemoryKind::cpu)).view();
    };
    const auto weight = [](const StoredTensor& tensor) { return tensor.name == "b.weight"; };
    EXPECT_THAT([&] { Checkpoint(folder.path).loadWith(asHalf, {.select = weight}); },
                ThrowsMessage<std::invalid_argument>(AllOf(HasSubstr("b.weight"), HasSubstr("not of the type"))));
}

TEST(Checkpoint, GoesThroughAUsersDevice) {
    ForeignResource foreign;
    expectCheckpointsIn(&foreign, {});
}

TEST(Checkpoint, LoadsSomeTensorsOrOneOrIntoViews) {
    const TemporaryFolder folder;
    const TensorMap model = randomModel(2);
    saveCheckpoint(folder.path / "own.safetensors", model, {.metadata = {{"step", "7"}}});
    const Checkpoint checkpoint(folder.path);
    EXPECT_EQ(checkpoint.metadata(), (Metadata{{"step", "7"}}));
    const auto matrices = [](const StoredTensor& tensor) { return tensor.shape.size() == 2; };
    EXPECT_EQ(checkpoint.load(MemoryKind::cpu, {.select = matrices}).size(), 4U);
    EXPECT_EQ(bytesOf(checkpoint.load("e.step", MemoryKind::cpu).view()), bytesOf(model.at("e.step")));
    const auto columns = [](const StoredTensor& /*tensor*/) { return Slice{1, 2, 6}; };
    EXPECT_EQ(bytesOf(checkpoint.load("f.packed", MemoryKind::cpu, {.slice = columns}).view()),
              bytesOf(model.at("f.packed").slice(1, 2, 6)));
    TensorMap other = randomModel(3);
    checkpoint.loadInto(other);
    expectSame(other, model);
}

TEST(Checkpoint, ChecksEveryRequestBeforeItWritesAnything) {
    const TemporaryFolder folder;
    saveCheckpoint(folder.path, randomModel(2));
    const Checkpoint checkpoint(folder.path);
    TensorBuffer<std::uint8_t, CpuMemoryResource> good(7);
    TensorBuffer<int, CpuMemoryResource, 2> wrong({1001, 333});
    fill(good, 200);
    EXPECT_THAT(([&] { checkpoint.loadInto({{"a.bytes", good}, {"b.weight", wrong}}); }),
                ThrowsMessage<std::invalid_argument>(AllOf(HasSubstr("b.weight"), HasSubstr("types differ"))));
    EXPECT_THAT(([&] { checkpoint.loadInto({{"a.bytes", good}, {"z", wrong}}); }),
                ThrowsMessage<std::out_of_range>(HasSubstr("has no tensor \"z\"")));
    EXPECT_THAT(good, testing::Each(200));
    for (const Slice slice : {Slice{1, 1, 2}, Slice{1, 0, 3}, Slice{2, 0, 1}, Slice{0, 4, 3}}) {
        const auto part = [slice](const StoredTensor& /*tensor*/) { return slice; };
        EXPECT_THAT(([&] { return checkpoint.load("f.packed", MemoryKind::cpu, {.slice = part}); }),
                    ThrowsMessage<std::out_of_range>(HasSubstr("f.packed")));
    }
}

TEST(Saving, TakesStridedAndTiedTensorsAndRefusesWhatTheFormatLacks) {
    const TemporaryFolder folder;
    const TensorMap model = randomModel(5);
    const AnyView weight = model.at("b.weight");
    saveCheckpoint(folder.path, {{"tied", weight}, {"turned", weight.transposed()}, {"weight", weight}});
    const TensorMap loaded = Checkpoint(folder.path).load(MemoryKind::cpu);
    EXPECT_TRUE(bytesOf(loaded.at("tied")) == bytesOf(weight) && bytesOf(loaded.at("weight")) == bytesOf(weight));
    EXPECT_TRUE(bytesOf(loaded.at("turned")) == bytesOf(weight.transposed()));
    const AnyTensor nibbles(ElementType::int4, 2, MemoryKind::cpu);
    for (const ViewMap& bad : {ViewMap{{"x", nibbles}}, ViewMap{{"__metadata__", weight}}, ViewMap{{"\xFF", weight}}}) {
        EXPECT_THROW(saveCheckpoint(folder.path, bad), std::invalid_argument);
    }
    EXPECT_THAT(folder.names(), ElementsAre("model.safetensors"));
}

TEST(Saving, ReplacesOneFormWithAnotherAndLeavesOtherFiles) {
    const TemporaryFolder folder;
    std::ofstream(folder.path / "config.json") << "{}";
    saveCheckpoint(folder.path, randomModel(0), {.shardBytes = mebi});
    for (unsigned seed = 1; const std::size_t shardBytes : {mebi, unknownSize, 2 * mebi}) {
        const TensorMap model = randomModel(++seed);
        saveCheckpoint(folder.path, model, {.shardBytes = shardBytes});
        const Checkpoint saved(folder.path / "model.safetensors");
        expectSame(saved.load(MemoryKind::cpu), model);
        EXPECT_EQ(folder.names().size(), shardBytes == unknownSize ? 2 : saved.files().size() + 2);
    }
    EXPECT_THAT(folder.names(), ElementsAre("config.json", "model-00001-of-00002.safetensors",
                                            "model-00002-of-00002.safetensors", "model.safetensors.index.json"));
}

TEST(Saving, LeavesACheckpointThatIsOpenReadable) {
    for (const std::size_t before : {mebi, unknownSize}) {
        for (const std::size_t after : {mebi, unknownSize}) {
            if (Detail::System::isWindows && before == unknownSize && after == unknownSize) {
                continue; // Wine cannot replace an open file.
            }
            const TemporaryFolder folder;
            saveCheckpoint(folder.path, randomModel(0), {.shardBytes = before});
            const Checkpoint first(folder.path);
            saveCheckpoint(folder.path, randomModel(1), {.shardBytes = after});
            expectSame(Checkpoint(folder.path).load(MemoryKind::cpu), randomModel(1));
            expectSame(first.load(MemoryKind::cpu), randomModel(0));
        }
    }
}

TEST(SavingFaults, OneThatFailsOrIsKilledLeavesTheOldFilesWhole) {
    GTEST_FLAG_SET(death_test_style, "fast"); // The child must have this folder.
    const std::string parents = Detail::System::environment("MILA_TEST_FOLDER"); // On Windows it starts anew.
    for (const std::size_t shardBytes : {mebi, unknownSize}) {
        const TemporaryFolder folder;
        const TensorMap old = randomModel(6);
        saveCheckpoint(folder.path, old, {.shardBytes = shardBytes});
        const auto names = folder.names();
        const auto saveNew = [&](const Progress& progress) {
            saveCheckpoint(folder.path, randomModel(7), {.shardBytes = shardBytes, .progress = progress});
        };
        EXPECT_THROW(saveNew([](std::size_t, std::size_t) { throw std::range_error("called off"); }), std::range_error);
#ifdef __linux__
        const auto onFullDisk = [&](bool midway) {
            const auto fillDisk = [](auto...) {
                const rlimit little{mebi / 2, mebi / 2};
                setrlimit(RLIMIT_FSIZE, &little);
            };
            std::signal(SIGXFSZ, SIG_IGN);
            midway ? void() : fillDisk();
            const AnyView weight = old.at("b.weight"); // A strided tensor is written by itself, with a report after it.
            try {
                saveCheckpoint(folder.path, {{"a", weight.slice(0, 0, 8).transposed()}, {"b", weight}},
                               {.shardBytes = shardBytes, .progress = fillDisk});
            } catch (const std::system_error& error) {
                std::_Exit(error.code() == std::errc::file_too_large ? 0 : 1);
            }
        };
        EXPECT_EXIT(onFullDisk(false), testing::ExitedWithCode(0), "");
        EXPECT_EXIT(onFullDisk(true), testing::ExitedWithCode(0), "");
#endif
        EXPECT_EQ(folder.names(), names);
        const ScopedVariable variable("MILA_TEST_FOLDER", Detail::System::textOf(folder.path).c_str());
        const auto getKilled = [&] {
            if (!parents.empty()) {
                fs::remove_all(folder.path);
            }
            saveCheckpoint(parents.empty() ? folder.path : Detail::System::pathOf(parents), randomModel(7),
                           {.shardBytes = shardBytes, .progress = [](auto...) { TestSystem::dieAbruptly(); }});
        };
        EXPECT_EXIT(getKilled(), TestSystem::diedAbruptly, "");
        expectSame(Checkpoint(folder.path).load(MemoryKind::cpu), old);
        EXPECT_GT(folder.names().size(), names.size());
        saveNew({});
        EXPECT_EQ(folder.names().size(), names.size());
    }
}

TEST(SavingFaults, ShardsThatAKilledOneLeftInNoIndexAreRemovedAndNoOthers) {
    const TemporaryFolder folder;
    saveCheckpoint(folder.path, randomModel(1), {.shardBytes = 2 * mebi});
    const auto names = folder.names();
    for (const char* file : {"model-left.safetensors", "model-mine.safetensors"}) {
        std::ofstream(folder.path / file) << "bytes";
    }
    std::ofstream(folder.path / ".mila-0.partial")
        << R"({"weight_map": {"model.safetensors/model-left.safetensors": "model-left.safetensors",
               "model-mine.safetensors/model-mine.safetensors": "model-mine.safetensors",
               "model.safetensors/model-00001-of-00002.safetensors": "model-00001-of-00002.safetensors"}})";
    const auto callOff = [](std::size_t, std::size_t) { throw std::range_error("called off"); };
    EXPECT_THROW(saveCheckpoint(folder.path, randomModel(2), {.progress = callOff}), std::range_error);
    EXPECT_THAT(folder.names(), ElementsAre(names[0], names[1], "model-mine.safetensors", names[2]));
}

TEST(Saving, TakesPathsInAnyScript) {
    const TemporaryFolder folder;
    const fs::path file = folder.path / u8"\u6a21\u578b \U0001F642" / u8"\u00e9\u0436.safetensors";
    saveCheckpoint(file, randomModel(1), {.shardBytes = 2 * mebi});
    expectSame(Checkpoint(file.parent_path()).load(MemoryKind::cpu), randomModel(1));
    EXPECT_THAT([&] { return Checkpoint(file.parent_path() / "absent"); },
                ThrowsMessage<std::system_error>(HasSubstr("\xE6\xA8\xA1\xE5\x9E\x8B")));

    const fs::path trace = file.parent_path() / u8"\u0436";
    const ScopedVariable variable("MILA_TEST_PATH", Detail::System::textOf(trace).c_str());
    startRecording(Detail::System::environment("MILA_TEST_PATH"));
    stopRecording();
    EXPECT_GT(fs::file_size(trace), 0U);
}

TEST(Saving, RefusesTheTensorsOfADryRun) {
    const TemporaryFolder folder;
    saveCheckpoint(folder.path, randomModel(1));
    const TensorMap dry = Checkpoint(folder.path).load(DryRunMemoryResource());
    EXPECT_THAT([&] { saveCheckpoint(folder.path, dry); }, ThrowsMessage<std::invalid_argument>(HasSubstr("dry run")));
    expectSame(Checkpoint(folder.path).load(MemoryKind::cpu), randomModel(1));
}

#ifdef __linux__
TEST(Saving, KeepsAPrivateCheckpointPrivate) {
    const TemporaryFolder folder;
    const fs::path file = folder.path / "model.safetensors";
    saveCheckpoint(file, randomModel(8));
    fs::permissions(file, fs::perms::owner_read | fs::perms::owner_write);
    saveCheckpoint(file, randomModel(9));
    EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}
#endif

} // namespace InCheckpointTest
