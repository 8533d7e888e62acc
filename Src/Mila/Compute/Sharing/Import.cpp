#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Cuda/ShareableHandle.hpp>
#include <Mila/Compute/Sharing/Exporter.hpp>
#include <Mila/Compute/Sharing/Sharing.hpp>
#include <Mila/Compute/Sharing/Token.hpp>

#include <fmt/format.h>

#include <numeric>

namespace Mila::Dnn::Compute {
namespace Detail {

/// An exporter's pages, side by side in one range of addresses. Imports of the same pages have one together, as small
/// tensors do. Each of those holds a block in every page, so the exporter keeps them as they are while this lives.
class MappedPages : public std::enable_shared_from_this<MappedPages> {
public:
    MappedPages(Exporter& exporter, Exporter::PagesKey key, int device)
        : exporter_(&exporter), key_(std::move(key)), device_(device) {}
    MappedPages(const MappedPages&) = delete;
    MappedPages& operator=(const MappedPages&) = delete;

    ~MappedPages() {
        if (forked()) {
            return;
        }
        exporter_->forget(key_);
        for (const Span page : mapped_) {
            dispose([page] { return driver().MemUnmap(page.address, page.size); });
        }
        if (range_.size != 0) {
            dispose([range = range_] { return driver().MemAddressFree(range.address, range.size); });
        }
    }

    // The exporter makes the next descriptors while these are mapped.
    void map(std::uint64_t import, std::span<const Span> pages) {
        const ContextScope scope(Context::primary(device_));
        const std::size_t bytes =
            std::transform_reduce(pages.begin(), pages.end(), std::size_t{0}, std::plus(), std::mem_fn(&Span::size));
        if (CUdeviceptr start = 0; bytes != 0) {
            check(scope->MemAddressReserve(&start, bytes, 0, 0, 0), "cuMemAddressReserve");
            range_ = {start, bytes};
        }
        mapped_.reserve(pages.size());
        std::vector<System::Descriptor> arrived;
        const auto mapArrived = [&] { mapNext(arrived, pages.subspan(mapped_.size())); };
        for (std::size_t from = 0; from < pages.size(); from += arrived.size()) {
            const std::size_t count = std::min(pages.size() - from, System::Socket::mostDescriptors);
            arrived = exporter_->ask({{"id", import}, {"from", from}, {"count", count}}, mapArrived).descriptors;
            if (arrived.size() != count) {
                throwOutOfDescriptors();
            }
        }
        mapArrived();
        exporter_->remember(key_, weak_from_this());
    }

    [[nodiscard]] Address startOf(std::size_t page) const { return mapped_[page].address; }

private:
    // A mapping keeps its page alive, so no handle is kept.
    void mapNext(std::span<const System::Descriptor> descriptors, std::span<const Span> pages) {
        const Address start = mapped_.empty() ? range_.address : mapped_.back().end();
        Address at = start;
        for (std::size_t index = 0; index < descriptors.size(); at += pages[index++].size) {
            CUmemGenericAllocationHandle page = 0;
            check(driver().MemImportFromShareableHandle(
                      &page, toPointer(static_cast<Address>(descriptors[index].get())), shareableHandle),
                  "cuMemImportFromShareableHandle");
            const ScopeExit atEnd([page] { dispose([page] { return driver().MemRelease(page); }); });
            check(driver().MemMap(at, pages[index].size, 0, page, 0), "cuMemMap");
            mapped_.push_back({at, pages[index].size});
        }
        const CUmemAccessDesc reader{{CU_MEM_LOCATION_TYPE_DEVICE, device_},
                                     key_.access == Access::readWrite ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                                                      : CU_MEM_ACCESS_FLAGS_PROT_READ};
        if (at != start) {
            check(driver().MemSetAccess(start, at - start, &reader, 1), "cuMemSetAccess");
        }
    }

    Exporter* exporter_;
    Exporter::PagesKey key_;
    int device_;
    Span range_;
    std::vector<Span> mapped_;
};

/// An open export.
class ImportedMemory {
public:
    explicit ImportedMemory(std::shared_ptr<Exporter> from) : exporter(std::move(from)) {}
    ImportedMemory(const ImportedMemory&) = delete;
    ImportedMemory& operator=(const ImportedMemory&) = delete;

