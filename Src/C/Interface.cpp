// mila_compute.h, over the C++ interface.
#include <Mila/Compute/Platform/Compiler.hpp>
#define MILA_API MILA_COMPUTE_EXPORT

#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Platform/ProgressReports.hpp>
#include <Mila/Compute/Tensor/Copy.hpp>

#include <mila_compute.h>

#include "Handles.hpp"

using namespace Mila::Dnn::Compute;

// NOLINTBEGIN(readability-identifier-naming): the names are C's.
namespace {

/// Reporting an error must need no memory.
thread_local constinit std::array<char, 1024> lastError{};

template <std::size_t Size> void copyText(std::string_view text, std::span<char, Size> to) noexcept {
    to[text.copy(to.data(), Size - 1)] = 0;
}

mila_status failWith(mila_status status, const std::exception& error) noexcept {
    copyText(error.what(), std::span(lastError));
    return status;
}

template <class Action> mila_status guarded(const Action& action) noexcept {
    try {
        action();
        return MILA_OK;
    } catch (const std::bad_alloc& error) {
        return failWith(MILA_ERROR_OUT_OF_MEMORY, error);
    } catch (const CudaError& error) {
        return failWith(MILA_ERROR_CUDA, error);
    } catch (const std::invalid_argument& error) {
        return failWith(MILA_ERROR_ARGUMENT, error);
    } catch (const std::length_error& error) {
        return failWith(MILA_ERROR_ARGUMENT, error);
    } catch (const std::logic_error& error) {
        return failWith(MILA_ERROR_STATE, error);
    } catch (const std::exception& error) {
        return failWith(MILA_ERROR_OTHER, error);
    }
}

template <class T> T& given(T* pointer, const char* name) {
    return pointer != nullptr ? *pointer : throw std::invalid_argument(std::string("`") + name + "` is NULL");
}

template <class Action> mila_status onResource(const mila_resource* resource, const Action& action) noexcept {
    return guarded([&] { std::visit(action, given(resource, "resource").handle); });
}

constinit const StreamRef noStream;

const StreamRef& streamOf(const mila_stream* stream) noexcept {
    return stream != nullptr ? static_cast<const StreamRef&>(*stream) : noStream;
}

Detail::ResourceForC handleFor(mila_memory memory, [[maybe_unused]] int device) {
    switch (memory) {
    case MILA_MEMORY_CPU:
        return CpuMemoryResource();
#if MILA_COMPUTE_HAS_CUDA
    case MILA_MEMORY_PINNED:
        return CudaPinnedMemoryResource(device);
    case MILA_MEMORY_MANAGED:
        return CudaManagedMemoryResource(device);
    case MILA_MEMORY_DEVICE:
        return CudaDeviceMemoryResource(device);
#else
    case MILA_MEMORY_PINNED:
    case MILA_MEMORY_MANAGED:
    case MILA_MEMORY_DEVICE:
        Detail::refuseWithoutCuda();
#endif
    }
    throw std::invalid_argument("`memory` is no mila_memory");
}

template <class T> AnyView bytesAt(T* start, std::size_t bytes, const mila_resource* resource, const char* name) {
    const auto kindOf = []<class R>(const R& /*handle*/) { return memoryKindOf<R>; };
    return {bytes != 0 ? &given(start, name) : start, ElementType::uint8,
            resource != nullptr ? std::visit(kindOf, resource->handle) : MemoryKind::cpu, bytes};
}

Progress reportingTo(mila_progress progress, void* context) {
    return progress == nullptr ? Progress() : Detail::nowAndThen([=](std::size_t done, std::size_t total) {
        if (progress(done, total, context) != 0) {
            throw std::runtime_error("the progress function called it off");
        }
    });
}

} // namespace

const char* mila_version() { return MILA_COMPUTE_VERSION; }
const char* mila_last_error() { return lastError.data(); }

mila_status mila_device_count(int* count) {
    return guarded([=] { given(count, "count") = cudaDeviceCount(); });
}

mila_status mila_device_describe(int device, mila_device_info* info) {
    return guarded([=] {
        const CudaDeviceProps& props = CudaDeviceProps::of(device);
        given(info, "info") = {{}, props.major, props.minor, props.multiProcessorCount, props.totalGlobalMem};
        copyText(props.name, std::span(info->name));
    });
}

mila_status mila_device_attribute(int device, int attribute, int* value) {
    return guarded([=] {
        const auto answer = CudaDeviceProps::of(device).attribute(static_cast<CudaDeviceAttribute>(attribute));
        given(value, "value") =
            answer ? *answer
                   : throw std::invalid_argument("the device does not answer attribute " + std::to_string(attribute));
    });
}

#if MILA_COMPUTE_HAS_CUDA
mila_status mila_stream_create(int device, mila_stream** stream) {
    return guarded([=] {
        mila_stream*& result = given(stream, "stream");
        result = new mila_stream{Stream(device)};
    });
}

