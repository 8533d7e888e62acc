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

import cupy
import torch
import torchvision
import transformers as hf
from pytorch_jobs import Layer, empty_cache

Step = Callable[[int, int], torch.Tensor]  # From a batch size and a step's number to its result.
CAP = 12 << 30
SHAPES = 4
ROUNDS = 4
ALLOCATORS = {
    "Mila": "",
    "PyTorch": "",
    "PyTorch expandable": "expandable_segments:True",
    "PyTorch async": "backend:cudaMallocAsync",
}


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


def two_towers() -> Step:
    """Two transformers that run on a stream each, in both passes, and meet in a contrastive loss."""
    towers = torch.nn.ModuleList(torch.nn.Sequential(*(Layer(768) for _ in range(4))) for _ in range(2))
    streams = [torch.cuda.Stream() for _ in towers]

    def loss(batch: int, number: int) -> torch.Tensor:
        main, codes = torch.cuda.current_stream(), []
        for tower, stream, length in zip(towers, streams, ((197, 145, 257, 170)[number % SHAPES], 77), strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                codes.append(tower(torch.randn(batch, length, 768)).mean(1))
            codes[-1].record_stream(main)
        for stream in streams:
            main.wait_stream(stream)
        return (codes[0] @ codes[1].T - torch.eye(batch)).square().mean()

    return trainer(towers, loss)


def distillation() -> Step:
    """A wide teacher runs on a second stream, beside the student that learns its outputs."""
    teacher = torch.nn.Sequential(torch.nn.Linear(512, 2048), Layer(2048), Layer(2048), torch.nn.Linear(2048, 512))
    student, side = torch.nn.Sequential(*(Layer(512) for _ in range(4))), torch.cuda.Stream()

    def loss(batch: int, number: int) -> torch.Tensor:
        main, inputs = torch.cuda.current_stream(), torch.randn(batch, (384, 128, 512, 200)[number % SHAPES], 512)
        side.wait_stream(main)
        with torch.cuda.stream(side), torch.no_grad():
            wanted = teacher(inputs)
        inputs.record_stream(side)
        made = student(inputs)
        main.wait_stream(side)
        wanted.record_stream(main)
        return torch.as_tensor(made - wanted).square().mean()

    return trainer(student, loss)


def largest_batch(step: Step, usual: int) -> int:
    """Bisect with the two largest shapes. The cap is a full card, since `cudaMallocAsync` keeps to no other."""
    empty_cache()
    ballast = cupy.cuda.runtime.malloc(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - CAP)
    fits, too_large = 0, 8 * usual
    while too_large - fits > 1:
        batch, before = (fits + too_large) // 2, fits
        empty_cache()
        with contextlib.suppress(torch.OutOfMemoryError):
            for number in (0, 2):
                step(batch, number)
            fits = batch
        too_large = too_large if fits != before else batch
    cupy.cuda.runtime.free(ballast)
    return fits


class Worker:
    """The model of a process, which has one allocator."""

    step: Step
    batch: int

    @staticmethod
    def start(allocator: str) -> None:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        if allocator == "Mila":
            import mila_compute

            mila_compute.use_in_pytorch()
        torch.use_deterministic_algorithms(True)
        torch.set_default_device("cuda")
        gc.freeze()

    @classmethod
    def load(cls, build: Callable[[], Step], batch: int) -> None:
        torch.manual_seed(0)
        cls.step, cls.batch = build(), batch
        empty_cache()
        torch.cuda.reset_peak_memory_stats()

    @classmethod
    def time(cls, number: int) -> tuple[float, bytes]:
        start = time.perf_counter()
        result = cls.step(cls.batch, number).cpu()
        return time.perf_counter() - start, result.numpy().tobytes()

    @classmethod
    def rest(cls) -> float:
        """Give back what it can, and return how much it has reserved over what it has allocated."""
        reserved = torch.cuda.max_memory_reserved() / torch.cuda.max_memory_allocated()
        empty_cache()
        return reserved

    @classmethod
    def finish(cls) -> int:
        largest = largest_batch(cls.step, cls.batch)
        del cls.step
        empty_cache()
        return largest


def measure(workers: list[ProcessPoolExecutor], build: Callable[[], Step], batch: int) -> None:
    """Give the allocators their steps in turn, so that all see the same machine, and keep each shape's best."""
    for loading in [worker.submit(Worker.load, build, batch) for worker in workers]:
        loading.result()
    turns = [[worker.submit(Worker.time, number).result() for worker in workers] for number in range(ROUNDS * SHAPES)]
    ratios = [worker.submit(Worker.rest).result() for worker in workers]
    for allocator, worker, steps, reserved in zip(ALLOCATORS, workers, zip(*turns, strict=True), ratios, strict=True):
        seconds, results = zip(*steps, strict=True)
        for table, value in {
            "PyTorch results, checksum": zlib.crc32(b"".join(results)),
            "PyTorch step, ms": 1e3 * statistics.mean(min(seconds[shape::SHAPES]) for shape in range(SHAPES)),
            "PyTorch reserved over allocated": reserved,
            "PyTorch largest batch in 12 GiB": worker.submit(Worker.finish).result(),
        }.items():
            print(json.dumps([table, build.__name__, allocator, value]), flush=True)


def main() -> None:
    workers = []
    for allocator, settings in ALLOCATORS.items():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings  # PyTorch reads it as it loads, in the next process.
        workers.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), Worker.start, (allocator,)))
        workers[-1].submit(int)
    for build, batch in ((finetuning, 16), (generation, 64), (convolutions, 64), (two_towers, 64), (distillation, 32)):
        measure(workers, build, batch)


if __name__ == "__main__":
    main()
