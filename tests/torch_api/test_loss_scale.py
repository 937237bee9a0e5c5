"""With capturable=True, the step skips a GradScaler's overflows without synchronizing."""

import copy
import math
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import schuss

from support.cases import (
    assert_identical,
    get_params,
    make_weights,
    parametrize_optimizers,
    take_snapshot,
)


def make_scaler():
    return torch.amp.GradScaler(torch.get_default_device().type, init_scale=64, growth_interval=2)


def run_iteration(optimizer, scaler, *, overflows=False, after_unscale=None):
    first, *others = get_params(optimizer)
    loss = (math.inf if overflows else 1) * first.sin().sum() + sum(p.sin().sum() for p in others)
    scaler.scale(loss).backward()
    if after_unscale:
        scaler.unscale_(optimizer)
        after_unscale(get_params(optimizer))
    scaler.step(optimizer)
    scaler.update()
    grads = [param.grad for param in get_params(optimizer)]
    optimizer.zero_grad()
    return grads


def assert_matches_scaler_skipping(build_optimizer, params, after_unscale=None):
    optimizers = [
        build_optimizer(copy.deepcopy(params), capturable=capturable)
        for capturable in (True, False)
    ]
    capturable_scaler = make_scaler()
    reference_scaler = make_scaler()
    scalers = (capturable_scaler, reference_scaler)
    capturable_scaler._maybe_opt_step = mock.Mock(
        side_effect=AssertionError("the scaler synchronized")
    )
    for overflows in (True, False, True, False, False, False):
        step_options = dict(overflows=overflows, after_unscale=after_unscale)
        assert_identical(
            *(
                run_iteration(*pair, **step_options)
                for pair in zip(optimizers, scalers, strict=True)
            )
        )
    for optimizer in optimizers:
        assert optimizer.skipped_steps == 0
        for group in optimizer.param_groups:
            group["capturable"] = False
    assert_identical(*map(take_snapshot, optimizers))
    assert capturable_scaler.get_scale() == reference_scaler.get_scale()


@parametrize_optimizers
def test_step_matches_unscaling_and_skipping_by_the_scaler(case, long_run_backend):
    def build_optimizer(params, **extra_options):
        return case.build(params, backend=long_run_backend, **extra_options)

    assert_matches_scaler_skipping(build_optimizer, make_weights())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options",
    [dict(max_grad_norm=0.5), dict(spike_clip=2.0), dict(grad_dtype="int8"), dict(ema_decay=0.5)],
    ids=str,
)
@pytest.mark.parametrize("removes_non_finite", [False, True])
def test_overflow_is_skipped_without_warning_even_if_gradients_are_sanitized(
    options, removes_non_finite, backend
):
    def build_optimizer(params, **extra_options):
        return schuss.AdamW(params, backend=backend, **options, **extra_options)

    def remove_non_finite(params):
        for param in params:
            param.grad.nan_to_num_(0, 1, -1)

    assert_matches_scaler_skipping(
        build_optimizer,
        make_weights((64, 64), (3,)),
        remove_non_finite if removes_non_finite else None,
    )


def test_overflow_leaves_buffers_idle_weights_and_stats_unchanged(backend):
    model = nn.BatchNorm1d(3)
    scaler = make_scaler()
    options = dict(ema_decay=0.5, ema_buffers=True, track_stats=True, backend=backend)
    run_iteration(optimizer := schuss.AdamW(model, capturable=True, **options), scaler)
    before = take_snapshot(optimizer)
    model.running_mean += 1
    model.bias.requires_grad_(False)
    run_iteration(optimizer, scaler, overflows=True)
    assert_identical(take_snapshot(optimizer), before)
    assert optimizer.stats()["weight"].update_norm == 0


def test_failed_step_leaves_no_stale_grad_scale():
    (weight,) = make_weights((3,))
    scaler = make_scaler()
    optimizer = schuss.SGD([weight], capturable=True)
    optimizer.param_groups[0]["lr"] = -1.0
    with pytest.raises(ValueError, match="lr must be"):
        run_iteration(optimizer, scaler)
    expected = (weight - weight.cos()).detach()
    weight.grad = None
    optimizer.param_groups[0]["lr"] = 1.0
    run_iteration(optimizer, scaler)
    assert_identical(weight.detach(), expected)


@pytest.mark.parametrize("capturable", [False, True])
def test_amp_scaling_is_supported_only_if_capturable_and_survives_pickling(capturable):
    optimizer = schuss.AdamW(make_weights(), capturable=capturable)
    for candidate in (optimizer, pickle.loads(pickle.dumps(optimizer))):
        assert bool(candidate._step_supports_amp_scaling) is capturable


def test_step_does_not_read_found_inf_or_grad_scale_on_the_host():
    (weight,) = params = [torch.empty(4, 4, device="meta", requires_grad=True)]
    optimizer = schuss.AdamW(params, capturable=True, max_grad_norm=1.0)
    weight.grad = torch.empty_like(weight)
    optimizer.found_inf, optimizer.grad_scale = torch.empty(2, device="meta")
    optimizer.step()
    assert optimizer.state[weight]["step"].is_meta
