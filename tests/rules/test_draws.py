"""Random numbers in a rule: their statistical quality and their reproducibility."""

import math
import random
import threading

import numpy as np
import pytest
import torch
from torch.nn import functional

import schuss
from schuss import State, Update
from schuss.rules.rng import compute_threefry

from support.cases import (
    assert_identical,
    assert_refused,
    clone_weights,
    make_optimizer_class,
    make_weights,
    run_steps,
    take_snapshot,
)
from support.resuming import save_and_load

SAMPLERS = {
    "uniform": lambda g, lr: torch.rand_like(g),
    "normal": lambda g, lr: torch.randn_like(g),
    "one number": lambda g, lr: torch.rand_like(lr) + torch.randn_like(g.norm()),
    "dropout": lambda g, lr: functional.dropout(torch.ones_like(g), 0.25),
    "in two passes": lambda g, lr: (z := torch.randn_like(g)) / z.norm(),
    "for rows": lambda g, lr: torch.randn_like(g.sum(1, keepdim=True)),
    "of another shape": lambda g, lr: torch.randn_like(g @ g.T) @ torch.ones_like(g),
    "bernoulli": lambda g, lr: torch.full_like(g, 0.5).bernoulli(),
    "integers": lambda g, lr: torch.randint_like(g, 1000),
    "torch.normal": lambda g, lr: torch.normal(torch.zeros_like(g), 2.0),
}
FUSED_SAMPLERS = list(SAMPLERS)[:5]


def make_sampling_optimizer_class(sampler):
    """Return an optimizer class whose step replaces each weight by a sample."""
    return make_optimizer_class(
        lambda w, g, *, lr, seed: Update(-sampler(g, lr), decay=1.0), seed=0
    )


def collect_samples(sampler, shapes, steps=1, dtype=torch.float32, **options):
    """Return the samples, indexed by step and then by weight."""
    params = make_weights(*shapes, dtype=dtype)
    samples = []
    optimizer = make_sampling_optimizer_class(sampler)(params, **options)
    for step in range(steps):
        run_steps(optimizer, steps=1, seed=step)
        samples.append(torch.stack(params).detach().cpu())
    return torch.stack(samples)


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_matches_the_random123_test_vectors(key, counter, expected):
    samples = compute_threefry(
        *(np.array(words, dtype=np.uint32)[:, None] for words in (key, counter))
    )
    assert tuple(np.concatenate(samples)) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["uniform", "normal"])
def test_samples_match_the_distribution_including_its_tails(name, dtype):
    values = collect_samples(SAMPLERS[name], [(1000, 1000)], dtype=dtype).flatten().double()
    quantiles = (torch.special.ndtr(values) if name == "normal" else values).sort().values
    assert 0 <= quantiles[0] <= quantiles[-1] < 1
    assert (quantiles - torch.arange(1e6) / 1e6).abs().max() < 1.95e-3  # KS test at p = 0.001
    for tail in (quantiles < 1e-4, quantiles > 1 - 1e-4):
        assert abs(tail.sum() - 100) < 40


def test_samples_are_independent_across_steps_weights_calls_seeds_and_elements():
    def sample_twice(g, lr):
        torch.randn_like(g)
        return torch.randn_like(g)

    shapes = [(256, 256)] * 2
    samples = [collect_samples(SAMPLERS["normal"], shapes, 3, seed=seed) for seed in (0, 1, 2**31)]
    rows = torch.cat([*samples, collect_samples(sample_twice, shapes, 3)]).reshape(24, -1).double()
    assert len(rows.unique()) > 0.95 * rows.numel()  # No stream is a shift of another.
    rows = torch.cat([rows, rows.roll(1, 1), rows.roll(256, 1)])
    for values in (rows, rows**2):
        assert (values.corrcoef() - torch.eye(len(values))).abs().max() < 5 / 256
    assert torch.linalg.matrix_norm(samples[0], 2).max() < 1.05 * 2 * math.sqrt(256)


@pytest.mark.parametrize("name", FUSED_SAMPLERS[:4])
def test_backends_generate_the_same_samples(name, backend):
    samples = collect_samples(SAMPLERS[name], [(5, 37)], 2, backend=backend)
    torch.testing.assert_close(
        samples, collect_samples(SAMPLERS[name], [(5, 37)], 2, backend="torch")
    )


@pytest.mark.parametrize("name", SAMPLERS)
def test_resumed_run_has_the_same_samples_and_global_rng_is_unchanged(name):
    cls = make_sampling_optimizer_class(SAMPLERS[name])
    params = make_weights((6, 9))
    uninterrupted = cls(params)
    rng_state = torch.get_rng_state()
    run_steps(uninterrupted, steps=2)
    assert_identical(torch.get_rng_state(), rng_state)
    assert ("torch calls" not in uninterrupted.explain()) == (name in FUSED_SAMPLERS)
    resumed = cls(clone_weights(params))
    resumed.load_state_dict(save_and_load(uninterrupted.state_dict()))
    previous_sample = params[0].clone()
    run_steps(uninterrupted, resumed, steps=1, seed=2)
    assert_identical(take_snapshot(resumed), take_snapshot(uninterrupted))
    assert not torch.equal(params[0], previous_sample)


def test_every_kernel_recomputes_the_same_sample():
    assert collect_samples(SAMPLERS["in two passes"], [(30, 40)]).norm() == pytest.approx(
        1, abs=1e-6
    )


def test_random_rule_loads_a_checkpoint_without_a_step_count():
    def build_optimizer(sampler):
        return make_optimizer_class(
            lambda w, g, m, *, lr: Update(sampler(m), m=m + g), {"m": State()}
        )(params)

    params = make_weights((5,))
    old = build_optimizer(torch.zeros_like)
    run_steps(old, steps=2)
    new = build_optimizer(torch.randn_like)
    new.load_state_dict(old.state_dict())
    run_steps(new, steps=1, scale=0.0)
    assert_identical(new.state[params[0]]["m"], old.state[params[0]]["m"])


def test_call_condition_can_be_random():
    def sample_conditionally(g, lr):
        condition = torch.rand_like(lr) < 0.25
        return schuss.call(torch.ones_like, g, like=torch.zeros_like(g), when=condition)

    samples = collect_samples(sample_conditionally, [(2,)] * 4, steps=100)[..., 0]
    assert ((samples.mean(0) - 0.25).abs() < 0.15).all()


@pytest.mark.parametrize(
    ("sampler", "threads"),
    [
        (lambda g, lr: schuss.call(torch.neg, g, like=g, when=torch.rand(()) < 0.5), 2),
        (lambda g, lr: schuss.call(torch.add, g, torch.rand(()), like=g), 1),
        (lambda g, lr: g if torch.rand(()) < 0.5 else -g, 1),
        (lambda g, lr: g * random.random(), 1),
        (lambda g, lr: g * np.random.rand(), 1),
    ],
)
def test_sampling_from_a_global_generator_raises(sampler, threads, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: threads)
    (param,) = make_weights((5,))
    param.grad = torch.ones_like(param)
    assert_refused(
        make_sampling_optimizer_class(sampler)([param]), TypeError, r"torch.rand_like\(lr\)"
    )
