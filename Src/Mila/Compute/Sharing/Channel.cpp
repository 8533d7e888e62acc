#include <Mila/Compute/Sharing/Channel.hpp>
#include <Mila/Compute/Sharing/Sharing.hpp>

namespace Mila::Dnn::Compute::Detail {
namespace {

constexpr int protocolVersion = 1;

[[noreturn]] void throwPeerGone() {
    throw SharingError(SharingError::Cause::stale, "the token is stale: the process that exported it has ended");
}

} // namespace

ShareChannel::ShareChannel(std::unique_ptr<System::Socket> socket) : socket_(std::move(socket)) {
    if (!socket_->peerIsSameUser()) {
        throw SharingError(SharingError::Cause::foreign,
                           "the token is of another user's process, or of one with more rights");
    }
    Message greeting{{{"version", protocolVersion}}};
    greeting.descriptors.push_back(processWide<OwnSignals>().file().duplicate());
    send(std::move(greeting));
    Message answer = receive();
    if (answer.fields.value("version", 0) != protocolVersion) {
        throw SharingError(SharingError::Cause::foreign,
                           "the token is of a release of MilaCompute that shares in another way");
    }
    if (answer.descriptors.empty()) {
        throwOutOfDescriptors();
    }
    signals_ = std::make_shared<PeerSignals>(std::move(answer.descriptors.front()));
}

void ShareChannel::send(Message message) const {
    try {
        socket_->send({nlohmann::json::to_cbor(message.fields), std::move(message.descriptors)});
    } catch (const std::system_error& error) {
        error.code() == std::errc::broken_pipe || error.code() == std::errc::connection_reset ? throwPeerGone() : throw;
    }
}

ShareChannel::Message ShareChannel::receive() const {
    auto message = socket_->receive();
    if (!message) {
        throwPeerGone();
    }
    return {nlohmann::json::from_cbor(message->bytes), std::move(message->descriptors)};
}

} // namespace Mila::Dnn::Compute::Detail
