#pragma once

#include <Mila/Compute/Sharing/Sharing.hpp>
#include <Mila/Compute/Sharing/Signals.hpp>
#include <Mila/Compute/Sharing/Token.hpp>

#include <list>

namespace Mila::Dnn::Compute::Detail {

/// Some blocks of one pool, held for other processes. An `Export` and each of its guests own it together.
class Offer {
public:
    /// One `Import`, as the exporting process knows it. While it lives, the pool cannot sleep.
    class Guest {
    public:
        /// Throws `SharingError`, or `std::logic_error` if the pool sleeps.
        Guest(std::shared_ptr<Offer> offer, Access access, PeerLine signals);
        Guest(const Guest&) = delete;
        Guest& operator=(const Guest&) = delete;
        ~Guest();

        [[nodiscard]] const Offer& offer() const noexcept { return *offer_; }
        [[nodiscard]] std::span<const Mapping> pages() const noexcept { return pages_; }
        [[nodiscard]] System::Descriptor descriptorOf(std::size_t page) const;

    private:
        std::shared_ptr<Offer> offer_;
        std::vector<Mapping> pages_;
        std::list<PeerLine>::iterator place_;
    };

    /// Holds the blocks, which lie in `pool`. Work on `stream` then follows what their earlier lives left queued.
    Offer(const CudaResource& resource, std::shared_ptr<Pool> pool, std::vector<Span> offered, Access access,
          const StreamRef& stream, std::string text);
    Offer(const Offer&) = delete;
    Offer& operator=(const Offer&) = delete;
    ~Offer();

    /// One for each guest.
    [[nodiscard]] std::list<PeerLine> guests();

    const std::vector<Span> blocks; ///< In order of address.
    const std::string note;
    const Context& context;
    const SignalLine line;
    Token token; ///< Set as it is published.

private:
    class Hold;

    void checkContext() const;

    Access access_;
    std::shared_ptr<Pool> pool_;
    std::shared_ptr<Hold> hold_;
    Mutex mutex_;
    std::list<PeerLine> guests_ MILA_GUARDED_BY(mutex_);
};

} // namespace Mila::Dnn::Compute::Detail
