"""`set_state` and the state that starts as a copy of the weight."""

import pytest
import torch

import schuss

from support.cases import (
    assert_all_close,
    assert_identical,
    clone_weights,
    make_weights,
    run_steps,
    take_snapshot,
)
from support.resuming import save_and_load


def reload_optimizer(optimizer):
    """Return a new optimizer of the same weights, loaded from a checkpoint of `optimizer`."""
    other = type(optimizer)(optimizer.param_groups[0]["params"])
    other.load_state_dict(save_and_load(optimizer.state_dict()))
    return other


parametrize_round_trips = pytest.mark.parametrize(
    "round_trip", [lambda optimizer: optimizer, reload_optimizer], ids=["live", "reloaded"]
)


@parametrize_round_trips
@pytest.mark.parametrize("warmup", [False, True])
def test_ema_set_before_the_first_step_is_kept(round_trip, warmup, backend):
    (weight,), initial_ema = make_weights((5, 7)), torch.randn(5, 7)
    optimizer = schuss.AdamW([weight], lr=0.1, ema_decay=0.9, ema_warmup=warmup, backend=backend)
    optimizer.set_state(weight, ema=initial_ema)
    optimizer = round_trip(optimizer)
    with optimizer.averaged():
        assert torch.equal(weight, initial_ema)
    run_steps(optimizer, steps=1)
    assert_all_close([optimizer.get_state(weight)["ema"]], [initial_ema.lerp(weight, 0.1)])


@parametrize_round_trips
@pytest.mark.parametrize(("name", "copy_key"), [("adamw", "ema"), ("prodigy", "p0")])
def test_resetting_step_to_zero_keeps_weight_copies(round_trip, name, copy_key):
    (weight,) = make_weights((5, 7))
    optimizer = schuss.create(name, [weight], lr=0.5, ema_decay=0.9, ema_warmup=True)
    run_steps(optimizer)
    before = {key: value.clone() for key, value in optimizer.get_state(weight).items()}
    optimizer.set_state(weight, step=0)
    optimizer.set_state(weight, exp_avg=torch.zeros(5, 7))
    optimizer = round_trip(optimizer)
    assert_identical(optimizer.get_state(weight)[copy_key], before[copy_key])
    run_steps(optimizer, steps=1)
    after = optimizer.get_state(weight)
    assert (after["step"], after["ema_steps"]) == (1, 4)
    assert_all_close([after["ema"]], [before["ema"].lerp(weight, 1 - 5 / 14)])


@pytest.mark.parametrize("state_key", ["exp_avg", "ema"])
def test_unset_weight_copy_is_initialized_at_the_first_step(state_key):
    early = make_weights((5, 7))
    late = make_weights((5, 7))
    loaded = clone_weights(late)
    optimizers = [schuss.Prodigy(params, ema_decay=0.9) for params in (early, late)]
    for optimizer, (weight,) in zip(optimizers, (early, late), strict=True):
        optimizer.set_state(weight, **{state_key: torch.ones(5, 7)})
    optimizers[0].set_weights(zip(early, loaded, strict=True))
    run_steps(*optimizers)
    assert_identical(*map(take_snapshot, optimizers))
