"""Runs the benchmarks of a bundle, and prints their tables. Exits with 1 if a floor is missed."""

import argparse
import functools
import importlib.util
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import checkpoint_runs
from processes import Command, no_tables, run, run_in_turns

from targets import AIMS, FLOORS, Tables, misses

HERE = Path(__file__).resolve().parent
TORCH_MODES = {
    "PyTorch": {},
    "PyTorch expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "PyTorch async": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
}
BUSY = {
    "Mila": "bench-mila",
    "Mila raw": "bench-mila",
    "cudaMallocAsync": "bench-toolkit",
    "RMM pool": "bench-rmm",
    **dict.fromkeys(TORCH_MODES, "bench-torch"),
}
PROGRAMS = BUSY | {"RMM arena": "bench-rmm", "CUB": "bench-toolkit", "CUDA pool": "bench-toolkit"}
CHECKPOINTS = ((16, 290), (1, 10000))  # GiB, and tensors.
JOBS = ("fsdp2", "chained", "serving", "uploading")
WITH_GRAPH_TREES = ("compile reduce-overhead", "compile max-autotune", "static_cache")  # Which PyTorch async refuses.
COMPILED = ("compile default", *WITH_GRAPH_TREES)
FEATURES = (*COMPILED, "trainer, 12 steps", "trainer, 96 steps", "fsdp2_alone", "offloading", "graphs")
PINNINGS = ("20 GiB in large tensors", "2 GiB in small tensors")
PINNING_MODES = {
    "Mila": {},
    "PyTorch": {},
    "PyTorch registered": {
        "PYTORCH_CUDA_ALLOC_CONF": "pinned_use_cuda_host_register:True,pinned_num_register_threads:8"
    },
}
SLEEPERS = (("1", "8"), ("1", "10000"), ("40", "160"), ("40", "10000"))  # GiB and tensors.
SHARED_BY_THREADS = {1: SLEEPERS, 8: SLEEPERS[1:3], 16: SLEEPERS[1:3]}
PREDICTED_LOADS = ("random_4", "pipeline")
PREDICTED_JOBS = ("fsdp2", "serving")


class Setup(NamedTuple):
    """What the parts run, and on what. With no allocators or no loads named, all are chosen."""

    programs: Path
    traces: list[Path]
    allocators: list[str]
    loads: list[str]
    kept_traces: Path | None

    def command(self, mode: str, allocator: str, subject: str | Path) -> Command:
        variables = {"LD_LIBRARY_PATH": torch_libraries(), **TORCH_MODES[allocator]} if allocator in TORCH_MODES else {}
        return Command((self.programs / PROGRAMS[allocator], mode, allocator, subject), variables)


def chosen(names: Iterable[str], wanted: list[str]) -> list[str]:
    return [name for name in names if not wanted or name in wanted]


def loads_of(program: Path) -> list[str]:
    return subprocess.check_output((program, "--list"), text=True).split()


def job(allocator: str, *words: str) -> Command:
    return Command((sys.executable, HERE / "pytorch_jobs.py", allocator, *words), TORCH_MODES.get(allocator, {}))


def feature(allocator: str, name: str, compilers: int = 1) -> Command:
    variables = (TORCH_MODES | PINNING_MODES)[allocator] | {"TORCHINDUCTOR_COMPILE_THREADS": str(compilers)}
    return Command((sys.executable, HERE / "pytorch_features.py", allocator, name), variables)


def torch_libraries() -> str:
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        sys.exit("the benchmarks need PyTorch 2.11")
    return f"{Path(torch.origin).parent / 'lib'}:{os.environ.get('LD_LIBRARY_PATH', '')}"


def replays(tables: Tables, setup: Setup) -> None:
    """The traces on idle streams, with a process for each allocator and trace."""
    for trace in setup.traces:
        run_in_turns(tables, [setup.command("replay", name, trace) for name in chosen(PROGRAMS, setup.allocators)])


def busy(tables: Tables, setup: Setup) -> None:
    """Loads with kernels, with a process for each allocator and load."""
    for load in chosen(loads_of(setup.programs / "bench-mila"), setup.loads):
        run_in_turns(tables, [setup.command("busy", name, load) for name in chosen(BUSY, setup.allocators)])


def jobs(tables: Tables, setup: Setup) -> None:
    """PyTorch on several streams, with a process for each allocator and job."""
    names = chosen(("Mila", *TORCH_MODES), setup.allocators)
    run_in_turns(tables, [job(name, each) for each in chosen(JOBS, setup.loads) for name in names])


