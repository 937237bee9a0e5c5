"""Models with random weights, each with a small batch. Their outputs have a "loss" entry.

transformers takes seconds to import, so only the functions that need it import it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Task:
    """A model, and the keyword arguments with which it returns a loss."""

    model: nn.Module
    batch: dict[str, Tensor]

    def compute_loss(self) -> Tensor:
        """Run the forward pass."""
        return self.model(**self.batch)["loss"]


class Perceptron(nn.Module):
    """A policy network of six tensors, with the widths of Stable-Baselines3's PPO."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6)
        )

    def forward(self, observations: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": nn.functional.mse_loss(self.layers(observations), labels)}


def build_perceptron_task() -> Task:
    """Return a `Perceptron` and 64 observations."""
    return Task(Perceptron(), {"observations": torch.randn(64, 17), "labels": torch.randn(64, 6)})


def build_vit_task() -> Task:
    """Return a ViT of width 192 and 6 layers (104 tensors, 2.7 million elements) and an image."""
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(
        image_size=32,
        patch_size=8,
        hidden_size=192,
        intermediate_size=768,
        num_hidden_layers=6,
        num_attention_heads=3,
        num_labels=100,
    )
    batch = {"pixel_values": torch.randn(1, 3, 32, 32), "labels": torch.randint(100, (1,))}
    return Task(ViTForImageClassification(config), batch)


def build_qwen_task() -> Task:
    """Return a Qwen3 of width 640 and 11 layers (124 tensors, 62 million elements) and 8 tokens."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = Qwen3Config(
        vocab_size=8192,
        hidden_size=640,
        intermediate_size=1792,
        num_hidden_layers=11,
        num_attention_heads=10,
        num_key_value_heads=5,
        head_dim=64,
        use_cache=False,
    )
    tokens = torch.randint(config.vocab_size, (1, 8))
    return Task(Qwen3ForCausalLM(config), {"input_ids": tokens, "labels": tokens})


def build_llama_task() -> Task:
    """Return a Llama of width 512 and 8 layers (75 tensors, 34 million elements) and 16 tokens."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=8192,
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=8,
        num_attention_heads=8,
        use_cache=False,
    )
    tokens = torch.randint(config.vocab_size, (1, 16))
    return Task(LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens})


TASK_BUILDERS: dict[str, Callable[[], Task]] = {
    "perceptron": build_perceptron_task,
    "vit": build_vit_task,
    "qwen": build_qwen_task,
    "llama": build_llama_task,
}
