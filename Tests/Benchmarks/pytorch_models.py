"""Runs real models under each allocator, with deterministic settings."""

import contextlib
import gc
import json
import multiprocessing
import os
import statistics
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
import torchvision
import transformers as hf

Step = Callable[[int, int], torch.Tensor]  # From a batch size and a step's number to its result.
CAP = 12 << 30
SHAPES = 4
ROUNDS = 16
ALLOCATORS = ("Mila", "PyTorch", "PyTorch expandable")


def llama() -> torch.nn.Module:
    config = hf.LlamaConfig(hidden_size=1024, intermediate_size=2816, num_hidden_layers=12, num_attention_heads=16)
    model: torch.nn.Module = hf.LlamaForCausalLM(config)
    return model


def trainer(model: torch.nn.Module, loss: Callable[[int, int], torch.Tensor]) -> Step:
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(batch: int, number: int) -> torch.Tensor:
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            value = loss(batch, number)
        torch.autograd.backward(value)
        optimiser.step()
        return value.detach()

    return step


def finetuning() -> Step:
    model = llama()

    def loss(batch: int, number: int) -> torch.Tensor:
        ids = torch.randint(32000, (batch, (384, 128, 512, 200)[number % SHAPES]))
        return torch.as_tensor(model(input_ids=ids, labels=ids).loss)

    return trainer(model, loss)


def convolutions() -> Step:
    model = torchvision.models.resnet50()

    def loss(batch: int, number: int) -> torch.Tensor:
        side = (192, 160, 224, 176)[number % SHAPES]
        return torch.as_tensor(model(torch.randn(batch, 3, side, side))).float().square().mean()

    return trainer(model, loss)


def generation() -> Step:
    model = llama().to(torch.bfloat16).eval()

    @torch.no_grad()
    def step(batch: int, number: int) -> torch.Tensor:
        ids, cache, made = torch.randint(32000, (batch, (300, 100, 700, 450)[number % SHAPES])), None, []
        for _ in range(6):
            out = model(input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            ids, cache = out.logits.argmax(-1), out.past_key_values
            made.append(ids)
        return torch.cat(made)

    return step


def largest_batch(step: Step, fits: int) -> int:
    """Bisect under the cap, with the two largest shapes."""
    too_large = 8 * fits
    torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.get_device_properties(0).total_memory)
    fits = 0
    while too_large - fits > 1:
        batch, before = (fits + too_large) // 2, fits
        gc.collect()
        torch.cuda.empty_cache()
        with contextlib.suppress(torch.OutOfMemoryError):
            for number in (0, 2):
                step(batch, number)
            fits = batch
        too_large = too_large if fits != before else batch
    torch.cuda.set_per_process_memory_fraction(1.0)
    return fits


class Worker:
    """The model of a process, which has one allocator."""

    step: Step
    batch: int

    @staticmethod
    def start(allocator: str) -> None:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        if allocator == "PyTorch expandable":
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        if allocator == "Mila":
            import mila_compute

            mila_compute.use_in_pytorch()
        torch.use_deterministic_algorithms(True)
        torch.set_default_device("cuda")

    @classmethod
    def load(cls, build: Callable[[], Step], batch: int) -> None:
        torch.manual_seed(0)
        cls.step, cls.batch = build(), batch
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    @classmethod
    def time(cls, number: int) -> tuple[float, bytes]:
        start = time.perf_counter()
        result = cls.step(cls.batch, number).cpu()
        return time.perf_counter() - start, result.numpy().tobytes()

    @classmethod
    def finish(cls) -> tuple[float, int]:
        reserved = torch.cuda.max_memory_reserved() / torch.cuda.max_memory_allocated()
        largest = largest_batch(cls.step, cls.batch)
        del cls.step
        gc.collect()
        torch.cuda.empty_cache()
        return reserved, largest


def measure(workers: list[ProcessPoolExecutor], build: Callable[[], Step], batch: int) -> None:
    """Give the allocators their steps in turn, so that all see the same machine, and keep each shape's best."""
    for loading in [worker.submit(Worker.load, build, batch) for worker in workers]:
        loading.result()
    turns = [[worker.submit(Worker.time, number).result() for worker in workers] for number in range(ROUNDS * SHAPES)]
    endings = [worker.submit(Worker.finish) for worker in workers]
    for allocator, steps, ending in zip(ALLOCATORS, zip(*turns, strict=True), endings, strict=True):
        seconds, results = zip(*steps, strict=True)
        reserved, largest = ending.result()
        for table, value in {
            "PyTorch results, checksum": zlib.crc32(b"".join(results)),
            "PyTorch step, ms": 1e3 * statistics.mean(min(seconds[shape::SHAPES]) for shape in range(SHAPES)),
            "PyTorch reserved over allocated": reserved,
            "PyTorch largest batch in 12 GiB": largest,
        }.items():
            print(json.dumps([table, build.__name__, allocator, value]), flush=True)


def main() -> None:
    workers = [
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), Worker.start, (allocator,))
        for allocator in ALLOCATORS
    ]
    for build, batch in ((finetuning, 16), (generation, 64), (convolutions, 128)):
        measure(workers, build, batch)


if __name__ == "__main__":
    main()
