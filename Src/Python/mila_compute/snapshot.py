"""Turns a PyTorch memory snapshot into a trace for `mila-compute replay`."""

import io
import pickle
import pickletools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

LARGEST_FILE = 2 << 30
MOST_EVENTS = 100_000_000


class SnapshotError(ValueError):
    """The file is not a snapshot that can be read. The message names the cause."""


class _PlainData(pickle.Unpickler):
    """A pickle runs code only through the names that it looks up, and a snapshot has none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise SnapshotError(f"it would load {module}.{name}, and a snapshot holds only plain data")


@dataclass
class Conversion:
    """A trace's lines, and what was left out of it."""

    lines: list[str] = field(default_factory=lambda: ["mila-trace 1"])
    allocations: int = 0
    unmatched_frees: int = 0
    failed_allocations: int = 0


def _load(path: Path) -> list[object]:
    if path.stat().st_size > LARGEST_FILE:
        raise SnapshotError(f"it is larger than the limit of {LARGEST_FILE >> 20} MiB")
    data = path.read_bytes()
    try:
        # The loader trusts a pickle's lengths and indices, so a damaged one could take all memory.
        for operation, argument, _ in pickletools.genops(data):
            if operation.name in ("PUT", "LONG_BINPUT", "FRAME") and int(str(argument)) > len(data):
                raise pickle.UnpicklingError(f"{operation.name} is out of range")
        snapshot = _PlainData(io.BytesIO(data)).load()
    except SnapshotError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise SnapshotError(f"it is not a pickle, or is damaged ({error})") from error
    devices = snapshot.get("device_traces") if isinstance(snapshot, dict) else None
    if not isinstance(devices, list):
        raise SnapshotError('it has no list "device_traces"')
    # A pickle can name one list many times, so a small file can hold any number of events.
    if sum(len(events) for events in devices if isinstance(events, list)) > MOST_EVENTS:
        raise SnapshotError(f"it has more than the limit of {MOST_EVENTS} events")
    return devices


def _number(event: dict[object, object], key: str, place: str) -> int:
    value = event.get(key)
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise SnapshotError(f'{place} needs a whole number "{key}"')
    return value


def _convert_device(
    device: int, events: object, result: Conversion, streams: dict[tuple[int, int], int]
) -> Iterator[str]:
    if not isinstance(events, list):
        raise SnapshotError(f"device_traces[{device}] is not a list")
    yield f'm {device + 1} "device memory on device {device}"'
    live: dict[int, str] = {}
    requested: set[int] = set()
    for index, event in enumerate(events):
        place = f"device_traces[{device}][{index}]"
        if not isinstance(event, dict) or not isinstance(action := event.get("action"), str):
            raise SnapshotError(f'{place} has no "action"')
        if action == "alloc":
            address = _number(event, "addr", place)
            if address in live:  # The recording skipped its free.
                yield live[address]
            stream = streams.setdefault((device, _number(event, "stream", place)), len(streams))
            yield f"a {_number(event, 'size', place)} {stream} {device + 1} 0"
            live[address] = f"f {result.allocations} {stream}"
            result.allocations += 1
        elif action in ("free_requested", "free_completed", "free"):
            address = _number(event, "addr", place)
            if address in live:
                yield live.pop(address)
            elif address not in requested:
                result.unmatched_frees += 1
            (requested.add if action == "free_requested" else requested.discard)(address)
        elif action == "oom":
            result.failed_allocations += 1


def convert(path: Path) -> Conversion:
    """Read a snapshot, without running any code in it. Raises SnapshotError or OSError."""
    result = Conversion()
    streams: dict[tuple[int, int], int] = {}
    for device, events in enumerate(_load(path)):
        result.lines.extend(_convert_device(device, events, result, streams))
    if result.allocations == 0:
        raise SnapshotError("it has no allocations: call torch.cuda.memory._record_memory_history() first")
    return result
