"""`split="auto"` follows what a module's forward pass does with a fused projection."""

import pytest
import timm
import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

from benchmarks.text import ByteTransformer
from schuss.groups import find_fused_projections, find_unsplittable_projections

HEAD_COUNT = 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads = HEAD_COUNT
        self.key_dim = 4
        self.qkv = nn.Linear(8, 24)


class Chunked(Attention):
    def forward(self, x):
        return self.qkv(x).chunk(3, dim=-1)


class Inherited(Chunked):
    def forward(self, x):
        return super().forward(x + 1)


class SplitByInputSize(Attention):
    def forward(self, x):
        return self.qkv(x).split(x.size(-1), dim=2)


class SplitInHelper(Attention):
    def forward(self, x):
        return self.split_outputs(self.qkv(x))

    def split_outputs(self, outputs):
        value_dim = 24 - 2 * self.key_dim
        return torch.split(outputs, [self.key_dim, self.key_dim, value_dim], dim=-1)


class Sliced(Attention):
    def forward(self, x):
        outputs = self.qkv(x)
        return outputs[..., :16], outputs[..., 16:20], outputs[..., 20:]


class PartsBeforeHeads(Attention):
    def forward(self, x):
        return self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).unbind(2)


class HeadsBeforeParts(Attention):
    def forward(self, x):
        batch_size, token_count, _ = x.shape
        return self.qkv(x).view(batch_size, token_count, -1, 3, 4).unbind(3)


class ChunkedInEachHead(Attention):
    def forward(self, x):
        return self.qkv(x).view(*x.shape[:2], self.num_heads, -1).chunk(3, dim=-1)


class InterleavedRows(Attention):
    def forward(self, x):
        outputs = self.qkv(x)
        return outputs[..., 0::3], outputs[..., 1::3], outputs[..., 2::3]


def separate_heads(outputs):
    return outputs.unflatten(-1, (HEAD_COUNT, -1))


class ReshapedByFunction(Attention):
    def forward(self, x):
        return separate_heads(self.qkv(x)).chunk(3, dim=-1)


def measure_split(module):
    """Run `module` on the row indices. Return the sizes of its parts if those are contiguous."""
    module.qkv.register_forward_hook(lambda _, args, outputs: torch.arange(24).expand_as(outputs))
    parts = [part.flatten() for part in module(torch.zeros(1, 1, 8))]
    is_contiguous = torch.equal(torch.cat(parts), torch.arange(24))
    return tuple(map(len, parts)) if is_contiguous else None


@pytest.mark.parametrize("cls", [*Attention.__subclasses__(), Inherited])
def test_split_matches_the_forward_pass(cls):
    module = cls()
    expected = measure_split(module)
    assert find_fused_projections(module).get(module.qkv.weight) == expected
    assert (module.qkv.weight in find_unsplittable_projections(module)) == (expected is None)


def test_projection_without_source_is_left_whole():
    module = type("Generated", (Attention,), {"forward": eval("lambda self, x: x")})()
    assert find_unsplittable_projections(module) == {module.qkv.weight}


class SplitRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.split:
            self.sizes.append(tuple(args[1]))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("value_head_count", [2, 4])
def test_gated_delta_net_is_split_as_its_forward_pass_splits_it(value_head_count):
    config = transformers.Qwen3_5TextConfig(
        hidden_size=16,
        linear_num_key_heads=2,
        linear_num_value_heads=value_head_count,
        linear_key_head_dim=4,
        linear_value_head_dim=6,
    )
    module = transformers.models.qwen3_5.modeling_qwen3_5.Qwen3_5GatedDeltaNet(config, 0)
    with SplitRecorder() as recorder:
        module(torch.zeros(1, 3, 16))
    assert recorder.sizes == [(8, 8, 6 * value_head_count)]
    assert find_fused_projections(module) == {module.in_proj_qkv.weight: recorder.sizes[0]}


@pytest.mark.parametrize(("name", "is_split"), [("test_vit", True), ("tiny_vit_5m_224", False)])
def test_timm_qkv_is_split_unless_it_is_interleaved_by_head(name, is_split):
    with torch.device("meta"):
        model = timm.create_model(name)
    weights = {param for key, param in model.named_parameters() if key.endswith("qkv.weight")}
    assert weights
    assert find_fused_projections(model).keys() == (weights if is_split else set())


def test_benchmark_model_is_split():
    model = ByteTransformer(64)
    expected = {block.qkv.weight: (64, 64, 64) for block in model.blocks}
    assert find_fused_projections(model) == expected
