"""The training tasks of the studies, with data from Debian's packages."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from benchmarks.text import GCIDE, ByteTransformer, sample_paragraphs

Split = Literal["train", "tune", "test"]
PROXY_WIDTH = 64  # the width at which settings are tuned
PYTHON_MANUAL = Path("/usr/share/doc/python3.11/html/_sources")


def _require_path(path: Path, package: str) -> Path:
    """Return `path`, or exit with the name of the Debian `package` that provides it."""
    if not path.exists():
        raise SystemExit(f"{path} is missing: apt install {package}")
    return path


@functools.cache
def _load_bytes(*paths: Path) -> Tensor:
    return torch.frombuffer(bytearray(sample_paragraphs(*paths)), dtype=torch.uint8).long()


@dataclass(frozen=True)
class Text:
    """Byte-level language modelling of an English dictionary with a two-block transformer."""

    batch: int = 32
    steps: int = 1500  # The length of the baseline run that sets the target.
    width: int = 192
    context: int = 64

    def build_model(self) -> nn.Module:
        model = ByteTransformer(self.width, 2, self.context)
        for embedding in (model.embedding, model.position):
            nn.init.normal_(embedding.weight, std=0.02)  # as in GPT-2: torch's std=1 slows AdamW
        nn.init.zeros_(model.head.weight)
        return model

    def get_text_paths(self) -> list[Path]:
        return [_require_path(GCIDE, "dict-gcide")]

    def load_split(self, split: Split) -> tuple[Tensor, Tensor]:
        """Return the inputs and the labels of `split`, with one row per example."""
        windows = _load_bytes(*self.get_text_paths()).unfold(0, self.context + 1, self.context + 1)
        validation_count = len(windows) // 40
        validation_splits = {
            "tune": windows[:validation_count],
            "test": windows[validation_count : 2 * validation_count],
        }
        windows = validation_splits.get(split, windows[2 * validation_count :])
        return windows[:, :-1], windows[:, 1:]

    def iter_batches(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield shuffled (inputs, labels) training batches indefinitely."""
        (inputs, labels), generator = self.load_split("train"), torch.Generator().manual_seed(seed)
        while True:
            for indices in torch.randperm(len(labels), generator=generator).split(self.batch)[:-1]:
                yield inputs[indices], labels[indices]

    def compute_logits(self, model: Any, inputs: Tensor) -> Tensor:
        return model(inputs)


@dataclass(frozen=True)
class OtherText(Text):
    """A small Llama on the Python manual, to test settings that were tuned on `Text`."""

    batch: int = 16
    steps: int = 600
    width: int = 128

    def build_model(self) -> nn.Module:
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = dict(hidden_size=self.width, intermediate_size=3 * self.width, vocab_size=256)
        architecture = dict(num_hidden_layers=4, num_attention_heads=4, attn_implementation="eager")
        init_std = 0.02 * (PROXY_WIDTH / self.width) ** 0.5
        config = LlamaConfig(**sizes, **architecture, initializer_range=init_std, use_cache=False)
        model = LlamaForCausalLM(config)
        nn.init.normal_(model.get_input_embeddings().weight, std=0.02)
        nn.init.zeros_(model.lm_head.weight)
        return model

    def get_text_paths(self) -> list[Path]:
        return sorted(_require_path(PYTHON_MANUAL, "python3.11-doc").rglob("*.txt"))

    def compute_logits(self, model: Any, inputs: Tensor) -> Tensor:
        return model(inputs).logits
