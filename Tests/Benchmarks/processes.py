"""Starts the benchmarks' processes, and gathers the figures that they print."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from targets import Tables

READY = "ready\n"
TURN_SECONDS = 180  # For a process to start, and again for its turn. One that hangs must not hold up the others.


class Command(NamedTuple):
    words: Sequence[str | Path]
    variables: Mapping[str, str] = {}

    def recording(self, trace: Path) -> "Command":
        return self._replace(variables={**self.variables, "MILA_COMPUTE_TRACE": str(trace)})

    def __str__(self) -> str:
        return " ".join(Path(word).name for word in self.words)


class Process:
    def __init__(self, command: Command, **variables: str) -> None:
        self.command = command
        environment = {**os.environ, **command.variables, **variables}
        self.child = subprocess.Popen(
            command.words, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert self.child.stdin and self.child.stdout
        self.input, self.output = self.child.stdin, self.child.stdout

    def read(self, tables: Tables, until: str | None = None) -> None:
        for line in self.output:
            if line == until:
                return
            try:
                table, row, column, value = json.loads(line)
            except (ValueError, TypeError):
                print(line, end="", file=sys.stderr)  # A library's own message.
                continue
            keep(tables, table, row, column, value)

    def finish(self, tables: Tables, line: bytes = b"") -> None:
        """Send it a line, and read to its end."""
        start = time.perf_counter()
        with self.child:
            with contextlib.suppress(BrokenPipeError):  # It has ended, and its status will say how.
                os.write(self.input.fileno(), line)
            self.read(tables)
        print(f"{time.perf_counter() - start:5.1f} s  {self.command}", file=sys.stderr, flush=True)
        if self.child.returncode != 0:
            tables["failed"][str(self.command)]["status"] = self.child.returncode

    @contextlib.contextmanager
    def limited(self) -> Iterator[None]:
        timer = threading.Timer(TURN_SECONDS, self.child.kill)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


def no_tables() -> Tables:
    return defaultdict(lambda: defaultdict(dict))


def keep(tables: Tables, table: str, row: str, column: str, value: float) -> None:
    """A shared machine only ever slows a round down. Of all other figures, the largest counts."""
    pick = min if table.endswith((", ns", ", us", ", ms")) else max
    tables[table][row][column] = pick(value, tables[table][row].get(column, value))


def run(tables: Tables, *words: str | Path, **variables: str) -> None:
    Process(Command(words, variables)).finish(tables)


def run_in_turns(tables: Tables, commands: Sequence[Command]) -> None:
    """Let the processes load their libraries and start CUDA side by side, and then run one at a time.

    None starts during another's turn: a new context takes the driver's locks and some of the card's memory.
    """
    processes = [Process(command, MILA_BENCH_TURNS="1") for command in commands]
    try:
        for process in processes:
            with process.limited():
                process.read(tables, until=READY)
        for process in processes:
            with process.limited():
                process.finish(tables, b"\n")
    finally:
        for process in processes:
            process.child.kill()


def await_turn() -> None:
    """Wait in a process of `run_in_turns` until the GPU is free. SingleRun.hpp has the same for C++."""
    if "MILA_BENCH_TURNS" in os.environ:
        print(READY, end="", flush=True)
        input()
