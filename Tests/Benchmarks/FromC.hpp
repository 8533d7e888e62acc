// A resource through the shared library of the C interface.
#pragma once

#include <Benchmarks/Measure.hpp>

#include <mila_compute.h>

/// On the CPU, its streams are null.
template <auto Memory> struct FromC {
    explicit FromC(std::size_t count) : streams(count) {
        require(mila_resource_open(Memory, 0, &resource));
        for (mila_stream*& stream : streams) {
            require(Memory != MILA_MEMORY_CPU ? mila_stream_create(0, &stream) : MILA_OK);
        }
    }
    FromC(const FromC&) = delete;
    FromC& operator=(const FromC&) = delete;

    ~FromC() {
        std::ranges::for_each(streams, mila_stream_destroy);
        if constexpr (Memory != MILA_MEMORY_CPU) {
            mila_trim(resource);
        }
        mila_resource_close(resource);
    }

    [[nodiscard]] void* allocate(std::size_t bytes, std::size_t stream) const {
        void* block = nullptr;
        require(mila_allocate(resource, bytes, streamOf(stream), &block));
        return block;
    }

    void deallocate(void* block, std::size_t bytes, std::size_t stream) const {
        require(mila_free(resource, block, bytes, streamOf(stream)));
    }

    [[nodiscard]] mila_stream* streamOf(std::size_t index) const {
        return Memory != MILA_MEMORY_CPU ? streams[index] : nullptr;
    }

    mila_resource* resource = nullptr;
    std::vector<mila_stream*> streams;
};
