"""`adaptive_clip` and `spike_clip`, which clip each tensor separately."""

import copy
import warnings

import pytest
import torch
from torch import nn

import schuss

from support.backward import step_after_backward
from support.cases import (
    CLASSES_BY_ALGORITHM,
    assert_all_close,
    assert_identical,
    clone_weights,
    get_case,
    get_params,
    make_weights,
    parametrize_cases,
    parametrize_rule_kinds,
    run_steps,
    take_snapshot,
)
from support.oracle import clip_unitwise
from support.resuming import assert_resumes

parametrize_algorithms = parametrize_cases([get_case(name) for name in CLASSES_BY_ALGORITHM])
CLIP_OPTIONS = dict(adaptive_clip=0.3, spike_clip=1.05)


def make_matrices(dtype=torch.float64):
    return make_weights((5, 7), (4, 3, 3, 3), dtype=dtype)


def finish_spike_warmup(optimizer, norm):
    for param in get_params(optimizer):
        optimizer.set_state(param, spike_norm=torch.tensor(norm), spike_steps=torch.tensor(100.0))


@parametrize_algorithms
def test_clipping_order_is_global_then_spike_then_adaptive(case, long_run_backend):
    params = make_matrices()
    copies = clone_weights(params)
    running_norms = [2.0, 2.0]
    options = dict(backend=long_run_backend, l2=0.1)
    optimizer = case.build(params, max_grad_norm=6.0, **CLIP_OPTIONS, **options)
    reference = case.build(copies, **options)
    finish_spike_warmup(optimizer, 2.0)
    for scale in (0.1, 5.0, 0.2, 1.0):
        grads = [scale * torch.randn_like(param) for param in params]
        factor = min(1, 6.0 / torch.cat([g.flatten() for g in grads]).norm())
        for i, (param, reference_param, grad) in enumerate(zip(params, copies, grads, strict=True)):
            param.grad = grad
            g = grad * factor
            g = g * min(1, 1.05 * running_norms[i] / g.norm())
            running_norms[i] = 0.98 * running_norms[i] + 0.02 * g.norm()
            reference_param.grad = clip_unitwise(g, reference_param.detach(), 0.3)
        optimizer.step()
        reference.step()
    assert_all_close(params, copies, 1e-6 if case.name == "SOAP" else 1e-10)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_adaptive_clip_matches_timm(layout, backend):
    import timm.utils  # The GPU check runs this file without timm.

    params = [*make_weights((5, 7), (19,), (), (6, 1)), torch.zeros(3, 4, requires_grad=True)]
    params.append(torch.randn(4, 3, 3, 3).to(memory_format=layout).requires_grad_())
    copies = clone_weights(params)
    for param, reference_param in zip(params, copies, strict=True):
        param.grad = torch.randn_like(param)
        reference_param.grad = param.grad.contiguous().clone()
    timm.utils.adaptive_clip_grad(copies, 0.9)
    schuss.SGD(params, lr=1.0, adaptive_clip=0.9, backend=backend).step()
    torch.optim.SGD(copies, lr=1.0).step()
    assert_all_close(params, copies)


def compute_update_norms(norms):
    """Return the norm of each SGD update under `spike_clip`, for gradients with `norms`."""
    (param,) = make_weights((4,), dtype=torch.float64)
    update_norms = []
    optimizer = schuss.SGD([param], lr=1.0, spike_clip=1.05)
    for norm in norms:
        param.detach().zero_()
        param.grad = torch.full_like(param, norm / 2)
        optimizer.step()
        update_norms.append(param.norm().item())
    return update_norms


def test_spike_clip_warmup_tracks_the_minimum_norm_without_clipping():
    norms = [3.0, 2.0, 9.0] + [3.0] * 97
    assert compute_update_norms([*norms, 50.0, 1.0]) == pytest.approx([*norms, 2.1, 1.0])


@pytest.mark.parametrize(
    "initial_norms", [[0.0], [0.0] * 150, [1e-12] * 3, [1.0] * 100 + [0.0] * 300]
)
def test_zero_or_tiny_gradients_do_not_stall_later_updates(initial_norms):
    assert min(compute_update_norms(initial_norms + [1.0] * 120)[len(initial_norms) :]) > 0.1


@pytest.mark.parametrize(("size", "adaptation_steps"), [(10, 200), (1e3, 300), (1e6, 400)])
def test_spike_clip_adapts_to_a_sustained_increase_of_the_norm(size, adaptation_steps):
    update_norms = compute_update_norms(
        [1.0] * 150 + [size] * (adaptation_steps + 50) + [100 * size]
    )
    assert max(update_norms[150:170]) < 1.1  # Up to 20 steps are treated as a burst of spikes.
    assert min(update_norms[150 + adaptation_steps : -1]) > 0.95 * size
    assert update_norms[-1] < 1.05 * size


def test_spike_clip_adapts_to_a_sustained_decrease_of_the_norm():
    assert compute_update_norms([1.0] * 150 + [0.01] * 400 + [1.0])[-1] < 0.011


