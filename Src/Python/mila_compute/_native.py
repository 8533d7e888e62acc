"""The compiled library."""

import ctypes
import functools
import importlib
from pathlib import Path


@functools.cache
def _library() -> ctypes.CDLL:
    version = str(importlib.import_module("torch").__version__)  # This loads what we link to.
    if not version.startswith("2.11."):
        raise RuntimeError(f"mila_compute is built for PyTorch 2.11, and this is {version}")
    return ctypes.CDLL(str(Path(__file__).with_name("libmila_compute_native.so")))


def call(name: str, *arguments: object) -> None:
    """Call an exported function, and raise RuntimeError with its message if it fails."""
    function = getattr(_library(), name)
    function.restype = ctypes.c_char_p
    if message := function(*arguments):
        raise RuntimeError(message.decode())
