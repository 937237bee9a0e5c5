"""Compares every rule in every low-precision format with float32, on difficult gradients."""

from functools import cache

import pytest
import torch

import schuss

from support.cases import CLASSES_BY_ALGORITHM, Case, get_params, parametrize_cases

SHAPE = (64, 128)
STEPS = 200
GRADIENT_KINDS = ("badly scaled", "rare", "low rank", "noise")
HYPERPARAMETERS = {
    "SGD": dict(lr=0.01, momentum=0.9),
    "classic.SGD": dict(lr=0.01, momentum=0.9),
    "LARS": dict(lr=0.1),
    "Prodigy": dict(d0=1e-3, growth_rate=1.01),  # d diverges on these gradients otherwise
}
MATRIX_OPTIMIZERS = ("Muon", "NorMuon", "SOAP", "Shampoo")
CASES = [Case(name, HYPERPARAMETERS.get(name, {})) for name in CLASSES_BY_ALGORITHM]
CASES += [Case("AdamW", dict(amsgrad=True)), Case("RMSprop", dict(momentum=0.9))]


@cache
def generate_gradients(kind):
    generator = torch.Generator().manual_seed(0)

    def sample_normal(*shape):
        return torch.randn(shape, generator=generator)

    noise = sample_normal(STEPS, *SHAPE)
    mean = sample_normal(*SHAPE)
    column = torch.arange(SHAPE[1])
    if kind == "badly scaled":
        return (mean + noise) * torch.logspace(0, -3, SHAPE[1])
    if kind == "rare":  # from every step to every 64th
        steps = torch.arange(STEPS).view(-1, 1, 1)
        return (mean + noise) * ((steps + column) % 2 ** (column % 7) == 0)
    if kind == "low rank":
        right = sample_normal(2, SHAPE[1]).sign() + sample_normal(STEPS, 2, SHAPE[1])
        return sample_normal(SHAPE[0], 2) @ right + 1e-3 * noise
    return noise


def build_optimizer(case, state_dtype):
    start = 0.1 * torch.randn(SHAPE, generator=torch.Generator().manual_seed(1))
    optimizer = case.build([start.requires_grad_()], state_dtype=state_dtype)
    for group in optimizer.param_groups:
        group.update({"weight_decay": 0.0} if group.get("weight_decay") else {})
    return optimizer


def measure_displacement(optimizer, grads):
    (param,) = get_params(optimizer)
    start = param.detach().clone()
    for grad in grads:
        param.grad = grad
        optimizer.step()
    return (param.detach() - start).double()


@parametrize_cases([pytest.param(c, marks=[pytest.mark.slow] * (c.name == "Muon")) for c in CASES])
def test_displacement_of_each_column_matches_float32(case):
    for kind in GRADIENT_KINDS:
        expected = measure_displacement(build_optimizer(case, "float32"), generate_gradients(kind))
        for state_dtype, limit in (("bfloat16", 1.2), ("int8", 1.35), ("int4", 1.5)):
            actual = measure_displacement(
                build_optimizer(case, state_dtype), generate_gradients(kind)
            )
            progress = (actual * expected).sum(0) / expected.square().sum(0)
            length = actual.norm(dim=0) / expected.norm(dim=0)
            if "Muon" in case.name and kind == "low rank":
                # It also brings rounding errors to full size, in directions that have no gradient.
                assert progress.min() > 0.6, state_dtype
                assert length.max() < 3, state_dtype
            else:
                assert progress.min() > 1 / limit, (kind, state_dtype)
                assert length.max() < limit, (kind, state_dtype)


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "RAdam", "StableAdamW", "AdEMAMix", "Lion"])
@pytest.mark.parametrize("spread", ["100 times", "log-normal"])
def test_int4_loss_is_within_twice_float32_on_ill_conditioned_quadratic(name, spread):
    losses = []
    steps = 800
    for state_dtype in ("int4", "float32"):
        torch.manual_seed(0)
        sizes = (1.5 * torch.randn(256)).exp()
        sizes = 100.0 ** -(torch.arange(256) % 2) if spread == "100 times" else sizes
        param = torch.randn(32, 256, requires_grad=True)
        optimizer = schuss.create(name, [param], lr=0.02, weight_decay=0, state_dtype=state_dtype)
        scheduler = schuss.Scheduler(optimizer, schuss.schedules.cosine(steps))
        for _ in range(steps):
            param.grad = sizes * (param.detach() + torch.randn_like(param))
            optimizer.step()
            scheduler.step()
        losses.append(param.detach().square().mean().item())
    assert losses[0] < 2 * losses[1], losses


@pytest.mark.parametrize(
    "name", [name for name in CLASSES_BY_ALGORITHM if name not in MATRIX_OPTIMIZERS]
)
@pytest.mark.slow
def test_int4_drift_under_zero_gradients_matches_float32(name):
    case = Case(name, HYPERPARAMETERS.get(name, {}))
    distances = []
    for state_dtype in ("int4", "float32"):
        optimizer = build_optimizer(case, state_dtype)
        measure_displacement(optimizer, generate_gradients("badly scaled"))
        distances.append(measure_displacement(optimizer, [torch.zeros(SHAPE)] * 5000).norm())
    assert distances[0] <= 1.5 * distances[1]


# The other rules mix elements or do not normalize, so a spike also disrupts them in float32.
NORMALIZING_OPTIMIZERS = [
    "AdamW",
    "Adamax",
    "NAdam",
    "RMSprop",
    "Adagrad",
    "Adadelta",
    "ADOPT",
    "Adan",
]


@pytest.mark.parametrize(
    ("name", "spike", "when"),
    [
        *((name, spike, 50) for name in NORMALIZING_OPTIMIZERS for spike in (1e22, -1e15)),
        *((name, spike, 0) for name in NORMALIZING_OPTIMIZERS for spike in (1e22, -1e15)),
    ],
)
@pytest.mark.parametrize("state_dtype", ["int8", "int4"])
def test_gradient_spike_does_not_freeze_its_block(name, state_dtype, spike, when):
    grads = generate_gradients("noise") + 1
    grads[when, :, 5] = spike
    displacements = []
    for dtype_name in (state_dtype, "float32"):
        optimizer = build_optimizer(Case(name), dtype_name)
        measure_displacement(optimizer, grads[:100])
        displacements.append(measure_displacement(optimizer, grads[100:]))
    actual, expected = displacements
    other_columns = torch.arange(SHAPE[1]) != 5
    ratio = (actual.mean(0) / expected.mean(0))[other_columns]
    assert 0.7 < ratio.min() <= ratio.max() < 1.5
    if expected[:, 5].isfinite().all():  # ADOPT's first step makes a NaN of it
        assert actual[:, 5].abs().max() < 3 * expected[:, other_columns].abs().max()


@pytest.mark.parametrize("first", [0, 20])
@pytest.mark.parametrize("state_dtype", ["int8", "int4"])
def test_block_scale_adapts_to_persistently_huge_gradients(state_dtype, first):
    grads = generate_gradients("noise") + 1
    grads[first:] *= 1e15
    displacements = []
    for dtype_name in (state_dtype, "float32"):
        optimizer = build_optimizer(Case("AdamW"), dtype_name)
        measure_displacement(optimizer, grads[:100])
        displacements.append(measure_displacement(optimizer, grads[100:]).mean())
    assert 0.8 < displacements[0] / displacements[1] < 1.25