def torch_features(tables: Tables, setup: Setup) -> None:
    """What PyTorch and Hugging Face build on the allocator, with a process for each allocator and feature."""
    first = no_tables()  # These fill the compiler's cache, so that all then run the same kernels.
    run_in_turns(first, [feature("Mila", name, 4) for name in chosen(COMPILED, setup.loads)])
    for command, status in first.get("failed", {}).items():
        tables["failed"][command] = status
    pairs = itertools.product(chosen(FEATURES, setup.loads), chosen(("Mila", *TORCH_MODES), setup.allocators))
    run_in_turns(
        tables, [feature(who, name) for name, who in pairs if who != "PyTorch async" or name not in WITH_GRAPH_TREES]
    )


def pinning(tables: Tables, _setup: Setup) -> None:
    """A virtual machine is slow to give pages that nobody has touched, so the first to pin gets another turn."""
    run_in_turns(tables, [feature(who, name) for name in PINNINGS for who in (*PINNING_MODES, "Mila")])


def prediction(tables: Tables, setup: Setup) -> None:
    """A dry run of each recorded program, against the peak that the recorded run held."""
    commands = {load: setup.command("busy", "Mila", load) for load in chosen(PREDICTED_LOADS, setup.loads)}
    commands |= {each: job("Mila", each, "--uncapped") for each in chosen(PREDICTED_JOBS, setup.loads)}
    with tempfile.TemporaryDirectory() as scratch:
        folder = setup.kept_traces or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        traces = {name: folder / f"{name}.trace" for name in commands}
        recorded = no_tables()  # Recording slows the calls, so these times are not for the tables.
        run_in_turns(recorded, [commands[name].recording(trace) for name, trace in traces.items()])
        held = recorded["busy peak held, GiB"] | recorded["job reserved, GiB"]
        for name, trace in traces.items():
            # The program ran once, and a further pass could only add to the peak.
            words = (setup.programs / "mila-compute", "replay", trace, "--dry-run", "--passes", "1", "--json")
            answer = subprocess.run(words, stdout=subprocess.PIPE, check=False)
            if name not in held or answer.returncode != 0:
                tables["failed"][f"prediction of {name}"]["status"] = answer.returncode or 1
                continue
            real, dry = held[name]["Mila"], json.loads(answer.stdout)["peak_reserved_bytes"] / (1 << 30)
            error = 100 * (dry / real - 1)
            row = tables["prediction"][name]
            if abs(error) >= abs(row.get("error, %", 0)):  # The worst round counts.
                row |= {"held, GiB": real, "dry run, GiB": dry, "error, %": error}


def allocators(tables: Tables, setup: Setup) -> None:
    """Our other interfaces on the traces, and all allocators on threads."""
    for name in ("mila", "module", "c"):
        run(tables, setup.programs / f"bench-{name}", *setup.traces)
    for name in ("toolkit", "rmm"):
        run(tables, setup.programs / f"bench-{name}")
    torch = functools.partial(run, tables, setup.programs / "bench-torch", LD_LIBRARY_PATH=torch_libraries())
    for variables in TORCH_MODES.values():
        torch(**variables)
    torch(*setup.traces, MILA_PLUGIN=str(next(setup.programs.glob("mila_compute/_torch-2.11.*"))))


def features(tables: Tables, setup: Setup) -> None:
    for name in ("runtime", "adaptors", "module", "c", "owners", "owners-module"):
        run(tables, setup.programs / f"bench-{name}")
    run(tables, setup.programs / "bench-tensors", LD_LIBRARY_PATH=torch_libraries())
    for script in ("cupy_arrays.py", "pytorch_sleep.py"):
        run(tables, sys.executable, HERE / script)


def transfers(tables: Tables, setup: Setup) -> None:
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as checkpoint:
        run(tables, sys.executable, HERE / "pytorch_transfers.py", checkpoint.name)
        run(tables, setup.programs / "bench-transfers", checkpoint.name)


