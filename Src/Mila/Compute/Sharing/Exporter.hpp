#pragma once

#include <Mila/Compute/Sharing/Channel.hpp>
#include <Mila/Compute/Sharing/Sharing.hpp>

#include <map>

namespace Mila::Dnn::Compute::Detail {

class MappedPages;

/// An exporting process, as an importing one knows it. Thread-safe.
class Exporter {
public:
    using Message = ShareChannel::Message;

    /// What two imports must have in common to use one mapping. After a reset, an address may mean other memory.
    struct PagesKey {
        unsigned long long exportersContext;
        unsigned long long ownContext;
        Access access;
        std::vector<std::uint64_t> pages; ///< The address and size of each, in the exporter.

        auto operator<=>(const PagesKey&) const = default;
    };

    /// The connection to the process of a token, which is made if there is none. Throws `SharingError`.
    static std::shared_ptr<Exporter> of(std::uint64_t process);

    explicit Exporter(std::unique_ptr<System::Socket> socket) : channel_(std::move(socket)) {}

    /// Sends a request, runs `meanwhile`, and returns the answer. Throws `SharingError` for a refusal.
    Message ask(nlohmann::json request, const std::function<void()>& meanwhile = [] {});

    [[nodiscard]] const std::shared_ptr<PeerSignals>& signals() const noexcept { return channel_.signals(); }

    /// The mapping that an open import has of those pages, or null.
    [[nodiscard]] std::shared_ptr<MappedPages> mapped(const PagesKey& key) {
        const Mutex::Guard guard(mappedMutex_);
        const auto known = mapped_.find(key);
        return known != mapped_.end() ? known->second.lock() : nullptr;
    }

    void remember(const PagesKey& key, std::weak_ptr<MappedPages> mapping) {
        const Mutex::Guard guard(mappedMutex_);
        mapped_.insert_or_assign(key, std::move(mapping));
    }

    void forget(const PagesKey& key) noexcept {
        const Mutex::Guard guard(mappedMutex_);
        mapped_.erase(key);
    }

private:
    Mutex mappedMutex_;
    std::map<PagesKey, std::weak_ptr<MappedPages>> mapped_ MILA_GUARDED_BY(mappedMutex_);
    std::mutex mutex_; ///< Held from a request to its answer.
    ShareChannel channel_;
    std::atomic<bool> broken_{false}; ///< A message was cut off, so no more can be told apart.
};

} // namespace Mila::Dnn::Compute::Detail
