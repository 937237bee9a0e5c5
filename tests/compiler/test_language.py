"""Shaped and shared state, totals, reductions along dimensions, and conditional calls."""

import copy
import math

import pytest
import torch

import schuss
from schuss import State, Update

from support.cases import (
    assert_all_close,
    assert_identical,
    assert_refused,
    clone_weights,
    get_params,
    make_optimizer_class,
    make_weights,
    run_steps,
    take_snapshot,
)
from support.resuming import save_and_load
from support.rules import EagerRuleOptimizer, Factored, LowRank, Normalised

FLOAT64 = torch.float64
MATRIX_SHAPES = [(5, 7), (1, 9), (9, 1), (3, 20, 17), (18, 2, 3, 3), (5, 2, 1, 1), (2, 3, 7, 7)]


def get_fallback_reason(optimizer):
    return optimizer.report().rows[0].reason.replace("backend='torch' was asked for", "")


@pytest.mark.parametrize("cls", [Factored, Normalised, LowRank], ids=lambda cls: cls.__name__)
def test_compiled_rule_matches_eager_rule_and_resumes(cls, backend):
    params = make_weights(
        *(MATRIX_SHAPES if cls is not LowRank else [(6, 9), (6, 9), (4,)]), dtype=FLOAT64
    )
    optimizer = cls(params, backend=backend)
    reference = EagerRuleOptimizer(cls(clone_weights(params)))
    run_steps(optimizer, reference, steps=4)
    assert_all_close(params, get_params(reference), 1e-9)
    assert ("torch runs" in get_fallback_reason(optimizer)) == (cls is LowRank)
    resumed = cls(clone_weights(params), lr=7.0, backend=backend)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    run_steps(optimizer, resumed, steps=2)
    assert_identical(take_snapshot(resumed), take_snapshot(optimizer))


@pytest.mark.parametrize("kind", ["mean", "amax", "norm"])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((300, 2100), 0),
        ((3, 40_000), 1),
        ((3, 130, 50), 1),
        ((3, 130, 50), (0, 2)),
        ((4000, 3, 3), -2),
    ],
    ids=str,
)
def test_reductions_span_chunks_and_tiles(shape, dim, kind, long_run_backend):
    def rule(w, g, *, lr):
        return Update(-getattr(g, kind)(dim=dim, keepdim=True), decay=1.0)

    (param,) = make_weights(shape)
    optimizer = make_optimizer_class(rule)([param], backend=long_run_backend)
    run_steps(optimizer, steps=1)
    expected = getattr(param.grad.double(), kind)(dim=dim, keepdim=True)
    assert_all_close([param], [expected.expand(shape).float()], 1e-6)
    assert "torch runs" not in get_fallback_reason(optimizer)


def test_more_than_three_axis_groups_fall_back_to_reported_extern_calls(backend):
    params = make_weights((4, 3, 5, 6), dtype=FLOAT64)
    optimizer = Factored(params, max_weight_norm=1e9, backend=backend)
    reference = EagerRuleOptimizer(Factored(clone_weights(params)))
    run_steps(optimizer, reference)
    assert_all_close(params, get_params(reference))
    assert "torch runs" in get_fallback_reason(optimizer)


def test_factored_state_keeps_its_shape_and_float32_under_int8():
    (param,) = make_weights((64, 80), dtype=torch.bfloat16)
    optimizer = Factored([param], state_dtype="int8")
    run_steps(optimizer)
    layouts = {key: (tuple(t.shape), t.dtype) for key, t in optimizer.state[param].items()}
    assert layouts["rows"] == ((64, 1), torch.float32)
    assert layouts["columns"] == ((1, 80), torch.float32)
    assert layouts["m_int8"] == ((64, 80), torch.int8)


def test_total_covers_only_weights_with_a_gradient_and_the_same_rule(backend):
    def rule(w, g, *, lr):
        return Update(lr * g / schuss.total(g * g).sqrt() * schuss.total(g.mean()).sign())

    a, b, without_grad, other_rule = make_weights((3,), (2, 2), (5,), (5,), dtype=FLOAT64)
    groups = [{"params": [a, b, without_grad]}, {"params": [other_rule], "algorithm": "sgd"}]
    optimizer = make_optimizer_class(rule, lr=1.0)(groups, backend=backend)
    run_steps(optimizer, steps=1)
    before = clone_weights([a, b])
    a.grad = torch.full_like(a, 4 / 3**0.5)
    b.grad = torch.full_like(b, 1.5)
    without_grad.grad = None
    optimizer.step()
    assert_all_close([a, b], [before[0] - a.grad / 5, before[1] - b.grad / 5])


