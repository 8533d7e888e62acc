#pragma once

#include <Mila/Compute/Sharing/Channel.hpp>

namespace Mila::Dnn::Compute::Detail {

/// An exporting process, as an importing one knows it. Thread-safe.
class Exporter {
public:
    using Message = ShareChannel::Message;

    /// The connection to the process of a token, which is made if there is none. Throws `SharingError`.
    static std::shared_ptr<Exporter> of(std::uint64_t process);

    explicit Exporter(std::unique_ptr<System::Socket> socket) : channel_(std::move(socket)) {}

    /// Sends a request, runs `meanwhile`, and returns the answer. Throws `SharingError` for a refusal.
    Message ask(nlohmann::json request, const std::function<void()>& meanwhile = [] {});

    [[nodiscard]] const std::shared_ptr<PeerSignals>& signals() const noexcept { return channel_.signals(); }

private:
    std::mutex mutex_; ///< Held from a request to its answer.
    ShareChannel channel_;
    std::atomic<bool> broken_{false}; ///< A message was cut off, so no more can be told apart.
};

} // namespace Mila::Dnn::Compute::Detail
