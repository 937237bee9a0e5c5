"""Stacked expert weights may be transposed, and may hold two fused projections."""

import pytest
import torch
import transformers

import schuss
from schuss.groups import find_fused_projections, find_transposed_weights

WIDTH = 16
INTERMEDIATE_SIZE = 24
BASE_CONFIG = dict(
    vocab_size=32,
    pad_token_id=0,
    num_hidden_layers=1,
    hidden_size=WIDTH,
    intermediate_size=INTERMEDIATE_SIZE,
    num_attention_heads=2,
    num_key_value_heads=2,
    num_local_experts=3,
    num_experts_per_tok=2,
)


def build_model(name, **config):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**BASE_CONFIG | config))


def get_expert_stacks(model):
    return {name.rpartition(".")[2]: p for name, p in model.named_parameters() if p.ndim == 3}


@pytest.mark.parametrize("intermediate_size", [WIDTH // 2, WIDTH, INTERMEDIATE_SIZE, 2 * WIDTH])
@pytest.mark.parametrize(
    ("name", "transposed", "is_split"),
    [
        ("MixtralModel", False, True),
        ("GptOssModel", True, False),  # The gate and up projections are interleaved.
        ("Llama4TextModel", True, True),  # Has no `is_transposed` attribute.
        ("AriaTextModel", True, True),
    ],
)
def test_expert_layout_is_detected_at_any_width(name, transposed, is_split, intermediate_size):
    with torch.device("meta"):
        model = build_model(name, intermediate_size=intermediate_size)
    stacks = get_expert_stacks(model)
    assert find_transposed_weights(model) == (set(stacks.values()) if transposed else set())
    assert find_fused_projections(model) == (
        {stacks["gate_up_proj"]: (intermediate_size, intermediate_size)} if is_split else {}
    )


def test_conv1d_weights_are_transposed():
    model = build_model("GPT2Model")
    expected = {p for name, p in model.named_parameters() if ".c_" in name and p.ndim == 2}
    assert find_transposed_weights(model) == expected


@pytest.mark.parametrize("cls", [schuss.Muon, schuss.NorMuon])
@pytest.mark.parametrize(
    ("name", "transposed", "split"),
    [
        ("MixtralModel", False, None),
        ("MixtralModel", False, "auto"),
        ("GptOssModel", True, None),
        ("Llama4TextModel", True, None),
        ("Llama4TextModel", True, "auto"),
    ],
)
def test_expert_update_matches_equivalent_linear(name, transposed, split, cls):
    torch.manual_seed(0)
    model = build_model(name).double()
    stacks = get_expert_stacks(model)

    def split_into_linear_weights(key, stack):
        """Return views of `stack` that are the weights of the equivalent `nn.Linear` modules."""
        chunk_count = 2 if split and key == "gate_up_proj" else 1
        return [
            chunk
            for matrix in (stack.mT if transposed else stack)
            for chunk in matrix.chunk(chunk_count)
        ]

    views = [
        view
        for key, stack in stacks.items()
        for view in split_into_linear_weights(key, stack.detach())
    ]
    reference_weights = [
        view.clone(memory_format=torch.contiguous_format).requires_grad_() for view in views
    ]
    optimizers = cls(model, lr=0.1, split=split), cls(reference_weights, lr=0.1)
    for _ in range(3):
        for stack in stacks.values():
            stack.grad = torch.randn_like(stack)
        grads = [
            grad
            for key, stack in stacks.items()
            for grad in split_into_linear_weights(key, stack.grad)
        ]
        for reference_weight, grad in zip(reference_weights, grads, strict=True):
            reference_weight.grad = grad.contiguous()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(views, reference_weights)
