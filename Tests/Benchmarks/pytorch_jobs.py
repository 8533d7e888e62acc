"""Runs one PyTorch job on several streams, under one allocator. PYTORCH_CUDA_ALLOC_CONF picks among PyTorch's own."""

import argparse
import collections
import gc
import json
import os
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from processes import await_turn
from torch import nn

DEVICE = "cuda"
GIB = 1 << 30
SERVING_CAP = 6.5 * GIB  # Room for the live peak, but not for a cache of that size on each stream.


class Job(NamedTuple):
    """Where a job's figures go."""

    name: str
    allocator: str

    def report(self, table: str, value: float) -> None:
        print(json.dumps([table, self.name, self.allocator, value]), flush=True)

    def measure(self, phase: Callable[["Job"], None]) -> bool:
        """Run a phase, report its memory, and say whether it fitted."""
        try:
            phase(self)
        except torch.OutOfMemoryError:
            self.report("out of memory", 1)
            return False
        self.report("job reserved, GiB", torch.cuda.max_memory_reserved() / GIB)
        self.report("job reserved over allocated", torch.cuda.max_memory_reserved() / torch.cuda.max_memory_allocated())
        return True

    def measure_under(self, cap: float, phase: Callable[["Job"], None]) -> None:
        empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
        capped = self._replace(name=f"{self.name}, capped")
        capped.report("job cap, GiB", cap / GIB)
        capped.measure(phase)


class Plan(NamedTuple):
    """A job that is set up. With a cap, which is in bytes and asked after the first phase, it runs once more."""

    phase: Callable[[Job], None]
    cap: Callable[[], float] | None = None


class Layer(nn.Module):
    """A transformer's, with heads of 64."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        queries, keys, values = self.heads(hidden).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attend = nn.functional.scaled_dot_product_attention
        hidden = hidden + self.merge(attend(queries, keys, values, is_causal=True).transpose(1, 2).flatten(2))
        return hidden + torch.as_tensor(self.feed(hidden))


def layer(width: int, dtype: torch.dtype = torch.bfloat16) -> nn.Module:
    with torch.device(DEVICE):
        return Layer(width).to(dtype)


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def empty_cache() -> None:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def train(model: nn.Module, optimiser: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    model(batch).float().square().mean().backward()
    optimiser.step()
    optimiser.zero_grad()


def seconds_of(action: Callable[[], object]) -> float:
    """Include the time that the device takes to end it."""
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def steps_ahead(step: Callable[[int], torch.cuda.Stream], warm: int, timed: int) -> Plan:
    """Keep the host eight steps ahead of the device at most. A step returns the stream that ends it."""

    def repeat(numbers: range) -> None:
        ends: collections.deque[torch.cuda.Event] = collections.deque()
        for number in numbers:
            ends.append(step(number).record_event())
            if len(ends) > 8:
                ends.popleft().synchronize()

    def phase(job: Job) -> None:
        seconds_of(lambda: repeat(range(warm)))
        job.report("job step, ms", 1e3 * seconds_of(lambda: repeat(range(warm, warm + timed))) / timed)

    return Plan(phase)


def fsdp2(width: int = 4096, tokens: int = 2048) -> Plan:
    """Train 3 billion parameters as one rank of eight. The collectives are fake, but their streams are not."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    mesh = init_device_mesh(DEVICE, (8,))

    def sharded(module: nn.Module) -> nn.Module:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        return module

    # Each layer is sharded as it is made, so that the peak of the process is that of training.
    model = sharded(nn.Sequential(*(sharded(layer(width, torch.float32)) for _ in range(16))))
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    empty_cache()

    def phase(job: Job) -> None:
        seconds = []
        for number in range(1, 9):
            seconds.append(seconds_of(lambda: train(model, optimiser, noise(2, tokens, width))))
            step = job._replace(name=f"{job.name}, step {number}")
            step.report("job reserved after each step, GiB", torch.cuda.memory_reserved() / GIB)
        job.report("job step, ms", 1e3 * statistics.mean(seconds[2:]))  # The optimiser's state comes in the first.

    return Plan(phase, lambda: 1.05 * torch.cuda.max_memory_allocated())


