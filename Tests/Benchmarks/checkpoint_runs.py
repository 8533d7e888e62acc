"""Starts the processes that load and save one checkpoint, and times the disk beside them."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import disk
from processes import Command, keep, run, run_in_turns

from targets import Tables

LOADING, SAVING = "loading a checkpoint, GB/s", "saving a checkpoint, GB/s"
LOADERS = {
    "Mila Python": "torch",
    "Mila Python, our allocator": "torch",
    "safetensors": "safetensors",
    "safetensors pread": "safetensors",
    "fastsafetensors": "fastsafetensors",
    "InstantTensor": "instanttensor",
    "InstantTensor mmap": "instanttensor",
}
ON_THREADS = ("Mila Python", "safetensors")  # Several threads can load or save with these, each some tensors.


class Model:
    """A checkpoint of random weights in a scratch folder, which must have room for two."""

    def __init__(self, programs: Path, scratch: Path, gibibytes: int, count: int) -> None:
        self.programs = (programs / "bench-checkpoints", programs / "bench-checkpoints-module")
        self.folder, self.output = scratch / "model", scratch / "output"
        self.gibibytes, self.count = gibibytes, count

    def row(self, threads: int = 1) -> str:
        return f"{self.gibibytes} GiB in {self.count} tensors" + (f", on {threads} threads" if threads > 1 else "")

    def python(self, action: str, way: str, row: str, folder: Path, threads: int) -> Command:
        script = (sys.executable, Path(__file__).with_name("pytorch_checkpoints.py"), action)
        options = (f"--way={way}", f"--row={row}", f"--folder={folder}", f"--threads={threads}")
        return Command((*script, *options, "--model", str(self.gibibytes), str(self.count)))

    def python_loads(self, row: str, threads: int) -> list[Command]:
        """A loader that is not installed is left out."""
        ways = [way for way in (LOADERS if threads == 1 else ON_THREADS) if importlib.util.find_spec(LOADERS[way])]
        return [self.python("load", way, row, self.folder, threads) for way in ways]

    def write(self) -> None:
        words = self.python("save", "Mila Python", self.row(), self.output, 1).words
        subprocess.run(words, stdout=subprocess.DEVNULL, check=True)
        (self.output / "0").rename(self.folder)
        self.output.rmdir()

    def time_warm_loads(self, tables: Tables, threads: int) -> None:
        for _ in range(2):  # A page's second read is slow too: Linux then moves it to its list of active ones.
            disk.read_rate(self.folder)
        for program in self.programs:
            run(tables, program, "load", self.row(threads), self.folder, str(threads))
        run_in_turns(tables, self.python_loads(self.row(threads), threads))

    def time_cold_loads(self, tables: Tables) -> None:
        row = f"{self.row()}, cold"
        for program in self.programs:
            disk.evict(self.folder)
            run(tables, program, "load", row, self.folder, "1")
        keep(tables, LOADING, row, "the disk", disk.cold_rate(self.folder))  # It drifts, so it is timed between ours.
        run_in_turns(tables, self.python_loads(row, 1))

    def time_saves(self, tables: Tables, threads: int) -> None:
        row = self.row(threads)
        saves = [self.python("save", way, row, self.output, threads).words for way in ON_THREADS]
        saves += [(program, "save", row, self.folder, str(threads), self.output) for program in self.programs]
        for words in saves:
            run(tables, *words)
            shutil.rmtree(self.output, ignore_errors=True)  # A save that failed is in the tables.
        if threads == 1:
            keep(tables, SAVING, row, "the disk", disk.write_rate(self.output, self.gibibytes << 30))
