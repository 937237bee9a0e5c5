"""Clipping, skipping, penalties, max norm, cautious updates and the EMA, alone and together."""

import math

import pytest
import torch

import schuss
from schuss.backends.transfer import is_accelerator

from support.cases import (
    ALL_OPTIONS,
    VARIANT_CASES,
    assert_all_close,
    assert_identical,
    assert_refused,
    clone_weights,
    get_case,
    make_weights,
    parametrize_cases,
    parametrize_optimizers,
    parametrize_rule_kinds,
    run_steps,
    take_snapshot,
)
from support.oracle import Oracle

SHAPES = [(5, 7), (19,), (), (2, 3, 2, 2), (0, 4)]


def assert_matches_the_oracle(case, backend, lr_mult=1.0, **options):
    params = make_weights(*SHAPES, dtype=torch.float64)
    optimizer = case.build([{"params": params, "lr_mult": lr_mult}], backend=backend, **options)
    oracle = Oracle(case, params, lr_mult=lr_mult, **options)
    for seed, scale in enumerate([1.0, 0.1, 2.0]):  # the middle step is not clipped
        run_steps(optimizer, oracle, steps=1, seed=seed, scale=scale)
        if "max_grad_norm" in options:
            assert_all_close([optimizer.grad_norm], [oracle.grad_norm])
    assert_all_close(params, oracle.weights)
    if "ema_decay" in options:
        with optimizer.averaged():
            assert_all_close(params, oracle.averages)


@parametrize_cases(VARIANT_CASES)
def test_all_options_together_match_the_oracle(case, backend):
    assert_matches_the_oracle(
        case, backend, lr_mult=0.6, **case.filter_supported_options(ALL_OPTIONS)
    )


@parametrize_rule_kinds
@pytest.mark.parametrize("option", ALL_OPTIONS)
def test_each_option_alone_matches_the_oracle(case, option, backend):
    assert_matches_the_oracle(case, backend, **{option: ALL_OPTIONS[option]})


def test_clipping_and_ema_match_torch_utilities(backend):
    model = torch.nn.Linear(6, 4)
    reference_model = torch.nn.Linear(6, 4)
    reference_model.load_state_dict(model.state_dict())
    optimizer = schuss.AdamW(
        model.parameters(),
        lr=0.1,
        max_grad_norm=1.0,
        ema_decay=0.8,
        ema_warmup=False,
        backend=backend,
    )
    reference = torch.optim.AdamW(reference_model.parameters(), lr=0.1)
    swa = torch.optim.swa_utils
    average = swa.AveragedModel(reference_model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.8))
    average.update_parameters(reference_model)
    norms = []
    reference.register_step_pre_hook(
        lambda *_: norms.append(torch.nn.utils.clip_grad_norm_(reference_model.parameters(), 1.0))
    )
    reference.register_step_post_hook(lambda *_: average.update_parameters(reference_model))
    run_steps(optimizer, reference)
    torch.testing.assert_close(optimizer.grad_norm, norms[-1])
    with optimizer.averaged():
        assert_all_close(model.parameters(), average.parameters())


def test_options_differ_by_group_and_the_norm_spans_all_groups(backend):
    params = make_weights((4, 5), (4, 5), dtype=torch.float64)
    group_options = [dict(l1=0.1, max_weight_norm=1.0), dict(l2=0.3, cautious=True, lr_mult=0.5)]
    groups = [
        {"params": [param], **options} for param, options in zip(params, group_options, strict=True)
    ]
    optimizer = get_case("AdamW").build(groups, max_grad_norm=1.0, backend=backend)
    oracles = [
        Oracle(get_case("AdamW"), params, max_grad_norm=1.0, **options) for options in group_options
    ]
    run_steps(optimizer, *oracles)
    assert_all_close(params, [oracles[0].weights[0], oracles[1].weights[1]])


def test_groups_cannot_differ_in_clipping():
    first, second = make_weights((3,), (4,))
    with pytest.raises(ValueError, match="max_grad_norm concerns the whole step"):
        schuss.SGD([{"params": [first]}, {"params": [second], "max_grad_norm": 1.0}])


def test_long_rows_are_capped(backend):
    params = make_weights((3, 2**15 + 5), dtype=torch.float64)
    optimizer = schuss.SGD(params, max_weight_norm=2.0, backend=backend)
    run_steps(optimizer, steps=1)
    assert_all_close([params[0].norm(dim=1)], [torch.full((3,), 2.0, dtype=torch.float64)])


