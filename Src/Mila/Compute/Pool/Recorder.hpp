#pragma once

#include <Mila/Compute/Platform/File.hpp>
#include <Mila/Compute/Platform/System.hpp>
#include <Mila/Compute/Pool/PoolName.hpp>
#include <Mila/Compute/Pool/Timeline.hpp>

#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// Each is its letter in a trace.
enum class PoolEvent : char { trimmed = 't', slept = 'z', woke = 'k', closed = 'd' };

/// Writes the trace. The pools that it covers divert their calls to the slow paths, which tell it.
class Recorder {
public:
    static constexpr const char* processName = "Recorder";

    Recorder();

    /// It covers the pools whose names contain `memory`.
    void start(const std::string& path, std::string memory);
    void stop() noexcept;

    void allocated(const PoolName& pool, const void* pointer, std::size_t bytes, const Timeline& timeline) noexcept;
    void freed(const PoolName& pool, const void* pointer, const Timeline& timeline, bool afterOwn) noexcept;
    void used(const PoolName& pool, const void* pointer, const Timeline& timeline) noexcept;
    void happened(const PoolName& pool, PoolEvent event) noexcept;
    void stepEnded() noexcept;

    void cut(const Timeline& timeline, Timeline::Ticket ticket) noexcept;
    void waited(const Timeline& timeline, const Timeline::Mark& mark) noexcept;

    /// The work up to the ticket has ended. Unless a pool has `asked`, all learn of it without asking.
    void ended(const Timeline& timeline, Timeline::Ticket ticket, bool asked) noexcept;
    void closed(const Timeline& timeline) noexcept;

    [[nodiscard]] bool recording() const noexcept { return recording_.load(std::memory_order_relaxed); }
    [[nodiscard]] bool covers(const PoolName& pool) noexcept;

private:
    using Names = std::map<std::string, std::size_t>;

    struct Session {
        explicit Session(const std::string& path);
        void write(std::string_view text);
        std::size_t numberOf(char kind, Names& names, const std::string& name);
        std::string regionField(const PoolName& pool); ///< The end of a line; empty unless it is a region.
        std::size_t numberOf(const Timeline& timeline);
        [[nodiscard]] std::optional<std::size_t> knownNumberOf(const Timeline& timeline) const;

        System::File file;
        bool intact = true; ///< No write has failed. After one, more events would leave a gap.
        std::string unwritten;
        std::size_t allocations = 0;
        std::map<std::pair<const void*, const void*>, std::size_t> live; ///< By pool and address.
        std::vector<std::weak_ptr<const Timeline>> streams; ///< By number.
        std::unordered_map<const Timeline*, std::size_t> numbers;
        Names pools;
        std::map<std::uint64_t, std::size_t> regions;
        std::size_t regionsNamed = 0;
        Names budgets;
    };

    template <class Write> void record(Write write) noexcept;

    void flush();
    void end() noexcept;

    std::string pendingPath_; ///< The environment's. It is opened at the first event.
    std::atomic<bool> recording_{false};
    alignas(64) std::atomic<std::uint64_t> written_{0}; ///< So many events are in the file.
    alignas(64) std::mutex writing_; ///< Guards the file. Taken first; a session ends only under both.
    alignas(64) std::mutex mutex_;
    std::string memory_;
    std::uint64_t events_ = 0;
    std::uint64_t starts_ = 0;
    std::unique_ptr<Session> session_;
};

} // namespace Mila::Dnn::Compute::Detail
