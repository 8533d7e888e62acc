#include <Mila/Compute/Cuda/ShareableHandle.hpp>
#include <Mila/Compute/Sharing/Offer.hpp>

namespace Mila::Dnn::Compute::Detail {

/// The work of other processes, as the pool sees it. Like a graph's, it may run at any time until it ends.
class Offer::Hold final : public Timeline {
public:
    [[nodiscard]] std::uint64_t partition() const noexcept override { return partition_; }
    [[nodiscard]] bool keepsLayout() const noexcept override { return true; }

    void end() noexcept {
        noteEnded(lastTicket);
        close();
    }

private:
    Progress query(Ticket /*ticket*/) override { return Progress::blocked; }

    std::uint64_t partition_ = uniqueNumber();
};

Offer::Offer(const CudaResource& resource, std::shared_ptr<Pool> pool, std::vector<Span> offered, Access access,
             const StreamRef& stream, std::string text)
    : blocks(std::move(offered)), note(std::move(text)), context(Context::primary(resource.device())),
      line(processWide<OwnSignals>().nextLine()), access_(access), pool_(std::move(pool)),
      hold_(std::make_shared<Hold>()) {
    if (!pool_->canExtend()) {
        throw std::logic_error(pool_->name() + " cannot be exported: only device memory that is made of pages can");
    }
    ScopeExit rollback([this] { hold_->end(); });
    for (const Span block : blocks) {
        if (pool_->recordUse(toPointer(block.address), *hold_) && stream.usable()) {
            resource.recordUse(toPointer(block.address), stream);
        }
    }
    rollback.cancel();
    pool_->keepOpen();
}

Offer::~Offer() {
    hold_->end();
    pool_->letClose(context.alive());
}

void Offer::checkContext() const {
    if (!context.alive()) {
        throw SharingError(SharingError::Cause::stale,
                           "the token is stale: the exporting process has reset its device");
    }
}

std::list<PeerLine> Offer::guests() {
    const Mutex::Guard guard(mutex_);
    return guests_;
}

Offer::Guest::Guest(std::shared_ptr<Offer> offer, Access access, PeerLine signals) : offer_(std::move(offer)) {
    offer_->checkContext();
    if (access == Access::readWrite && offer_->access_ == Access::readOnly) {
        throw SharingError(SharingError::Cause::refused, "the export is read-only, and cannot be opened for writing");
    }
    offer_->pool_->keepAwake();
    ScopeExit rollback([this] { offer_->pool_->letSleep(); });
    pages_ = offer_->pool_->mappingsOf(offer_->blocks);
    const Mutex::Guard guard(offer_->mutex_);
    place_ = offer_->guests_.insert(offer_->guests_.end(), std::move(signals));
    rollback.cancel();
}

Offer::Guest::~Guest() {
    offer_->pool_->letSleep();
    const Mutex::Guard guard(offer_->mutex_);
    offer_->guests_.erase(place_);
}

System::Descriptor Offer::Guest::descriptorOf(std::size_t page) const {
    offer_->checkContext();
    System::Descriptor::Number number = -1;
    check(
        ContextScope(offer_->context)->MemExportToShareableHandle(&number, pages_.at(page).handle, shareableHandle, 0),
        "cuMemExportToShareableHandle");
    return System::Descriptor(number);
}

} // namespace Mila::Dnn::Compute::Detail
