"""Compares the validation loss of low-precision recipes with that of float32.

    python -m benchmarks.quality [--device cuda] [--text FILE] [--steps N]

AdamW trains a small Llama with an untied output head and a BPE vocabulary, with gradient
accumulation. The default text is that of Debian's dict-gcide package. Each result is printed and
cached in --out when its run ends, so the same command resumes an interrupted benchmark.
"""

import argparse
import hashlib
import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import schuss
from benchmarks.studies.runner import CachedJobRunner, parse_positive_int
from benchmarks.tables import print_table
from benchmarks.text import GCIDE, sample_paragraphs


@dataclass(frozen=True)
class Recipe:
    """The dtype of the weights, and the optimizer's options."""

    weight_dtype: torch.dtype
    options: Mapping[str, Any] = field(default_factory=dict)


_INT4_OPTIONS = {"state_dtype": "int4", "grad_dtype": "int8"}
BASELINE = "float32"
RECIPES = {
    BASELINE: Recipe(torch.float32),
    "int4": Recipe(torch.bfloat16, _INT4_OPTIONS),
    "int4-head": Recipe(
        torch.bfloat16, _INT4_OPTIONS | {"overrides": {"lm_head.*": {"state_dtype": "int4"}}}
    ),
    "int8": Recipe(torch.bfloat16, {"state_dtype": "int8", "grad_dtype": "int8"}),
}


@dataclass(frozen=True)
class TrainingConfig:
    """The settings that all runs share."""

    steps: int = 1500
    accumulation_steps: int = 4
    micro_batch_size: int = 4
    context_length: int = 32
    vocabulary_size: int = 4096
    width: int = 128
    layer_count: int = 2
    lr: float = 3e-3
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    device: str = "cpu"


class TokenDataset:
    """Windows of BPE tokens from `text`. The last 5% of the tokens are the validation set."""

    def __init__(self, text: str, config: TrainingConfig) -> None:
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(
            text.splitlines(keepends=True), config.vocabulary_size, show_progress=False
        )
        tokens = torch.tensor(tokenizer.encode(text).ids)
        window_length = config.context_length + 1
        validation_length = len(tokens) // 20
        if validation_length < window_length:
            raise ValueError(
                f"the text has {len(tokens)} tokens, and at least {20 * window_length} are "
                "required. Pass a longer file as --text"
            )
        self.digest = hashlib.sha1(tokens.numpy().tobytes()).hexdigest()
        self.training = tokens[:-validation_length].unfold(0, window_length, 1)
        self.validation = tokens[-validation_length:].unfold(0, window_length, window_length)

    def __repr__(self) -> str:
        return f"TokenDataset({self.digest})"

    def sample_batch(self, batch_size: int, generator: torch.Generator) -> Tensor:
        """Return `batch_size` random windows of the training set."""
        return self.training[torch.randint(len(self.training), (batch_size,), generator=generator)]


def build_model(config: TrainingConfig) -> nn.Module:
    """Return a float32 Llama with an untied output head."""
    llama_config = LlamaConfig(
        vocab_size=config.vocabulary_size,
        hidden_size=config.width,
        intermediate_size=3 * config.width,
        num_hidden_layers=config.layer_count,
        num_attention_heads=config.width // 32,
        max_position_embeddings=config.context_length,
        tie_word_embeddings=False,
        use_cache=False,
    )
    return LlamaForCausalLM(llama_config)


def compute_loss(model: nn.Module, windows: Tensor) -> Tensor:
    """Return the next-token loss, computed in float32 so that recipes differ only in storage."""
    weights = {name: param.float() for name, param in model.named_parameters()}
    logits = torch.func.functional_call(model, weights, windows[:, :-1]).logits
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def compute_validation_loss(model: nn.Module, windows: Tensor) -> float:
    """Return the mean loss over all of `windows`."""
    total = sum(compute_loss(model, batch).item() * len(batch) for batch in windows.split(32))
    return total / len(windows)


@dataclass(frozen=True)
class TrainingRun:
    """A job that returns the final validation loss of one run. The repr is the cache key."""

    dataset: TokenDataset
    config: TrainingConfig
    recipe: Recipe
    seed: int

    def __call__(self) -> float:
        config = self.config
        torch.manual_seed(self.seed)
        model = build_model(config).to(config.device)
        for param in model.parameters():  # Module.to would also round the rotary frequencies.
            param.data = param.data.to(self.recipe.weight_dtype)
        optimizer = schuss.AdamW(
            model,
            lr=config.lr,
            betas=config.betas,
            weight_decay=config.weight_decay,
            max_grad_norm=config.max_grad_norm,
            **self.recipe.options,
        )
        schedule = schuss.schedules.cosine(config.steps, warmup_steps=config.steps // 20)
        scheduler = schuss.Scheduler(optimizer, schedule)
        generator = torch.Generator().manual_seed(self.seed)
        for _ in range(config.steps):
            for _ in range(config.accumulation_steps):
                windows = self.dataset.sample_batch(config.micro_batch_size, generator)
                loss = compute_loss(model, windows.to(config.device))
                (loss / config.accumulation_steps).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        return compute_validation_loss(model, self.dataset.validation.to(config.device))


def format_rows(losses_by_recipe: Mapping[str, Sequence[float]]) -> list[list[str]]:
    """Return each recipe's mean loss, and its excess over the baseline's: mean and per seed."""
    baseline_losses = losses_by_recipe[BASELINE]
    rows = []
    for name, losses in losses_by_recipe.items():
        mean_loss = statistics.mean(losses)
        mean_excess = mean_loss / statistics.mean(baseline_losses) - 1
        pairs = zip(losses, baseline_losses, strict=True)
        seed_excesses = ", ".join(f"{loss / baseline - 1:+.2%}" for loss, baseline in pairs)
        rows.append([name, f"{mean_loss:.4f}", f"{mean_excess:+.2%}", seed_excesses])
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", default=TrainingConfig.device)
    parser.add_argument("--text", type=Path, default=GCIDE)
    parser.add_argument("--steps", type=parse_positive_int, default=TrainingConfig.steps)
    parser.add_argument("--seeds", type=parse_positive_int, default=3)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--out", type=Path, default=Path("runs/quality"))
    args = parser.parse_args(argv)
    if not args.text.is_file():
        parser.error(f"--text {args.text} is not a file. Install dict-gcide, or pass another")

    config = TrainingConfig(steps=args.steps, device=args.device)
    dataset = TokenDataset(sample_paragraphs(args.text).decode(errors="replace"), config)
    runner = CachedJobRunner(args.out)
    losses_by_recipe: dict[str, list[float]] = {name: [] for name in (BASELINE, *args.recipes)}
    for name, seed in itertools.product(losses_by_recipe, range(args.seeds)):
        loss = runner.get_result(TrainingRun(dataset, config, RECIPES[name], seed))
        losses_by_recipe[name].append(loss)
        print(f"{name}, seed {seed}: validation loss {loss:.4f}", flush=True)
    header = ["recipe", "validation loss", f"over {BASELINE}", "by seed"]
    print_table(header, format_rows(losses_by_recipe))


if __name__ == "__main__":
    main()
