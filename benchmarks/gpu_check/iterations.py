"""Times whole training iterations of a language model, and measures their peak memory."""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import schuss
from benchmarks.gpu_check.cases import LLAMA_MEMORY_BYTES
from benchmarks.gpu_check.failures import FailureCollector
from benchmarks.gpu_check.report import format_header, format_row
from benchmarks.measure import TimedStep, measure_interleaved

LEGEND = """An iteration has a forward and a backward pass for each micro-batch, clipping, a step \
and a scheduler. Products are in bfloat16, by autocast for float32 weights. Each run is alone on \
the device, so that the peak is its own. The peak includes the activations."""
ACCUMULATION_STEPS = 4


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary_size: int
    width: int
    block_count: int
    key_width: int
    mlp_width: int
    is_gated: bool
    batch_shape: tuple[int, int]


MODELS = {
    "GPT-2": DecoderConfig(50257, 768, 12, 768, 3072, False, (4, 1024)),
    "Llama 1B": DecoderConfig(128256, 2048, 16, 512, 8192, True, (1, 1024)),
}
TINY_MODEL = DecoderConfig(32, 64, 1, 64, 64, True, (1, 4))
_HEAD_WIDTH = 64


class DecoderBlock(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        width = config.width
        self.attention_norm = nn.RMSNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, config.key_width, bias=False)
        self.value = nn.Linear(width, config.key_width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width)
        self.up = nn.Linear(width, config.mlp_width, bias=False)
        self.gate = nn.Linear(width, config.mlp_width, bias=False) if config.is_gated else None
        self.down = nn.Linear(config.mlp_width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.attention_norm(x)
        heads = (
            projection(normalized).unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        normalized = self.mlp_norm(x)
        hidden = functional.silu(self.up(normalized))
        return x + self.down(hidden * self.gate(normalized) if self.gate else hidden)


class Decoder(nn.Module):
    """A transformer with a tied head and no position encoding, which returns its loss."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocabulary_size, config.width)
        self.blocks = nn.Sequential(*(DecoderBlock(config) for _ in range(config.block_count)))
        self.norm = nn.RMSNorm(config.width)
        self.head = nn.Linear(config.width, config.vocabulary_size, bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.norm(self.blocks(self.embedding(tokens))))
        return functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


@dataclass(frozen=True)
class Run:
    """`algorithm` is a name for `schuss.create`, or None for torch's fused AdamW."""

    algorithm: str | None
    dtype: torch.dtype
    options: dict[str, Any] = field(default_factory=dict)


FOUR_BYTES = {"state_dtype": "int4", "grad_dtype": "int8"}
RUNS = {
    "torch AdamW fused": Run(None, torch.float32),
    "AdamW": Run("AdamW", torch.float32),
    "Muon": Run("Muon", torch.float32),
    "torch AdamW fused, bfloat16": Run(None, torch.bfloat16),
    "AdamW, bfloat16": Run("AdamW", torch.bfloat16),
    "AdamW, bfloat16, int4 state": Run("AdamW", torch.bfloat16, {"state_dtype": "int4"}),
    "AdamW, bfloat16, int4 state, int8 gradients": Run("AdamW", torch.bfloat16, FOUR_BYTES),
    "AdamW, bfloat16, int4 state, int8 gradients, offloaded": Run(
        "AdamW", torch.bfloat16, FOUR_BYTES | {"state_device": "cpu", "grad_device": "cpu"}
    ),
}


def build_iteration(run: Run, config: DecoderConfig, device: torch.device) -> Callable[[], Tensor]:
    """Return a function that trains a new model for one iteration, and returns the last loss."""
    torch.manual_seed(0)
    with device:
        model = Decoder(config).to(run.dtype)
        batches = torch.randint(config.vocabulary_size, (ACCUMULATION_STEPS, *config.batch_shape))
    params = list(model.parameters())
    if run.algorithm is None:
        optimizer = torch.optim.AdamW(params, lr=1e-4, fused=True)
    else:
        options = run.options | {"lr": 1e-4, "max_grad_norm": 1.0, "backend": "triton"}
        optimizer = schuss.create(run.algorithm, model, **options)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)

    def run_iteration() -> Tensor:
        for tokens in batches:
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(tokens)
            loss.backward()
        if run.algorithm is None:
            nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        return loss.detach()

    return run_iteration


def measure_run(run: Run, config: DecoderConfig, device: torch.device) -> list[str]:
    """Return the cells for the milliseconds, the peak GB and the last loss of `run`."""
    is_cuda = device.type == "cuda"
    run_iteration = build_iteration(run, config, device)
    if is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    round_counts = (5, 2) if is_cuda else (1, 0)
    timings = measure_interleaved({"run": TimedStep(run_iteration)}, device, *round_counts)
    loss = run_iteration().item()
    peak = f"{torch.cuda.max_memory_allocated(device) / 1e9:.2f}" if is_cuda else ""
    return [f"{1e3 * timings.get_median('run'):.1f}", peak, f"{loss:.3f}"]


def select_models(device: torch.device) -> dict[str, DecoderConfig]:
    """Return the models that fit `device`."""
    if device.type != "cuda":
        return {"tiny": TINY_MODEL}
    is_large = torch.cuda.get_device_properties(device).total_memory > LLAMA_MEMORY_BYTES
    return MODELS if is_large else {"GPT-2": MODELS["GPT-2"]}


def main(device: torch.device) -> None:
    failures = FailureCollector()
    print(LEGEND)
    for title, config in select_models(device).items():
        batch = " × ".join(map(str, (ACCUMULATION_STEPS, *config.batch_shape)))
        print(f"\n### {title}, with {batch} tokens\n")
        print(format_header("run", "ms", "peak GB", "last loss"))
        for name, run in RUNS.items():
            if device.type != "cuda" and "state_device" in run.options:
                continue  # The part "offload" rehearses that on a simulated device.
            gc.collect()  # frees the previous run's tensors
            with failures.capture_failure(f"{name} on {title}"):
                print(format_row(name, *measure_run(run, config, device)))
    failures.exit()


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
