"""`layers="auto"` against a real forward pass: a sample of `make layers`, and its judge."""

import pytest
import torch
from torch import nn

from benchmarks.layers import (
    Case,
    build_case,
    evaluate_layers,
    iter_order_violations,
    trace_data_flow,
)

pytestmark = pytest.mark.slow

# Each model exercises one inference rule.
SAMPLE = [
    "UNet2DConditionModel",
    "BartForCausalLM",
    "EsmForMaskedLM",
    "Gemma4ForCausalLM",
    "YolosForObjectDetection",
    "Zamba2ForCausalLM",
    "coat_lite_tiny",
    "crossvit_9_240",
    "hrnet_w18_small",
    "inception_resnet_v2",
    "levit_128s",
    "lowformer_b0",
    "nasnetalarge",
    "vit_srelpos_small_patch16_224",
    "volo_d1_224",
    "xception41",
]


@pytest.mark.parametrize("name", SAMPLE)
def test_layer_ids_follow_data_flow(name):
    case = build_case(name)
    assert evaluate_layers(case.model, trace_data_flow(case)) == ("right", "")


# BigBirdPegasus has the structure and the names of BART, but its `layernorm_embedding` runs last.
@pytest.mark.parametrize("name", ["twins_svt_small", "BigBirdPegasusForCausalLM"])
def test_wrong_layer_order_warns(name):
    case = build_case(name)
    assert evaluate_layers(case.model, trace_data_flow(case))[0] == "wrong, warned"


class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.left, self.right, self.first = (nn.Linear(2, 2) for _ in range(4))

    def forward(self, input):
        x = self.first(input)
        y = self.left(x)
        y += nn.functional.linear(x, self.right.weight.tanh(), self.right.bias)
        return self.last(y)


def find_faults(model, layers, towers=()):
    upstream_masks = trace_data_flow(Case(model, {"input": torch.ones(2, device="meta")}, towers))
    ids = {param: layers[name.partition(".")[0]] for name, param in model.named_parameters()}
    return list(iter_order_violations(model, upstream_masks, ids))


@pytest.mark.parametrize(
    ("first", "left", "right", "last", "is_valid"),
    [
        (0, 1, 2, 3, True),
        (0, 2, 1, 3, True),
        (0, 1, 1, 1, True),
        (1, 1, 0, 2, False),
        (0, 1, 3, 2, False),
        (3, 2, 1, 0, False),
    ],
)
def test_judge_enforces_only_data_dependencies(first, left, right, last, is_valid):
    layers = {"first": first, "left": left, "right": right, "last": last}
    assert (not find_faults(Fork().to("meta"), layers)) == is_valid


def test_judge_checks_each_tower_separately():
    model = Fork().to("meta")
    layers = {"first": 2, "left": 0, "right": 0, "last": 1}
    assert find_faults(model, layers)
    assert not find_faults(model, layers, towers=("first.",))


def test_judge_rejects_oversized_layer():
    model = nn.Sequential(*(nn.Linear(2, 2, device="meta") for _ in range(12)))
    actual = find_faults(model, {str(index): int(index >= 9) for index in range(12)})
    assert actual == ["layer 0 holds 9 of the 12 matrices on the longest path"]
