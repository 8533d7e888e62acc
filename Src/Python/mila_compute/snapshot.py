"""Turns a PyTorch memory snapshot into a trace for `mila-compute replay`."""

import bisect
import io
import itertools
import pickle
import pickletools
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

LARGEST_FILE = 2 << 30
MOST_EVENTS = 100_000_000
MOST_DEVICES = 1024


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
    earlier_blocks: int = 0
    failed_allocations: int = 0


class _Event(NamedTuple):
    """An allocation or a free. A snapshot's live blocks are allocations too."""

    frees: bool
    address: int
    size: int
    stream: int


def _load(path: Path) -> tuple[list[object], list[object]]:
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
    if not isinstance(snapshot, dict) or not isinstance(devices := snapshot.get("device_traces"), list):
        raise SnapshotError('it has no list "device_traces"')
    segments = snapshot.get("segments", [])
    if not isinstance(segments, list):
        raise SnapshotError('its "segments" are not a list')
    # A pickle can name one list many times, so a small file can hold any number of events.
    lists = devices + [segment.get("blocks") for segment in segments if isinstance(segment, dict)]
    if sum(len(events) for events in lists if isinstance(events, list)) > MOST_EVENTS:
        raise SnapshotError(f"it has more than the limit of {MOST_EVENTS} events and blocks")
    if len(devices) > MOST_DEVICES:
        raise SnapshotError(f"it has more than the limit of {MOST_DEVICES} devices")
    return devices, segments


def _number(entry: dict[object, object], key: str, place: str, default: int | None = None) -> int:
    value = entry.get(key, default)
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise SnapshotError(f'{place} needs a whole number "{key}"')
    return value


def _live_blocks(segments: list[object]) -> dict[int, list[_Event]]:
    """Return each device's blocks that were live when the snapshot was taken."""
    live = defaultdict(list)
    for index, segment in enumerate(segments):
        place = f"segments[{index}]"
        if not isinstance(segment, dict) or not isinstance(blocks := segment.get("blocks"), list):
            raise SnapshotError(f'{place} has no list "blocks"')
        device, stream = _number(segment, "device", place, 0), _number(segment, "stream", place, 0)
        if device >= MOST_DEVICES:
            raise SnapshotError(f"{place} is past the limit of {MOST_DEVICES} devices")
        address = _number(segment, "address", place)
        for block in blocks:
            if not isinstance(block, dict) or not isinstance(state := block.get("state"), str):
                raise SnapshotError(f'a block of {place} has no "state"')
            address, size = _number(block, "address", place, address), _number(block, "size", place)
            if state == "active_allocated":
                live[device].append(_Event(False, address, _number(block, "requested_size", place, size), stream))
            address += size
    return live


def _history(device: int, events: object, result: Conversion) -> list[_Event]:
    """Return a device's allocations, and one free for each block: the program's own, where that was recorded."""
    if not isinstance(events, list):
        raise SnapshotError(f"device_traces[{device}] is not a list")
    has_requests = any(isinstance(event, dict) and event.get("action") == "free_requested" for event in events)
    history, is_live = [], dict[int, bool]()
    for index, event in enumerate(events):
        place = f"device_traces[{device}][{index}]"
        if not isinstance(event, dict) or not isinstance(action := event.get("action"), str):
            raise SnapshotError(f'{place} has no "action"')
        if action in ("alloc", "free_requested", "free_completed", "free"):
            address = _number(event, "addr", place)
            if action == "alloc" or is_live.get(address, action != "free_completed" or not has_requests):
                size, stream = _number(event, "size", place), _number(event, "stream", place)
                history.append(_Event(action != "alloc", address, size, stream))
            is_live[address] = action == "alloc"
        result.allocations += action == "alloc"
        result.failed_allocations += action == "oom"
    return history


def _with_other_blocks(history: list[_Event], live_at_end: list[_Event], result: Conversion) -> list[_Event]:
    """Add the blocks that the history does not allocate: those that it only frees, and those that it never names."""
    first = {event.address: event for event in reversed(history)}
    last = {event.address: event for event in history}
    before = [event._replace(frees=False) for event in reversed(first.values()) if event.frees]
    after = []
    spans = sorted({(event.address, event.address + event.size) for event in history})
    reach = list(itertools.accumulate((end for _, end in spans), max))
    for block in live_at_end:
        below = bisect.bisect_left(spans, (block.address + block.size, 0))
        if block.address not in last and (below == 0 or reach[below - 1] <= block.address):
            before.append(block)
        elif block.address not in last or last[block.address].frees:  # Its memory was in other use until the end.
            after.append(block)
    result.earlier_blocks += len(before)
    return before + history + after


def convert(path: Path) -> Conversion:
    """Read a snapshot, without running any code in it. Raises SnapshotError or OSError."""
    result = Conversion()
    traces, segments = _load(path)
    live_at_end = _live_blocks(segments)
    streams: dict[tuple[int, int], int] = {}
    numbers = itertools.count()
    for device in range(max([len(traces), *(device + 1 for device in live_at_end)])):
        history = _history(device, traces[device] if device < len(traces) else [], result)
        result.lines.append(f'm {device + 1} "device memory on device {device}"')
        frees: dict[int, str] = {}
        for event in _with_other_blocks(history, live_at_end.get(device, []), result):
            if event.address in frees:  # Before an allocation, the recording has skipped that free.
                result.lines.append(frees.pop(event.address))
            if not event.frees:
                stream = streams.setdefault((device, event.stream), len(streams))
                result.lines.append(f"a {event.size} {stream} {device + 1} 0")
                frees[event.address] = f"f {next(numbers)} {stream}"
    if result.allocations == 0:
        raise SnapshotError("it has no allocations: call torch.cuda.memory._record_memory_history() first")
    return result
