"""Times CuPy's arrays on its own pool, and on ours."""

import itertools
import json
import statistics
import threading
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cupy

import mila_compute


def seconds_alone(action: Callable[[], object]) -> float:
    return timeit.timeit(action, number=200) / 200


def seconds_each(action: Callable[[], object], threads: int) -> float:
    """Time the action on so many threads, each with a stream of its own, from their common start to the last end."""
    calls = 5000
    starts: list[float] = []
    together = threading.Barrier(threads, lambda: starts.append(time.perf_counter()))

    def work(_index: int) -> float:
        with cupy.cuda.Stream(non_blocking=True) as stream:
            action()
            stream.synchronize()
            together.wait()
            timeit.timeit(action, number=calls)
            return time.perf_counter()

    with ThreadPoolExecutor(threads) as team:
        return (max(team.map(work, range(threads))) - starts[0]) / calls


def compare(table: str, row: str, allocators: dict[str, object], rounds: int, measure: Callable[[], float]) -> None:
    """Report each allocator's median, with the allocators in turn."""
    seconds = defaultdict(list)
    for name, allocator in list(allocators.items()) * rounds:
        cupy.cuda.set_allocator(allocator)
        seconds[name].append(measure())
    for name, each in seconds.items():
        print(json.dumps([table, row, name, 1e6 * statistics.median(each)]))


def main() -> None:
    allocators = {"CuPy pool": cupy.cuda.get_allocator()}
    mila_compute.use_in_cupy()
    allocators["Mila"] = cupy.cuda.get_allocator()
    small = cupy.ones(1024, cupy.float32)
    sizes = [1000 << (index % 14) for index in range(256)]
    actions = {
        "an empty array of 4 KiB": partial(cupy.empty, 4 << 10, cupy.uint8),
        "an empty array of 1 GiB": partial(cupy.empty, 1 << 30, cupy.uint8),
        "256 arrays of mixed sizes": lambda: [cupy.empty(size, cupy.uint8) for size in sizes],
        "a small sum": partial(cupy.add, small, small),
    }
    streams = {"": cupy.cuda.Stream.null, ", on another stream": cupy.cuda.Stream(non_blocking=True)}
    for (where, stream), (row, action) in itertools.product(streams.items(), actions.items()):
        stream.use()
        compare("CuPy, us", row + where, allocators, 15, partial(seconds_alone, action))
    for threads, (row, action) in itertools.product((8, 16), list(actions.items())[:2]):
        compare(f"CuPy on {threads} threads, us", row, allocators, 3, partial(seconds_each, action, threads))


if __name__ == "__main__":
    main()