@pytest.mark.parametrize(("period", "adaptation_steps"), [(2, 600), (10, 300)])
def test_periodic_tiny_gradients_do_not_shrink_the_other_updates(period, adaptation_steps):
    update_norms = compute_update_norms(([1.0] * (period - 1) + [1e-6]) * (1000 // period))
    assert (
        min(update_norm for update_norm in update_norms[adaptation_steps:] if update_norm > 1e-5)
        > 0.9
    )


def test_frequent_spikes_are_all_clipped():
    assert max(compute_update_norms([1.0] * 100 + [1.0, 1.0, 1.0, 100.0] * 200)) < 1.1


@parametrize_algorithms
@pytest.mark.parametrize("nonfinite_value", [torch.nan, torch.inf])
def test_a_parameter_with_a_nonfinite_gradient_is_skipped_and_named(case, nonfinite_value, backend):
    params = make_weights((5, 7), (5, 7), (3, 4))
    ema_options = {} if case.name == "ScheduleFreeAdamW" else dict(ema_decay=0.5)
    named = zip(["a", "<b>", "c"], params, strict=True)
    optimizer = case.build(named, spike_clip=1.05, backend=backend, **ema_options)
    run_steps(optimizer, steps=1)
    before = take_snapshot(optimizer)
    params[1].grad[2, 3] = nonfinite_value
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer.step()
        after = take_snapshot(optimizer)
        params[1].grad = None
        torch.get_device_module(params[1].device).synchronize()  # Complete the copy of the norms.
        optimizer.step()
    assert ["'<b>' was not finite" in str(warning.message) for warning in caught] == [True]
    for key in ("weights", "state"):
        assert_identical(after[key][1], before[key][1])
    for i in (0, 2):
        assert params[i].isfinite().all()
        assert not torch.equal(after["weights"][i], before["weights"][i])


@parametrize_rule_kinds
@pytest.mark.filterwarnings("ignore:schuss. the gradient of")
def test_clipping_under_backward_and_step_matches_the_standard_loop(case):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    reference_model = copy.deepcopy(model)
    optimizer, reference = (
        case.build(module, **CLIP_OPTIONS) for module in (model, reference_model)
    )
    for run_optimizer in (optimizer, reference):
        finish_spike_warmup(run_optimizer, 0.5)
    for step in range(4):
        x = torch.randn(3, 4)
        factor = torch.nan if step == 2 else 0
        losses = [
            network(x).square().sum() + network[0].bias.sum() * factor
            for network in (model, reference_model)
        ]
        schuss.backward_and_step(optimizer, losses[0])
        step_after_backward(reference, losses[1])
    assert all(param.isfinite().all() for param in model.parameters())
    assert_identical(model.state_dict(), reference_model.state_dict())


@parametrize_algorithms
def test_clipping_state_resumes_exactly(case):
    assert_resumes(case, make_matrices(torch.bfloat16), **CLIP_OPTIONS)


@pytest.mark.parametrize("shape", [(), (3, 4)])
def test_complex_weights_are_clipped_by_their_moduli(shape):
    (param,) = make_weights(shape, dtype=torch.complex128)
    start = param.detach().clone()
    param.grad = torch.randn_like(param)
    optimizer = schuss.SGD([param], lr=1.0, adaptive_clip=0.01, spike_clip=2.0)
    optimizer.step()
    assert_all_close([param], [start - clip_unitwise(param.grad, start, 0.01)])
    assert_all_close([optimizer.get_state(param)["spike_norm"]], [param.grad.norm()])


def test_adaptive_clip_can_differ_between_groups():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    optimizer = schuss.SGD(model, lr=1.0, overrides={"0.*": {"adaptive_clip": 0.01}})
    before = copy.deepcopy(model)
    run_steps(optimizer, steps=1)
    assert (model[0].weight - before[0].weight).norm() < 0.0101 * before[0].weight.norm()
    assert_all_close([model[1].weight], [before[1].weight - model[1].weight.grad])
    assert [group["adaptive_clip"] for group in optimizer.param_groups] == [None, None, 0.01, 0.01]


@pytest.mark.parametrize("invalid_options", [dict(spike_clip=1.0), dict(adaptive_clip=-1)], ids=str)
def test_out_of_range_thresholds_are_rejected(invalid_options):
    with pytest.raises(ValueError, match=f"{next(iter(invalid_options))} must be in"):
        schuss.AdamW(make_weights(), **invalid_options)


def test_backward_and_step_names_a_nonfinite_gradient_in_a_later_step():
    model = torch.nn.Linear(3, 3, bias=False)
    optimizer = schuss.AdamW(model, spike_clip=1.05)
    for batch in torch.randn(5, 3):
        schuss.backward_and_step(optimizer, model(batch).sum())
    before = model.weight.detach().clone()
    with pytest.warns(UserWarning, match="'weight' was not finite"):
        schuss.backward_and_step(optimizer, model(torch.full((3,), torch.nan)).sum())
    assert torch.equal(model.weight, before)
