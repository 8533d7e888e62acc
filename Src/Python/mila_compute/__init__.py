"""MilaCompute's GPU memory pool, for PyTorch and CuPy."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import NamedTuple

from mila_compute._native import call

__all__ = ["Statistics", "capturing", "statistics", "trim", "use_in_cupy", "use_in_pytorch"]


class Statistics(NamedTuple):
    """A device pool's figures, in bytes."""

    live: int
    peak_live: int
    held: int
    peak_held: int


def use_in_pytorch() -> None:
    """Make PyTorch allocate from the pool. Raises RuntimeError after its first use of CUDA."""
    call("milaUseInPyTorch")


def use_in_cupy() -> None:
    """Make CuPy allocate from the same pool, from now on."""
    from mila_compute._cupy import install

    install()


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Wrap a graph capture that is not PyTorch's, such as CuPy's: the pool cannot see it begin."""
    notice = ctypes.c_void_p()
    call("milaToggleCapture", ctypes.byref(notice))
    try:
        yield
    finally:
        call("milaToggleCapture", ctypes.byref(notice))


def statistics(device: int = 0) -> Statistics:
    """Return the figures of a device's pool, for all who use it."""
    figures = (ctypes.c_size_t * len(Statistics._fields))()
    call("milaStatistics", device, figures)
    return Statistics(*figures)


def trim(device: int = 0) -> None:
    """Give a device's unused memory back."""
    call("milaTrim", device)
