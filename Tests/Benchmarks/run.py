"""Runs the benchmarks of a bundle, and prints their tables. Exits with 1 if a target is missed."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from targets import Tables, misses

HERE = Path(__file__).resolve().parent
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def run(tables: Tables, *command: str | Path, **variables: str) -> None:
    print("running", Path(command[0]).name, Path(command[-1]).name, *variables, file=sys.stderr, flush=True)
    result = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=False)
    for line in result.stdout.splitlines():
        table, row, column, value = json.loads(line)
        # A shared machine only ever slows a round down. Of all other figures, the largest counts.
        pick = min if table.endswith((", ns", ", us", ", ms")) else max
        tables[table][row][column] = pick(value, tables[table][row].get(column, value))
    if result.returncode != 0:
        tables["failed"][" ".join(map(str, command[:2]))]["status"] = result.returncode


def torch_libraries() -> str:
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        sys.exit("the benchmarks need PyTorch 2.11")
    return f"{Path(torch.origin).parent / 'lib'}:{os.environ.get('LD_LIBRARY_PATH', '')}"


def allocators(tables: Tables, programs: Path, traces: list[Path]) -> None:
    for name in ("mila", "module", "toolkit", "rmm"):
        run(tables, programs / f"bench-{name}", *traces)
    plugin = {"MILA_PLUGIN": str(programs / "mila_compute/libmila_compute_native.so")}
    for variables in ({}, EXPANDABLE, plugin):
        run(tables, programs / "bench-torch", *traces, LD_LIBRARY_PATH=torch_libraries(), **variables)


def features(tables: Tables, programs: Path, _traces: list[Path]) -> None:
    run(tables, programs / "bench-runtime")
    run(tables, programs / "bench-adaptors")
    run(tables, programs / "bench-tensors", LD_LIBRARY_PATH=torch_libraries())
    run(tables, sys.executable, HERE / "cupy_arrays.py")


def transfers(tables: Tables, programs: Path, _traces: list[Path]) -> None:
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as checkpoint:
        run(tables, sys.executable, HERE / "pytorch_transfers.py", checkpoint.name)
        run(tables, programs / "bench-transfers", checkpoint.name)


def models(tables: Tables, _programs: Path, _traces: list[Path]) -> None:
    run(tables, sys.executable, HERE / "pytorch_models.py")


def cpu(tables: Tables, programs: Path, traces: list[Path]) -> None:
    for name in ("glibc", "Mila", "mimalloc"):
        run(tables, programs / "bench-cpu", name)
    for trace in traces:
        # A virtual machine is slow to give pages that nobody has touched lately, so the close pair runs twice.
        for name in ("glibc", "Mila", "mimalloc", "Mila", "mimalloc"):
            run(tables, programs / "bench-cpu", name, trace)


def cell(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def show(title: str, rows: dict[str, dict[str, float]]) -> None:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(cell(row.get(column)) for column in columns)} |")


def main() -> None:
    parts = {part.__name__: part for part in (allocators, features, transfers, models, cpu)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of the built programs")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--traces", nargs="+", type=Path, help="in place of the shipped ones")
    parser.add_argument("--rounds", type=int, default=3, help="each time is the best of so many rounds")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    traces = arguments.traces or sorted(arguments.programs.glob("Data/Traces/*.trace"))
    tables: Tables = defaultdict(lambda: defaultdict(dict))
    for part in arguments.only * arguments.rounds:
        parts[part](tables, arguments.programs, traces)
    if arguments.json:
        arguments.json.write_text(json.dumps(tables, indent=1))
    for title, rows in tables.items():
        show(title, rows)
    missed = list(misses(tables))
    print("\n" + "\n".join(missed or ["Every target of these tables is met."]))
    sys.exit(1 if missed or "failed" in tables else 0)


if __name__ == "__main__":
    main()
