"""DeepSpeed replaces each group's weights with a flat vector, and calls `step()` for each one."""

import pytest
import torch
from torch import nn

import schuss
from schuss.runtime.binding.binding_set import BindingSet

from support.cases import assert_all_close, get_case, get_params, make_weights, run_steps


class FlatShardWrapper:
    def __init__(self, build, stage):
        torch.manual_seed(0)
        self.weights = make_weights((64, 64), (5, 7), (3, 4), (9, 2))
        self.optimizer = build(
            [{"params": self.weights[:2], "lr": 0.01}, {"params": self.weights[2:]}]
        )
        self.groups = list(self.optimizer.param_groups)
        self.stage = stage
        self.flat = [nn.utils.parameters_to_vector(g["params"]).detach() for g in self.groups]
        for group, vector in zip(self.groups, self.flat, strict=True):
            group["params"] = [vector] if stage == 2 else []

    def step(self):
        for group, vector in zip(self.groups, self.flat, strict=True):
            vector.grad = vector.sin()
            if self.stage == 2:
                self.optimizer.param_groups = [group]
                self.optimizer.step()
                self.optimizer.param_groups = self.groups
            else:
                group["params"] = [vector]
                self.optimizer.step()
                group["params"] = []


@pytest.mark.parametrize("stage", [2, 3])
def test_elementwise_rule_matches_torch_and_binds_each_vector_once(stage, monkeypatch):
    actual, expected = (
        FlatShardWrapper(optimizer_class, stage)
        for optimizer_class in (schuss.AdamW, torch.optim.AdamW)
    )
    for step in range(5):
        if step == 1:
            monkeypatch.setattr(BindingSet, "bind_parameter", lambda *_: pytest.fail("bound again"))
        for wrapper in (actual, expected):
            wrapper.groups[1]["lr"] /= 2
            wrapper.step()
    assert_all_close(actual.flat, expected.flat)


def test_group_and_state_changes_between_calls_take_effect():
    actual, expected = (
        FlatShardWrapper(optimizer_class, 2)
        for optimizer_class in (schuss.AdamW, torch.optim.AdamW)
    )
    for wrapper in (actual, expected):
        wrapper.step()
        wrapper.groups[0]["maximize"] = True
        wrapper.optimizer.state.pop(wrapper.flat[1])
        wrapper.step()
    assert_all_close(actual.flat, expected.flat)


@pytest.mark.parametrize("options", [dict(state_dtype="int8"), dict(ema_decay=0.5)], ids=str)
def test_quantized_state_and_ema_support_flat_shards(options):
    wrapper = FlatShardWrapper(lambda groups: schuss.Lion(groups, **options), 2)
    wrapper.step()
    assert all(wrapper.optimizer.state[vector] for vector in wrapper.flat)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("LAMB", "SOAP", "Adafactor", "Prodigy", "ScheduleFreeAdamW")),
        ("Muon", {}),
        ("AdamW", dict(max_grad_norm=1.0)),
        ("AdamW", dict(cautious=True)),
        ("SGD", dict(max_weight_norm=1.0)),
    ],
    ids=str,
)
def test_rules_that_need_shapes_or_norms_are_rejected(name, options, stage):
    wrapper = FlatShardWrapper(lambda groups: get_case(name).build(groups, **options), stage)
    before = [vector.clone() for vector in wrapper.flat]
    with pytest.raises(ValueError, match="one flat vector"):
        wrapper.step()
    assert all(map(torch.equal, wrapper.flat, before))


@pytest.mark.parametrize(("shapes", "kept_index"), [([(5,)], None), ([(4, 4), (5,)], 1)])
def test_ordinary_vector_parameter_is_not_treated_as_a_flat_shard(shapes, kept_index):
    optimizer = schuss.LAMB(params := make_weights(*shapes))
    optimizer.param_groups[0]["params"] = (
        make_weights((7,)) if kept_index is None else [params[kept_index]]
    )
    run_steps(optimizer, steps=1)
    assert optimizer.state[get_params(optimizer)[0]]["step"] == 1