def chained(elements: int = 32 << 20) -> Plan:
    """Give eight streams a step of 1 GiB in turn. Each waits on the device for the last one's event."""
    streams = [torch.cuda.Stream() for _ in range(8)]

    def step(number: int) -> torch.cuda.Stream:
        stream = streams[number % len(streams)]
        stream.wait_event(streams[(number - 1) % len(streams)].record_event())
        with torch.cuda.stream(stream):
            tensors = [torch.ones(elements + index % 3 * elements // 16, device=DEVICE) for index in range(8)]
            for tensor in tensors:
                tensor.mul_(2)
        return stream

    return steps_ahead(step, 32, 256)


def serving(width: int = 2048, requests: int = 75) -> Plan:
    """Answer requests of random shapes on four threads, each with a stream of its own."""
    model = nn.Sequential(*(layer(width) for _ in range(4))).eval()
    streams = [torch.cuda.Stream() for _ in range(4)]
    threads = [ThreadPoolExecutor(1) for _ in streams]  # cuBLAS has a workspace for each pair of thread and stream.
    torch.cuda.synchronize()

    def serve(stream: torch.cuda.Stream, seed: int, count: int) -> list[float]:
        shapes, seconds = random.Random(seed), []
        with torch.cuda.stream(stream), torch.inference_mode():
            for _ in range(count):
                start = time.perf_counter()
                model(noise(shapes.randint(1, 32), shapes.randint(32, 1024), width))[:, -1].float().cpu()
                seconds.append(time.perf_counter() - start)
        return seconds

    def serve_on_all(seed: int, count: int) -> list[float]:
        answers = [thread.submit(serve, streams[index], seed + index, count) for index, thread in enumerate(threads)]
        return [seconds for answer in answers for seconds in answer.result()]

    def phase(job: Job) -> None:
        serve_on_all(0, requests // 5)
        seconds = serve_on_all(len(threads), requests)
        job.report("job request, ms", 1e3 * statistics.mean(seconds))
        job.report("job p99 of a request, ms", 1e3 * statistics.quantiles(seconds, n=100)[-1])

    return Plan(phase, lambda: SERVING_CAP)


def uploading(width: int = 1024) -> Plan:
    """Train on batches of random lengths, which a second stream uploads and augments, and hands on by record_stream."""
    model = nn.Sequential(*(layer(width) for _ in range(4)))
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    source = torch.ones(2048, 16, width, dtype=torch.uint8).pin_memory()
    loader, compute, lengths = torch.cuda.Stream(), torch.cuda.current_stream(), random.Random(0)

    def step(_number: int) -> torch.cuda.Stream:
        with torch.cuda.stream(loader):
            raw = source[: lengths.randint(256, len(source))].to(DEVICE, non_blocking=True).transpose(0, 1).float()
            batch = (raw / 255 + torch.randn_like(raw)).bfloat16().contiguous()
        compute.wait_stream(loader)
        batch.record_stream(compute)
        train(model, optimiser, batch)
        return compute

    return steps_ahead(step, 12, 48)


def warm_libraries() -> None:
    """Load what the jobs use before the turn, beside the other processes."""
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would make a plan for each new shape.
    model = layer(64)
    train(model, torch.optim.AdamW(model.parameters(), fused=True), noise(1, 16, 64))


def main() -> None:
    jobs: dict[str, Callable[[], Plan]] = {job.__name__: job for job in (fsdp2, chained, serving, uploading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allocator", help="Mila, or the name under which to report PyTorch's")
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--uncapped", action="store_true", help="leave out the phase under a cap")
    arguments = parser.parse_args()
    if arguments.allocator == "Mila":
        import mila_compute

        mila_compute.use_in_pytorch()
    warm_libraries()
    empty_cache()
    await_turn()
    job, plan = Job(arguments.job, arguments.allocator), jobs[arguments.job]()
    if job.measure(plan.phase) and plan.cap and not arguments.uncapped:
        job.measure_under(plan.cap(), plan.phase)
    os._exit(0)  # Python and PyTorch would take a second to wind down, while the next process waits.


if __name__ == "__main__":
    main()
