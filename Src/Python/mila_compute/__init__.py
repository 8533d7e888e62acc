"""MilaCompute's GPU memory pool, for PyTorch and CuPy."""

import ctypes
from typing import NamedTuple

from mila_compute._native import call

__all__ = ["Statistics", "statistics", "trim", "use_in_cupy", "use_in_pytorch"]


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


def statistics(device: int = 0) -> Statistics:
    """Return the figures of a device's pool, for all who use it."""
    figures = (ctypes.c_size_t * len(Statistics._fields))()
    call("milaStatistics", device, figures)
    return Statistics(*figures)


def trim(device: int = 0) -> None:
    """Give a device's unused memory back."""
    call("milaTrim", device)
