#pragma once

#include <Mila/Compute/Cuda/Captures.hpp>
#include <Mila/Compute/Cuda/EventFences.hpp>
#include <Mila/Compute/Platform/BriefLock.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>

namespace Mila::Dnn::Compute::Detail {

/// The work of all streams on all devices that have a context: what `cudaFree` would wait for.
class AllWork final : public Timeline {
public:
    static AllWork& instance() { return *processWide<Holder>().timeline; }

private:
    struct Holder {
        static constexpr const char* processName = "AllWork";
        std::shared_ptr<AllWork> timeline = std::make_shared<AllWork>();
    };

    Progress query(Ticket ticket) override {
        const auto served = [&] { return reached(ticket); }; // By another thread's fence.
        const auto lock = lockBriefly(mutex_, served);
        if (served()) {
            return Progress::reached;
        }
        auto& captures = processWide<Captures>();
        const auto noNewCapture = captures.holdOff();
        std::erase_if(devices_, [](const auto& device) { return !device.second.context().alive(); });
        if (ticket > recorded_ && !captures.anyOpen()) {
            record();
        }
        Ticket done = recorded_;
        for (auto& [device, fences] : devices_) {
            const ContextScope scope(fences.context());
            done = std::min(done, fences.poll());
        }
        advance(done);
        if (reached(ticket)) {
            return Progress::reached;
        }
        return ticket > recorded_ ? Progress::blocked : Progress::pending;
    }

    void record() {
        const Ticket ticket = cut();
        for (int device = 0; device < driver().deviceCount; ++device) {
            if (!devices_.contains(device) && !Context::active(device)) {
                continue;
            }
            EventFences& fences = devices_.try_emplace(device, Context::primary(device)).first->second;
            const ContextScope scope(fences.context());
            check(fences.record(ticket,
                                [&](CUevent event) { return scope->CtxRecordEvent(fences.context().handle, event); }),
                  "cuCtxRecordEvent");
        }
        recorded_ = ticket;
    }

    alignas(64) std::mutex mutex_; ///< Taken before captures are held off.
    std::map<int, EventFences> devices_;
    Ticket recorded_ = 0;
};

} // namespace Mila::Dnn::Compute::Detail