def test_cautious_with_an_all_zero_mask_applies_only_weight_decay(backend):
    param = torch.ones(20, requires_grad=True)
    optimizer = schuss.Lion([param], lr=0.1, weight_decay=0.5, cautious=True, backend=backend)
    for g in (100.0, -0.001):
        before = param.detach().clone()
        param.grad = torch.full((20,), g)
        optimizer.step()
    assert_all_close([param], [before * 0.95])


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float32, 1e20),
        (torch.float16, 6e4),
        (torch.bfloat16, 2.0**100),
        (torch.float32, 1e-25),
    ],
)
def test_extreme_finite_gradients_are_measured_and_clipped(dtype, size, backend):
    param = torch.zeros(100, dtype=dtype, requires_grad=True)
    optimizer = schuss.SGD([param], lr=1.0, max_grad_norm=5.0, backend=backend)
    param.grad = torch.full_like(param, size)
    optimizer.step()
    assert optimizer.grad_norm.shape == ()
    assert optimizer.grad_norm.item() == pytest.approx(10 * size, rel=1e-6, abs=0)
    assert optimizer.skipped_steps == 0
    assert param.tolist() == pytest.approx([-min(0.5, size)] * 100, rel=1e-3, abs=0)


def step_with_nonfinite_gradient(optimizer, value=math.nan):
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.ones_like(param)
    optimizer.param_groups[0]["params"][0].grad[-1, -1] = value
    optimizer.step()


@parametrize_optimizers
def test_a_skipped_step_changes_neither_weights_nor_state(case, backend):
    params = make_weights(dtype=torch.bfloat16)
    options = dict(skip_nonfinite=True, ema_decay=0.9, backend=backend)
    optimizer = case.build(params, **options)
    reference = case.build(clone_weights(params), **options)
    with pytest.warns(UserWarning, match="skipped a step") as caught:  # noqa: PT031
        for value in (math.nan, -math.inf):
            step_with_nonfinite_gradient(optimizer, value)
            if not is_accelerator(params[0].device) or reference.state:
                assert bool(optimizer.state) == bool(reference.state)
            else:  # The host has not seen the skip yet, so the new state remains.
                assert not any(entry.get("step", 0) for entry in optimizer.state.values())
            run_steps(optimizer, reference, steps=1)
        assert (optimizer.skipped_steps, reference.skipped_steps) == (2, 0)  # Synchronizes.
    assert len([warning for warning in caught if "skipped" in str(warning.message)]) == 1
    for key in ("weights", "state"):
        assert_identical(take_snapshot(optimizer)[key], take_snapshot(reference)[key])


@pytest.mark.filterwarnings("ignore:schuss. skipped")
@pytest.mark.parametrize(
    ("options", "skips"),
    [
        ({}, False),
        ({"max_grad_norm": 1.0}, True),
        ({"max_grad_norm": 1.0, "skip_nonfinite": False}, False),
    ],
)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_skipping_is_on_by_default_only_with_clipping(options, skips, value):
    params = make_weights()
    optimizer = schuss.SGD(params, **options)
    step_with_nonfinite_gradient(optimizer, value)
    assert optimizer.skipped_steps == skips
    assert params[0].isfinite().all() == skips


@pytest.mark.filterwarnings("ignore:schuss. skipped")
def test_a_hundred_consecutive_skipped_steps_raise():
    optimizer = schuss.Lion(make_weights(), skip_nonfinite=True)
    for _ in range(2):
        run_steps(optimizer, steps=1)
        for _ in range(99):
            step_with_nonfinite_gradient(optimizer)
    with pytest.raises(RuntimeError, match="100 steps in a row"):
        step_with_nonfinite_gradient(optimizer)


@pytest.mark.parametrize(
    "options",
    [{}, {"rounding": "compensated"}, {"state_dtype": "int8"}],
    ids=["plain", "compensated", "int8"],
)
def test_averaged_restores_weights_and_state_exactly(options, backend):
    params = make_weights((64, 64), (5,), dtype=torch.bfloat16)
    optimizer, reference = (
        schuss.AdamW(weights, lr=0.1, ema_decay=0.5, backend=backend, **options)
        for weights in (params, clone_weights(params))
    )
    run_steps(optimizer, reference, steps=2)
    with pytest.raises(KeyError), optimizer.averaged():  # noqa: PT012
        assert not torch.equal(params[0], reference.param_groups[0]["params"][0])
        with optimizer.averaged():
            pass
        assert_refused(optimizer, RuntimeError, "inside `with optimizer.averaged")
        raise KeyError
    run_steps(optimizer, reference, steps=1)
    assert_identical(take_snapshot(optimizer), take_snapshot(reference))