def regions(tables: Tables, setup: Setup) -> None:
    """Sleep and sharing, with a process for each way and model."""
    run(tables, setup.programs / "bench-regions", "pair")
    for model, mode in itertools.product(SLEEPERS, ("sleep", "page-by-page", "share", "share-large")):
        run(tables, setup.programs / "bench-regions", mode, *model)
    for name in ("sharing", "sharing-module"):
        run(tables, setup.programs / f"bench-{name}")
    for name, (threads, shared) in itertools.product(("PyTorch", "Mila in PyTorch"), SHARED_BY_THREADS.items()):
        words = (name, f"--threads={threads}", *itertools.chain(*shared))
        run(tables, sys.executable, HERE / "pytorch_regions.py", *words)


def engine(tables: Tables, setup: Setup) -> None:
    for part in ("caches", "conversions"):
        run(tables, setup.programs / "bench-engine", part)
    run(tables, sys.executable, HERE / "pytorch_checkpoints.py", "conversions")


def checkpoints(tables: Tables, setup: Setup) -> None:
    """It needs 32 GiB in the temporary folder."""
    for gibibytes, count in CHECKPOINTS:
        with tempfile.TemporaryDirectory() as temporary:
            model = checkpoint_runs.Model(setup.programs, Path(temporary), gibibytes, count)
            model.write()
            for threads in (1, 8, 16):
                model.time_warm_loads(tables, threads)
                model.time_saves(tables, threads)
            model.time_cold_loads(tables)


def models(tables: Tables, _setup: Setup) -> None:
    run(tables, sys.executable, HERE / "pytorch_models.py")


def cpu(tables: Tables, setup: Setup) -> None:
    for name in ("glibc", "Mila", "Mila C", "mimalloc"):
        run(tables, setup.programs / "bench-cpu", name)
    for trace in setup.traces:
        # A virtual machine is slow to give pages that nobody has touched lately, so the close pair runs twice.
        for name in ("glibc", "Mila", "mimalloc", "Mila", "mimalloc"):
            run(tables, setup.programs / "bench-cpu", name, trace)


def cpu_loads(tables: Tables, setup: Setup) -> None:
    """Resident size beside glibc's, with a process for each allocator and load."""
    for load in chosen(loads_of(setup.programs / "bench-cpu"), setup.loads):
        for name in ("glibc", "Mila"):
            run(tables, setup.programs / "bench-cpu", "load", name, load)


def cell(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def show(title: str, rows: dict[str, dict[str, float]]) -> None:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(cell(row.get(column)) for column in columns)} |")


def main() -> None:
    in_pytorch = (jobs, torch_features, pinning, models)
    every = (
        replays,
        busy,
        *in_pytorch,
        prediction,
        allocators,
        features,
        transfers,
        regions,
        engine,
        checkpoints,
        cpu,
        cpu_loads,
    )
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of the built programs")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--allocators", nargs="+", choices=PROGRAMS, default=[], help="for replays, busy and jobs")
    parser.add_argument(
        "--loads", nargs="+", default=[], help="for busy, jobs, torch_features, prediction and cpu_loads"
    )
    parser.add_argument("--traces", nargs="+", type=Path, help="in place of the shipped ones")
    parser.add_argument("--keep-traces", type=Path, help="a folder for those that prediction records")
    parser.add_argument("--rounds", type=int, default=3, help="each time is the best of so many rounds")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    programs = arguments.programs.resolve()
    if arguments.loads:
        known = [*loads_of(programs / "bench-mila"), *JOBS, *FEATURES, *loads_of(programs / "bench-cpu")]
        if not set(arguments.loads) <= set(known):
            parser.error(f"the loads are {', '.join(dict.fromkeys(known))}")
    traces = arguments.traces or sorted(programs.glob("Data/Traces/*.trace"))
    setup = Setup(programs, traces, arguments.allocators, arguments.loads, arguments.keep_traces)
    tables = no_tables()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for part in arguments.only * arguments.rounds:
            parts[part](tables, setup)
    finally:  # A run that is interrupted still gives what it has.
        if arguments.json:
            arguments.json.write_text(json.dumps(tables, indent=1))
        for title, rows in tables.items():
            show(title, rows)
    whole = set(arguments.only) == set(parts) and not arguments.allocators and not arguments.loads
    missed = list(misses(FLOORS, tables, whole))
    for kind, lines in (("aim", list(misses(AIMS, tables, whole))), ("floor", missed)):
        print(
            "\n" + "\n".join([f"Missed {kind}, {line}" for line in lines] or [f"No {kind} is missed in these tables."])
        )
    sys.exit(1 if missed or "failed" in tables else 0)


if __name__ == "__main__":
    main()
