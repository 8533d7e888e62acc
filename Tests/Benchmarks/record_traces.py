"""Records allocation traces of further models, to time the pool on work it has not seen."""

import argparse
import gc
import random
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import transformers as hf

Job = Callable[[], None]
STEPS = 6


def tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(5, 20000, (batch, length), device="cuda")


def train(model: torch.nn.Module, loss: Callable[[torch.nn.Module], torch.Tensor]) -> None:
    optimiser = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        with torch.autocast("cuda", torch.bfloat16):
            value = loss(model)
        torch.autograd.backward(value)
        optimiser.step()
        optimiser.zero_grad()


def text(build: Callable[[], torch.nn.Module], batch: int, longest: int) -> Job:
    def loss(model: torch.nn.Module) -> torch.Tensor:
        ids = tokens(batch, random.randint(longest // 4, longest))
        return torch.as_tensor(model(input_ids=ids, labels=ids).loss)

    return lambda: train(build().train(), loss)


def vision(name: str, batch: int, sides: list[int]) -> Job:
    def loss(model: torch.nn.Module) -> torch.Tensor:
        side = random.choice(sides)
        images = torch.randn(random.randint(batch // 2, batch), 3, side, side)
        return torch.as_tensor(model(images)).float().square().mean()

    return lambda: train(timm.create_model(name), loss)


def generate(build: Callable[[], torch.nn.Module], batch: int, longest: int) -> Job:
    def job() -> None:
        model = build().to(torch.bfloat16).eval()
        for _ in range(4):
            ids = tokens(random.randint(2, batch), random.randint(32, longest))
            cache = None
            for _ in range(16):
                with torch.no_grad():
                    out = model(input_ids=ids, past_key_values=cache, use_cache=True)
                ids, cache = out.logits[:, -1:].argmax(-1), out.past_key_values

    return job


def whisper() -> None:
    def loss(model: torch.nn.Module) -> torch.Tensor:
        batch = random.randint(8, 32)
        labels = tokens(batch, random.randint(20, 200))
        return torch.as_tensor(model(torch.randn(batch, 80, 3000), labels=labels).loss)

    train(hf.WhisperForConditionalGeneration(hf.WhisperConfig()).train(), loss)


def qwen() -> torch.nn.Module:
    config = hf.Qwen2Config(
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=16,
        num_attention_heads=14,
        num_key_value_heads=2,
    )
    model: torch.nn.Module = hf.Qwen2ForCausalLM(config)
    return model


JOBS: dict[str, Job] = {
    "bert": text(lambda: hf.BertForMaskedLM(hf.BertConfig()), 32, 512),
    "t5": text(lambda: hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0)), 16, 400),
    "vit": vision("vit_base_patch16_224", 96, [224]),
    "mobilenet": vision("mobilenetv3_large_100", 64, [160, 192, 224]),
    "gpt2_generate": generate(lambda: hf.GPT2LMHeadModel(hf.GPT2Config()), 16, 700),
    "swin": vision("swin_small_patch4_window7_224", 96, [224]),
    "densenet": vision("densenet121", 96, [192, 224, 256]),
    "whisper": whisper,
    "qwen": text(qwen, 6, 1024),
    "qwen_generate": generate(qwen, 24, 900),
}


def record(job: Job, path: Path) -> None:
    torch.cuda.memory._record_memory_history(context=None, max_entries=5_000_000, clear_history=True)
    with torch.device("cuda"):
        job()
    gc.collect()
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    live: dict[int, int] = {}
    count = 0
    with path.open("w") as out:
        for event in events:
            if event["action"] == "alloc":
                live[event["addr"]] = count
                count += 1
                print("a", event["size"], file=out)
            elif event["action"] == "free_requested" and event["addr"] in live:
                print("f", live.pop(event["addr"]), file=out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, job in JOBS.items():
        random.seed(name)
        record(job, folder / f"{name}.trace")
        torch.cuda.empty_cache()
        print(name, flush=True)


if __name__ == "__main__":
    main()
