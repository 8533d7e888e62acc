#include <Support/ScarceMemory.hpp>

#include <cstdlib>
#include <new>

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
    return ScarceMemory::strikes() ? nullptr : std::malloc(bytes + (bytes == 0 ? 1 : 0));
}

void* operator new(std::size_t bytes) {
    void* block = operator new(bytes, std::nothrow);
    return block != nullptr ? block : throw std::bad_alloc();
}

void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, std::size_t /*bytes*/) noexcept { std::free(block); }
void operator delete(void* block, const std::nothrow_t& /*tag*/) noexcept { std::free(block); }
