"""MILA_COMPUTE_ENABLE. Where that is set, mila_compute.pth runs this as Python starts."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

import mila_compute

_VARIABLE = "MILA_COMPUTE_ENABLE"


def _switch_on(library: ModuleType) -> None:
    value = os.environ.get(_VARIABLE, "").strip().lower()
    if value in ("", "0", "false", "no", "off"):
        return
    if value not in ("1", "true", "yes", "on"):
        raise ValueError(f"{_VARIABLE} must be 1 or 0, not {os.environ[_VARIABLE]!r}")
    if library.__name__ == "cupy":
        mila_compute.use_in_cupy()
    elif library.version.cuda:  # A build without CUDA has no allocator to replace.
        mila_compute.use_in_pytorch()


class _Finder:
    """Lets the other finders find PyTorch and CuPy, and switches each over once it has loaded."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in ("torch", "cupy"):
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            load: Callable[[ModuleType], None] = spec.loader.exec_module

            def load_and_switch(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:  # A loader may serve many.
                    _switch_on(module)

            vars(spec.loader)["exec_module"] = load_and_switch
        return spec


sys.meta_path.insert(0, _Finder())
