"""Records allocation traces of further models, to time the pool on work it has not seen."""

import argparse
import gc
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import torchvision
import transformers as hf

from mila_compute.snapshot import convert

Job = Callable[[], None]
STEPS = 6
NEOX = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 14, "num_attention_heads": 16}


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


def aside(stream: torch.cuda.Stream, work: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Run the work on another stream, and hand its result to the current one."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        result = work()
    torch.cuda.current_stream().wait_stream(stream)
    result.record_stream(torch.cuda.current_stream())
    return result


def distillation() -> None:
    """A loader, a teacher and a student, each on its own stream."""
    loader, teaching = torch.cuda.Stream(), torch.cuda.Stream()
    teacher = timm.create_model("resnet101").eval().requires_grad_(False)

    def loss(student: torch.nn.Module) -> torch.Tensor:
        side = random.choice([192, 224, 256])
        images = aside(loader, lambda: torch.randn(random.randint(64, 128), 3, side, side))
        wanted = aside(teaching, lambda: teacher(images))
        return torch.nn.functional.mse_loss(student(images), wanted)

    train(timm.create_model("convnext_tiny"), loss)


def two_towers() -> None:
    """An image and a text encoder, each with its forward and backward pass on its own stream."""
    streams = torch.cuda.Stream(), torch.cuda.Stream()

    def loss(model: torch.nn.Module) -> torch.Tensor:
        batch = random.randint(192, 384)
        image_tower, text_tower = model.children()
        images = aside(streams[0], lambda: image_tower(torch.randn(batch, 3, 224, 224)).pooler_output)
        texts = aside(streams[1], lambda: text_tower(tokens(batch, random.randint(20, 77))).pooler_output)
        return torch.nn.functional.cross_entropy(images[:, :512] @ texts.T, torch.arange(batch))

    train(torch.nn.ModuleList([hf.CLIPVisionModel(hf.CLIPVisionConfig()), hf.CLIPTextModel(hf.CLIPTextConfig())]), loss)


def serving() -> None:
    """Three streams take turns to decode requests of their own with one model."""
    model = hf.OPTForCausalLM(hf.OPTConfig()).to(torch.bfloat16).eval()
    requests: dict[torch.cuda.Stream, tuple[torch.Tensor, object] | None] = {
        torch.cuda.Stream(): None for _ in range(3)
    }
    torch.cuda.synchronize()
    for _ in range(24):
        for stream, request in requests.items():
            with torch.cuda.stream(stream), torch.no_grad():
                ids, cache = request or (tokens(random.randint(16, 64), random.randint(200, 1200)), None)
                out = model(input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
                requests[stream] = (out.logits.argmax(-1), out.past_key_values) if random.random() < 0.8 else None


def segmentation() -> None:
    def loss(model: torch.nn.Module) -> torch.Tensor:
        height, width = random.randint(320, 640), random.randint(320, 640)
        scores = model(torch.randn(16, 3, height, width))["out"]
        return torch.nn.functional.cross_entropy(scores, torch.randint(21, (16, height, width)))

    train(torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None), loss)


def preferences() -> None:
    """A policy that is trained, and its frozen reference on another stream."""
    config = hf.PhiConfig(hidden_size=1024, intermediate_size=4096, num_hidden_layers=10, num_attention_heads=16)
    reference, stream = hf.PhiForCausalLM(config).requires_grad_(False), torch.cuda.Stream()

    def loss(policy: torch.nn.Module) -> torch.Tensor:
        ids = tokens(8, random.randint(300, 900))

        def likelihood(model: torch.nn.Module) -> torch.Tensor:
            return torch.as_tensor(model(input_ids=ids).logits.log_softmax(-1).gather(-1, ids[..., None]).sum((1, 2)))

        gain = -aside(stream, lambda: likelihood(reference)) + likelihood(policy)
        return -torch.nn.functional.logsigmoid(gain[:4] - gain[4:]).mean()

    train(hf.PhiForCausalLM(config), loss)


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
    "distillation": distillation,
    "serving": serving,
    "two_towers": two_towers,
    "efficientnet": vision("efficientnet_b3", 96, [224, 256, 288]),
    "neox": text(lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**NEOX)), 12, 1024),
    "bart": text(lambda: hf.BartForConditionalGeneration(hf.BartConfig()), 8, 600),
    "bloom_generate": generate(lambda: hf.BloomForCausalLM(hf.BloomConfig(hidden_size=1024, n_layer=16)), 24, 800),
    "segmentation": segmentation,
    "preferences": preferences,
}


def record(job: Job, path: Path) -> None:
    torch.cuda.memory._record_memory_history(context=None, max_entries=5_000_000, clear_history=True)
    with torch.device("cuda"):
        job()
    gc.collect()
    with tempfile.NamedTemporaryFile() as snapshot:
        torch.cuda.memory._dump_snapshot(snapshot.name)
        path.write_text("\n".join(convert(Path(snapshot.name)).lines) + "\n")
    torch.cuda.memory._record_memory_history(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        random.seed(name)
        record(JOBS[name], arguments.folder / f"{name}.trace")
        torch.cuda.empty_cache()
        print(name, flush=True)


if __name__ == "__main__":
    main()
