#pragma once

#include <Mila/Compute/Sharing/Signals.hpp>

#include <nlohmann/json.hpp>

namespace Mila::Dnn::Compute::Detail {

[[noreturn]] inline void throwOutOfDescriptors() {
    throw std::system_error(std::make_error_code(std::errc::too_many_files_open), "cannot open shared memory");
}

/// The connection between an importing process and an exporting one. It lasts as long as both do.
///
/// The importer asks and the exporter answers, in CBOR:
/// - `open` (a secret), `writes` and `line` get `id`, `line`, `context`, `device`, `note`, `blocks` and `pages`.
///   The last two list addresses and sizes in turn.
/// - `id`, `from` and `count` get the descriptors of those pages.
/// - `close` (an id) gets an empty answer once the memory is let go.
///
/// Any answer may instead be an `error` with its `cause`.
class ShareChannel {
public:
    struct Message {
        nlohmann::json fields = nlohmann::json::object();
        std::vector<System::Descriptor> descriptors{};
    };

    /// Exchanges the two sides' signals. Throws `SharingError` if the peer is another user's or another release's.
    explicit ShareChannel(std::unique_ptr<System::Socket> socket);

    /// These throw `SharingError` if the peer has gone.
    void send(Message message) const;
    [[nodiscard]] Message receive() const;

    [[nodiscard]] const System::Socket& socket() const noexcept { return *socket_; }
    [[nodiscard]] const std::shared_ptr<PeerSignals>& signals() const noexcept { return signals_; }

private:
    std::unique_ptr<System::Socket> socket_;
    std::shared_ptr<PeerSignals> signals_;
};

} // namespace Mila::Dnn::Compute::Detail