mila_status mila_stream_adopt(CUstream_st* handle, int device, mila_stream** stream) {
    return guarded([=] {
        mila_stream*& result = given(stream, "stream");
        result = new mila_stream{Stream::adopt(handle, device)};
    });
}

mila_status mila_stream_synchronize(const mila_stream* stream) {
    return guarded([=] { Detail::synchronize(streamOf(stream), stream != nullptr ? stream->device() : 0); });
}
#else
mila_status mila_stream_create(int /*device*/, mila_stream** /*stream*/) { return guarded(Detail::refuseWithoutCuda); }
mila_status mila_stream_adopt(CUstream_st* /*handle*/, int /*device*/, mila_stream** /*stream*/) {
    return guarded(Detail::refuseWithoutCuda);
}
mila_status mila_stream_synchronize(const mila_stream* /*stream*/) { return MILA_OK; }
#endif

CUstream_st* mila_stream_handle(const mila_stream* stream) { return streamOf(stream).get(); }
void mila_stream_destroy(mila_stream* stream) { delete stream; }

mila_status mila_resource_open(mila_memory memory, int device, mila_resource** resource) {
    return guarded([=] {
        mila_resource*& result = given(resource, "resource");
        result = new mila_resource{handleFor(memory, device)};
    });
}

mila_status mila_region_open(const mila_resource* parent, const char* name, mila_resource** region) {
    return onResource(parent, [=]<class R>(const R& handle) {
        mila_resource*& result = given(region, "region");
        if constexpr (std::same_as<R, CpuMemoryResource> || std::same_as<R, CudaDeviceMemoryResource>) {
            result = new mila_resource{Region(&given(name, "name"), handle)};
        } else {
            throw std::invalid_argument("only the pools of device and CPU memory have regions");
        }
    });
}

void mila_resource_close(mila_resource* resource) { delete resource; }

mila_status mila_allocate(const mila_resource* resource, size_t bytes, const mila_stream* stream, void** block) {
    return onResource(resource, [=](const auto& handle) {
        void*& result = given(block, "block");
        result = handle.allocateAsync(bytes, streamOf(stream));
    });
}

mila_status mila_free(const mila_resource* resource, void* block, size_t bytes, const mila_stream* stream) {
    static_assert(MILA_UNKNOWN_SIZE == unknownSize);
    return onResource(resource, [=](const auto& handle) { handle.deallocateAsync(block, bytes, streamOf(stream)); });
}

mila_status mila_record_use(const mila_resource* resource, const void* block, const mila_stream* stream) {
    return onResource(resource, [=](const auto& handle) { handle.recordUse(block, streamOf(stream)); });
}

mila_status mila_copy(void* to, const mila_resource* to_resource, const void* from, const mila_resource* from_resource,
                      size_t bytes, const mila_stream* stream) {
    return guarded([=] {
        copy(bytesAt(static_cast<const std::byte*>(from), bytes, from_resource, "from"),
             bytesAt(static_cast<std::byte*>(to), bytes, to_resource, "to"), streamOf(stream));
    });
}

mila_status mila_get_statistics(const mila_resource* resource, mila_statistics* statistics) {
    return onResource(resource, [=](const PooledResource& handle) {
        const MemoryStatistics now = handle.statistics();
        given(statistics, "statistics") = {now.liveBytes,  now.peakLiveBytes, now.heldBytes,   now.peakHeldBytes,
                                           now.liveBlocks, now.allocations,   now.driverCalls, now.invalidFrees};
    });
}

mila_status mila_reset_peaks(const mila_resource* resource) {
    return onResource(resource, [](const PooledResource& handle) { handle.resetPeaks(); });
}

mila_status mila_set_limit(const mila_resource* resource, size_t bytes) {
    return onResource(resource, [=](const PooledResource& handle) { handle.setLimit(bytes); });
}

mila_status mila_trim(const mila_resource* resource) {
    return onResource(resource, [](const auto& handle) { handle.trim(); });
}

mila_status mila_sleep(const mila_resource* resource, int discard_contents, mila_progress progress, void* context) {
    return onResource(resource, [=](const PooledResource& handle) {
        handle.sleep(discard_contents != 0 ? Contents::discard : Contents::save, reportingTo(progress, context));
    });
}

mila_status mila_wake(const mila_resource* resource, int keep_host_copy, mila_progress progress, void* context) {
    return onResource(resource, [=](const PooledResource& handle) {
        handle.wake(keep_host_copy != 0 ? HostCopy::keep : HostCopy::release, reportingTo(progress, context));
    });
}

mila_status mila_asleep(const mila_resource* resource, int* asleep) {
    return onResource(resource,
                      [=](const PooledResource& handle) { given(asleep, "asleep") = handle.asleep() ? 1 : 0; });
}
// NOLINTEND(readability-identifier-naming)
