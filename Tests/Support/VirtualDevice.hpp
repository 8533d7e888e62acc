// The real pool on streams whose work ends by a virtual clock.
#pragma once

#include <Mila/Compute/Pool/Pool.hpp>

#include <deque>

/// Times are in microseconds. The driver's calls cost what they do on an H100.
class VirtualDevice {
public:
    using Timeline = Mila::Dnn::Compute::Timeline;
    using Pool = Mila::Dnn::Compute::Pool;
    using PageSource = Mila::Dnn::Compute::PageSource;
    using Address = Mila::Dnn::Compute::Address;

    class Stream final : public Timeline {
    public:
        explicit Stream(VirtualDevice& device) : device_(&device) {}

        /// Queues a kernel, and returns when it will end.
        double run(double duration) { return end_ = std::max(end_, device_->time += 3) + duration; }

        /// As the program would, with an event.
        void follow(Stream& first) {
            noteWait(first.mark());
            end_ = std::max(end_, first.end_);
        }

        bool waitFor(const Mila::Dnn::Compute::Detail::Fence& fence) override {
            auto& other = static_cast<Stream&>(*fence.timeline);
            if (!fence.passed()) {
                const auto serving =
                    std::ranges::find_if(other.fences_, [&](const auto& known) { return known.first >= fence.ticket; });
                noteWait(other.markOf(serving->first));
                end_ = std::max(end_, serving->second);
                ++device_->addedWaits;
            }
            return true;
        }

        void pause(std::chrono::microseconds duration) override {
            device_->time += static_cast<double>(duration.count());
            ++device_->hostPauses;
        }

        /// As destroying it does.
        void destroy() {
            fences_.emplace_back(lastTicket, end_);
            close();
        }

        [[nodiscard]] double end() const noexcept { return end_; }

    private:
        Progress query(Ticket ticket) override {
            device_->time += 1;
            ++device_->polls;
            if (fences_.empty() || fences_.back().first < ticket) {
                fences_.emplace_back(cut(), end_);
            }
            for (; !fences_.empty() && fences_.front().second <= device_->time; fences_.pop_front()) {
                advance(fences_.front().first);
            }
            return reached(ticket) ? Progress::reached : Progress::pending;
        }

        VirtualDevice* device_;
        double end_ = 0;
        std::deque<std::pair<Ticket, double>> fences_;
    };

    explicit VirtualDevice(std::size_t count) {
        std::generate_n(std::back_inserter(streams), count, [this] { return std::make_shared<Stream>(*this); });
    }

    void* allocate(std::size_t bytes, std::size_t stream) {
        void* block = pool.tryAllocate(bytes, 1, *streams[stream]);
        slowCalls += block == nullptr ? 1 : 0;
        return block != nullptr ? block : pool.allocate(bytes, 1, *streams[stream]);
    }

    void free(void* block, std::size_t stream) {
        if (!pool.tryDeallocate(block, Mila::Dnn::Compute::unknownSize, *streams[stream])) {
            pool.deallocate(block, Mila::Dnn::Compute::unknownSize, *streams[stream]);
        }
    }

    /// Queues a kernel, and holds the host until no more than `depth` are ahead of the device.
    void run(std::size_t stream, double duration, std::size_t depth) {
        for (ends_.push_back(streams[stream]->run(duration)); ends_.size() > depth; ends_.pop_front()) {
            time = std::max(time, ends_.front());
        }
    }

    [[nodiscard]] std::uint64_t driverCalls() { return pool.statistics().driverCalls; }

    double time = 0;
    std::size_t polls = 0;
    std::size_t slowCalls = 0;
    std::size_t addedWaits = 0; ///< Of one stream for another, that the program did not ask for.
    std::size_t hostPauses = 0;
    std::vector<std::shared_ptr<Stream>> streams;
    Pool pool{{"test memory", 512}, std::make_unique<Source>(time)};

private:
    class Source final : public PageSource {
    public:
        explicit Source(double& clock)
            : PageSource({Layout::stitchedRange, std::size_t{2} << 20, std::size_t{1} << 40}), time_(&clock) {}

        Address reserve(std::size_t bytes) override { return spend(2), std::exchange(next_, next_ + bytes); }
        void unreserve(Address /*address*/, std::size_t /*bytes*/) noexcept override { spend(2); }
        Handle create(std::size_t /*bytes*/) override { return spend(17), 0; }
        void destroy(Handle /*page*/) noexcept override { spend(20); }
        void map(Address /*address*/, std::size_t /*bytes*/, Handle /*page*/) override { spend(49); }
        void unmap(Address /*address*/, std::size_t /*bytes*/) noexcept override { spend(20); }

    private:
        void spend(double duration) noexcept {
            countCalls();
            *time_ += duration;
        }

        double* time_;
        Address next_ = Address{1} << 60;
    };

    std::deque<double> ends_;
};
