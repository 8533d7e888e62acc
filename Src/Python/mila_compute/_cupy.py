"""CuPy's allocator hook."""

import ctypes
import weakref

import cupy

from mila_compute import statistics
from mila_compute._native import call


class _Block:
    """Stands for a block's life. CuPy holds it for as long as an array uses the memory."""


def _free(device: int, block: ctypes.c_void_p, stream: cupy.cuda.Stream) -> None:
    call("milaFree", device, block, ctypes.c_void_p(stream.ptr))


def _allocate(size: int) -> cupy.cuda.MemoryPointer:
    device = cupy.cuda.runtime.getDevice()
    stream = cupy.cuda.get_current_stream()
    block = ctypes.c_void_p()
    call("milaAllocate", device, ctypes.c_size_t(size), ctypes.c_void_p(stream.ptr), ctypes.byref(block))
    if block.value is None:
        raise cupy.cuda.memory.OutOfMemoryError(size, statistics(device).live)
    owner = _Block()
    weakref.finalize(owner, _free, device, block, stream)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.value, size, owner, device), 0)


def install() -> None:
    """Replace CuPy's pool, and give back what that has cached."""
    cupy.cuda.set_allocator(_allocate)
    cupy.get_default_memory_pool().free_all_blocks()
