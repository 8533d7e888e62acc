"""Times PyTorch's pageable copies, and safetensors on the checkpoint that this writes."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from safetensors.torch import load_file, save_file


def report(table: str, row: str, column: str, size: int, action: Callable[[], object]) -> None:
    rates = []
    for _ in range(4):
        start = time.perf_counter()
        action()
        torch.cuda.synchronize()
        rates.append(size / 1e9 / (time.perf_counter() - start))
    print(json.dumps([table, row, column, statistics.median(rates[1:])]))


def main() -> None:
    for row, size in (("256.00 MiB", 256 << 20), ("4.00 GiB", 4 << 30)):
        host = torch.ones(size, dtype=torch.uint8)
        report("pageable to device, GB/s", row, "PyTorch", size, partial(host.to, "cuda"))
        # Into memory that exists: .to("cpu") would also pay for its page faults.
        report("device to pageable, GB/s", row, "PyTorch", size, partial(host.copy_, host.cuda()))
    save_file({"weights": host[: 2 << 30]}, sys.argv[1])
    report("checkpoint to device, GB/s", "2 GiB", "safetensors", 2 << 30, partial(load_file, sys.argv[1], "cuda"))


if __name__ == "__main__":
    main()
