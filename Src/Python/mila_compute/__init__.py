"""MilaCompute's GPU memory pool, for PyTorch and CuPy."""

import sys

from mila_compute import _regions, _torch
from mila_compute._checkpoints import load_checkpoint, save_checkpoint
from mila_compute._regions import Statistics, asleep, region, set_limit, sleep, statistics, trim, wake

__all__ = [
    "Statistics",
    "asleep",
    "load_checkpoint",
    "region",
    "save_checkpoint",
    "set_limit",
    "sleep",
    "statistics",
    "trim",
    "use_in_cupy",
    "use_in_pytorch",
    "wake",
]


def use_in_pytorch() -> None:
    """Make PyTorch allocate device and pinned memory from the pools.

    Raises RuntimeError after its first use of CUDA, and ImportError if the package was built for another PyTorch.
    """
    _torch.install()
    _regions.users.add("torch")


def use_in_cupy() -> None:
    """Make CuPy allocate from the same pools, from now on."""
    from mila_compute._cupy import install

    install()
    _regions.users.add("cupy")


if hasattr(sys.modules.get("torch"), "version") and _torch.built_for() and sys.modules["torch"].version.cuda:
    _torch.plugin()
