"""What the benchmarks must show."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

Row = dict[str, float]
Tables = dict[str, dict[str, Row]]


class Target(NamedTuple):
    table: str
    claim: str
    holds: Callable[[Row], bool]
    rows: tuple[str, ...] = ()  # All, if empty.


def peers(row: Row) -> list[float]:
    return [value for name, value in row.items() if not name.startswith("Mila")]


def quicker(table: str, times: float, ours: str = "Mila", *rows: str) -> Target:
    return Target(table, f"{ours} at {times}x the fastest peer", lambda row: row[ours] * times <= min(peers(row)), rows)


def higher(table: str, times: float, *rows: str) -> Target:
    return Target(table, f"{times}x the best peer", lambda row: row["Mila"] >= times * max(peers(row)), rows)


ONE_STREAM = ("gpt2_train", "llama_finetune_varlen", "llama_generate", "moe_train", "resnet50_multiscale")
LARGE = ("256.00 MiB", "4.00 GiB")
PAIRS = ("warm pair, ns", "pair on each thread, ns")
WAYS = ("module", "allocator", "buffer", "budget", "raw", "CCCL", "pmr", "in PyTorch")
FEATURES = (
    *("a scope of temporaries", "rmm::device_buffer", "a product with its workspace", "CuPy", "DLPack"),
    *("managed memory", "streams and events", "on the host", "on the device", "between host and device", "statistics"),
)
TARGETS = [
    quicker("warm pair, ns", 5, "Mila", *ONE_STREAM),
    quicker("warm pair, ns", 10),
    quicker("pair on each thread, ns", 10, "Mila", "8 threads"),
    *(quicker(table, 1, f"Mila {way}") for table in PAIRS for way in WAYS),
    *(
        quicker(f"{memory} pair on each thread, ns", 1)
        for memory in ("pinned", "managed", "CPU", "recorded", "captured")
    ),
    *(quicker(f"{feature}{team}, us", 1) for feature in FEATURES for team in ("", " on 8 threads", " on 16 threads")),
    Target("waste, %", "at most 1%", lambda row: row["Mila"] <= 1),
    Target("first pass, ms", "no slower than expandable", lambda row: row["Mila"] <= row["PyTorch expandable"]),
    Target("footprint", "no call from the third pass", lambda row: row["driver calls, pass 3"] == 0),
    Target("footprint", "dry run within 0.5%", lambda row: abs(row["dry run over cudaMemGetInfo, %"]) <= 0.5),
    quicker("property read, ns", 10),
    quicker("thrust::sort, us", 1, "Mila, RMM's Thrust"),
    higher("pageable to device, GB/s", 4, *LARGE),
    higher("device to pageable, GB/s", 3, *LARGE),
    *(higher(f"{way}, GB/s", 0.95) for way in ("pageable to device", "device to pageable")),
    *(higher(f"{way}, GB/s", 0.95) for way in ("pinned to device", "device to pinned", "device to device")),
    *(higher(f"{way}, GB/s", 0.95) for way in ("strided on the device", "fill")),
    *(higher(f"stitched memory {use}, GB/s", 0.95) for use in ("written by a kernel", "read by a kernel", "copied")),
    quicker("pinning, ms", 5),
    quicker("pinned pair, ns", 5),
    higher("checkpoint to device, GB/s", 2),
    Target("growing from 1 to 2 GiB", "2 GiB and a page", lambda row: row["peak, MiB"] <= 2050),
    Target("CPU pass, ms", "2x glibc", lambda row: 2 * row["Mila"] <= row["glibc"]),
    quicker("CPU pass, ms", 1),
    Target("PyTorch results, checksum", "the same", lambda row: len(set(row.values())) == 1),
    Target("PyTorch reserved over allocated", "at most 1.02", lambda row: row["Mila"] <= 1.02),
    quicker("PyTorch step, ms", 1),
    higher("PyTorch largest batch in 12 GiB", 1),
]


def misses(tables: Tables) -> Iterator[str]:
    """Name each target that a table misses, or lacks the figures for."""
    for target in TARGETS:
        missed = []
        for name, row in tables.get(target.table, {}).items():
            try:
                if (not target.rows or name in target.rows) and not target.holds(row):
                    missed.append(name)
            except (KeyError, ValueError):
                missed.append(f"{name} (not measured)")
        if missed:
            yield f"MISSED {target.table}: {target.claim}, on {', '.join(missed)}"
