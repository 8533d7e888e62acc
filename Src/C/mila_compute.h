/* MilaCompute for C99, and for C++ before C++20.
 *
 * It reaches the same pools as the C++ interface does in the same process, and its calls mean what those of the same
 * name mean there. All are thread-safe. After one has failed, `mila_last_error` names the cause.
 */
#ifndef MILA_COMPUTE_H
#define MILA_COMPUTE_H

/* NOLINTBEGIN(modernize-*,performance-enum-size,readability-identifier-naming,cppcoreguidelines-*): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifndef MILA_API /* The library defines it, to export these. */
#define MILA_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st; /* What a `cudaStream_t` points at. */

typedef enum mila_status {
    MILA_OK = 0,
    MILA_ERROR_ARGUMENT = 1,
    MILA_ERROR_OUT_OF_MEMORY = 2,
    MILA_ERROR_CUDA = 3, /* There is no driver, no such device, or a call of CUDA's failed. */
    MILA_ERROR_STATE = 4, /* The call cannot be made now, as when the memory sleeps. */
    MILA_ERROR_OTHER = 5
} mila_status;

/* The release, such as "0.1.8". */
MILA_API const char* mila_version(void);

/* The message of this thread's last call that failed. It holds until the next one fails. */
MILA_API const char* mila_last_error(void);

/* Devices */

typedef struct mila_device_info {
    char name[256];
    int major; /* The compute capability. */
    int minor;
    int multiprocessors;
    size_t total_bytes;
} mila_device_info;

MILA_API mila_status mila_device_count(int* count);
MILA_API mila_status mila_device_describe(int device, mila_device_info* info);

/* `attribute` is a `cudaDeviceAttr`. It fails for one that the device does not answer. */
MILA_API mila_status mila_device_attribute(int device, int attribute, int* value);

/* Streams. Wherever one is taken, NULL stands for none: the call is then ordered with all work. */

typedef struct mila_stream mila_stream;

MILA_API mila_status mila_stream_create(int device, mila_stream** stream);

/* For a `cudaStream_t` of yours, which must outlive the result. A null one is the device's legacy stream. */
MILA_API mila_status mila_stream_adopt(struct CUstream_st* handle, int device, mila_stream** stream);

MILA_API struct CUstream_st* mila_stream_handle(const mila_stream* stream);
MILA_API mila_status mila_stream_synchronize(const mila_stream* stream);

/* The stream may be busy, and its blocks live. NULL is ignored, as it is by `mila_resource_close`. */
MILA_API void mila_stream_destroy(mila_stream* stream);

/* Resources: handles on the pools, and on regions of them. Blocks outlive the handle of a pool. */

typedef enum mila_memory {
    MILA_MEMORY_CPU = 0,
    MILA_MEMORY_PINNED = 1,
    MILA_MEMORY_MANAGED = 2,
    MILA_MEMORY_DEVICE = 3
} mila_memory;

typedef struct mila_resource mila_resource;

MILA_API mila_status mila_resource_open(mila_memory memory, int device, mila_resource** resource);

/* A region of device or CPU memory. Once it is closed, its parent can free its remaining blocks. */
MILA_API mila_status mila_region_open(const mila_resource* parent, const char* name, mila_resource** region);

MILA_API void mila_resource_close(mila_resource* resource);

/* For a size that a free does not know, and for no limit. */
#define MILA_UNKNOWN_SIZE SIZE_MAX

/* A block for work on the stream. */
MILA_API mila_status mila_allocate(const mila_resource* resource, size_t bytes, const mila_stream* stream,
                                   void** block);

/* Frees a block after the work on the stream and on the block's own. A wrong free is reported on stderr, and ignored.
 */
MILA_API mila_status mila_free(const mila_resource* resource, void* block, size_t bytes, const mila_stream* stream);

/* Call it before another stream uses a block. */
MILA_API mila_status mila_record_use(const mila_resource* resource, const void* block, const mila_stream* stream);

/* Copies between the memories of two resources, or with NULL from or to any host memory. They may overlap.
 * As with your own kernels, a block of another stream needs `mila_record_use` first.
 */
MILA_API mila_status mila_copy(void* to, const mila_resource* to_resource, const void* from,
                               const mila_resource* from_resource, size_t bytes, const mila_stream* stream);

typedef struct mila_statistics {
    size_t live_bytes;
    size_t peak_live_bytes;
    size_t held_bytes;
    size_t peak_held_bytes;
    size_t live_blocks;
    uint64_t allocations;
    uint64_t driver_calls;
    uint64_t invalid_frees;
} mila_statistics;

MILA_API mila_status mila_get_statistics(const mila_resource* resource, mila_statistics* statistics);
MILA_API mila_status mila_reset_peaks(const mila_resource* resource);
MILA_API mila_status mila_set_limit(const mila_resource* resource, size_t bytes);
MILA_API mila_status mila_trim(const mila_resource* resource);

/* It is told the bytes done and in all, every 50 ms and at the end. A result other than 0 calls the work off. */
typedef int (*mila_progress)(size_t done, size_t total, void* context);

/* Gives back every page and keeps the addresses, and the reverse. `progress` may be NULL. */
MILA_API mila_status mila_sleep(const mila_resource* resource, int discard_contents, mila_progress progress,
                                void* context);
MILA_API mila_status mila_wake(const mila_resource* resource, int keep_host_copy, mila_progress progress,
                               void* context);
MILA_API mila_status mila_asleep(const mila_resource* resource, int* asleep);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size,readability-identifier-naming,cppcoreguidelines-*) */

#endif
