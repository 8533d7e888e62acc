"""CuPy's allocator hook."""

import contextlib
import gc
from typing import NoReturn

import cupy
from cupy_backends.cuda.stream import get_default_stream_ptr

from mila_compute._cupy_blocks import bind


def _refuse(size: int, live: int, limit: int) -> NoReturn:
    raise cupy.cuda.memory.OutOfMemoryError(size, live, limit)


def _collect() -> None:
    gc.collect()
    gc.collect()  # For what the first one's finalizers let go of.


def _nothing() -> object:
    return cupy.cuda.MemoryPointer(cupy.cuda.Memory(0), 0)


def install() -> None:
    """Replace CuPy's pool, and give back what that has cached. This does not start CUDA."""
    cuda, pool = cupy.cuda, cupy.get_default_memory_pool()
    streams = cuda.get_current_stream, "ptr", "device_id", cuda.Stream, get_default_stream_ptr()
    memory = cuda.UnownedMemory, cuda.MemoryPointer, _nothing, pool.get_limit, _collect, _refuse
    cuda.set_allocator(bind(*streams, *memory, cuda.runtime.CUDARuntimeError))
    with contextlib.suppress(cuda.driver.CUDADriverError):  # CUDA has not started.
        if cuda.driver.ctxGetCurrent():
            pool.free_all_blocks()
