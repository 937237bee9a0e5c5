"""The EMA: its options, its buffers, and its agreement with timm and diffusers."""

import copy
import pickle

import pytest
import torch
from torch import nn

import schuss

from support.cases import (
    assert_all_close,
    assert_identical,
    clone_weights,
    get_case,
    get_params,
    make_weights,
    parametrize_rule_kinds,
    run_steps,
)
from support.resuming import save_and_load

DOUBLE = torch.float64
TIMINGS = [
    dict(ema_warmup=False),
    dict(ema_warmup=False, ema_every=2),
    dict(ema_warmup=True),
    dict(ema_every=3),
    dict(ema_warmup=True, ema_every=2),
]
parametrize_timings = pytest.mark.parametrize("timing", TIMINGS, ids=str)


def get_emas(optimizer):
    return [optimizer.get_state(param)["ema"] for param in get_params(optimizer)]


def compute_next_ema(ema, weight, n, decay, ema_warmup=True, ema_every=1):
    """Return `ema` after update number `n`, computed in float64."""
    decay = min(decay, (1 + n) / (10 + n)) if ema_warmup else decay
    return ema.lerp(weight.detach().double(), (n % ema_every == 0) * (1 - decay**ema_every))


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


def compute_loss(model, seed):
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(seed)) + seed
    return model(inputs).square().mean()


def run_backward(model, seed):
    compute_loss(model, seed).backward()


def run_training(model, optimizer, seeds):
    for seed in seeds:
        run_backward(model, seed)
        optimizer.step()
        optimizer.zero_grad()


@parametrize_rule_kinds
@parametrize_timings
def test_ema_matches_its_formula_even_for_a_weight_without_a_gradient(case, timing, backend):
    params = make_weights(dtype=DOUBLE)
    optimizer = case.build(params, ema_decay=0.35, backend=backend, **timing)
    expected = [param.detach().clone() for param in params]
    for n in range(1, 8):
        for param in params:
            param.grad = None if param is params[0] and n in (2, 3, 6) else torch.randn_like(param)
        optimizer.step()
        expected = [
            compute_next_ema(a, w, n, 0.35, **timing) for a, w in zip(expected, params, strict=True)
        ]
        assert_all_close(get_emas(optimizer), expected)


@pytest.mark.filterwarnings("ignore:schuss")
@pytest.mark.parametrize("skip_options", [dict(skip_nonfinite=True), dict(spike_clip=2.0)], ids=str)
@parametrize_timings
def test_a_skipped_step_does_not_count(timing, skip_options, backend):
    params = make_weights()
    optimizer, reference = (
        schuss.AdamW(weights, ema_decay=0.9, backend=backend, **skip_options, **timing)
        for weights in (params, clone_weights(params))
    )
    for seed in range(6):
        run_steps(optimizer, reference, steps=1, seed=seed)
        run_steps(optimizer, steps=1, scale=torch.nan)
    assert_identical(get_emas(optimizer), get_emas(reference))


def test_ema_every_keeps_its_period_beyond_the_float32_integer_range():
    params = make_weights((3,))
    optimizer = schuss.SGD(params, 0.1, ema_decay=0.5, ema_every=5)
    run_steps(optimizer, steps=1)
    optimizer.set_state(params[0], ema_steps=torch.tensor(2.0**23 - 8))
    was_updated = []
    for _ in range(20):
        before = get_emas(optimizer)[0].clone()
        run_steps(optimizer, steps=1)
        was_updated.append(not torch.equal(before, get_emas(optimizer)[0]))
    assert was_updated == [False, False, False, False, True] * 4


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8", "int4"])
@pytest.mark.parametrize("timing", [{}, dict(ema_every=2)], ids=str)
def test_ema_is_float32_for_any_weight_and_state_dtype(state_dtype, timing):
    (param,) = make_weights((64, 128), dtype=torch.bfloat16)
    timing = timing | {"ema_warmup": False}  # the weight is averaged before it is rounded
    optimizer = schuss.AdamW([param], 0.05, ema_decay=0.99, state_dtype=state_dtype, **timing)
    expected = param.detach().double()
    for n in range(1, 21):
        run_steps(optimizer, steps=1, seed=n)
        expected = compute_next_ema(expected, param, n, 0.99, **timing)
    assert optimizer.state[param]["ema"].dtype == torch.float32
    assert (get_emas(optimizer)[0] - expected).norm() < 3e-4 * expected.norm()


@pytest.mark.parametrize(("dtype", "key"), [("int8", "ema_int8"), (torch.bfloat16, "ema")])
def test_a_low_precision_ema_is_opt_in_and_converted_on_load(dtype, key):
    params = make_weights((64, 128))
    low_precision = schuss.AdamW(params, ema_decay=0.9, ema_dtype=dtype, ema_every=2)
    run_steps(low_precision, steps=4)
    assert low_precision.state[params[0]][key].itemsize < 4
    full_precision = schuss.AdamW(params, ema_decay=0.9)
    full_precision.load_state_dict(save_and_load(low_precision.state_dict()))
    assert_identical(full_precision.state[params[0]]["ema"], get_emas(low_precision)[0].float())


