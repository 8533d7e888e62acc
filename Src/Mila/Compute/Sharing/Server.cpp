#include <Mila/Compute/Cuda/ShareableHandle.hpp>
#include <Mila/Compute/Platform/System.hpp>
#include <Mila/Compute/Sharing/Channel.hpp>
#include <Mila/Compute/Sharing/Server.hpp>

namespace Mila::Dnn::Compute::Detail {
namespace {

/// The driver takes 0.7 ms to make a page's descriptor when no other is open, and 0.6 ms to close the last. This one
/// can stay open, since its page is on the host. It is invalid where the driver has no such pages.
System::Descriptor anchorFor(const Context& context) {
    constexpr std::size_t pageBytes = 2 * mebibyte;
    const CudaDeviceProps& props = CudaDeviceProps::of(context.device);
    CUmemAllocationProp kind{};
    kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind.location = {CU_MEM_LOCATION_TYPE_HOST_NUMA, std::max(props.hostNumaId.value_or(0), 0)};
    askForShareableHandles(kind, props);
    const ContextScope scope(context);
    System::Descriptor::Number number = -1;
    if (CUmemGenericAllocationHandle page = 0; scope->MemCreate(&page, pageBytes, &kind, 0) == CUDA_SUCCESS) {
        const bool made = scope->MemExportToShareableHandle(&number, page, shareableHandle, 0) == CUDA_SUCCESS;
        number = made ? number : -1;
        dispose([page] { return driver().MemRelease(page); });
    }
    return System::Descriptor(number);
}

} // namespace

/// Serves one importing process for as long as that lives.
class ShareServer::Visitor {
public:
    Visitor(ShareServer& server, std::unique_ptr<System::Socket> socket)
        : server_(&server), process_(socket->peerProcess()), channel_(std::move(socket)) {}

    // Only the process's end shows that it has stopped using the memory, whatever went wrong before.
    void serve() noexcept {
        try {
            for (;;) {
                channel_.send(answerOrRefuse(channel_.receive().fields));
            }
        } catch (const std::exception&) {
            channel_.socket().stopSending();
        }
        channel_.socket().awaitHangUp();
        if (!guests_.empty()) { // Its socket may close before the driver has stopped its kernels.
            System::Socket::awaitEnd(process_, longestExit);
        }
        channel_.signals()->release();
        guests_.clear();
    }

private:
    using Message = ShareChannel::Message;

    static constexpr std::chrono::seconds longestExit{2};

    template <class Spans> static std::vector<std::uint64_t> flatten(const Spans& spans) {
        std::vector<std::uint64_t> numbers;
        for (const Span span : spans) {
            numbers.insert(numbers.end(), {span.address, span.size});
        }
        return numbers;
    }

    Message answerOrRefuse(const nlohmann::json& request) {
        const auto refusal = [](SharingError::Cause cause, const std::string& text) {
            return Message{{{"error", text}, {"cause", cause}}};
        };
        try {
            return request.contains("open")    ? open(request)
                   : request.contains("close") ? close(request)
                                               : pages(request);
        } catch (const SharingError& error) {
            return refusal(error.cause(), error.what());
        } catch (const std::exception& error) {
            return refusal(SharingError::Cause::refused, std::string("in the exporting process, ") + error.what());
        }
    }

    Message open(const nlohmann::json& request) {
        const Access access = request.at("writes").get<bool>() ? Access::readWrite : Access::readOnly;
        const auto entry = guests_
                               .try_emplace(++opens_, server_->find(request.at("open")), access,
                                            PeerLine{channel_.signals(), request.at("line")})
                               .first;
        ScopeExit rollback([&] { guests_.erase(entry); });
        const Offer& offer = entry->second.offer();
        Message answer{{{"id", opens_},
                        {"line", offer.line},
                        {"context", offer.context.id},
                        {"device", CudaDeviceProps::of(offer.context.device).uuid},
                        {"note", nlohmann::json::binary({offer.note.begin(), offer.note.end()})},
                        {"blocks", flatten(offer.blocks)},
                        {"pages", flatten(entry->second.pages())}}};
        rollback.cancel();
        return answer;
    }

    Message pages(const nlohmann::json& request) {
        const Offer::Guest& guest = guests_.at(request.at("id"));
        if (!anchor_ && guest.offer().context.alive()) {
            anchor_ = anchorFor(guest.offer().context);
        }
        const std::size_t from = request.at("from");
        const std::size_t count = request.at("count");
        Message answer;
        for (std::size_t index = 0; index < std::min(count, System::Socket::mostDescriptors); ++index) {
            answer.descriptors.push_back(guest.descriptorOf(from + index));
        }
        return answer;
    }

    Message close(const nlohmann::json& request) {
        guests_.erase(request.at("close").get<std::uint64_t>());
        return {};
    }

    ShareServer* server_;
    System::Descriptor process_;
    ShareChannel channel_;
    std::uint64_t opens_ = 0;
    std::map<std::uint64_t, Offer::Guest> guests_;
    std::optional<System::Descriptor> anchor_;
};

void ShareServer::publish(const std::shared_ptr<Offer>& offer) {
    std::uniform_int_distribution<std::uint64_t> anyWord;
    const Mutex::Guard guard(mutex_);
    if (!process_) {
        const std::uint64_t process = anyWord(random_);
        std::thread([this, listener = System::Socket::listen(Token::socketName(process))] {
            acceptAll(*listener);
        }).detach();
        process_ = process;
    }
    offer->token = {*process_, {anyWord(random_), anyWord(random_)}};
    offers_.emplace(offer->token.secret, offer);
}

void ShareServer::withdraw(const Offer& offer) noexcept {
    const Mutex::Guard guard(mutex_);
    offers_.erase(offer.token.secret);
}

std::shared_ptr<Offer> ShareServer::find(const Token::Secret& secret) {
    const Mutex::Guard guard(mutex_);
    const auto known = offers_.find(secret);
    auto offer = known != offers_.end() ? known->second.lock() : nullptr;
    if (!offer) {
        throw SharingError(SharingError::Cause::stale, "the token is stale: its export has ended");
    }
    return offer;
}

// A connection that fails here is closed, and the other side reports that.
void ShareServer::acceptAll(System::Socket& listener) noexcept {
    System::leaveSignalsToOthers();
    const auto visit = [this](std::unique_ptr<System::Socket> socket) {
        try {
            Visitor(*this, std::move(socket)).serve();
        } catch (const std::exception&) { // NOLINT(bugprone-empty-catch)
        }
    };
    for (;;) {
        try {
            if (auto socket = listener.accept(); socket->peerIsSameUser()) {
                std::thread(visit, std::move(socket)).detach();
            }
        } catch (const std::exception&) { // No descriptor or thread is to be had just now.
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
    }
}

} // namespace Mila::Dnn::Compute::Detail
