#include <Mila/Compute/Platform/BriefLock.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>

#include <Mila/Compute/Pool/Pool.hpp>
#include <Mila/Compute/Pool/Recorder.hpp>
#include <Mila/Compute/Pool/Recording.hpp>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <cstdio>

namespace Mila::Dnn::Compute {
namespace Detail {
namespace {

const std::string*& currentBudget() noexcept {
    thread_local const std::string* name = nullptr;
    return name;
}

std::string quote(const std::string& name) {
    return nlohmann::json(name).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void complain(const std::exception& error) noexcept {
    std::fprintf(stderr, "MilaCompute: not recording: %s\n", error.what());
}

} // namespace

BudgetLabel::BudgetLabel(const std::string& name) noexcept : outer_(currentBudget()) {
    currentBudget() = outer_ != nullptr ? outer_ : &name; // A budget within a budget is the one that was called.
}

BudgetLabel::~BudgetLabel() { currentBudget() = outer_; }

Recorder::Recorder()
    : pendingPath_(System::environment("MILA_COMPUTE_TRACE")),
      memory_(System::environment("MILA_COMPUTE_TRACE_MEMORY")) {
    System::onFork(nullptr, nullptr, [] { // The file is the parent's, and a lost thread may hold a mutex.
        auto& recorder = processWide<Recorder>();
        std::construct_at(&recorder.writing_);
        std::construct_at(&recorder.mutex_);
        std::construct_at(&recorder.session_);
        recorder.recording_ = false;
    });
    recording_ = !pendingPath_.empty();
}

bool Recorder::covers(const PoolName& pool) noexcept {
    if (!recording_) {
        return false;
    }
    const std::scoped_lock lock(mutex_);
    return pool.memory.find(memory_) != std::string::npos;
}

Recorder::Session::Session(const std::string& path) : file(System::File::toWrite(System::pathOf(path))) {
    file.append("mila-trace 3\n");
}

void Recorder::start(const std::string& path, std::string memory) {
    const std::scoped_lock lock(writing_, mutex_);
    end();
    ++starts_;
    session_ = std::make_unique<Session>(path);
    memory_ = std::move(memory);
    recording_ = true;
}

void Recorder::stop() noexcept {
    const std::scoped_lock lock(writing_, mutex_);
    end();
}

void Recorder::end() noexcept {
    try {
        if (session_) {
            session_->write(session_->unwritten);
        }
    } catch (const std::exception& error) {
        complain(error);
    }
    written_ = events_;
    session_.reset();
    recording_ = false;
}

// A call returns only once its event is in the file, but one thread's write serves all that wait.
// A full disk ends the recording, and not the program.
template <class Write> void Recorder::record(Write write) noexcept {
    if (!recording_.load(std::memory_order_relaxed)) {
        return;
    }
    std::uint64_t starts = 0;
    try {
        std::uint64_t event = 0;
        if (const auto lock = lockBriefly(mutex_); recording_) {
            starts = starts_;
            if (!session_) {
                session_ = std::make_unique<Session>(pendingPath_);
            }
            write(*session_);
            event = ++events_;
        }
        const auto served = [&] { return written_ >= event; };
        if (const auto lock = lockBriefly(writing_, served); !served()) {
            flush();
        }
    } catch (const std::exception& error) {
        complain(error);
        if (const std::scoped_lock lock(writing_, mutex_); starts == starts_) { // Or another has begun meanwhile.
            end();
        }
    }
}

void Recorder::flush() {
    auto lock = lockBriefly(mutex_);
    const std::uint64_t events = events_;
    const std::string text = std::exchange(session_->unwritten, {});
    lock.unlock();
    session_->write(text);
    written_ = events;
}

void Recorder::Session::write(std::string_view text) {
    if (std::exchange(intact, false)) {
        file.append(text);
        intact = true;
    }
}

std::size_t Recorder::Session::numberOf(char kind, Names& names, const std::string& name) {
    const auto [entry, fresh] = names.try_emplace(name, names.size() + 1);
    if (fresh) {
        unwritten += fmt::format("{} {} {}\n", kind, entry->second, quote(name));
    }
    return entry->second;
}

std::string Recorder::Session::regionField(const PoolName& pool) {
    if (pool.region.empty()) {
        return {};
    }
    if (!regions.contains(pool.number)) {
        const std::size_t memory = numberOf('m', pools, pool.memory);
        unwritten += fmt::format("r {} {} {} {}\n", regions[pool.number] = ++regionsNamed, memory,
                                 backingNames.at(static_cast<std::size_t>(pool.backing)), quote(pool.region));
    }
    return fmt::format(" {}", regions[pool.number]);
}

// A new timeline may lie where one that is gone did.
std::optional<std::size_t> Recorder::Session::knownNumberOf(const Timeline& timeline) const {
    const auto known = numbers.find(&timeline);
    return known != numbers.end() && streams[known->second].lock().get() == &timeline ? std::optional(known->second)
                                                                                      : std::nullopt;
}

// It takes the number of one that is gone only when the reader allows no more.
std::size_t Recorder::Session::numberOf(const Timeline& timeline) {
    if (const auto known = knownNumberOf(timeline)) {
        return *known;
    }
    const auto gone = [](const auto& stream) {
        const auto alive = stream.lock();
        return !alive || alive->closed();
    };
    auto place = streams.size() < mostRecordedStreams ? streams.end() : std::ranges::find_if(streams, gone);
    place = place != streams.end() ? place : streams.emplace(place);
    *place = timeline.weak_from_this();
    const auto number = static_cast<std::size_t>(place - streams.begin());
    const char* kind = timeline.replays()     ? "graph"
                       : timeline.ended()     ? "host"
                       : timeline.isAllWork() ? "all"
                                              : "queue";
    unwritten += fmt::format("n {} {} {} {}\n", number, kind, timeline.now(), timeline.partition());
    return numbers[&timeline] = number;
}

void Recorder::allocated(const PoolName& pool, const void* pointer, std::size_t bytes,
                         const Timeline& timeline) noexcept {
    record([&](Session& session) {
        if (session.live.contains({&pool, pointer})) { // It was made as the recording began.
            return;
        }
        const std::size_t memory = session.numberOf('m', session.pools, pool.memory);
        const std::string region = session.regionField(pool);
        const std::size_t budget =
            currentBudget() != nullptr ? session.numberOf('b', session.budgets, *currentBudget()) : 0;
        session.unwritten +=
            fmt::format("a {} {} {} {}{}\n", bytes, session.numberOf(timeline), memory, budget, region);
        session.live[{&pool, pointer}] = session.allocations++;
    });
}

void Recorder::freed(const PoolName& pool, const void* pointer, const Timeline& timeline, bool afterOwn) noexcept {
    record([&](Session& session) {
        if (const auto block = session.live.extract({&pool, pointer})) {
            session.unwritten +=
                fmt::format("{} {} {}\n", afterOwn ? 'f' : 'o', block.mapped(), session.numberOf(timeline));
        }
    });
}

void Recorder::used(const PoolName& pool, const void* pointer, const Timeline& timeline) noexcept {
    record([&](Session& session) {
        if (const auto block = session.live.find({&pool, pointer}); block != session.live.end()) {
            session.unwritten += fmt::format("u {} {}\n", block->second, session.numberOf(timeline));
        }
    });
}

void Recorder::happened(const PoolName& pool, PoolEvent event) noexcept {
    record([&](Session& session) {
        const std::size_t memory = session.numberOf('m', session.pools, pool.memory);
        const std::string region = session.regionField(pool);
        session.unwritten += fmt::format("{} {}{}\n", static_cast<char>(event), memory, region);
        if (event == PoolEvent::closed) {
            session.regions.erase(pool.number);
        }
    });
}

void Recorder::cut(const Timeline& timeline, Timeline::Ticket ticket) noexcept {
    record(
        [&](Session& session) { session.unwritten += fmt::format("c {} {}\n", session.numberOf(timeline), ticket); });
}

void Recorder::waited(const Timeline& timeline, const Timeline::Mark& mark) noexcept {
    if (const auto other = recording() ? mark.timeline.lock() : nullptr) {
        record([&](Session& session) {
            const std::size_t number = session.numberOf(timeline);
            session.unwritten += fmt::format("w {} {} {}\n", number, session.numberOf(*other), mark.ticket);
        });
    }
}

void Recorder::ended(const Timeline& timeline, Timeline::Ticket ticket, bool asked) noexcept {
    record([&](Session& session) {
        if (const auto number = session.knownNumberOf(timeline)) {
            session.unwritten += fmt::format("{} {} {}\n", asked ? 'e' : 'y', *number, ticket);
        }
    });
}

void Recorder::closed(const Timeline& timeline) noexcept {
    record([&](Session& session) {
        if (const auto number = session.knownNumberOf(timeline)) {
            session.unwritten += fmt::format("x {}\n", *number);
        }
    });
}

void Recorder::stepEnded() noexcept {
    record([](Session& session) { session.unwritten += "s\n"; });
}

} // namespace Detail

void startRecording(const std::string& path, std::string memory) {
    Detail::processWide<Detail::Recorder>().start(path, std::move(memory));
    Pool::joinRecording();
}

void stopRecording() noexcept { Detail::processWide<Detail::Recorder>().stop(); }
void recordStep() noexcept { Detail::processWide<Detail::Recorder>().stepEnded(); }

} // namespace Mila::Dnn::Compute
