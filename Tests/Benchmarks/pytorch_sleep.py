"""Times sleep and wake from Python, with a region for each thread. bench-c times the peers."""

import statistics
from concurrent.futures import ThreadPoolExecutor

import torch
from pytorch_jobs import DEVICE, Job, seconds_of

import mila_compute

CALLS = 3


def seconds_each(threads: int, size: int) -> float:
    """From the threads' common start to the last end."""
    tensors = {}
    for name in map(str, range(threads)):
        with mila_compute.region(name):
            tensors[name] = torch.full((size,), 7, dtype=torch.uint8, device=DEVICE)

    def work(name: str) -> None:
        for _ in range(CALLS):
            mila_compute.sleep(name)
            mila_compute.wake(name)

    with ThreadPoolExecutor(threads) as team:
        seconds = [seconds_of(lambda: list(team.map(work, tensors))) for _ in range(4)]
    assert all((tensor == 7).all() for tensor in tensors.values())
    return statistics.median(seconds[1:]) / CALLS


def main() -> None:
    mila_compute.use_in_pytorch()
    for threads in (1, 8, 16):
        table = f"sleep and wake{f' on {threads} threads' if threads > 1 else ''}, us"
        for kibibytes in (3, 48 << 10):
            Job(f"{kibibytes} KiB", "Mila Python").report(table, 1e6 * seconds_each(threads, kibibytes << 10))


if __name__ == "__main__":
    main()
