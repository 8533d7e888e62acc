"""What the disk and the system's cache do with a checkpoint's files."""

import contextlib
import ctypes
import functools
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

THREADS, CHUNK, HUGE_PAGE = 16, 4 << 20, 2 << 20


def evict(folder: Path) -> None:
    os.sync()
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def huge_buffer() -> memoryview:
    """One chunk on huge pages, with which direct reads and writes are fastest."""
    memory = mmap.mmap(-1, CHUNK + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # The system has none.
        memory.madvise(mmap.MADV_HUGEPAGE)
    lead = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % HUGE_PAGE
    return memoryview(memory)[lead : lead + CHUNK]


def read_rate(folder: Path, flags: int = 0) -> float:
    """Read all the files on several threads, and return the GB/s."""

    def read(path: Path, thread: int) -> int:
        descriptor, buffer = os.open(path, os.O_RDONLY | flags), huge_buffer()
        done = sum(
            os.preadv(descriptor, [buffer], at) for at in range(thread * CHUNK, path.stat().st_size, THREADS * CHUNK)
        )
        os.close(descriptor)
        return done

    start = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as threads:
        total = sum(sum(threads.map(read, [path] * THREADS, range(THREADS))) for path in folder.iterdir())
    return total / 1e9 / (time.perf_counter() - start)


def cold_rate(folder: Path) -> float:
    """The better of reading through the cache and past it."""
    rates = []
    for flags in (0, os.O_DIRECT):
        evict(folder)
        rates.append(read_rate(folder, flags))
    return max(rates)


def write_rate(path: Path, size: int) -> float:
    """Write a file on several threads and wait for the disk. Return the better GB/s, through the cache or past it."""
    buffer, rates = huge_buffer(), []
    buffer[:] = os.urandom(CHUNK)
    for flags in (0, os.O_DIRECT):
        descriptor, start = os.open(path, os.O_WRONLY | os.O_CREAT | flags), time.perf_counter()
        os.posix_fallocate(descriptor, 0, size)
        with ThreadPoolExecutor(THREADS) as threads:
            total = sum(threads.map(functools.partial(os.pwrite, descriptor, buffer), range(0, size, CHUNK)))
        os.fsync(descriptor)
        rates.append(total / 1e9 / (time.perf_counter() - start))
        os.close(descriptor)
        path.unlink()
    return max(rates)