def test_enabling_ema_warmup_later_does_not_reset_the_ema():
    params = make_weights(dtype=DOUBLE)
    optimizer = schuss.SGD(params, 0.1, ema_decay=0.9)
    run_steps(optimizer, steps=50)
    before = copy.deepcopy(get_emas(optimizer))
    optimizer.param_groups[0]["ema_warmup"] = True
    run_steps(optimizer, steps=1)
    expected = [compute_next_ema(a, w, 51, 0.9, True) for a, w in zip(before, params, strict=True)]
    assert_all_close(get_emas(optimizer), expected)


def test_ema_of_weights_and_buffers_matches_timm():
    from timm.utils import ModelEmaV3

    model = build_network()
    optimizer = schuss.AdamW(model, 0.05, ema_decay=0.8, ema_warmup=False, ema_buffers=True)
    run_backward(model, 0)
    reference = ModelEmaV3(model, decay=0.8)  # The EMA of buffers starts at the first step.
    optimizer.step()
    reference.update(model)
    for seed in range(1, 6):
        run_training(model, optimizer, [seed])
        reference.update(model)
    torch.testing.assert_close(optimizer.averaged_state_dict(model), reference.module.state_dict())


@pytest.mark.slow
def test_ema_warmup_matches_diffusers_offset_by_one_step():
    from diffusers.training_utils import EMAModel

    params = make_weights()
    optimizer = schuss.SGD(params, 0.1, ema_decay=0.5, ema_warmup=True)
    reference = EMAModel(params, decay=0.5)
    reference.step(params)  # its first update only copies
    for seed in range(12):
        run_steps(optimizer, steps=1, seed=seed)
        reference.step(params)
    assert_all_close(get_emas(optimizer), reference.shadow_params)


def test_the_power_function_recipe_weighs_step_n_by_a_power_of_n():
    params = make_weights((5,), dtype=DOUBLE)
    optimizer = schuss.SGD(params, 0.1, ema_decay=1.0)
    scheduler = schuss.Scheduler(optimizer, lambda t: (t / (t + 1)) ** 7.94, key="ema_decay")
    expected = 0
    for n in range(1, 11):
        run_steps(optimizer, steps=1, seed=n)
        scheduler.step()
        expected += params[0].detach() * (n**7.94 - (n - 1) ** 7.94) / 10**7.94
    assert_all_close(get_emas(optimizer), [expected])


@parametrize_timings
@pytest.mark.parametrize("variant", ["in backward", "resumed", "pickled"])
def test_ema_is_unchanged_by_backward_and_step_resuming_and_pickling(timing, variant):
    def build_optimizer(model):
        return schuss.AdamW(model, 0.05, ema_decay=0.8, ema_buffers=True, **timing)

    reference_model = build_network()
    reference_optimizer = build_optimizer(reference_model)
    run_training(
        reference_model,
        reference_optimizer,
        range(7),
    )
    model = build_network()
    optimizer = build_optimizer(model)
    run_training(model, optimizer, range(2))
    if variant == "resumed":
        saved = save_and_load(optimizer.state_dict())
        optimizer = build_optimizer(model)
        optimizer.load_state_dict(saved)
    elif variant == "pickled":
        model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    for seed in range(2, 7):
        if variant == "in backward":
            schuss.backward_and_step(optimizer, compute_loss(model, seed))
        else:
            run_training(model, optimizer, [seed])
    actual = optimizer.averaged_state_dict(model)
    assert_identical(actual, reference_optimizer.averaged_state_dict(reference_model))
    assert not torch.equal(actual["1.running_mean"], model[1].running_mean)


@pytest.mark.parametrize("ema_buffers", [False, True])
def test_recomputing_batch_norm_inside_averaged_leaves_the_model_unchanged(ema_buffers):
    model = build_network()
    model.register_buffer("mask", torch.full((1,), -torch.inf).expand(3))
    optimizer = schuss.AdamW(model, ema_decay=0.8, ema_buffers=ema_buffers)
    run_training(model, optimizer, range(3))
    before = copy.deepcopy(model.state_dict())
    with optimizer.averaged():
        assert model.mask.isneginf().all()
        torch.optim.swa_utils.update_bn([torch.full((8, 4), 50.0)], model)
        model[1].running_var = torch.zeros(6)
        assert model[1].num_batches_tracked == 1
    assert_identical(model.state_dict(), before)


def test_buffers_are_not_averaged_in_a_skipped_step():
    model = build_network()
    optimizer = schuss.SGD(model, 0.1, ema_decay=0.8, ema_buffers=True, skip_nonfinite=True)
    run_training(model, optimizer, range(2))
    before = optimizer.averaged_state_dict(model)["1.running_mean"]
    model(torch.full((8, 4), torch.nan)).sum().backward()
    with pytest.warns(UserWarning, match="skipped"):
        optimizer.step()
    assert_identical(optimizer.averaged_state_dict(model)["1.running_mean"], before)