    // The driver unmaps without waiting for kernels, and the exporter reuses the memory as soon as it is told.
    ~ImportedMemory() {
        if (forked() || !id_) {
            return;
        }
        processWide<DepartedSignals>().awaitAllWorkAndUnpin();
        mapped_.reset();
        try {
            exporter->ask({{"close", *id_}});
        } catch (const std::exception&) { // NOLINT(bugprone-empty-catch)
            // The exporter has gone, or will let go when this process has.
        }
    }

    /// If it throws, the destructor undoes what it did.
    void open(const Token& token, Access access) {
        const auto offer =
            exporter->ask({{"open", token.secret}, {"writes", access == Access::readWrite}, {"line", line}}).fields;
        id_ = offer.at("id");
        exportersLine = {exporter->signals(), offer.at("line")};
        device = ordinalOf(offer.at("device"));
        note.assign(offer.at("note").get_binary().begin(), offer.at("note").get_binary().end());
        const std::vector<Span> pages = spansOf(offer.at("pages"));
        Exporter::PagesKey key{offer.at("context"), Context::primary(device).id, access, offer.at("pages")};
        if (mapped_ = exporter->mapped(key); !mapped_) {
            mapped_ = std::make_shared<MappedPages>(*exporter, std::move(key), device);
            mapped_->map(*id_, pages);
        }
        for (const Span block : spansOf(offer.at("blocks"))) {
            const auto page = std::ranges::upper_bound(pages, block.address, {}, &Span::address) - 1;
            const Address here =
                mapped_->startOf(static_cast<std::size_t>(page - pages.begin())) + (block.address - page->address);
            blocks.push_back({toPointer(here), block.size, block.address});
        }
    }

    std::shared_ptr<Exporter> exporter;
    SignalLine line = processWide<OwnSignals>().nextLine();
    PeerLine exportersLine;
    int device = 0;
    std::string note;
    std::vector<Import::Block> blocks;

private:
    static std::vector<Span> spansOf(const nlohmann::json& numbers) {
        std::vector<Span> spans;
        for (std::size_t at = 0; at < numbers.size(); at += 2) {
            spans.push_back({numbers.at(at), numbers.at(at + 1)});
        }
        return spans;
    }

    static int ordinalOf(const CudaUuid& uuid) {
        for (int ordinal = 0; ordinal < driver().deviceCount; ++ordinal) {
            if (CudaDeviceProps::of(ordinal).uuid == uuid) {
                return ordinal;
            }
        }
        throw SharingError(SharingError::Cause::foreign,
                           "the token's memory is on a GPU that this process does not see (see CUDA_VISIBLE_DEVICES)");
    }

    std::optional<std::uint64_t> id_;
    std::shared_ptr<MappedPages> mapped_;
};

} // namespace Detail

using namespace Detail;

Import::Import(std::string_view token, Access access, const StreamRef& stream) {
    const Token parsed = Token::parse(token);
    driver();
    auto opened = std::make_shared<ImportedMemory>(Exporter::of(parsed.process));
    opened->open(parsed, access);
    memory_ = std::move(opened);
    wait(stream);
}

const ImportedMemory& Import::memory() const {
    if (!memory_) {
        throw std::logic_error("this Import has been moved from");
    }
    return *memory_;
}

std::span<const Import::Block> Import::blocks() const { return memory().blocks; }
const std::string& Import::note() const { return memory().note; }
int Import::device() const { return memory().device; }
void Import::signal(const StreamRef& stream) const {
    processWide<OwnSignals>().signal(memory().line, stream, device());
}
void Import::wait(const StreamRef& stream) const { memory().exportersLine.wait(stream, device()); }

void* Import::placeOf(Address origin) const {
    const auto all = blocks();
    const auto above = std::ranges::upper_bound(all, origin, {}, &Block::origin);
    if (above == all.begin() || origin - above[-1].origin >= std::max<std::size_t>(above[-1].bytes, 1)) {
        throw std::out_of_range(fmt::format("{:#x} is in no block of this import", origin));
    }
    return static_cast<std::byte*>(above[-1].data) + (origin - above[-1].origin);
}

} // namespace Mila::Dnn::Compute
