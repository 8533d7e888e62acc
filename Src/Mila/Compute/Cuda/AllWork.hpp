#pragma once

#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Pool/Timeline.hpp>

#include <map>
#include <mutex>

namespace Mila::Dnn::Compute::Detail {

/// The work of all streams on all devices that have a context: what `cudaFree` would wait for.
///
/// It has no fence. CUDA's calls for that end every capture in the process, and nobody can tell whether one is open.
/// Freeing memory of the driver's waits for the same work and spares captures, so `finish` does that.
class AllWork final : public Timeline {
public:
    /// While it holds, `finish` does not start. The driver holds up events and launches for as long as that waits.
    class Pause {
    public:
        Pause() noexcept : all_(&instance()) { ++all_->pauses_; }
        Pause(const Pause&) = delete;
        Pause& operator=(const Pause&) = delete;
        ~Pause() { --all_->pauses_; }

        /// False if it came too late.
        explicit operator bool() const noexcept { return !all_->finishing_; }

    private:
        AllWork* all_;
    };

    static AllWork& instance() { return *processWide<Holder>().timeline; }

    void finish() override;
    [[nodiscard]] bool isAllWork() const noexcept override { return true; }

private:
    struct Holder {
        static constexpr const char* processName = "AllWork";
        std::shared_ptr<AllWork> timeline = std::make_shared<AllWork>();
    };

    Progress query(Ticket /*ticket*/) override { return Progress::unfenced; }
    void finishOn(const Context& context);

    alignas(64) std::atomic<int> pauses_{0};
    std::atomic<bool> finishing_{false};
    std::mutex mutex_;
};

/// Lets `AllWork` stand in for the fences that a timeline lacks. Not thread-safe.
class StandIns {
public:
    /// The next `finish` serves the ticket.
    void add(Timeline::Ticket ticket) noexcept {
        const Timeline::Ticket all = AllWork::instance().now();
        older_ = newer_.all != all ? newer_ : older_;
        newer_ = {ticket, all};
    }

    /// The last ticket that has been served.
    [[nodiscard]] Timeline::Ticket served() const noexcept {
        const AllWork& all = AllWork::instance();
        return all.reached(newer_.all) ? newer_.own : all.reached(older_.all) ? older_.own : 0;
    }

private:
    struct Pair {
        Timeline::Ticket own = 0;
        Timeline::Ticket all = 0;
    };

    Pair older_; ///< For a `finish` that is under way.
    Pair newer_;
};

} // namespace Mila::Dnn::Compute::Detail
