"""Checks that a few steps change the activations equally at every model width.

    python -m benchmarks.studies.activations

For widths from 32 to 512, it prints the largest change over the smallest, in the worst layer. The
rows ablate each part of the recipe.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import schuss
from benchmarks.tables import print_table
from benchmarks.text import ByteTransformer, Corpus

BASE_WIDTH = 32
WIDTHS = (32, 128, 512)
STEPS = 4
OPTIMIZERS = {"AdamW": dict(lr=3e-3), "Muon": dict(lr=0.02), "SGD": dict(lr=0.3)}


def build_transformer(width: int, *, zero_head: bool = True) -> nn.Module:
    """Return a `ByteTransformer`, with `zero_head` with a zero-initialized head."""
    model = ByteTransformer(width)
    if zero_head:
        nn.init.zeros_(model.head.weight)
    return model


def build_llama(
    width: int,
    *,
    zero_head: bool = True,
    shrinks: bool = True,
    tied: bool = False,
    divides: bool = True,
) -> nn.Module:
    """Return a two-layer Llama.

    `shrinks` scales the initial standard deviation by `1 / sqrt(width / BASE_WIDTH)`. `divides`
    divides a tied head's logits by `width / BASE_WIDTH`.
    """
    from transformers import LlamaConfig, LlamaForCausalLM

    width_ratio = width / BASE_WIDTH
    sizes = dict(hidden_size=width, intermediate_size=3 * width, vocab_size=256, head_dim=32)
    architecture = dict(
        num_hidden_layers=2, num_attention_heads=width // 32, tie_word_embeddings=tied
    )
    init_std = 0.1 / width_ratio**0.5 if shrinks else 0.1
    model = LlamaForCausalLM(
        LlamaConfig(**sizes, **architecture, initializer_range=init_std, use_cache=False)
    )
    nn.init.normal_(model.get_input_embeddings().weight, std=0.1)
    if tied and divides:
        model.lm_head.register_forward_hook(lambda module, inputs, logits: logits / width_ratio)
    elif zero_head and not tied:
        nn.init.zeros_(model.lm_head.weight)
    return model


def collect_activations(model: Any, tokens: Tensor) -> list[Tensor]:
    """Return the outputs of the embedding and of each block, followed by the logits."""
    is_byte_transformer = isinstance(model, ByteTransformer)
    embedding = model.embedding if is_byte_transformer else model.get_input_embeddings()
    blocks = model.blocks if is_byte_transformer else model.model.layers
    outputs: list[Tensor] = []
    hooks = [
        module.register_forward_hook(lambda *call: outputs.append(call[2]))
        for module in (embedding, *blocks)
    ]
    logits = model(tokens) if is_byte_transformer else model(tokens).logits
    for hook in hooks:
        hook.remove()
    return [*outputs, logits]


def measure_activation_changes(model: nn.Module, optimizer: torch.optim.Optimizer) -> Tensor:
    """Train for `STEPS` steps, and return each activation's RMS change on an unseen batch."""
    batches = Corpus().iter_batches(seed=0, size=4)
    validation_tokens = next(batches)[:, :-1]
    initial_activations = [
        activation.detach() for activation in collect_activations(model, validation_tokens)
    ]
    for _, batch in zip(range(STEPS), batches, strict=False):
        optimizer.zero_grad()
        logits = collect_activations(model, batch[:, :-1])[-1]
        F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
    pairs = zip(collect_activations(model, validation_tokens), initial_activations, strict=True)
    return torch.stack([(new.detach() - old).square().mean().sqrt() for new, old in pairs])


def compute_change_spread(
    build: Callable[[int], nn.Module], name: str, widths: Sequence[int] = WIDTHS, **options: Any
) -> Tensor:
    """Return, for each activation, its largest change over its smallest across `widths`."""
    changes = []
    for width in widths:
        torch.manual_seed(0)
        model = build(width)
        changes.append(measure_activation_changes(model, schuss.create(name, model, **options)))
    return torch.stack(changes).amax(0) / torch.stack(changes).amin(0)


ROWS: dict[str, tuple[Callable[[int], nn.Module], int | None]] = {
    "Our transformer, with the whole recipe": (build_transformer, BASE_WIDTH),
    "without `base_width`": (build_transformer, None),
    "with torch's first values in the head": (
        lambda width: build_transformer(width, zero_head=False),
        BASE_WIDTH,
    ),
    "Llama, with the whole recipe": (build_llama, BASE_WIDTH),
    "without `base_width` ": (build_llama, None),
    "with the head drawn as the hidden matrices are": (
        lambda width: build_llama(width, zero_head=False),
        BASE_WIDTH,
    ),
    "with one deviation at every width": (
        lambda width: build_llama(width, shrinks=False),
        BASE_WIDTH,
    ),
    "with a tied head, and its logits divided": (
        lambda width: build_llama(width, tied=True),
        BASE_WIDTH,
    ),
    "with a tied head, as it is": (
        lambda width: build_llama(width, tied=True, divides=False),
        BASE_WIDTH,
    ),
}


def main() -> None:
    warnings.filterwarnings("ignore", "schuss: for base_width")  # The ablations cause these.
    rows = []
    for label, (build, base_width) in ROWS.items():
        spreads = (
            compute_change_spread(build, name, base_width=base_width, **options)
            for name, options in OPTIMIZERS.items()
        )
        rows.append([label.strip(), *(f"{spread.max():.1f}" for spread in spreads)])
    print_table(["model", *OPTIMIZERS], rows)


if __name__ == "__main__":
    main()
