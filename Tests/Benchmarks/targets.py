"""What the benchmarks must show, the floors, and what we work towards, the aims."""

import functools
import statistics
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
    return [value for name, value in row.items() if not name.startswith(("Mila", "the link"))]


def quicker(table: str, times: float, ours: str = "Mila", *rows: str) -> Target:
    return Target(table, f"{ours} at {times}x the fastest peer", lambda row: row[ours] * times <= min(peers(row)), rows)


def at_least(ours: str, times: float, peer: str, row: Row) -> bool:
    return row[ours] >= times * (max(peers(row)) if peer == "the fastest loader" else row[peer])


def at_most(table: str, most: float, *rows: str, ours: str = "Mila") -> Target:
    return Target(table, f"{ours} at most {most}", lambda row: row[ours] <= most, rows)


def higher(table: str, times: float, *rows: str) -> Target:
    return Target(table, f"{times}x the best peer", lambda row: row["Mila"] >= times * max(peers(row)), rows)


def summaries(tables: Tables) -> Tables:
    """Make the tables for the targets that concern some of the traces, or several rows together."""
    traces = tables.get("trace", {})

    def rows(table: str, counts: Callable[[Row], bool]) -> dict[str, Row]:
        return {name: row for name, row in tables.get(table, {}).items() if name in traces and counts(traces[name])}

    pairs = rows("warm pair, ns", lambda trace: trace["streams"] == 1)
    wastes = rows("waste, %", lambda trace: trace["peak live, GiB"] > 4)
    leads = [min(peers(row)) / row["Mila"] for row in pairs.values() if "Mila" in row and peers(row)]
    ours = [row["Mila"] for row in wastes.values() if "Mila" in row]
    means = {name: statistics.mean(values) for name, values in (("lead", leads), ("waste, %", ours)) if values}
    steps = tables.get("job step, ms", {})
    phases = {"free": steps.get("fsdp2", {}), "capped": steps.get("fsdp2, capped", {})}
    return {
        ON_ONE_STREAM: pairs,
        ABOVE_4_GIB: wastes,
        MEANS: {"all": means},
        CAPPED_STEP: {"fsdp2": {phase: row["Mila"] for phase, row in phases.items() if "Mila" in row}},
    }


ON_ONE_STREAM = "warm pair on one stream, ns"
ABOVE_4_GIB = "waste above 4 GiB, %"
MEANS = "mean over those traces"
CAPPED_STEP = "job step under a cap, ms"
RANDOM_SIZES = ("random_2", "random_4", "random_8", "random_16")
SERVING = ("serving", "serving, capped")
IN_PYTORCH = (
    *("compile default", "compile reduce-overhead", "compile max-autotune"),
    *("static_cache", "trainer, 12 steps", "trainer, 96 steps", "fsdp2_alone", "offloading"),
)
LARGE = ("256.00 MiB", "4.00 GiB")
PAIRS = ("warm pair, ns", "pair on each thread, ns")
WAYS = ("module", "C", "allocator", "buffer", "budget", "raw", "CCCL", "pmr", "in PyTorch")
MODELS = ("16 GiB in 290 tensors", "1 GiB in 10000 tensors")
CHECKPOINT_WAYS = ("Mila", "Mila module", "Mila Python")
FEATURES = (
    *("a scope of temporaries", "rmm::device_buffer", "a product with its workspace", "CuPy", "DLPack"),
    *("managed memory", "streams and events", "on the host", "on the device", "between host and device", "statistics"),
    "a growing cache",
)
FLOORS = [
    Target("out of memory", "Mila fits", lambda row: not any(name.startswith("Mila") for name in row)),
    quicker("busy wall time, ms", 1),
    quicker("busy p99 of an allocation, us", 1),
    quicker("busy pair, ns", 3, "Mila", *RANDOM_SIZES),
    Target(
        "busy peak held, GiB",
        "no more than cudaMallocAsync",
        lambda row: row["Mila"] <= row["cudaMallocAsync"],
        RANDOM_SIZES,
    ),
    at_most("busy driver calls once warm", 0, "repeating_16", "chained_8", "fork_join", "taking_turns"),
    at_most("busy held over live", 1.05, "chained_8"),
    at_most("job reserved over allocated", 1.05, "chained"),
    at_most("job reserved over allocated", 1.10, "fsdp2"),
    Target(CAPPED_STEP, "within 5% of the step without", lambda row: row["capped"] <= 1.05 * row["free"]),
    quicker("job p99 of a request, ms", 1, "Mila", *SERVING),
    Target("job reserved, GiB", "no more than the tightest peer", lambda row: row["Mila"] <= min(peers(row)), SERVING),
    Target("prediction", "within 5%", lambda row: abs(row["error, %"]) <= 5),
    quicker(ON_ONE_STREAM, 6),
    Target(MEANS, "a warm pair at 8x the fastest peer", lambda row: row["lead"] >= 8),
    quicker(ON_ONE_STREAM, 3, "Mila raw"),
    at_most(ABOVE_4_GIB, 2),
    Target(MEANS, "waste under 0.8%", lambda row: row["waste, %"] < 0.8),
    *(
        Target(f"CPU resident {when}, MiB", "2x glibc's, plus 16", lambda row: row["Mila"] <= 2 * row["glibc"] + 16)
        for when in ("after a trim", "at the peak")
    ),
    quicker("warm pair, ns", 1),
    quicker("pair on each thread, ns", 10, "Mila", "8 threads"),
    *(quicker(table, 1, f"Mila {way}") for table in PAIRS for way in WAYS),
    *(
        quicker(f"{memory} pair on each thread, ns", 1)
        for memory in ("large", "pinned", "managed", "CPU", "recorded", "captured")
    ),
    *(quicker(f"{feature}{team}, us", 1) for feature in FEATURES for team in ("", " on 8 threads", " on 16 threads")),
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
    *(
        Target(
            "loading a checkpoint, GB/s",
            f"{ours} at {times}x {peer}",
            functools.partial(at_least, ours, times, peer),
            rows,
        )
        for ours in CHECKPOINT_WAYS
        for times, peer, rows in (
            (5, "safetensors", ("16 GiB in 290 tensors",)),
            (1, "the fastest loader", ("16 GiB in 290 tensors",)),
            (0.9, "the disk", ("16 GiB in 290 tensors, cold",)),
            (3, "safetensors", ("1 GiB in 10000 tensors",)),
        )
    ),
    *(
        Target(
            "saving a checkpoint, GB/s",
            f"{ours} at 2x safetensors",
            functools.partial(at_least, ours, 2, "safetensors"),
            MODELS,
        )
        for ours in CHECKPOINT_WAYS
    ),
    *(quicker(f"converting on the {place}, us", 1) for place in ("host", "device")),
    Target("a warm cache", "5 us and no driver call", lambda row: row["us"] <= 5 and row["driver calls"] == 0),
    higher("first sleep, GB/s", 8),
    Target("share of the link, %", "85%", lambda row: min(row.values()) >= 85),
    Target("while asleep", "nothing on the card", lambda row: row["card, MiB"] <= 0),
    Target("while asleep", "1.02 on the host", lambda row: row["host over live, less the ring"] <= 1.02),
    quicker("opening, ms", 0.5, "Mila", "40 GiB in 160 tensors", "40 GiB in 10000 tensors"),
    Target("pair in a region, ns", "within 1.2x", lambda row: row["region"] <= 1.2 * row["pool"]),
    Target("CPU pass, ms", "2x glibc", lambda row: 2 * row["Mila"] <= row["glibc"]),
    quicker("CPU pass, ms", 1),
    Target("PyTorch results, checksum", "the same", lambda row: len(set(row.values())) == 1),
    Target("PyTorch reserved over allocated", "at most 1.02", lambda row: row["Mila"] <= 1.02),
    quicker("PyTorch step, ms", 1),
    quicker("PyTorch round, ms", 1, "Mila", *IN_PYTORCH),
    Target("PyTorch round, ms", "within 1.5x", lambda row: row["Mila"] <= 1.5 * min(peers(row)), ("graphs",)),
    Target(
        "PyTorch reserved, MiB",
        "no more than any peer",
        lambda row: row["Mila"] <= min(peers(row)),
        (*IN_PYTORCH, "graphs"),
    ),
    quicker("PyTorch pinning, ms", 5, "Mila", "20 GiB in large tensors"),
    at_most("PyTorch pinned over asked", 1.02, "20 GiB in large tensors"),
    higher("PyTorch largest batch in 12 GiB", 1),
]


