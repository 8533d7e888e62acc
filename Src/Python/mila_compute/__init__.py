"""MilaCompute's GPU memory pool, for PyTorch and CuPy."""

import sys
from typing import NamedTuple

from mila_compute import _torch

__all__ = ["Statistics", "statistics", "trim", "use_in_cupy", "use_in_pytorch"]


class Statistics(NamedTuple):
    """A device pool's figures, in bytes."""

    live: int
    peak_live: int
    held: int
    peak_held: int


def use_in_pytorch() -> None:
    """Make PyTorch allocate device and pinned memory from the pools.

    Raises RuntimeError after its first use of CUDA, and ImportError if the package was built for another PyTorch.
    """
    _torch.install()


def use_in_cupy() -> None:
    """Make CuPy allocate from the same pools, from now on."""
    from mila_compute._cupy import install

    install()


def statistics(device: int = 0) -> Statistics:
    """Return the figures of a device's pool, for all who use it."""
    from mila_compute._core import statistics

    return Statistics(*statistics(device))


def trim(device: int = 0) -> None:
    """Give a device's unused memory back."""
    from mila_compute._core import trim

    trim(device)


if hasattr(sys.modules.get("torch"), "version") and _torch.built_for() and sys.modules["torch"].version.cuda:
    _torch.plugin()
