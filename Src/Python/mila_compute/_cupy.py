"""CuPy's allocator hooks, and the pools that it shows its users."""

import contextlib
import gc
from typing import NamedTuple, NoReturn

import cupy
from cupy import cuda
from cupy_backends.cuda.stream import get_default_stream_ptr

from mila_compute._core import allocate_pinned, cupy_allocator, cupy_figures, pinned_holes, trim_pinned
from mila_compute._regions import trim

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


def _refuse(size: int, live: int, limit: int) -> NoReturn:
    raise cuda.memory.OutOfMemoryError(size, live, limit)


def _collect() -> None:
    gc.collect()
    gc.collect()  # For what the first one's finalizers let go of.


def _nothing() -> object:
    return cuda.MemoryPointer(cuda.Memory(0), 0)


class MemoryPool(cuda.MemoryPool):  # type: ignore[misc]
    """The current device's pool, as CuPy's default one. The one that it replaces keeps the limit and older arrays."""

    def __init__(self, former: cuda.MemoryPool) -> None:
        super().__init__()
        self._former = former
        self.set_limit, self.get_limit = former.set_limit, former.get_limit
        streams = cuda.get_current_stream, "ptr", "device_id", cuda.Stream, get_default_stream_ptr()
        memory = cuda.UnownedMemory, cuda.MemoryPointer, _nothing, former.get_limit, _collect, _refuse
        self.malloc = cupy_allocator(*streams, *memory, cuda.runtime.CUDARuntimeError)

    def used_bytes(self) -> int:
        """Return what CuPy's live arrays take."""
        return int(cupy_figures(False)[0] + self._former.used_bytes())

    def total_bytes(self) -> int:
        """Return what the pool holds, without what others have live in it."""
        return int(cupy_figures(False)[1] + self._former.total_bytes())

    def free_bytes(self) -> int:
        """Return what the pool holds and nobody uses."""
        used, total, _ = cupy_figures(False)
        return int(total - used + self._former.free_bytes())

    def n_free_blocks(self) -> int:
        """Return in how many runs that lies."""
        return int(cupy_figures(True)[2] + self._former.n_free_blocks())

    def free_all_blocks(self, stream: object = None) -> None:
        """Give back all unused memory. Streams share it, so `stream` leaves none out."""
        self._former.free_all_blocks(stream)
        trim(cuda.runtime.getDevice())


class _PinnedMemory(NamedTuple):
    ptr: int
    owner: object
    size: int


class PinnedMemoryPool(cuda.PinnedMemoryPool):  # type: ignore[misc]
    """The pool of pinned memory, as CuPy's default one."""

    def __init__(self, former: cuda.PinnedMemoryPool) -> None:
        super().__init__()
        self._former = former

    def malloc(self, size: int) -> object:
        """Return a PinnedMemoryPointer."""
        if (block := allocate_pinned(size)) is None:
            raise cuda.runtime.CUDARuntimeError(_OUT_OF_MEMORY)
        return cuda.PinnedMemoryPointer(_PinnedMemory(block[0], block[1], size), 0)

    def n_free_blocks(self) -> int:
        """Return in how many runs the unused memory lies."""
        return int(pinned_holes() + self._former.n_free_blocks())

    def free_all_blocks(self) -> None:
        """Give back all unused memory."""
        self._former.free_all_blocks()  # Which also lets go of the blocks whose copies have ended.
        trim_pinned()


def install() -> None:
    """Replace CuPy's pools, and give back what those have cached. This does not start CUDA."""
    if not isinstance(former := cupy.get_default_memory_pool(), MemoryPool):
        former_pinned = cupy.get_default_pinned_memory_pool()
        cupy._default_memory_pool = MemoryPool(former)
        cupy._default_pinned_memory_pool = PinnedMemoryPool(former_pinned)
        with contextlib.suppress(cuda.driver.CUDADriverError):  # CUDA has not started.
            if cuda.driver.ctxGetCurrent():
                former.free_all_blocks()
                former_pinned.free_all_blocks()
    cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    cuda.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)
