// Random calls on streams whose work ends late, checked against a model that knows what really follows what.
#include <Support/TrackingSource.hpp>

#include <deque>

namespace InPropertyTest {

using Layout = PageSource::Layout;
using Detail::Span;

bool overlap(Span one, Span other) { return one.address < other.end() && other.address < one.end(); }

class ModelStream;

/// For each stream, how many of its kernels.
using Kernels = std::map<ModelStream*, int>;

/// Its kernels are only counted. The model never reads what the pool has learnt.
class ModelStream final : public Timeline {
public:
    explicit ModelStream(std::uint64_t graph = 0) : graph_(graph) {}

    struct Event {
        Mark mark;
        Kernels kernels;
    };

    int launch() { return ++queued_[this]; }
    Event record() { return {mark(), queued_}; }

    void wait(const Event& event) {
        follow(event.kernels);
        noteWait(event.mark);
    }

    /// Ends its kernels up to the next fence, or else all of them.
    void run() { end(fences_.empty() ? queued_ : fences_.front().second); }

    void destroy() {
        fences_.emplace_back(lastTicket, queued_);
        close();
    }

    [[nodiscard]] bool hasEnded(int kernel) const { return kernel <= ended_; }
    [[nodiscard]] bool comesAfter(ModelStream* other, int kernel) {
        return other->hasEnded(kernel) || kernel <= queued_[other];
    }

    void pause(std::chrono::microseconds /*time*/) override { run(); }
    [[nodiscard]] std::uint64_t partition() const noexcept override { return graph_; }

    bool waitFor(const Detail::Fence& fence) override {
        auto& other = static_cast<ModelStream&>(*fence.timeline);
        if (fence.poll() == Progress::pending) {
            const auto serving =
                std::ranges::find_if(other.fences_, [&](const auto& known) { return known.first >= fence.ticket; });
            wait({other.markOf(serving->first), serving->second});
        }
        return follows(other, fence.ticket);
    }

private:
    void follow(const Kernels& kernels) {
        for (const auto& [stream, count] : kernels) {
            queued_[stream] = std::max(queued_[stream], count);
        }
    }

    static void end(const Kernels& kernels) {
        for (const auto& [stream, count] : kernels) {
            stream->ended_ = std::max(stream->ended_, count);
        }
    }

    Progress query(Ticket ticket) override {
        if (replays() && !closed()) {
            return Progress::blocked;
        }
        if (fences_.empty() || fences_.back().first < ticket) {
            fences_.emplace_back(cut(), queued_);
        }
        const auto done = [](const auto& entry) { return entry.first->hasEnded(entry.second); };
        for (; !fences_.empty() && std::ranges::all_of(fences_.front().second, done); fences_.pop_front()) {
            advance(fences_.front().first);
        }
        return reached(ticket) ? Progress::reached : Progress::pending;
    }

    std::uint64_t graph_;
    Kernels queued_; ///< All that its next kernel comes after.
    int ended_ = 0;
    std::deque<std::pair<Ticket, Kernels>> fences_;
};

struct Setting {
    Layout layout = Layout::stitchedRange;
    std::size_t granularity = 2 * mebi;
    Reuse reuse = Reuse::inOrder;
    bool limited = false;
    bool shortRanges = false;
};

class PoolProperties : public testing::TestWithParam<std::tuple<Setting, int>> {
protected:
    struct Block {
        Span addresses;
        std::vector<Span> physical;
        Kernels lastUses;
        ModelStream* own;
    };

    PoolProperties() {
        std::generate_n(std::back_inserter(open), 4, [this] { return newStream(); });
        pool.setLimit(setting.limited ? std::optional(6 * largest) : std::nullopt);
        source->room = setting.shortRanges ? std::optional(gibi) : std::nullopt;
        source->whileMapping = [this] { // As other threads would.
            for (int call = 0; call < 4; ++call) {
                allocate(*open[random() % open.size()], true);
            }
        };
        source->onUnmap = [this](Span addresses) {
            for (const Block& block : freed) {
                EXPECT_TRUE(!overlap(block.addresses, addresses) || isIdle(block)) << "unmapped while in use";
            }
        };
    }

    ~PoolProperties() override {
        source->onUnmap = [](Span /*addresses*/) {};
    }

    ModelStream* newStream(std::uint64_t graph = 0) {
        return all.emplace_back(std::make_shared<ModelStream>(graph)).get();
    }

    static bool isIdle(const Block& block) {
        return std::ranges::all_of(block.lastUses, [](const auto& use) { return use.first->hasEnded(use.second); });
    }

    static bool shareBytes(const Block& one, const Block& other) {
        return std::ranges::find_first_of(one.physical, other.physical, overlap) != one.physical.end();
    }

    void allocate(ModelStream& stream, bool onlyQuickly = false) {
        const std::size_t bytes = random() % 2 == 0 ? randomSize(random, largest) : largest / 32 * (1 + random() % 32);
        const std::size_t alignment = random() % 8 == 0 ? std::size_t{1} << (random() % 18) : 1;
        void* pointer = pool.tryAllocate(bytes, alignment, stream);
        if (pointer == nullptr && onlyQuickly) {
            return;
        }
        try {
            pointer = pointer != nullptr ? pointer : pool.allocate(bytes, alignment, stream);
        } catch (const OutOfMemory&) {
            ASSERT_TRUE(setting.limited);
            return;
        }
        const Span addresses{Detail::toAddress(pointer), bytes};
        Block block{addresses, source->physical(addresses), {}, &stream};
        EXPECT_EQ(addresses.address % std::max<std::size_t>(alignment, 256), 0U);
        EXPECT_TRUE(std::ranges::none_of(live, [&](const Block& other) { return shareBytes(block, other); }));
        for (const Block& earlier : freed) {
            for (const auto& [user, kernel] : shareBytes(block, earlier) ? earlier.lastUses : Kernels()) {
                EXPECT_TRUE(setting.reuse == Reuse::inOrder ? stream.comesAfter(user, kernel) : user->hasEnded(kernel));
            }
        }
        block.lastUses[&stream] = stream.launch();
        live.push_back(block);
        peak = std::max(peak, liveBytes += bytes);
    }