def test_shared_state_appears_in_every_group_and_can_be_edited():
    optimizer = Normalised([{"params": make_weights()}, {"params": make_weights(), "lr": 0.5}])
    run_steps(optimizer, steps=2)
    optimizer.add_param_group({"params": make_weights()})
    counts = [group["steps"] for group in optimizer.param_groups]
    assert [(count, type(count)) for count in counts] == [(2, int)] * 3
    for group in optimizer.param_groups:
        group["steps"] = 10
    run_steps(optimizer, steps=1)
    assert [group["steps"] for group in optimizer.param_groups] == [11] * 3
    optimizer.param_groups[1]["steps"] = 0
    assert_refused(optimizer, ValueError, "all groups share one steps")
    optimizer.param_groups[1].update(steps=11, beta=0.1)
    assert_refused(optimizer, ValueError, "share one energy, so beta cannot differ")


def test_call_evaluates_its_condition_per_weight(backend):
    history = []

    def record_call(g, step):
        history.append((len(g), step))
        return g.clone()

    def rule(w, g, kept, *, step, lr, every):
        kept = schuss.call(record_call, g, step, like=kept, when=step % every == 1)
        return Update(lr * kept, kept=kept)

    always_active, active_later = make_weights((2,), (3,))
    optimizer = make_optimizer_class(rule, {"kept": State()}, every=3)(
        [always_active, active_later], backend=backend
    )
    for step in range(5):
        always_active.grad = torch.full((2,), float(step))
        active_later.grad = torch.ones(3) if step else None
        optimizer.step()
    assert history == [(2, 1), (3, 1), (2, 4), (3, 4)]
    assert optimizer.state[always_active]["kept"].tolist() == [3, 3]


@pytest.mark.filterwarnings("ignore:schuss. skipped")
def test_call_failure_is_ignored_in_a_skipped_step(backend):
    params = make_weights((6, 9))
    optimizer = LowRank(params, skip_nonfinite=True, backend=backend)
    reference = LowRank(clone_weights(params), skip_nonfinite=True, backend=backend)
    for _ in range(3):
        run_steps(optimizer, steps=1, scale=torch.nan)
        run_steps(optimizer, reference, steps=1)
    assert_identical(take_snapshot(optimizer)["state"], take_snapshot(reference)["state"])
    assert_identical(params, get_params(reference))


def test_integer_hyperparameter_can_be_a_loop_count_and_rejects_fractions():
    def rule(w, g, *, lr, repeats):
        for _ in range(repeats):
            g = 2 * g
        return Update(lr * g)

    param = torch.zeros(1, requires_grad=True)
    param.grad = torch.ones(1)
    cls = type(
        "WithIntegers", (make_optimizer_class(rule, lr=1.0, repeats=2),), {"integers": ["repeats"]}
    )
    optimizer = cls([param])
    optimizer.step()
    optimizer.param_groups[0]["repeats"] = 3
    optimizer.step()
    assert param.item() == -12
    optimizer.param_groups[0]["repeats"] = 2.5
    assert_refused(optimizer, TypeError, "repeats must be a whole number")


@pytest.mark.parametrize("shape", [(4, 9), (3, 9, 4), (4, 2, 3, 3)], ids=str)
def test_traced_orthogonalize_matches_eager(shape, backend):
    def rule(w, g, *, lr):
        return Update(lr * (schuss.orthogonalize(g, steps=3) @ schuss.orthogonalize(g.mT @ w)))

    params = make_weights(shape, shape, dtype=FLOAT64)
    cls = make_optimizer_class(rule)
    reference = EagerRuleOptimizer(cls(clone_weights(params)))
    run_steps(cls(params, backend=backend), reference, steps=2)
    assert_all_close(params, get_params(reference), 1e-9)


