#pragma once

#include <Mila/Compute/Sharing/Offer.hpp>

#include <random>

namespace Mila::Dnn::Compute::Detail {

/// Hands this process's offers to those who know their secrets. It starts to listen at the first offer, and has a
/// thread for each process that connects.
class ShareServer {
public:
    static constexpr const char* processName = "ShareServer";

    /// Gives the offer its token.
    void publish(const std::shared_ptr<Offer>& offer);

    /// The token opens nothing more. Those who have opened it keep the memory.
    void withdraw(const Offer& offer) noexcept;

private:
    class Visitor;

    void acceptAll(System::Socket& listener) noexcept;
    [[nodiscard]] std::shared_ptr<Offer> find(const Token::Secret& secret);

    Mutex mutex_;
    std::random_device random_ MILA_GUARDED_BY(mutex_); ///< It is kept, so that an export need not make one.
    std::optional<std::uint64_t> process_ MILA_GUARDED_BY(mutex_);
    std::map<Token::Secret, std::weak_ptr<Offer>> offers_ MILA_GUARDED_BY(mutex_);
};

} // namespace Mila::Dnn::Compute::Detail
