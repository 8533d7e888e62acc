"""Times sending tensors through torch.multiprocessing under one allocator, and under ours, sleep from Python."""

import argparse
import contextlib
import itertools
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from pytorch_jobs import DEVICE, GIB, Job, seconds_of

import mila_compute


def right(tensors: list[torch.Tensor]) -> bool:
    return bool(torch.stack([(each == index).all() for index, each in enumerate(tensors)]).all())


def start(allocator: str) -> None:
    if allocator != "PyTorch":
        mila_compute.use_in_pytorch()
    torch.ones(1, device=DEVICE).item()


def on_threads(action: Callable[[Any], Any], shares: Sequence[object]) -> tuple[float, list[Any]]:
    """The seconds that it takes with a thread for each share, and the results."""
    results = list[Any]()
    started = threading.Barrier(len(shares))
    with ThreadPoolExecutor(len(shares)) as pool:
        list(pool.map(lambda _: (torch.cuda.synchronize(), started.wait()), shares))
        return seconds_of(lambda: results.extend(pool.map(action, shares))), results


def receive(allocator: str, pipe: Connection) -> None:
    start(allocator)
    pipe.send("ready")
    while True:
        seconds, shares = on_threads(pickle.loads, pipe.recv())
        correct = right(list(itertools.chain(*shares)))
        shares.clear()
        pipe.send((seconds, correct))


def measure(allocator: str, gibibytes: int, count: int, threads: int, pipe: Connection) -> None:
    job = Job(f"{gibibytes} GiB in {count} tensors" + (f", on {threads} threads" if threads > 1 else ""), allocator)
    words = [gibibytes * GIB // count * (50 + index * 37 % 101) // 100 // 8 for index in range(count)]
    with mila_compute.region("model") if allocator != "PyTorch" else contextlib.nullcontext():
        tensors = [torch.full((size,), index, device=DEVICE) for index, size in enumerate(words)]
    if allocator != "PyTorch" and threads == 1:
        job.report("first sleep, GB/s", 8 * sum(words) / 1e9 / seconds_of(lambda: mila_compute.sleep("model")))
        mila_compute.wake("model")
    shares = [tensors[count * thread // threads : count * (thread + 1) // threads] for thread in range(threads)]
    seconds, sent = on_threads(ForkingPickler.dumps, shares)
    job.report("exporting, ms", 1e3 * seconds)
    pipe.send([bytes(each) for each in sent])
    seconds, correct = pipe.recv()
    assert correct
    job.report("opening, ms", 1e3 * seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allocator", help="PyTorch, or the name under which to report ours")
    parser.add_argument("models", nargs="+", type=int, help="the GiB and the tensors of each, in turn")
    parser.add_argument("--threads", type=int, default=1, help="how many share the sending, and the opening")
    arguments = parser.parse_args()
    context = torch.multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    other = context.Process(target=receive, args=(arguments.allocator, theirs), daemon=True)
    other.start()
    start(arguments.allocator)
    pipe.recv()
    for gibibytes, count in zip(arguments.models[::2], arguments.models[1::2], strict=True):
        measure(arguments.allocator, gibibytes, count, arguments.threads, pipe)
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
    other.kill()
    os._exit(0)


if __name__ == "__main__":
    main()