@pytest.mark.parametrize(
    ("state", "compute_state", "match"),
    [
        (State(shared=True), lambda g, s: g.sum(), "cannot depend on one weight"),
        (State(shared=True), lambda g, s: s + len(g), "shared state alike for every"),
        (State(shape=lambda shape: (shape[0], 1)), lambda g, s: g, "gave s the shape"),
        (State(shape=lambda shape: (2,)), lambda g, s: g[0], "gave s the shape"),
        (State(shape=lambda shape: (0.5,)), lambda g, s: s, "must be whole numbers"),
        (State(initial=lambda shape: torch.eye(2)), lambda g, s: s, "initial value"),
        (State(), lambda g, s: schuss.call(torch.clone, g, like=s, when=g > 0), "boolean scalar"),
        (State(), lambda g, s: schuss.total(g) if len(g) == 3 else s, "alike for every"),
    ],
)
def test_invalid_state_or_call_raises_before_any_update(state, compute_state, match):
    params = make_weights((3, 4), (5, 4))
    before = clone_weights(params)
    cls = make_optimizer_class(
        lambda w, g, s, *, lr: Update(lr * g, s=compute_state(g, s)), {"s": state}
    )
    with pytest.raises(TypeError, match=match):
        run_steps(cls(params))
    assert_identical(params, before)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_get_state_and_set_state_use_dequantized_values(state_dtype):
    params = make_weights((64, 80), (3, 3))
    source = Factored(params)
    target = Factored(clone_weights(params), state_dtype=state_dtype)
    assert source.get_state(params[0]) == {}
    run_steps(source)
    source_state = copy.deepcopy(source.get_state(params[0]))
    target_param = get_params(target)[0]
    target.set_state(target_param, **source_state)
    for key, value in source_state.items():
        error = target.get_state(target_param)[key] - value
        assert error.norm() <= (0.02 if state_dtype else 0) * value.norm()
    assert_refused(
        target, ValueError, "no state 'v'", lambda: target.set_state(target_param, v=target_param)
    )
    assert_refused(
        target, ValueError, "'rows'", lambda: target.set_state(target_param, rows=target_param)
    )
    assert_refused(target, ValueError, "not among", lambda: target.get_state(params[0]))


@pytest.mark.parametrize("kind", ["sum", "amax", "norm"])
def test_stack_reduction_combines_with_row_reduction(kind, backend):
    def compute_expression(g):
        return getattr(g * g.sum(-1, keepdim=True), kind)(dim=0, keepdim=True)

    (param,) = make_weights((3, 6, 37), dtype=FLOAT64)
    cls = make_optimizer_class(lambda w, g, *, lr: Update(-compute_expression(g), decay=1.0))
    run_steps(cls([param], backend=backend), steps=1)
    assert_all_close([param], [compute_expression(param.grad).expand_as(param)])


@pytest.mark.parametrize("shape", [(), (2,), (3, 1), (3, 4)], ids=str)
def test_disabled_call_returns_the_old_state_for_any_shape(shape, backend):
    def rule(w, g, x, y, *, step, lr):
        kept = schuss.call(lambda g: g.new_full(shape, 7), g, like=x, when=step == 1)
        return Update(lr * g, x=x + 1, y=kept)

    state = State(shape=lambda _: shape)
    (param,) = make_weights((3, 4))
    optimizer = make_optimizer_class(rule, {"x": state, "y": state})([param], backend=backend)
    history = []
    for _ in range(3):
        run_steps(optimizer, steps=1)
        history += optimizer.state[param]["y"].unique().tolist()
    assert history == [7, 1, 2]


@pytest.mark.parametrize("bound", [-1.0, 0.0, 2.0, math.inf, math.nan])
def test_clamp_to_a_constant_matches_torch_on_special_values(bound, backend):
    def rule(w, g, lower, upper, *, lr):
        return Update(lr * w, lower=g.clamp(min=bound), upper=g.clamp(max=bound))

    values = torch.tensor([math.nan, -math.inf, -1.0, -0.0, 1e-40, 2.0, math.inf]).repeat(5)
    (param,) = make_weights(values.shape)
    param.grad = values
    optimizer_class = make_optimizer_class(rule, dict(lower=State(), upper=State()))
    optimizer = optimizer_class([param], backend=backend)
    optimizer.step()
    expected = dict(lower=values.clamp(min=bound), upper=values.clamp(max=bound))
    torch.testing.assert_close(optimizer.state[param], expected, rtol=0, atol=0, equal_nan=True)
