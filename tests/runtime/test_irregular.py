"""A gradient that is absent or changes its layout causes no rebinding of other parameters."""

import copy
import re

import pytest
import torch
from torch import nn

import schuss
from schuss.backends import BackendSelector
from schuss.runtime.binding import binding_set

from support.cases import (
    assert_all_close,
    assert_identical,
    clone_weights,
    get_case,
    make_weights,
    run_steps,
    take_snapshot,
)


def record_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs)
    )
    return calls


@pytest.mark.parametrize(
    "make_irregular",
    [lambda g: None, lambda g: g.T.contiguous().T, lambda g: g.to_sparse(1)],
    ids=["absent", "transposed", "sparse"],
)
def test_irregular_gradient_creates_no_binding_or_launcher(make_irregular, backend, monkeypatch):
    params = make_weights(*[(4, 4)] * 6)
    hyperparameters = get_case("AdamW").hyperparameters
    reference_params = clone_weights(params)
    optimizer = schuss.AdamW(params, **hyperparameters, backend=backend)
    reference = torch.optim.AdamW(reference_params, **hyperparameters)
    run_steps(optimizer, reference, steps=1)
    binding_calls = record_calls(monkeypatch, binding_set, "create_binding")
    launcher_calls = record_calls(monkeypatch, BackendSelector, "create_launcher")
    for _ in range(4):
        for param, reference_param in zip(params, reference_params, strict=True):
            grad = torch.randn(4, 4)
            param.grad = make_irregular(grad) if torch.rand(()) < 0.5 else grad
            reference_param.grad = None if param.grad is None else grad
        optimizer.step()
        reference.step()
    assert_all_close(params, reference_params)
    assert binding_calls == launcher_calls == []


def test_reallocating_a_weight_rebinds_only_that_weight(backend, monkeypatch):
    params = make_weights(*[(4, 4)] * 6)
    run_steps(optimizer := schuss.AdamW(params, backend=backend), steps=1)
    binding_calls = record_calls(monkeypatch, binding_set, "create_binding")
    launcher_calls = record_calls(monkeypatch, BackendSelector, "create_launcher")
    params[2].data = params[2].data.clone()
    run_steps(optimizer)
    assert ([args[0].index_in_group for args in binding_calls], launcher_calls) == ([2], [])


class Experts(nn.Module):
    """Each token goes to one expert, and an expert that gets none has no gradient."""

    def __init__(self, width=8, count=12):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 16), nn.GELU(), nn.Linear(16, width))
            for _ in range(count)
        )

    def forward(self, x):
        probability, expert_indices = self.router(x).softmax(-1).max(-1)
        update = torch.zeros_like(x)
        for index in expert_indices.unique().tolist():
            update[expert_indices == index] = self.experts[index](x[expert_indices == index])
        return x + probability[:, None] * update


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_mixture_of_experts_matches_torch(name):
    model = nn.Sequential(Experts(), Experts()).double()
    reference_model = copy.deepcopy(model)
    patterns = set()
    losses = []
    optimizer = schuss.create(name, model.parameters(), lr=0.02)
    reference = getattr(torch.optim, name)(reference_model.parameters(), lr=0.02)
    for _ in range(60):
        x = torch.randn(8, 8, dtype=torch.float64)
        for current_model, current_optimizer in ((reference_model, reference), (model, optimizer)):
            current_optimizer.zero_grad()
            loss = (current_model(x) - x - 1).square().mean()
            loss.backward()
            current_optimizer.step()
        patterns.add(tuple(param.grad is None for param in model.parameters()))
        losses.append(loss.item())
    assert len(patterns) > 20
    assert sum(losses[-10:]) < 0.9 * sum(losses[:10])
    assert_all_close(model.parameters(), reference_model.parameters(), 1e-8)
    assert [(row.backend, row.reason) for row in optimizer.report().rows] == [("llvm", "")]


def test_weight_reallocated_while_idle_is_updated_at_its_current_address(backend):
    idle, active, late = params = make_weights((4,), (4,), (4,))
    optimizer = schuss.SGD(params, lr=1.0, backend=backend)
    idle.grad = active.grad = torch.ones(4)
    optimizer.step()
    original_data = idle.data
    temporary_data = torch.zeros(4)
    idle.data, idle.grad, late.grad = temporary_data, None, torch.ones(4)
    optimizer.step()  # This rebuilds the kernel tables, because `late` is new.
    idle.data, idle.grad, before = original_data, torch.ones(4), original_data.clone()
    optimizer.step()
    assert_all_close([idle, temporary_data], [before - 1, torch.zeros(4)])


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.parametrize("kind", [torch.Tensor.requires_grad_, nn.Parameter])
def test_alternating_dense_and_sparse_gradients_match_dense(name, kind, backend):
    param = kind(torch.randn(6, 2))
    (reference_param,) = clone_weights([param])
    optimizer, reference = (
        schuss.create(name, [each], lr=0.5, backend=backend) for each in (param, reference_param)
    )
    for sparse in (True, False, True, False, False, True, True):
        reference_param.grad = torch.randn(6, 2) * (torch.rand(6, 1) < (0.5 if sparse else 1))
        param.grad = reference_param.grad.to_sparse(1) if sparse else reference_param.grad
        optimizer.step()
        reference.step()
    assert_all_close([param], [reference_param])


