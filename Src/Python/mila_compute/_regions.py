"""Regions of the device pools, and sleep."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mila_compute._c import Resource

Progress = Callable[[int, int], object]


class Statistics(NamedTuple):
    """A device pool's or a region's figures, in bytes."""

    live: int
    peak_live: int
    held: int
    peak_held: int


_LONGEST_NAME = 4096
_named: dict[str, object] = {}
users: set[str] = set()  # The libraries that allocate from the pools.


def _find(name: str | None) -> object:
    if name is not None and name not in _named:
        raise ValueError(f"there is no region {name!r}, only {sorted(_named)}")
    return None if name is None else _named[name]


@functools.cache
def _resource(name: str | None, device: int) -> Resource:
    from mila_compute._c import Resource

    return Resource(_find(name), device)


def _resources(name: str | None, device: int | None) -> list[Resource]:
    from mila_compute._core import active_devices

    _find(name)
    return [_resource(name, ordinal) for ordinal in (active_devices() if device is None else [device])]


@contextlib.contextmanager
def inside(place: object) -> Iterator[None]:
    """Send this thread's allocations to a region that `_core` has opened, or with None to the pool itself."""
    from mila_compute._core import enter_region

    outer = enter_region(place)
    try:
        yield
    finally:
        enter_region(outer)


def region(name: str | None, *, segments: bool = False) -> contextlib._GeneratorContextManager[None]:
    """Put the tensors and arrays that this thread makes inside a `with` block in the region of that name.

    None stands for no region. With `segments` it is plain cudaMalloc memory, which cannot sleep.
    Raises RuntimeError unless PyTorch or CuPy has been switched over.
    """
    from mila_compute._core import open_region

    if not users:
        raise RuntimeError("neither PyTorch nor CuPy uses the pool yet: import one, and switch it over")
    if name is not None:
        if not 0 < len(name.encode()) <= _LONGEST_NAME:
            raise ValueError(f"a region's name must have 1 to {_LONGEST_NAME} bytes")
        _named[name] = open_region(name, segments)
    return inside(_find(name))


def sleep(
    name: str | None = None, *, discard: bool = False, device: int | None = None, progress: Progress | None = None
) -> None:
    """Give back the GPU memory of a region, or of the whole pool, on one device or on all. Addresses stay.

    The contents are saved to the host, unless `discard`. `progress(done, total)` gets bytes.
    Raises MemoryError, and changes nothing on that device, if the host has no room.
    """
    for resource in _resources(name, device):
        resource.sleep(discard, progress)


def wake(
    name: str | None = None, *, keep_copy: bool = False, device: int | None = None, progress: Progress | None = None
) -> None:
    """Undo `sleep`. With `keep_copy` the host's memory stays, and makes the next sleep faster.

    Raises MemoryError, and loses nothing, if the GPU has no room.
    """
    for resource in _resources(name, device):
        resource.wake(keep_copy, progress)


def asleep(name: str | None = None, *, device: int | None = None) -> bool:
    """Return whether a region, or the whole pool, sleeps on that device or on any."""
    return any(resource.asleep() for resource in _resources(name, device))


def statistics(device: int = 0, *, region: str | None = None) -> Statistics:
    """Return the figures of a device's pool, for all who use it and with its regions; or those of one region."""
    now = _resource(region, device).statistics()
    return Statistics(now.live, now.peak_live, now.held, now.peak_held)


def set_limit(name: str, limit: int | None, *, device: int = 0) -> None:
    """Set the most bytes that a region may hold on a device. None removes the limit."""
    _resource(str(name), device).set_limit(limit)


def trim(device: int = 0) -> None:
    """Give a device's unused memory back."""
    _resource(None, device).trim()
