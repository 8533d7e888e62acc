#include <Mila/Compute/Sharing/Server.hpp>

namespace Mila::Dnn::Compute {

using namespace Detail;

namespace {

std::shared_ptr<Offer> publishOffer(const CudaResource& resource, std::shared_ptr<Pool> pool, std::vector<Span> blocks,
                                    Access access, const StreamRef& stream, std::string note) {
    auto offer = std::make_shared<Offer>(resource, std::move(pool), std::move(blocks), access, stream, std::move(note));
    processWide<OwnSignals>().signal(offer->line, stream, resource.device());
    processWide<ShareServer>().publish(offer);
    return offer;
}

} // namespace

Export::Export(const CudaResource& resource, const void* block, Access access, const StreamRef& stream,
               std::string note) {
    auto [pool, bytes] = resource.startedPool().findBlock(block);
    offer_ = publishOffer(resource, std::move(pool), {{toAddress(block), bytes}}, access, stream, std::move(note));
}

Export::Export(const Region<CudaDeviceMemoryResource>& region, Access access, const StreamRef& stream,
               std::string note) {
    std::vector<Span> blocks;
    region.startedPool().forEachLiveBlock(
        [&blocks](void* block, std::size_t bytes) { blocks.push_back({toAddress(block), bytes}); });
    std::ranges::sort(blocks, {}, &Span::address);
    // Closing a region waits for work. So this keeps it open, and not the offer, which an importer may be last to drop.
    struct Both {
        Region<CudaDeviceMemoryResource> region;
        std::shared_ptr<Offer> offer;
    };
    const auto both = std::make_shared<Both>(Both{region, nullptr});
    both->offer = publishOffer(region, region.pool().share(), std::move(blocks), access, stream, std::move(note));
    offer_ = {both, both->offer.get()};
}

Export::~Export() {
    if (offer_ && !forked()) {
        processWide<ShareServer>().withdraw(*offer_);
    }
}

Offer& Export::offer() const {
    driver();
    if (!offer_) {
        throw std::logic_error("this Export has been moved from");
    }
    return *offer_;
}

std::string Export::token() const { return offer().token.text(); }
std::size_t Export::imports() const { return offer().guests().size(); }
void Export::signal(const StreamRef& stream) const {
    processWide<OwnSignals>().signal(offer().line, stream, offer().context.device);
}

void Export::wait(const StreamRef& stream) const {
    for (const auto& guest : offer().guests()) {
        guest.wait(stream, offer().context.device);
    }
}

} // namespace Mila::Dnn::Compute