    void use(Block& block, ModelStream& user) {
        if (const auto earlier = pool.recordUse(Detail::toPointer(block.addresses.address), user);
            earlier && !user.waitFor(*earlier)) {
            return; // A graph's work, which no stream can wait for.
        }
        for (const Block& earlier : freed) {
            for (const auto& [last, kernel] : shareBytes(block, earlier) ? earlier.lastUses : Kernels()) {
                EXPECT_TRUE(user.comesAfter(last, kernel));
            }
        }
        block.lastUses[&user] = user.launch();
    }

    void free(std::size_t index, ModelStream& stream) {
        std::swap(live[index], live.back());
        Block& block = freed.emplace_back(std::move(live.back()));
        live.pop_back();
        liveBytes -= block.addresses.size;
        block.lastUses[&stream] = stream.launch();
        if (void* pointer = Detail::toPointer(block.addresses.address);
            !pool.tryDeallocate(pointer, block.addresses.size, stream)) {
            pool.deallocate(pointer, block.addresses.size, stream);
        }
    }

    void act() {
        ModelStream*& stream = open[random() % 3 == 0 ? random() % open.size() : 0];
        const std::uint64_t choice = random() % 400;
        if (choice == 0) {
            pool.trim();
        } else if (choice < 4) {
            stream->destroy();
            stream = newStream(choice == 1 ? all.size() : 0);
        } else if (choice < 12) {
            std::ranges::shuffle(open, random);
        } else if (choice < 32) {
            if (ModelStream& any = *all[all.size() - 1 - random() % std::min<std::size_t>(all.size(), 8)];
                !any.replays() || any.closed()) {
                any.run();
            }
        } else if (choice < 72 && waits && !stream->replays()) {
            events.push_back(stream->record());
            if (ModelStream& other = *open[random() % open.size()]; !other.replays()) {
                other.wait(events[events.size() - 1 - random() % std::min<std::size_t>(events.size(), 3)]);
            }
        } else if (choice < 84 && !live.empty()) {
            use(live[random() % live.size()], *stream);
        } else if (random() % 40 < live.size()) {
            const std::size_t index = random() % live.size();
            free(index, random() % 4 != 0 && !live[index].own->closed() ? *live[index].own : *stream);
        } else {
            allocate(*stream);
        }
    }

    Setting setting = std::get<0>(GetParam());
    std::mt19937_64 random{static_cast<unsigned>(std::get<1>(GetParam()))};
    bool waits = std::get<1>(GetParam()) % 2 == 0;
    std::size_t largest = std::clamp(16 * setting.granularity, 2 * mebi, 32 * mebi);
    std::vector<std::shared_ptr<ModelStream>> all;
    std::vector<ModelStream*> open;
    std::vector<ModelStream::Event> events;
    std::vector<Block> live;
    std::vector<Block> freed; ///< Those whose work may still run.
    std::size_t liveBytes = 0;
    std::size_t peak = 0;
    TrackingSource* source = new TrackingSource(setting.layout, setting.granularity);
    Pool pool{{"test memory", 256, setting.reuse}, std::unique_ptr<PageSource>(source)};
};

TEST_P(PoolProperties, NoBlockGetsBytesThatOtherWorkMayTouchAndAllMemoryGoesBack) {
    for (int step = 0; step < 3000 && !HasFailure(); ++step) {
        act();
        std::erase_if(freed, isIdle);
        EXPECT_EQ(pool.statistics().liveBytes, liveBytes);
        EXPECT_EQ(pool.statistics().peakLiveBytes, peak);
        EXPECT_LE(pool.heldBytes(), pool.limit().value_or(unknownSize));
        if (step % 8 == 0) {
            ASSERT_NO_THROW(pool.validate());
        }
    }
    while (!live.empty()) {
        free(0, *open[0]);
    }
    std::ranges::for_each(open, &ModelStream::destroy);
    pool.trim();
    EXPECT_NO_THROW(pool.validate());
    EXPECT_EQ(pool.statistics().heldBytes, 0U);
    EXPECT_EQ(pool.statistics().invalidFrees, 0U);
    EXPECT_EQ(source->objects, 0);
}

INSTANTIATE_TEST_SUITE_P(Seeded, PoolProperties,
                         testing::Combine(testing::Values(Setting{Layout::exact, 1}, Setting{Layout::segments},
                                                          Setting{Layout::segments, 2 * mebi, Reuse::afterCompletion},
                                                          Setting{Layout::range, 4 * kibi}, Setting{Layout::range},
                                                          Setting{Layout::stitchedRange, 4 * kibi},
                                                          Setting{Layout::stitchedRange, 64 * kibi},
                                                          Setting{Layout::stitchedRange, 512 * kibi}, Setting{},
                                                          Setting{.shortRanges = true}, Setting{.limited = true},
                                                          Setting{.granularity = 64 * kibi, .limited = true}),
                                          testing::Range(1, 7)));

} // namespace InPropertyTest
