// Device memory that two processes share.
#include <Mila/Compute/Sharing/Signals.hpp>
#include <Mila/Compute/Sharing/Token.hpp>
#include <Support/Cuda.hpp>
#include <Support/OtherProcess.hpp>
#include <Tool/Replay.hpp>

namespace InCudaSharingFaults {

using SharingFaults = GpuTest;
using FreshSharingFaults = NeedsGpu;
using Device = CudaDeviceMemoryResource;
using Part = Region<Device>;
using Bytes = TensorBuffer<std::byte, Part>;
using Cause = SharingError::Cause;

constexpr std::size_t bytes = BusyBlock::bytes;
const std::string partner = "SharingFaults.DISABLED_AnswersCommands";

/// What the other process does. It works on one block of its own, or on all that it has imported.
class Partner {
public:
    std::string operator()(const std::string& command) {
        std::string verb;
        std::string argument;
        std::istringstream(command) >> verb >> argument;
        if (verb == "export") {
            forEachBlock(Gpu::write, argument);
            return exported_.emplace(region_, Access::readWrite, stream_).token();
        }
        if (verb == "read" || verb == "open") {
            imported_.emplace(argument, verb == "open" ? Access::readWrite : Access::readOnly, stream_);
        } else if (verb == "write") {
            forEachBlock(Gpu::write, argument);
        } else if (verb == "check") {
            forEachBlock(Gpu::check, argument);
        } else if (verb == "wrong") {
            return std::to_string(Gpu::wrongWords());
        } else if (verb == "stall") {
            gate_.emplace(stream_.get());
        } else if (verb == "fault") {
            Gpu::fault(stream_.get());
        } else if (verb == "go") {
            gate_.reset();
            stream_.synchronize();
        } else if (verb == "signal") {
            imported_ ? imported_->signal(stream_) : exported_.value().signal(stream_);
        } else if (verb == "close") {
            imported_.reset();
        }
        return "";
    }

private:
    template <class Kernel> void forEachBlock(Kernel kernel, const std::string& seed) {
        const std::array own{Import::Block{own_.data(), bytes}};
        for (const auto& block : imported_ ? imported_->blocks() : own) {
            kernel(block.data, block.bytes, std::stoul(seed), stream_.get());
        }
    }

