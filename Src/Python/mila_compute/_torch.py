"""PyTorch's allocator hook."""

import collections
import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType

_FOLDER = os.path.dirname(__file__)
_PREFIX, _SUFFIX = "_torch-", ".so"

# The pool has no segments to count or split, holds one stock of pages for all sizes, and has no event queue to drain.
_MEANINGLESS = (
    "segment.",
    "inactive_split",
    "reserved_bytes.small_pool.",
    "reserved_bytes.large_pool.",
    "num_sync_all",
)


def built_for() -> list[str]:
    """Name the builds of PyTorch that have a plug-in here, each by its version and commit."""
    files = os.listdir(_FOLDER)
    return sorted(name[len(_PREFIX) : -len(_SUFFIX)] for name in files if name.startswith(_PREFIX))


def plugin() -> str:
    """Return the path of the plug-in for this very PyTorch, whose C++ interface changes even between nightlies."""
    version = importlib.import_module("torch").version
    wanted = f"{version.__version__}-{version.git_version[:12]}"
    if wanted not in built_for():
        raise ImportError(
            f"mila_compute was built for PyTorch {', '.join(built_for()) or 'of no version'}, and this is {wanted}. "
            "Install it again from source, with pip's --force-reinstall --no-cache-dir"
        )
    return os.path.join(_FOLDER, _PREFIX + wanted + _SUFFIX)


class _Figures(collections.OrderedDict[str, int]):
    """PyTorch's figures without those that mean nothing here. Code that asks for one of those by name gets 0."""

    def __missing__(self, key: str) -> int:
        if isinstance(key, str) and key.startswith(_MEANINGLESS):
            return 0
        raise KeyError(key)


def _drop_meaningless(package: ModuleType) -> None:
    original: Callable[..., dict[str, int]] = package.memory.memory_stats

    @functools.wraps(original)
    def memory_stats(*arguments: object, **named: object) -> _Figures:
        return _Figures(each for each in original(*arguments, **named).items() if not each[0].startswith(_MEANINGLESS))

    for module in (package, package.memory):
        vars(module)["memory_stats"] = memory_stats


def install() -> None:
    """Replace PyTorch's allocators. This does not start CUDA."""
    import ctypes

    use = ctypes.CDLL(plugin()).milaUseInPyTorch
    torch = sys.modules["torch"]
    if torch.cuda.get_allocator_backend() == "mila_compute":
        return
    use.restype = ctypes.c_char_p
    if message := use():
        raise RuntimeError(message.decode())
    _drop_meaningless(torch.cuda)
    _drop_meaningless(torch.accelerator)