def test_averaged_before_any_step_is_the_initial_weights_and_needs_ema_decay():
    params = make_weights()
    before = clone_weights(params)
    with schuss.SGD(params, ema_decay=0.9).averaged():
        assert_identical(params, before)
    with pytest.raises(RuntimeError, match="ema_decay"), schuss.SGD(params).averaged():
        pass


def explain_step(**options):
    optimizer = schuss.AdamW(make_weights((4, 4)), **options)
    run_steps(optimizer, steps=1)
    return optimizer.explain()


def test_disabled_options_add_no_code_and_most_options_add_no_pass():
    assert explain_step(l1=0, l2=0.0, cautious=False, max_grad_norm=None) == explain_step()
    assert not any(word in explain_step() for word in ("l1", "l2", "ema", "grad_norm", "ramp"))
    listing = explain_step(l1=0.1, l2=0.1, ema_decay=0.9, max_grad_norm=1.0)
    update_listing = listing.partition("update:")[2].partition("without a gradient:")[0]
    assert update_listing.count("for each element:") == 1


class TestKeras:
    def test_clipnorm_and_maxnorm_are_the_shared_options(self):
        params = make_weights(dtype=torch.float64)
        optimizer = get_case("classic.Adagrad").build(params, clipnorm=0.5, maxnorm=1.0)
        oracle = Oracle(get_case("classic.Adagrad"), params, max_grad_norm=0.5, max_weight_norm=1.0)
        run_steps(optimizer, oracle)
        assert_all_close(params, oracle.weights)

    def test_zero_disables_an_option(self):
        params = make_weights()
        copies = clone_weights(params)
        run_steps(
            schuss.classic.SGD(params, clipnorm=0, maxnorm=0, l1=0, l2=0),
            schuss.classic.SGD(copies),
        )
        assert_identical(params, copies)

    def test_keras_option_names_are_rejected_in_a_group(self):
        with pytest.raises(ValueError, match="max_weight_norm in place of maxnorm"):
            schuss.classic.SGD([{"params": make_weights(), "maxnorm": 1.0}])

    def test_get_builds_by_name_or_passes_through(self):
        optimizer = schuss.classic.get("RMSprop", make_weights(), rho=0.5)
        assert type(optimizer) is schuss.classic.rmsprop is schuss.classic.RMSprop
        assert optimizer.defaults["rho"] == 0.5
        assert schuss.classic.get(optimizer) is optimizer
        with pytest.raises(ValueError, match="no optimizer among"):
            schuss.classic.get("adam", make_weights())

    def test_iterations_counts_the_optimizers_steps(self):
        optimizer = schuss.classic.SGD([{"params": make_weights()}, {"params": make_weights()}])
        run_steps(optimizer, steps=4)
        assert optimizer.iterations == 4


@pytest.mark.filterwarnings("ignore:schuss. skipped")
@parametrize_cases([get_case("AdamW"), get_case("Lion"), get_case("Adafactor")])
def test_the_ema_of_a_weight_without_a_gradient_is_still_updated(case, backend):
    active, idle = make_weights((5, 7), (5, 7), dtype=torch.float64)
    start = idle.detach().clone()
    optimizer = case.build(
        [active, idle], ema_decay=0.5, ema_warmup=False, skip_nonfinite=True, backend=backend
    )
    run_steps(optimizer, steps=1)
    idle.grad = None
    last = idle.detach().clone()
    for value in (1.0, math.nan, 1.0):
        active.grad = torch.full_like(active, value)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    with optimizer.averaged():
        assert_all_close([idle], [last + (start - last) / 8])
    assert_identical([idle.detach(), optimizer.state[idle]["step"].item()], [last, 1])


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_the_ema_of_an_idle_weight_does_not_stall_with_low_precision_state(state_dtype):
    active = torch.zeros(1, requires_grad=True)
    idle = torch.ones(64, 64, requires_grad=True)
    optimizer = schuss.SGD(
        [active, idle], lr=1.0, ema_decay=0.999, ema_warmup=False, state_dtype=state_dtype
    )
    active.grad = torch.zeros(1)
    idle.grad = torch.zeros(64, 64)
    idle.grad[:, 1:] = 0.5
    for _ in range(1000):
        optimizer.step()
        idle.grad = None
    average = optimizer.get_state(idle)["ema"][:, 1:].float()
    assert average.mean().item() == pytest.approx(0.5 + 0.5 * 0.999**1000, abs=0.01)