def test_the_averaged_state_dict_is_a_copy():
    model = build_network()
    optimizer = get_case("AdamW").build(model, ema_decay=0.8)
    run_training(
        model,
        optimizer,
        range(3),
    )
    before = copy.deepcopy(model.state_dict())
    actual = optimizer.averaged_state_dict(model)
    assert_identical(actual["0.weight"], optimizer.get_state(model[0].weight)["ema"])
    for tensor in actual.values():
        tensor.zero_()
    assert_identical(model.state_dict(), before)
    with pytest.raises(ValueError, match="none of the weights"):
        optimizer.averaged_state_dict(build_network())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(ema_every=0), "ema_every must be in"),
        (dict(ema_every=2.5), "whole number"),
        (dict(ema_dtype="int4"), "ema_dtype must be one of"),
        (dict(ema_buffers=True), "needs the module"),
    ],
    ids=str,
)
def test_invalid_ema_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        schuss.AdamW(make_weights(), ema_decay=0.9, **options)


@pytest.mark.parametrize("timing", [{}, *TIMINGS], ids=str)
def test_an_infinite_weight_has_an_infinite_average(timing, backend):
    param = torch.tensor([-torch.inf, 1.0], requires_grad=True)
    optimizer = schuss.AdamW([param], ema_decay=0.9, backend=backend, **timing)
    run_steps(optimizer)
    assert get_emas(optimizer)[0][0] == -torch.inf


@parametrize_timings
def test_a_resume_before_the_first_gradient_does_not_change_the_ema(timing):
    params = make_weights((3,), (3,))
    optimizers = [
        schuss.AdamW(weights, 0.1, ema_decay=0.99, **timing)
        for weights in (params, clone_weights(params))
    ]
    for optimizer in optimizers:
        get_params(optimizer)[0].grad = torch.ones(3)
        for step in range(20):
            optimizer.step()
            if step == 9 and optimizer is optimizers[0]:
                optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    run_steps(*optimizers, steps=5)
    assert_identical(*map(get_emas, optimizers))


def test_buffer_emas_do_not_depend_on_registration_order():
    model, reordered_model = (
        nn.ModuleDict({n: nn.BatchNorm1d(2) for n in names}) for names in ("ab", "ba")
    )
    model["a"].running_mean += 5
    first, second = (
        schuss.SGD(module, ema_decay=0.9, ema_buffers=True) for module in (model, reordered_model)
    )
    run_steps(first)
    second.load_state_dict(first.state_dict())
    assert_identical(
        dict(second.averaged_state_dict(reordered_model)), dict(first.averaged_state_dict(model))
    )


@pytest.mark.parametrize("key", ["ema_warmup", "ema_every", "ema_dtype", "ema_buffers"])
def test_ema_options_without_ema_decay_are_rejected_unless_it_is_explicitly_none(key):
    value = {"ema_every": 2, "ema_dtype": "int8"}.get(key, True)
    with pytest.raises(ValueError, match=f"no average is kept, in spite of {key}"):
        run_steps(schuss.SGD(build_network(), **{key: value}))
    run_steps(schuss.SGD(build_network(), ema_decay=None, **{key: value}))


def compute_ema_of_ramp(optimizer, steps):
    """Take `steps` steps that each add 1 to the weight, and return its EMA."""
    (param,) = get_params(optimizer)
    param.grad = -torch.ones_like(param)
    for _ in range(steps):
        optimizer.step()
    return optimizer.get_state(param)["ema"].item()


def build_ramp_optimizer(**options):
    return schuss.SGD([torch.zeros((), dtype=DOUBLE, requires_grad=True)], lr=1.0, **options)


def test_default_ema_warmup_discounts_the_initial_weights():
    assert compute_ema_of_ramp(build_ramp_optimizer(ema_decay=0.999), 1000) == pytest.approx(
        900, abs=2
    )
    assert compute_ema_of_ramp(
        build_ramp_optimizer(ema_decay=0.999, ema_warmup=False), 1000
    ) == pytest.approx(368, abs=1)


@pytest.mark.parametrize("schedule_kind", ["scheduler", "loop", "tensor"])
def test_a_scheduled_ema_decay_disables_warmup(schedule_kind):
    optimizer = build_ramp_optimizer(
        ema_decay=torch.tensor(0.9, dtype=DOUBLE) if schedule_kind == "tensor" else 1.0
    )
    if schedule_kind == "scheduler":
        schuss.Scheduler(optimizer, lambda step: 0.9, key="ema_decay")
    if schedule_kind == "loop":
        optimizer.param_groups[0]["ema_decay"] = 0.9
    compute_ema_of_ramp(optimizer, 2)
    resumed = build_ramp_optimizer(ema_decay=0.5)
    get_params(resumed)[0].detach().fill_(2)
    resumed.load_state_dict(optimizer.state_dict())
    assert compute_ema_of_ramp(resumed, 3) == compute_ema_of_ramp(
        build_ramp_optimizer(ema_decay=0.9, ema_warmup=False), 5
    )


def test_ema_buffers_is_rejected_as_a_group_option():
    with pytest.raises(ValueError, match="ema_buffers concerns the whole optimizer"):
        schuss.SGD(build_network(), ema_decay=0.9, overrides={"*": {"ema_buffers": True}})
