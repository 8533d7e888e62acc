"""Lets a process that still has PyTorch's own allocator receive tensors from one that has ours.

PyTorch sends a handle, and counts the receivers. Our handle is the token of an export, which only our allocator can
open. So it travels as a type whose unpickling teaches the receiver.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

_TOKEN = b"mila1-"


class _Handle(bytes):
    def __reduce__(self) -> tuple[object, ...]:
        return _arrive, (bytes(self),)


def _arrive(token: bytes) -> bytes:
    _prepare_receiver()
    return _Handle(token)  # A process that never opens it may pass it on.


class _Received:
    """The memory of one received storage. PyTorch keeps this for as long as it uses that."""

    def __init__(self, torch: ModuleType, token: bytes, size: int, counter: tuple[bytes, int]) -> None:
        from mila_compute._core import import_block

        self._release = functools.partial(torch.UntypedStorage._release_ipc_counter_cuda, *counter)
        address, self._owner = import_block(token.decode(), torch.cuda.current_stream().cuda_stream)
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}

    def __del__(self) -> None:
        self._owner = None
        self._release()


@functools.cache
def _prepare_receiver() -> None:
    torch = importlib.import_module("torch")
    original: Callable[..., object] = torch.UntypedStorage._new_shared_cuda

    def new_shared(
        device: int, handle: bytes, size: int, offset: int, name: bytes, place: int, *rest: object
    ) -> object:
        if not handle.startswith(_TOKEN) or torch.cuda.get_allocator_backend() == "mila_compute":
            return original(device, handle, size, offset, name, place, *rest)
        with torch.cuda.device(device):
            return torch.as_tensor(_Received(torch, handle, size, (name, place)), device="cuda").untyped_storage()

    torch.UntypedStorage._new_shared_cuda = staticmethod(new_shared)


def prepare_sender(torch: ModuleType) -> None:
    """Have the handles that this process sends carry that lesson."""
    original: Callable[[object], tuple[object, ...]] = torch.UntypedStorage._share_cuda_

    def share(storage: object) -> tuple[object, ...]:
        device, handle, *rest = original(storage)
        return device, _Handle(handle) if isinstance(handle, bytes) and handle.startswith(_TOKEN) else handle, *rest

    torch.UntypedStorage._share_cuda_ = share
