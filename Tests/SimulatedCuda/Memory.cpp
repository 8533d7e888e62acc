// Simulated memory, and copies.
#include <Mila/Compute/Sharing/Signals.hpp>
#include <SimulatedCuda/Backing.hpp>
#include <SimulatedCuda/Machine.hpp>

#include <cstring>

namespace Simulated {
namespace {

using Mila::Dnn::Compute::Detail::toAddress;
using Mila::Dnn::Compute::Detail::toPointer;
using Kind = Region::Kind;

struct Page {
    Page(std::size_t bytes, Device& device) : backing({machine().nextId++, bytes, device.ordinal}), counter(&device) {
        device.used += bytes;
    }

    /// Another process's page, which that one counts.
    explicit Page(Descriptor file) : backing(std::move(file)) {}

    Page(const Page&) = delete;
    Page& operator=(const Page&) = delete;

    ~Page() {
        if (counter != nullptr) {
            counter->used -= backing.label().bytes;
        }
    }

    PageBacking backing;
    Device* counter = nullptr;
};

PageBacking& backingOf(CUmemGenericAllocationHandle handle) {
    return static_cast<Page*>(machine().pages.at(handle).get())->backing;
}

template <class Out> CUresult allocate(Out* out, std::size_t bytes, Kind kind) {
    return call([=] {
        if (const CUresult result = machine().forbiddenInCapture(); result != CUDA_SUCCESS) {
            return result;
        }
        if (kind == Kind::device && current().used + bytes > deviceBytes) {
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
        (kind == Kind::device ? current().used : machine().hostBytes) += bytes;
        const std::uintptr_t address = takeAddresses(bytes, true);
        machine().regions.emplace(address, Region{kind, bytes, current().ordinal, {}, nullptr});
        *out = std::bit_cast<Out>(address);
        return CUDA_SUCCESS;
    });
}

/// These frees wait for the device, and meanwhile hold up other threads' launches.
CUresult release(std::uintptr_t address) {
    return call([=] {
        if (address == 0) {
            return machine().forbiddenInCapture();
        }
        require(machine().regions.contains(address), "memory was freed that is not allocated");
        ++machine().freesWaiting;
        const CUresult result = machine().reach(machine().allWork(current().ordinal), current().ordinal);
        --machine().freesWaiting;
        machine().gateOpened.notify_all();
        return result == CUDA_SUCCESS ? (machine().releaseRegion(address), result) : result;
    });
}

CUresult mapPage(CUdeviceptr address, std::size_t bytes, CUmemGenericAllocationHandle handle) {
    PageBacking& page = backingOf(handle);
    const auto range = std::prev(machine().reservations.upper_bound(address));
    require(bytes == page.label().bytes && address % pageBytes == 0 && address + bytes <= range->first + range->second,
            "a page must be mapped whole, within a reservation");
    const auto next = machine().regions.lower_bound(address);
    require(machine().regionOf(address) == nullptr &&
                (next == machine().regions.end() || next->first >= address + bytes),
            "two mappings overlap");
    page.map(address);
    machine().regions.emplace(address, Region{Kind::mapped, bytes, page.label().device, {}, machine().pages[handle]});
    return CUDA_SUCCESS;
}

struct Rows {
    std::uintptr_t address;
    std::size_t pitch = 0;
};

CUresult copyRows(Rows to, Rows from, std::size_t width, std::size_t height, CUstream stream, bool peers) {
    return unlessHeldUp([=] {
        const Region* source = machine().regionOf(from.address);
        const Region* target = machine().regionOf(to.address);
        for (const auto& [rows, region] : {std::pair{from, source}, {to, target}}) {
            const bool crosses = region != nullptr && region->kind != Kind::mapped &&
                                 machine().regionOf(rows.address, (height - 1) * rows.pitch + width) == nullptr;
            if (crosses || (height > 1 && rows.pitch < width)) {
                return CUDA_ERROR_INVALID_VALUE;
            }
        }
        require(peers || source == nullptr || target == nullptr || source->kind != Kind::mapped ||
                    target->kind != Kind::mapped || source->device == target->device,
                "a copy between two devices' virtual memory must name their contexts");
        const auto* start = static_cast<const std::byte*>(toPointer(from.address));
        const auto staged =
            source != nullptr
                ? nullptr
                : std::make_shared<std::vector<std::byte>>(start, start + (height - 1) * from.pitch + width);
        const CUresult result =
            machine().enqueue(stream, {[=] {
                                           for (std::size_t row = 0; row < height; ++row) {
                                               std::memcpy(toPointer(to.address + row * to.pitch),
                                                           (staged ? staged->data() : start) + row * from.pitch, width);
                                           }
                                       },
                                       {},
                                       nullptr});
        return target != nullptr ? result : machine().reach({endOf(machine().queueOf(stream))}, current().ordinal);
    });
}

template <class Word> CUresult set(CUdeviceptr address, Word value, std::size_t count, CUstream stream) {
    return unlessHeldUp([=] {
        return machine().enqueue(
            stream, {[=] { std::fill_n(static_cast<Word*>(toPointer(address)), count, value); }, {}, nullptr});
    });
}

CUresult hint(CUdeviceptr address, std::size_t bytes) {
    return call([=] {
        const Region* region = machine().regionOf(address, bytes);
        ++machine().hints;
        return region != nullptr && region->kind == Kind::managed ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    });
}

void addVirtualMemory(Driver& cu) {
    cu.MemGetAllocationGranularity = [](std::size_t* out, const CUmemAllocationProp* /*kind*/,
                                        CUmemAllocationGranularity_flags /*flags*/) {
        return call(
            [=] { return *out = pageBytes, machine().virtualMemory ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED; });
    };
    cu.MemAddressReserve = [](CUdeviceptr* out, std::size_t bytes, std::size_t /*alignment*/, CUdeviceptr /*wanted*/,
                              unsigned long long /*flags*/) {
        return call([=] { return machine().reservations[*out = takeAddresses(bytes, false)] = bytes, CUDA_SUCCESS; });
    };
    cu.MemAddressFree = [](CUdeviceptr address, std::size_t bytes) {
        return call([=] {
            require(machine().reservations.at(address) == bytes, "a reservation must be freed whole");
            if (machine().regions.lower_bound(address) != machine().regions.lower_bound(address + bytes)) {
                return CUDA_ERROR_INVALID_VALUE;
            }
            giveAddresses(address, bytes);
            return machine().reservations.erase(address), CUDA_SUCCESS;
        });
    };
    cu.MemCreate = [](CUmemGenericAllocationHandle* out, std::size_t bytes, const CUmemAllocationProp* kind,
                      unsigned long long /*flags*/) {
        return call([=] {
            static Device host;
            Device& device = kind->location.type == CU_MEM_LOCATION_TYPE_DEVICE
                                 ? machine().devices.at(static_cast<std::size_t>(kind->location.id))
                                 : host;
            require(bytes != 0 && bytes % pageBytes == 0, "a page must be a multiple of the granularity");
            if (device.used + bytes > deviceBytes) {
                return CUDA_ERROR_OUT_OF_MEMORY;
            }
            const auto page = std::make_shared<Page>(bytes, device);
            return machine().pages[*out = page->backing.label().id] = page, CUDA_SUCCESS;
        });
    };
    cu.MemRelease = [](CUmemGenericAllocationHandle page) {
        return call(
            [=] { return require(machine().pages.erase(page) == 1, "a page was released twice"), CUDA_SUCCESS; });
    };
    cu.MemMap = [](CUdeviceptr address, std::size_t bytes, std::size_t /*offset*/, CUmemGenericAllocationHandle page,
                   unsigned long long /*flags*/) { return call([=] { return mapPage(address, bytes, page); }); };
    cu.MemSetAccess = [](CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* readers, std::size_t count) {
        return call([=] {
            for (CUdeviceptr at = address; at != address + bytes; at += machine().regions.at(at).bytes) {
                std::for_each_n(readers, count, [=](const auto& reader) {
                    machine().regions.at(at).readers.insert(reader.location.id);
                });
                PageBacking::allow(at, machine().regions.at(at).bytes,
                                   readers->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
            }
            return CUDA_SUCCESS;
        });
    };
    cu.MemUnmap = [](CUdeviceptr address, std::size_t bytes) {
        return call([=] {
            require(machine().regions.at(address).bytes == bytes, "a page must be unmapped whole");
            PageBacking::unmap(address, bytes);
            return machine().regions.erase(address), CUDA_SUCCESS;
        });
    };
}

void addSharing(Driver& cu) {
    cu.MemExportToShareableHandle = [](void* out, CUmemGenericAllocationHandle handle,
                                       CUmemAllocationHandleType /*type*/, unsigned long long /*flags*/) {
        return call([=] {
            const auto file = *static_cast<Descriptor::Number*>(out) = backingOf(handle).share();
            return file != -1 ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
        });
    };
    cu.MemImportFromShareableHandle = [](CUmemGenericAllocationHandle* out, void* descriptor,
                                         CUmemAllocationHandleType /*type*/) {
        return call([=] {
            try {
                machine().pages[*out = machine().nextId++] =
                    std::make_shared<Page>(Descriptor::copyOf(static_cast<Descriptor::Number>(toAddress(descriptor))));
            } catch (const std::system_error&) {
                return CUDA_ERROR_OPERATING_SYSTEM;
            }
            return CUDA_SUCCESS;
        });
    };
    cu.MemHostGetDevicePointer = [](CUdeviceptr* out, void* start, unsigned /*flags*/) {
        return call([=] {
            return machine().regionOf(*out = toAddress(start)) != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
        });
    };
}

void addCopies(Driver& cu) {
    cu.MemcpyAsync = [](CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
        return copyRows({to}, {from}, bytes, 1, stream, false);
    };
    cu.MemcpyPeerAsync = [](CUdeviceptr to, CUcontext /*toContext*/, CUdeviceptr from, CUcontext /*fromContext*/,
                            std::size_t bytes,
                            CUstream stream) { return copyRows({to}, {from}, bytes, 1, stream, true); };
    cu.Memcpy2DAsync = [](const CUDA_MEMCPY2D* copy, CUstream stream) {
        return copyRows({copy->dstDevice, copy->dstPitch}, {copy->srcDevice, copy->srcPitch}, copy->WidthInBytes,
                        copy->Height, stream, false);
    };
    cu.Memcpy3DPeerAsync = [](const CUDA_MEMCPY3D_PEER* copy, CUstream stream) {
        return copyRows({copy->dstDevice, copy->dstPitch}, {copy->srcDevice, copy->srcPitch}, copy->WidthInBytes,
                        copy->Height, stream, true);
    };
    cu.MemsetD8Async = set<unsigned char>;
    cu.MemsetD16Async = set<unsigned short>;
    cu.MemsetD32Async = set<unsigned>;
    cu.MemPrefetchAsync = [](CUdeviceptr address, std::size_t bytes, CUmemLocation /*to*/, unsigned /*flags*/,
                             CUstream /*stream*/) { return hint(address, bytes); };
    cu.MemAdvise = [](CUdeviceptr address, std::size_t bytes, CUmem_advise /*advice*/, CUmemLocation /*where*/) {
        return hint(address, bytes);
    };
}

} // namespace

Region* Machine::regionOf(std::uintptr_t address, std::size_t bytes) {
    auto at = regions.upper_bound(address);
    if (at == regions.begin()) {
        return nullptr;
    }
    --at;
    return address + bytes <= at->first + at->second.bytes ? &at->second : nullptr;
}

void Machine::releaseRegion(std::uintptr_t address) {
    const Region region = regions.extract(address).mapped();
    (region.kind == Kind::device ? devices.at(static_cast<std::size_t>(region.device)).used : hostBytes) -=
        region.bytes;
    if (region.kind != Kind::registered) {
        giveAddresses(address, region.bytes);
    }
}

// It leaves out what the library keeps to wait with: a few bytes with each context, and the signals of each other
// process.
Machine::Holdings Machine::holdings() {
    const Unobserved unobserved;
    const std::scoped_lock lock(mutex);
    Holdings all{devices[0].used + devices[1].used + hostBytes, regions.size() + reservations.size() + pages.size()};
    for (const auto& [address, region] : regions) {
        if ((region.kind == Kind::hostAllocated && region.bytes <= 8) ||
            (region.kind == Kind::registered && region.bytes == Mila::Dnn::Compute::Detail::signalBytes)) {
            all = {all.bytes - region.bytes, all.objects - 1};
        }
    }
    return all;
}

int Machine::deviceOf(const void* pointer) {
    const Unobserved unobserved;
    const std::scoped_lock lock(mutex);
    const Region* region = regionOf(toAddress(pointer));
    return region != nullptr ? region->device : -1;
}

bool Machine::reachable(const void* pointer, int device) {
    const Unobserved unobserved;
    const std::scoped_lock lock(mutex);
    const Region* region = regionOf(toAddress(pointer));
    if (region == nullptr || region->kind == Kind::mapped) {
        return region != nullptr && region->readers.contains(device);
    }
    return region->kind != Kind::device || region->device == device ||
           devices.at(static_cast<std::size_t>(region->device)).peers.contains(device);
}

void addMemoryFunctions(Driver& cu) {
    addVirtualMemory(cu);
    addSharing(cu);
    addCopies(cu);
    cu.MemAlloc = [](CUdeviceptr* out, std::size_t bytes) { return allocate(out, bytes, Kind::device); };
    cu.MemAllocManaged = [](CUdeviceptr* out, std::size_t bytes, unsigned /*flags*/) {
        require(machine().concurrentManagedAccess, "the host will fault on this managed memory while any kernel runs");
        return allocate(out, bytes, Kind::managed);
    };
    cu.MemHostAlloc = [](void** out, std::size_t bytes, unsigned /*flags*/) {
        return allocate(out, bytes, Kind::hostAllocated);
    };
    cu.MemFree = [](CUdeviceptr address) { return release(address); };
    cu.MemFreeHost = cu.MemHostUnregister = [](void* start) { return release(toAddress(start)); };
    cu.MemHostRegister = [](void* start, std::size_t bytes, unsigned /*flags*/) {
        return unlessHeldUp([=] {
            if (const CUresult result =
                    machine().hostRegister ? machine().forbiddenInCapture() : CUDA_ERROR_NOT_SUPPORTED;
                result != CUDA_SUCCESS) {
                return result;
            }
            machine().hostBytes += bytes;
            return machine().regions.emplace(toAddress(start),
                                             Region{Kind::registered, bytes, current().ordinal, {}, nullptr}),
                   CUDA_SUCCESS;
        });
    };
    cu.MemGetInfo = [](std::size_t* free, std::size_t* total) {
        return call([=] { return *free = (*total = deviceBytes) - current().used, CUDA_SUCCESS; });
    };
    cu.PointerGetAttributes = [](unsigned count, CUpointer_attribute* asked, void** out, CUdeviceptr address) {
        return reliably([=] {
            const Region* region = machine().regionOf(address);
            for (unsigned i = 0; i < count && region != nullptr; ++i) {
                if (asked[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
                    *static_cast<unsigned*>(out[i]) =
                        region->kind > Kind::managed ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
                } else if (asked[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED) {
                    *static_cast<unsigned*>(out[i]) = region->kind == Kind::managed ? 1 : 0;
                } else if (asked[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE) {
                    *static_cast<std::size_t*>(out[i]) = region->bytes;
                } else {
                    *static_cast<CUdeviceptr*>(out[i]) = std::prev(machine().regions.upper_bound(address))->first;
                }
            }
            return CUDA_SUCCESS;
        });
    };
    cu.PointerGetAttribute = [](void* out, CUpointer_attribute attribute, CUdeviceptr address) {
        return call([=] {
            const Region* region = machine().regionOf(address);
            if (region != nullptr && attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
                return *static_cast<CUdeviceptr*>(out) = address, CUDA_SUCCESS;
            }
            if (region != nullptr && attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) {
                return *static_cast<CUdeviceptr*>(out) = std::prev(machine().regions.upper_bound(address))->first,
                       CUDA_SUCCESS;
            }
            return region != nullptr ? (*static_cast<int*>(out) = region->device, CUDA_SUCCESS)
                                     : CUDA_ERROR_INVALID_VALUE;
        });
    };
}

} // namespace Simulated