    Stream stream_;
    Part region_{"partner"};
    Bytes own_{bytes, region_, stream_};
    std::optional<Export> exported_;
    std::optional<Import> imported_;
    std::optional<Gpu::Gate> gate_;
};

TEST_F(SharingFaults, DISABLED_AnswersCommands) {
    Partner self;
    OtherProcess::serve(std::ref(self));
}

auto failsWith(Cause cause, const char* text) {
    return testing::Throws<SharingError>(
        AllOf(testing::Property(&SharingError::cause, cause), testing::Property(&SharingError::what, HasSubstr(text))));
}

template <class Condition> bool comesTrue(Condition condition) {
    for (int attempt = 0; attempt < 1000 && !condition(); ++attempt) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    return condition();
}

TEST_F(SharingFaults, ARegionIsReadAndWrittenInPlace) {
    const Stream stream;
    const Part region("shared");
    std::vector<Bytes> blocks;
    for (std::size_t index = 0; index < 200; ++index) {
        blocks.emplace_back(index < 80 ? 2 * mebi : 8 * index, region, stream);
    }
    int seen = 0;
    std::erase_if(blocks, [&seen](const Bytes& /*block*/) { return ++seen % 10 < 2; });
    EXPECT_GT(region.pool().piecesOf(blocks.emplace_back(16 * mebi, region, stream).data()).size(), 1U);
    std::ranges::for_each(blocks, [&](Bytes& block) { Gpu::write(block.data(), block.size(), 1, stream.get()); });
    const Export shared(region, Access::readWrite);
    const OtherProcess other(partner);
    EXPECT_EQ(other("open " + shared.token()), "");
    other("check 1");
    other("write 2");
    EXPECT_EQ(other("wrong"), "0");
    std::ranges::for_each(blocks, [&](Bytes& block) { Gpu::check(block.data(), block.size(), 2, stream.get()); });
    EXPECT_EQ(shared.imports(), 1U);
    other("close");
    EXPECT_EQ(shared.imports(), 0U);
}

TEST_F(SharingFaults, AnImporterFollowsTheExportersStreamWithoutWaitingForIt) {
    const Stream stream;
    const Part region("ordered");
    Bytes block(bytes, region, stream);
    const OtherProcess other(partner);
    BusyBlock busy(block.data(), stream.get());
    Gpu::write(block.data(), bytes, 2, stream.get());
    const Export shared(region, block.data(), Access::readOnly, stream);
    EXPECT_EQ(other("read " + shared.token()), "");
    other("check 2");
    EXPECT_TRUE(busy.gate.open());
    stream.synchronize();
    EXPECT_EQ(other("wrong"), "0");
    other("close");
}

TEST_F(SharingFaults, AnImporterFollowsWhatAStreamWithNoWorkOfItsOwnWouldFollow) {
    const Stream first;
    const Stream waiting;
    cudaStream_t blocking = nullptr;
    ASSERT_EQ(cudaStreamCreateWithFlags(&blocking, cudaStreamDefault), cudaSuccess);
    const Part region("ordered");
    Bytes block(bytes, region, first);
    const OtherProcess other(partner);
    for (std::uint64_t seed = 2; const auto& [working, exporting] : {std::pair(first.get(), waiting.get()),
                                                                     {blocking, cudaStreamLegacy},
                                                                     {cudaStreamLegacy, blocking},
                                                                     {cudaStreamLegacy, cudaStreamPerThread}}) {
        SCOPED_TRACE(++seed);
        BusyBlock busy(block.data(), working);
        Gpu::write(block.data(), bytes, seed, working);
        if (Event written; working == first.get()) {
            written.record(first);
            waiting.wait(written);
        }
        const Export shared(region, block.data(), Access::readOnly, exporting);
        EXPECT_EQ(other("read " + shared.token()), "");
        other("check " + std::to_string(seed));
        const std::jthread opener([&] {
            std::this_thread::sleep_for(std::chrono::milliseconds(100));
            EXPECT_TRUE(busy.gate.open());
            EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
        });
        EXPECT_EQ(other("wrong"), "0");
        other("close");
    }
    EXPECT_EQ(cudaStreamDestroy(blocking), cudaSuccess);
}

TEST_F(SharingFaults, AnExporterFollowsWhatAnImporterHasSignalled) {
    const Stream stream;
    const Part region("ordered");
    Bytes block(bytes, region, stream);
    const Export shared(region, Access::readWrite);
    const OtherProcess other(partner);
    EXPECT_EQ(other("open " + shared.token()), "");
    for (const char* command : {"write 1", "go", "stall", "write 2", "signal"}) {
        EXPECT_EQ(other(command), "");
    }
    shared.wait(stream);
    Gpu::check(block.data(), bytes, 2, stream.get());
    const std::jthread opener(
        [&] { std::this_thread::sleep_for(std::chrono::milliseconds(100)), other("go"), other("close"); });
    EXPECT_EQ(Gpu::wrongWords(), 0U);
}

TEST_F(SharingFaults, AFreedBlockStaysUntilItsImporterDiesAndWaitsForThatEnd) {
    const Stream stream;
    OtherProcess other(partner);
    void* block = Device().allocateAsync(bytes, stream);
    Gpu::write(block, bytes, 1, stream.get());
    {
        const Export shared(Device(), block, Access::readOnly);
        EXPECT_EQ(other("read " + shared.token()), "");
        Device().deallocateAsync(block, bytes, stream);
        Device().trim();
        scribble(Device(), stream);
        other("check 1");
        EXPECT_EQ(other("wrong"), "0");
        Device().trim();
        other("stall");
        other("signal");
        shared.wait(stream);
    }
    Device().trim();
    EXPECT_GE(Device().statistics().heldBytes, bytes);
    other.kill();
    stream.synchronize();
    EXPECT_TRUE(comesTrue([] { return Device().trim(), Device().statistics().heldBytes == 0; }));
}

TEST_F(SharingFaults, AnImportOutlivesItsExporterAndThenTheCardHasItsMemoryBack) {
    const Stream stream;
    Gpu::wrongWords();
    const std::size_t before = freeOnCard();
    OtherProcess other(partner);
    const std::string token = other("export 1");
    other("wrong");
    other("stall");
    other("signal");
    {
        const Import shared(token, Access::readWrite, stream);
        other.kill();
        Gpu::check(shared.blocks()[0].data, bytes, 1, stream.get());
        EXPECT_EQ(Gpu::wrongWords(), 0U);
        EXPECT_THAT([&] { return Import(token, Access::readOnly); }, failsWith(Cause::stale, "has ended"));
    }
    EXPECT_TRUE(comesTrue([&] { return freeOnCard() + 2 * mebi >= before; }));
}

TEST_F(SharingFaults, AWaitEndsThoughTheOtherProcessHasFaultedAndLivesOn) {
    const Stream stream;
    const OtherProcess other(partner);
    const Import shared(other("export 1"), Access::readOnly, stream);
    for (const char* command : {"wrong", "stall", "fault", "signal"}) {
        other(command);
    }
    shared.wait(stream);
    EXPECT_NE(other("go"), "");
    stream.synchronize();
    Gpu::check(shared.blocks()[0].data, bytes, 1, stream.get());
}

TEST_F(SharingFaults, AWaitIsNotForTheSignalsOfOtherExports) {
    const Part region("two");
    const Stream stalled;
    Gpu::Gate gate(stalled.get());
    const Export first(region, Access::readOnly, stalled);
    const Export second(region, Access::readOnly, Stream());
    const Import opened(second.token(), Access::readOnly);
    EXPECT_TRUE(gate.open());
}

/// Kills the other process while a kernel of this one waits for the host, and then launches another kernel.
void expectItsEndHoldsUpNoLaunch(OtherProcess& other) {
    const Stream stream;
    Bytes block(bytes, Part("bystander"), stream);
    Gpu::Gate gate(stream.get());
    other.kill();
    std::this_thread::sleep_for(std::chrono::milliseconds(300)); // For the thread that notices.
    Gpu::write(block.data(), bytes, 1, stream.get());
    EXPECT_TRUE(gate.open());
}

TEST_F(SharingFaults, TheEndOfAnExporterHoldsUpNoLaunch) {
    const Stream stream;
    OtherProcess other(partner);
    other("stall");
    {
        const Import shared(other("export 1"), Access::readOnly, stream);
        other("go");
    }
    expectItsEndHoldsUpNoLaunch(other);
}

TEST_F(SharingFaults, TheEndOfAnImporterHoldsUpNoLaunch) {
    const Stream stream;
    const Part region("awaited");
    const Export shared(region, Access::readOnly);
    OtherProcess other(partner);
    EXPECT_EQ(other("read " + shared.token()), "");
    other("stall");
    other("signal");
    shared.wait(stream);
    other("go");
    other("close");
    stream.synchronize();
    expectItsEndHoldsUpNoLaunch(other);
}

TEST_F(SharingFaults, ARegionThatOnlyAnImporterKeepsGoesBackWithoutAWait) {
    for (const bool onStream : {false, true}) {
        const Stream stream;
        const OtherProcess other(partner);
        {
            const Part region("orphaned");
            const Bytes block(bytes, region, onStream ? StreamRef(stream) : StreamRef());
            const Export shared(region, Access::readOnly);
            EXPECT_EQ(other("read " + shared.token()), "");
        }
        EXPECT_GE(Device().statistics().heldBytes, bytes);
        EXPECT_CUDA(cudaStreamSynchronize(stream.get())); // Which the pool does not see.
        Gpu::Gate gate(stream.get());
        EXPECT_EQ(other("close"), "");
        EXPECT_EQ(Device().statistics().heldBytes, 0U) << onStream;
        EXPECT_TRUE(gate.open());
    }
}

TEST_F(SharingFaults, ADryRunSeesARegionGoBackWhenItsLastImportEnds) {
    const TemporaryFile file;
    const Stream stream;
    const OtherProcess other(partner);
    startRecording(file.path, "device memory");
    {
        const Part region("orphaned");
        const Bytes block(40 * mebi, region, stream);
        const Export shared(region, Access::readOnly);
        EXPECT_EQ(other("read " + shared.token()), "");
    }
    stream.synchronize();
    EXPECT_EQ(other("close"), "");
    std::ignore = TensorBuffer<std::byte, Device>(40 * mebi, stream);
    stopRecording();
    EXPECT_EQ(Device().statistics().peakHeldBytes, 40 * mebi);
    const Mila::Tool::ReplayOptions once{.passes = 1, .limit = {}};
    EXPECT_EQ(Mila::Tool::replay(Mila::Tool::readTrace(file.path), once).statistics.peakHeldBytes, 40 * mebi);
}

TEST_F(SharingFaults, TheSignalsOfProcessesThatHaveEndedDoNotPileUp) {
    auto& departed = Detail::processWide<Detail::DepartedSignals>();
    std::vector<std::weak_ptr<Detail::System::CommonMemory>> all;
    const auto held = [&all] { return std::ranges::count_if(all, [](const auto& one) { return !one.expired(); }); };
    for (std::size_t index = 0; index < 2 * Detail::DepartedSignals::most + 2; ++index) {
        auto memory = std::make_shared<Detail::System::CommonMemory>(Detail::signalBytes);
        ASSERT_EQ(cudaHostRegister(memory->start(), Detail::signalBytes, cudaHostRegisterDefault), cudaSuccess);
        all.push_back(memory);
        departed.add(std::move(memory), Detail::Context::primary(0));
        EXPECT_TRUE(comesTrue([&] { return std::cmp_less(held(), Detail::DepartedSignals::most); }));
    }
    const Export shared(Part("closing"), Access::readOnly);
    std::ignore = Import(shared.token(), Access::readOnly);
    EXPECT_TRUE(comesTrue([&] { return held() == 0; }));
}

TEST_F(SharingFaults, AReadOnlyImportCannotWrite) {
    {
        const Part region("guarded");
        Bytes block(bytes, region);
        Gpu::write(block.data(), bytes, 1, nullptr);
        const Export shared(region, Access::readOnly);
        EXPECT_THAT([&] { return Import(shared.token(), Access::readWrite); }, failsWith(Cause::refused, "read-only"));
        OtherProcess other(partner);
        EXPECT_EQ(other("read " + shared.token()), "");
        other("write 2");
        EXPECT_NE(other("go"), "");
        other.kill();
        Gpu::check(block.data(), bytes, 1, nullptr);
        EXPECT_TRUE(comesTrue([&] { return shared.imports() == 0; }));
    }
    EXPECT_TRUE(comesTrue([] { return Device().trim(), Device().statistics().heldBytes == 0; }));
}

TEST_F(SharingFaults, ARegionSleepsOnlyWhileNobodyHasItOpen) {
    const Part region("restless");
    Bytes block(bytes, region);
    Gpu::write(block.data(), bytes, 1, nullptr);
    const Export shared(region, Access::readOnly);
    const OtherProcess other(partner);
    region.sleep();
    EXPECT_THAT(other("read " + shared.token()),
                HasSubstr("region \"restless\" of device memory on device 0 is asleep"));
    region.wake();
    EXPECT_EQ(other("read " + shared.token()), "");
    EXPECT_THAT([&] { region.sleep(); }, ThrowsMessage<std::logic_error>(HasSubstr("while it is shared")));
    EXPECT_THAT([&] { Device().sleep(); }, ThrowsMessage<std::logic_error>(HasSubstr("restless")));
    other("check 1");
    EXPECT_EQ(other("wrong"), "0");
    other("close");
    EXPECT_NO_THROW(region.sleep());
}

TEST_F(SharingFaults, ARegionsTokenNamesItsBlocksAndNoOthers) {
    const Part region("named");
    const Bytes block(1000, region);
    const TensorBuffer<std::byte, Device> outside(1000);
    const Export shared(region, Access::readOnly, {}, std::string("a\0\xFF", 3));
    const Import opened(shared.token(), Access::readOnly);
    ASSERT_EQ(opened.blocks().size(), 1U);
    EXPECT_EQ(opened.note(), std::string("a\0\xFF", 3));
    EXPECT_EQ(opened.translate<char>(Detail::toAddress(block.data() + 999)),
              static_cast<char*>(opened.blocks()[0].data) + 999);
    EXPECT_THROW(std::ignore = opened.translate(Detail::toAddress(block.data() + 1000)), std::out_of_range);
    EXPECT_THROW(std::ignore = opened.translate(Detail::toAddress(outside.data())), std::out_of_range);
    EXPECT_THROW(Export(Device(), outside.data() + 8, Access::readOnly), std::invalid_argument);
    EXPECT_TRUE(Import(Export(Part("empty"), Access::readOnly).token(), Access::readOnly).blocks().empty());
}

TEST_F(SharingFaults, ImportsOfOnePageShareAMappingOnlyWithTheSameAccessAndWhileOneIsOpen) {
    constexpr std::size_t size = 512;
    const Part region("neighbours");
    for (const std::size_t seed : {1, 3}) { // The second round has a new page at the same address.
        {
            Bytes first(size, region);
            Bytes second(size, region);
            Gpu::write(second.data(), size, seed, nullptr);
            const Export one(region, first.data(), Access::readWrite);
            const Export two(region, second.data(), Access::readWrite);
            auto earlier = std::make_unique<Import>(one.token(), Access::readOnly);
            const Import reading(two.token(), Access::readOnly);
            const Import writing(two.token(), Access::readWrite);
            EXPECT_EQ(reading.translate<std::byte>(Detail::toAddress(second.data())) -
                          earlier->translate<std::byte>(Detail::toAddress(first.data())),
                      second.data() - first.data());
            EXPECT_NE(writing.blocks()[0].data, reading.blocks()[0].data);
            earlier.reset();
            Gpu::check(reading.blocks()[0].data, size, seed, nullptr);
            Gpu::write(writing.blocks()[0].data, size, seed + 1, nullptr);
            Gpu::check(second.data(), size, seed + 1, nullptr);
            EXPECT_EQ(Gpu::wrongWords(), 0U);
        }
        region.trim();
        EXPECT_EQ(region.statistics().heldBytes, 0U);
    }
}

TEST_F(SharingFaults, ABadTokenGetsItsCause) {
    const Part region("tokens");
    const Bytes block(8, region);
    std::optional<Export> shared(std::in_place, region, Access::readOnly);
    const std::string token = shared->token();
    const auto opening = [](const std::string& text) { return [text] { return Import(text, Access::readOnly); }; };
    std::string upper = token;
    std::ranges::transform(token, upper.begin(), [](char letter) { return static_cast<char>(std::toupper(letter)); });
    EXPECT_NO_THROW(opening("\xEF\xBB\xBF " + upper + "\r\n\r\n")());
    EXPECT_THAT(opening(""), failsWith(Cause::damaged, "no token"));
    EXPECT_THAT(opening(token + "0"), failsWith(Cause::damaged, "damaged"));
    for (std::size_t at = 0; at < token.size(); ++at) {
        std::string changed = token;
        changed[at] = changed[at] == '0' ? '1' : '0';
        EXPECT_THAT(opening(changed), failsWith(Cause::damaged, "token"));
        EXPECT_THAT(opening(token.substr(0, at)), failsWith(Cause::damaged, "token"));
    }
    auto guessed = Detail::Token::parse(token);
    ++guessed.secret[1];
    EXPECT_THAT(opening(guessed.text()), failsWith(Cause::stale, "its export has ended"));
    ++guessed.process;
    EXPECT_THAT(opening(guessed.text()), failsWith(Cause::stale, "another machine"));
    shared.reset();
    EXPECT_THAT(opening(token), failsWith(Cause::stale, "its export has ended"));
}

#ifdef __linux__
TEST_F(SharingFaults, AnotherUserIsNotServed) {
    if (geteuid() != 0) {
        GTEST_SKIP() << "only root can act as another user";
    }
    const Export shared(Part("private"), Access::readOnly);
    const std::string name = Detail::Token::socketName(Detail::Token::parse(shared.token()).process);
    const pid_t child = fork();
    if (child == 0) {
        const auto socket = setuid(12345) == 0 ? OtherProcess::Socket::connect(name) : nullptr;
        _exit(socket && !socket->peerIsSameUser() && !socket->receive() ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
}

TEST_F(FreshSharingFaults, NothingListensBeforeTheFirstExportOrInAForkedChild) {
    inFreshProcess([] {
        const auto sockets = [] {
            return std::ranges::count_if(std::filesystem::directory_iterator("/proc/self/fd"),
                                         [](const auto& file) { return file.is_socket(); });
        };
        const Part region("quiet");
        const Bytes block(8, region);
        const auto before = sockets();
        region.sleep();
        region.wake();
        EXPECT_EQ(sockets(), before);
        const Export shared(region, Access::readOnly);
        EXPECT_EQ(sockets(), before + 1);
        const pid_t child = fork();
        if (child == 0) {
            _exit(sockets() <= before ? 0 : 1);
        }
        int status = -1;
        waitpid(child, &status, 0);
        EXPECT_EQ(status, 0);
    });
}
#endif

} // namespace InCudaSharingFaults