AIMS = [
    *(quicker(table, 10) for table in ("warm pair, ns", "busy pair, ns", "pair on each thread, ns")),
    at_most("waste, %", 1),
    *(
        quicker(f"{table}{threads}, us", 1, ours)
        for table, ours in (
            ("copies from C", "Mila C"),
            ("a region from C", "Mila C"),
            *(("sleep and wake", ours) for ours in ("Mila", "Mila module", "Mila C", "Mila Python")),
            *(
                (name, ours)
                for name in ("an owned block", "a graph", "sharing a block")
                for ours in ("Mila", "Mila module")
            ),
            *((name, "Mila module") for name in ("on the host", "on the device", "a growing cache")),
        )
        for threads in ("", " on 8 threads", " on 16 threads")
    ),
    at_most("busy held over live", 1.01),
    at_most("job reserved over allocated", 1.01),
    at_most("PyTorch reserved over allocated", 1.01),
    *(quicker(f"converting on the {place}, us", 1.5) for place in ("host", "device")),
    Target("a warm cache", "1 us", lambda row: row["us"] <= 1),
    *(
        Target(
            f"{action} a checkpoint, GB/s",
            f"{ours} no slower than safetensors",
            functools.partial(at_least, ours, 1, "safetensors"),
            tuple(f"{model}, on {threads} threads" for model in MODELS for threads in (8, 16)),
        )
        for action in ("loading", "saving")
        for ours in CHECKPOINT_WAYS
    ),
    *(
        Target(
            table,
            f"{ours} at {times}x {peer}",
            functools.partial(at_least, ours, times, peer),
            ("16 GiB in 290 tensors",),
        )
        for ours in CHECKPOINT_WAYS
        for table, times, peer in (
            ("loading a checkpoint, GB/s", 0.9, "the link"),
            ("saving a checkpoint, GB/s", 1, "the disk"),
        )
    ),
]


def misses(targets: list[Target], tables: Tables, whole: bool) -> Iterator[str]:
    """Name each target that a table misses. A lack of figures is a miss too, if the run was the whole benchmark."""
    tables = {**tables, **summaries(tables)}
    for target in targets:
        missed = []
        for name, row in tables.get(target.table, {}).items():
            if target.rows and name not in target.rows:
                continue
            try:
                if not target.holds(row):
                    missed.append(name)
            except (KeyError, ValueError):
                missed += [f"{name} (not measured)"] if whole else []
        if missed:
            yield f"{target.table}: {target.claim}, on {', '.join(missed)}"
