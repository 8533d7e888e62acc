"""PyTorch's allocator hook."""

import collections
import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType

from mila_compute import _regions, _sharing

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
_NUMBERS = (".current.", ".peak.", ".allocated.", ".freed.", "_streams.")  # How the names of single figures end.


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


class _Figures(collections.OrderedDict[str, object]):
    """PyTorch's figures, flat or nested, without those that mean nothing here. Asking for one of those gives 0."""

    _prefix = ""

    @classmethod
    def of(cls, figures: dict[str, object], prefix: str = "") -> "_Figures":
        kept = cls()
        kept._prefix = prefix
        for key, value in figures.items():
            if not (name := f"{prefix}{key}.").startswith(_MEANINGLESS):
                kept[key] = cls.of(value, name) if isinstance(value, dict) and key == "reserved_bytes" else value
        return kept

    def __missing__(self, key: str) -> object:
        if not (name := f"{self._prefix}{key}.").startswith(_MEANINGLESS):
            raise KeyError(key)
        return 0 if name.endswith(_NUMBERS) else self.of({}, name)

    def __reduce__(self) -> tuple[object, ...]:  # So that a file with them opens without this package.
        return collections.OrderedDict, (), None, None, iter(self.items())


def _drop_meaningless(package: ModuleType, function: str) -> None:
    original: Callable[..., dict[str, object]] = getattr(package.memory, function)

    @functools.wraps(original)
    def pruned(*arguments: object, **named: object) -> _Figures:
        return _Figures.of(original(*arguments, **named))

    for module in (package, package.memory):
        setattr(module, function, pruned)


def _keep_out_of_regions(owner: type, method: str) -> None:
    original: Callable[..., object] = getattr(owner, method)

    @functools.wraps(original)
    def outside(*arguments: object, **named: object) -> object:
        with _regions.inside(None):
            return original(*arguments, **named)

    setattr(owner, method, outside)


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
    _drop_meaningless(torch.cuda, "memory_stats")
    _drop_meaningless(torch.cuda, "memory_stats_as_nested_dict")
    _drop_meaningless(torch.accelerator, "memory_stats")
    for method in ("capture_begin", "register_generator_state"):  # They make the seeds that all graphs share.
        _keep_out_of_regions(torch.cuda.CUDAGraph, method)
    _sharing.prepare_sender(torch)
