"""CuPy's allocator hook."""

from typing import NoReturn

import cupy

from mila_compute._cupy_blocks import bind


def _refuse(size: int, live: int) -> NoReturn:
    raise cupy.cuda.memory.OutOfMemoryError(size, live)


def install() -> None:
    """Replace CuPy's pool, and give back what that has cached."""
    cuda = cupy.cuda
    cuda.set_allocator(bind(cuda.get_current_stream, "ptr", cuda.UnownedMemory, cuda.MemoryPointer, _refuse))
    cupy.get_default_memory_pool().free_all_blocks()