def make_two_group_optimizer(backend, **options):
    params = make_weights(*[(4, 4)] * 6)
    groups = [{"params": params[:2]}, {"params": params[2:]}]
    return schuss.AdamW(groups, lr=0.1, backend=backend, **options)


@pytest.mark.parametrize(
    ("change", "expected_rebound"),
    [
        ({"cautious_decay": True}, []),
        ({"l2": 0.1}, []),
        ({"track_stats": True}, []),
        ({"amsgrad": True}, [0, 1]),
        ({"ema_decay": 0.5}, [0, 1]),
        ({"state_dtype": "bfloat16"}, [0, 1]),
    ],
    ids=str,
)
def test_changing_an_option_rebinds_only_parameters_whose_state_changes(
    change, expected_rebound, backend, monkeypatch
):
    run_steps(optimizer := make_two_group_optimizer(backend), steps=2)
    optimizer.param_groups[0].update(change)
    rebuilt = copy.deepcopy(optimizer)
    run_steps(rebuilt, steps=2)
    binding_calls = record_calls(monkeypatch, binding_set, "create_binding")
    run_steps(optimizer, steps=2)
    assert [args[0].global_index for args in binding_calls] == expected_rebound
    assert_identical(take_snapshot(optimizer), take_snapshot(rebuilt))


def test_unsupported_option_changes_nothing_and_can_be_reverted(backend):
    optimizer, reference = (
        schuss.Adam(clone_weights(make_weights((4, 4))), 0.1, backend=backend) for _ in range(2)
    )
    reference.param_groups[0]["params"][0].data.copy_(optimizer.param_groups[0]["params"][0])
    run_steps(optimizer, reference, steps=1)
    optimizer.param_groups[0].update(cautious_decay=True, weight_decay=0.1)
    with pytest.raises(Exception, match="parameter 0 of group 0: cautious_decay needs"):
        optimizer.step()
    optimizer.param_groups[0].update(cautious_decay=None, weight_decay=0)
    run_steps(optimizer, reference, steps=2)
    assert_identical(take_snapshot(optimizer), take_snapshot(reference))


def test_ema_of_a_weight_without_gradient_is_updated_without_rebinding(backend, monkeypatch):
    run_steps(
        optimizer := make_two_group_optimizer(backend, ema_decay=0.5, ema_warmup=False), steps=1
    )
    idle = optimizer.param_groups[0]["params"][0]
    expected = optimizer.state[idle]["ema"].lerp(idle.detach(), 0.75)
    binding_calls = record_calls(monkeypatch, binding_set, "create_binding")
    launcher_calls = record_calls(monkeypatch, BackendSelector, "create_launcher")
    idle.grad = None
    for _ in range(2):
        optimizer.step()
    assert binding_calls == launcher_calls == []
    assert_all_close(optimizer.state[idle]["ema"], expected)
    assert "without a gradient: program 0" in optimizer.explain()


def test_first_gradient_of_a_parameter_bound_while_idle_is_validated(backend):
    """The gradient has its weight's strides, but kernels need both to be contiguous."""
    params = [nn.Parameter(torch.randn(80, 64).T), nn.Parameter(torch.randn(3))]
    optimizer = schuss.AdamW(params, ema_decay=0.5, state_dtype="int8", backend=backend)
    run_steps(optimizer, steps=1)
    optimizer.load_state_dict(optimizer.state_dict())
    params[0].grad = None
    optimizer.step()
    rebuilt = copy.deepcopy(optimizer)
    grad = torch.randn(80, 64).T
    for current_optimizer in (optimizer, rebuilt):
        first, second = current_optimizer.param_groups[0]["params"]
        first.grad = grad
        second.grad = None
        current_optimizer.step()
    assert_identical(take_snapshot(optimizer), take_snapshot(rebuilt))


def test_explain_lists_the_work_of_a_step_in_order():
    matrix = nn.Parameter(torch.randn(8, 8))
    strided = nn.Parameter(torch.randn(16)[::2])
    groups = [{"params": [matrix]}, {"params": [strided], "adamw": True}]
    run_steps(optimizer := schuss.Muon(groups, max_grad_norm=1.0, backend="torch"), steps=1)
    explanation = optimizer.explain().partition("\n\n")[0]
    expected_order = (
        r"copy in.*totals \(grad_norm\).*copy out: program 1.*torch calls.*torch kernels"
    )
    assert re.search(expected_order, explanation, re.DOTALL), explanation
