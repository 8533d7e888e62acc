"""The calls of mila_compute.h that concern a device's pool or a region of it."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from mila_compute import _core
from mila_compute._regions import Progress

_DEVICE_MEMORY, _OUT_OF_MEMORY, _NO_LIMIT = 3, 2, c_size_t(-1).value


class Statistics(ctypes.Structure):
    """mila_statistics."""

    _fields_ = [
        *((name, c_size_t) for name in ("live", "peak_live", "held", "peak_held", "live_blocks")),
        *((name, c_uint64) for name in ("allocations", "driver_calls", "invalid_frees")),
    ]


_library = ctypes.CDLL(_core.__file__)
_library.mila_last_error.restype = c_char_p
_library.mila_resource_open.argtypes = c_int, c_int, POINTER(c_void_p)
_library.mila_get_statistics.argtypes = c_void_p, POINTER(Statistics)
_library.mila_asleep.argtypes = c_void_p, POINTER(c_int)
_library.mila_set_limit.argtypes = c_void_p, c_size_t
_library.mila_trim.argtypes = (c_void_p,)
_library.mila_sleep.argtypes = _library.mila_wake.argtypes = c_void_p, c_int, c_void_p, ctypes.py_object


def _check(status: int) -> None:
    if status:
        message = _library.mila_last_error().decode(errors="replace")
        raise MemoryError(message) if status == _OUT_OF_MEMORY else RuntimeError(message)


def _with_progress(call: Callable[..., int], handle: c_void_p, choice: bool, progress: Progress | None) -> None:
    # A callback of ctypes' would lose a KeyboardInterrupt, so the compiled part has one. It adds what was raised.
    context: list[Any] = [progress]
    status = call(handle, bool(choice), None if progress is None else _core.progress_function(), context)
    if len(context) > 1:
        raise context.pop()
    _check(status)


class Resource:
    """A handle, which lasts as long as the process."""

    def __init__(self, region: object, device: int) -> None:
        self._handle = c_void_p(None if region is None else _core.region_handle(region, device))
        if region is None:
            if c_int(device).value != device:
                raise OverflowError(f"there is no CUDA device {device}")
            _check(_library.mila_resource_open(_DEVICE_MEMORY, device, byref(self._handle)))

    def statistics(self) -> Statistics:
        _check(_library.mila_get_statistics(self._handle, figures := Statistics()))
        return figures

    def asleep(self) -> bool:
        _check(_library.mila_asleep(self._handle, answer := c_int()))
        return bool(answer)

    def set_limit(self, limit: int | None) -> None:
        if limit is not None and c_size_t(limit).value != limit:
            raise OverflowError(f"a limit cannot be {limit} bytes")
        _check(_library.mila_set_limit(self._handle, _NO_LIMIT if limit is None else limit))

    def trim(self) -> None:
        _check(_library.mila_trim(self._handle))

    def sleep(self, discard: bool, progress: Progress | None) -> None:
        _with_progress(_library.mila_sleep, self._handle, discard, progress)

    def wake(self, keep_copy: bool, progress: Progress | None) -> None:
        _with_progress(_library.mila_wake, self._handle, keep_copy, progress)
