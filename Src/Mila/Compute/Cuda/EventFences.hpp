#pragma once

#include <Mila/Compute/Cuda/SpareEvents.hpp>
#include <Mila/Compute/Pool/Timeline.hpp>
#include <Mila/Compute/Pool/Tuning.hpp>

namespace Mila::Dnn::Compute::Detail {

/// The fences of one timeline, on a few events. The last is recorded again when all are in use, and the older ones are
/// left alone, so that a queue that is never idle still makes progress. Not thread-safe; needs its context current.
class EventFences {
public:
    struct Slot {
        CUevent event = nullptr;
        Timeline::Ticket ticket = 0;
    };

    explicit EventFences(const Context& context) noexcept : context_(&context) {}
    EventFences(const EventFences&) = delete;
    EventFences& operator=(const EventFences&) = delete;

    ~EventFences() {
        for (const Slot& slot : slots_) {
            if (slot.event != nullptr) {
                processWide<SpareEvents>().give(*context_, slot.event);
            }
        }
    }

    /// `recordEvent(event)` records the fence that serves `ticket`. If it fails, what the event held before is lost
    /// too.
    template <class Record> CUresult record(Timeline::Ticket ticket, Record recordEvent) {
        const std::size_t index = std::min(pending_, slots_.size() - 1);
        Slot& slot = slots_[index];
        CUresult result = slot.event != nullptr ? CUDA_SUCCESS : processWide<SpareEvents>().take(*context_, slot.event);
        if (result == CUDA_SUCCESS) {
            result = recordEvent(slot.event);
        }
        slot.ticket = ticket;
        pending_ = result == CUDA_SUCCESS ? index + 1 : index;
        return result;
    }

    /// The last ticket whose fence has completed.
    Timeline::Ticket poll() {
        for (; pending_ > 0; --pending_) {
            const CUresult result = driver().EventQuery(slots_[0].event);
            if (result == CUDA_ERROR_NOT_READY) {
                break;
            }
            if (result == CUDA_ERROR_INVALID_VALUE) { // A capture took the event, and has ended.
                pending_ = 0;
                break;
            }
            check(result, "cuEventQuery");
            completed_ = slots_[0].ticket;
            std::rotate(slots_.begin(), slots_.begin() + 1, slots_.begin() + static_cast<std::ptrdiff_t>(pending_));
        }
        return completed_;
    }

    /// The earliest pending fence that serves the ticket, or null.
    [[nodiscard]] const Slot* serving(Timeline::Ticket ticket) const noexcept {
        for (std::size_t i = 0; i < pending_; ++i) {
            if (ticket <= slots_[i].ticket) {
                return &slots_[i];
            }
        }
        return nullptr;
    }

    [[nodiscard]] Timeline::Ticket recorded() const noexcept {
        return pending_ != 0 ? slots_[pending_ - 1].ticket : completed_;
    }
    [[nodiscard]] const Context& context() const noexcept { return *context_; }

private:
    const Context* context_;
    std::array<Slot, Tuning::pendingFences> slots_; ///< Those that are pending come first, oldest first.
    std::size_t pending_ = 0;

    Timeline::Ticket completed_ = 0;
};

} // namespace Mila::Dnn::Compute::Detail
