#include <Mila/Compute/Platform/System.hpp>
#include <Mila/Compute/Sharing/Exporter.hpp>
#include <Mila/Compute/Sharing/Sharing.hpp>
#include <Mila/Compute/Sharing/Token.hpp>

namespace Mila::Dnn::Compute::Detail {
namespace {

/// Each is owned by the thread that watches for its end, and by its imports.
struct Exporters {
    static constexpr const char* processName = "Exporters";

    std::shared_ptr<Exporter> find(std::uint64_t process) {
        const std::scoped_lock lock(mutex);
        std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
        return known.contains(process) ? known[process].lock() : nullptr;
    }

    std::mutex mutex;
    std::map<std::uint64_t, std::weak_ptr<Exporter>> known;
};

} // namespace

std::shared_ptr<Exporter> Exporter::of(std::uint64_t process) {
    auto& all = processWide<Exporters>();
    if (auto known = all.find(process); known && !known->broken_) {
        return known;
    }
    auto socket = System::Socket::connect(Token::socketName(process));
    if (!socket) {
        throw SharingError(
            SharingError::Cause::stale,
            "the token is stale or foreign: the process that exported it has ended, or is on another machine or in another network namespace");
    }
    auto made = std::make_shared<Exporter>(std::move(socket));
    std::thread([made] {
        System::leaveSignalsToOthers();
        made->channel_.socket().awaitHangUp();
        made->signals()->release();
    }).detach();
    const std::scoped_lock lock(all.mutex);
    all.known[process] = made;
    return made;
}

Exporter::Message Exporter::ask(nlohmann::json request, const std::function<void()>& meanwhile) {
    const std::scoped_lock lock(mutex_);
    if (broken_) {
        throw SharingError(SharingError::Cause::stale, "the connection to the exporting process has been lost");
    }
    ScopeExit breakOff([this] { broken_ = true; });
    channel_.send({std::move(request)});
    std::exception_ptr failure;
    try {
        meanwhile();
    } catch (const std::exception&) {
        failure = std::current_exception();
    }
    Message answer = channel_.receive();
    breakOff.cancel();
    if (failure) {
        std::rethrow_exception(failure);
    }
    if (answer.fields.contains("error")) {
        throw SharingError(answer.fields.at("cause"), answer.fields.at("error"));
    }
    return answer;
}

} // namespace Mila::Dnn::Compute::Detail
