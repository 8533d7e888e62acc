"""State dicts from and to safetensors checkpoints. PyTorch makes the tensors, with whichever allocator it has."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from mila_compute._regions import Progress

if TYPE_CHECKING:
    import torch

_CONVERTIBLE = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}
_INTEGERS = {f"{sign[0].upper()}{bits}": f"{sign}{bits}" for sign in ("int", "uint") for bits in (8, 16, 32, 64)}
_TYPES = (
    _CONVERTIBLE | _INTEGERS | {"BOOL": "bool", "F64": "float64", "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2"}
)


@functools.cache
def _stored_type(dtype: torch.dtype) -> str | None:
    return next((stored for stored, name in _TYPES.items() if str(dtype) == f"torch.{name}"), None)


def _describe(name: str, tensor: torch.Tensor) -> tuple[str, str, Sequence[int], int, bool]:
    stored = _stored_type(tensor.dtype)
    if stored is None:
        raise ValueError(f"tensor {name!r} is of {tensor.dtype}, which a checkpoint cannot hold")
    shape = (
        tensor.shape if stored != "F4" else (*tensor.shape[:-1], 2 * (tensor.shape or [1])[-1])
    )  # PyTorch counts pairs.
    return name, stored, shape, tensor.data_ptr(), tensor.is_cuda


def load_checkpoint(
    path: str | os.PathLike[str],
    device: torch.device | str | int = "cuda",
    *,
    dtype: torch.dtype | None = None,
    names: Iterable[str] | None = None,
    slices: Mapping[str, tuple[int, int, int]] | None = None,
    progress: Progress | None = None,
) -> dict[str, torch.Tensor]:
    """Return the tensors of a safetensors file, an index of shards, or a model's folder, on a GPU or the CPU.

    `dtype` converts the floating-point tensors of up to 32 bits. `names` chooses some tensors, and `slices` gives
    (axis, first, count) for those of which a part is wanted. `progress(done, total)` gets bytes.
    Raises OSError for a path that cannot be read, KeyError for an unknown name, and ValueError for a damaged file.
    """
    import torch

    from mila_compute import _core

    place = torch.device(device)
    if place.type not in ("cuda", "cpu"):
        raise ValueError(f"a checkpoint is loaded to a CUDA device or the CPU, not to {place}")
    converted = None if dtype is None else _stored_type(dtype)
    if dtype is not None and converted not in _CONVERTIBLE:
        raise ValueError(f"nothing converts to {dtype}, only to {', '.join(_CONVERTIBLE.values())}")
    wanted = None if names is None else [names] if isinstance(names, str) else list(names)
    made: dict[str, torch.Tensor] = {}

    def make(name: str, stored: str, shape: list[int]) -> int:
        if stored == "F4":  # PyTorch counts pairs.
            if not shape or shape[-1] % 2:
                raise ValueError(
                    f"tensor {name!r} has rows of an odd number of 4-bit elements, which PyTorch cannot hold"
                )
            shape[-1] //= 2
        made[name] = tensor = torch.empty(shape, dtype=getattr(torch, _TYPES[stored]), device=place)
        return int(tensor.data_ptr())

    load = functools.partial(_core.load_checkpoint, os.fsencode(path), make, converted, wanted, (slices or {}).items())
    if place.type == "cpu":
        load(None, progress)
    else:
        with torch.cuda.device(place):
            load(torch.cuda.current_stream().cuda_stream, progress)
    return {name: made[name] for name in (sorted(made) if wanted is None else wanted)}


def save_checkpoint(
    tensors: Mapping[str, torch.Tensor],
    path: str | os.PathLike[str],
    *,
    shard_bytes: int | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> None:
    """Save a state dict to a path that ends in .safetensors, or else into that folder, in shards if `shard_bytes`.

    It follows all work that is queued on the GPUs. If it fails or is killed, the checkpoint that was there is whole.
    """
    import torch

    from mila_compute import _core

    if shard_bytes is not None and shard_bytes <= 0:
        raise ValueError("a shard must be allowed some bytes")
    names, dense = [], []
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor) and (type(tensor) is not torch.Tensor or tensor.requires_grad):
            tensor = tensor.detach()  # It is slow, so only where it is needed.
        plain = type(tensor) is torch.Tensor  # A DTensor has no memory.
        if not plain or tensor.layout != torch.strided or not (tensor.is_cuda or tensor.is_cpu):
            raise ValueError(f"{name!r} is not a plain, dense tensor on a CUDA device or the CPU")
        names.append(name)
        dense.append((tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous())
    sources = map(_describe, names, dense)  # A list of thousands of tuples would start the garbage collector.
    texts = list({"format": "pt", **(metadata or {})}.items())
    _core.save_checkpoint(
        os.fsencode(path), sources, texts, min(shard_bytes or sys.maxsize, sys.maxsize), None, progress
    )
