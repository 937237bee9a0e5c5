"""Custom rules: the supported operations, the errors, and the compiled results."""

import math

import pytest
import torch

import schuss
from schuss import State, Update
from schuss.compiler.decompositions import METHOD_DECOMPOSITIONS

from support.cases import (
    ALL_OPTIONS,
    Case,
    assert_all_close,
    assert_identical,
    assert_refused,
    clone_weights,
    make_optimizer_class,
    make_weights,
    run_steps,
    take_snapshot,
)
from support.oracle import Oracle

FUSED_EXPRESSIONS = {
    "operators": lambda w, g, c: (2 - w) * (g + 1) / 3 - 1 / (1 + abs(-g)) + c / w,
    "powers": lambda w, g, c: w**2 + g**3 + w.abs() ** 0.5 + (g * g + 1) ** -0.5 + w**-1 + w**1,
    "traced powers": lambda w, g, c: w.abs() ** c + 2**g + c**g + w**4 + (w * 0) ** 0,
    "methods": lambda w, g, c: w.add(g, alpha=2).sub(g, alpha=0.5).mul(c).div(3).neg().pow(2),
    "functions": lambda w, g, c: torch.exp(g) + torch.log(w.square()) + torch.sigmoid(g),
    "roots": lambda w, g, c: w.abs().sqrt() + g.abs().rsqrt() + w.reciprocal(),
    "addc": lambda w, g, c: w.addcmul(g, g, value=3) + torch.addcdiv(w, g, w.abs() + 1),
    "lerp": lambda w, g, c: w.lerp(g, c) + torch.lerp(w, g, 0.9) + w.lerp(g, g.sigmoid()),
    "clamps": lambda w, g, c: g.clamp(-c, c) + g.clip(max=0.1) + w.clamp_min(0) + w.clamp_max(c),
    "extrema": lambda w, g, c: torch.maximum(w, g) - w.minimum(g) * g.sign(),
    "masks": lambda w, g, c: g * ((w > 0) & (g <= c) | ~(w >= g) ^ (g < 0)) + (w == w) * (g != 0),
    "mask methods": lambda w, g, c: w * (w.gt(0).logical_and(g.lt(0)) + w.ge(1) * g.le(c)).float(),
    "logic": lambda w, g, c: (
        g * torch.logical_or(w.ne(g), w.eq(g).logical_not()).logical_xor(w > 0)
    ),
    "masks that stay masks": lambda w, g, c: (
        g.where((w > 0).max() & torch.maximum(w > 0, g > 0) | (g > 9).min(), w)
        * (torch.minimum(w > 0, g > 0) + (w > 0).max() + (w > -9).amin())
    ),
    "masks that become numbers": lambda w, g, c: g * ((w > 0) ** 2 + (g > 0).square() + (w > 1)),
    "where": lambda w, g, c: (
        torch.where(w > g, 1.0, g) + g.where(w > 0, c) + g.masked_fill(w < 0, 2)
    ),
    "finite": lambda w, g, c: torch.where(w.log().isnan() | ~(g / 0).isfinite(), g, w),
    "like functions": lambda w, g, c: (
        torch.ones_like(g).sum() * torch.full_like(g, 2) + torch.zeros_like(w)
    ),
    "copies": lambda w, g, c: g.clone().detach() * (w > 0).to(w.dtype),
    "sums": lambda w, g, c: (g - g.mean()) / (g - g.mean()).square().sum().sqrt(),
    "maxima": lambda w, g, c: g * (g.max() - w.min()) + torch.amax(-w.abs()) * g.abs().amin(),
    "norms": lambda w, g, c: g * w.norm() / g.norm(p=1) + torch.linalg.vector_norm(g, math.inf),
    "centred": lambda w, g, c: g - g.mean(dim=-1, keepdim=True),
    "columns": lambda w, g, c: g * w.norm(dim=0, keepdim=True) - g.amax(0, True) * w.amin(-1, True),
    "tanh": lambda w, g, c: torch.tanh(g * c) * w + (9 * g).tanh() + c.tanh(),
    "atan2": lambda w, g, c: torch.atan2(g, w) + g.atan2(c) + torch.atan2(c, -c),
    "remainder": lambda w, g, c: g % c + 2 % w + torch.remainder(w, -0.7),
    "uniform": lambda w, g, c: c * w.norm(),
    "shape": lambda w, g, c: (
        +g * w.numel() * torch.numel(w) / w.nelement() / w.shape[0] * w.ndim + w.size(-1)
    ),
}
EXTERN_EXPRESSIONS = {
    "erf": lambda w, g, c: torch.erf(g * c) * w,
    "chain": lambda w, g, c: torch.atan2(g.cos() + 1, w.abs()).sin() / g.norm(),
    "product": lambda w, g, c: (g * c).reshape(len(g), -1) @ g.reshape(len(g), -1).T @ w,
    "tuple": lambda w, g, c: g * torch.sort(w.flatten()).values[0] + g.max(0).values,
    "reduced shape": lambda w, g, c: g.sum(0) * c,
    "median": lambda w, g, c: g * g.median() * torch.cos(c),
    "integer sum": lambda w, g, c: w * ((g > 0).sum(-1, keepdim=True) & 1),
    "no keepdim": lambda w, g, c: (
        w * g.flatten().dot((g * 1).mean(tuple(range(g.ndim))).expand(g.numel()))
    ),
    "mask": lambda w, g, c: (g > 0).cumsum(0) * w,
    "view": lambda w, g, c: w.flip(0).flip(0) + w[None][0],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", [*FUSED_EXPRESSIONS, *EXTERN_EXPRESSIONS])
def test_traced_expression_matches_eager(name, dtype, backend):
    expression = (FUSED_EXPRESSIONS | EXTERN_EXPRESSIONS)[name]
    cls = make_optimizer_class(lambda w, g, *, lr, c: Update(lr * expression(w, g, c)), c=0.3)
    params = [
        *make_weights((3, 7), (37,), dtype=dtype),
        torch.randn(4, 5, dtype=dtype).T.requires_grad_(),
    ]
    if name == "product":
        del params[1]
    optimizer = cls(params, backend=backend)
    initial_weights = [param.detach().clone() for param in params]
    run_steps(optimizer, steps=1)
    c = torch.tensor(0.3, dtype=torch.float64)
    assert_all_close(
        params,
        [w - 0.1 * expression(w, p.grad, c) for w, p in zip(initial_weights, params, strict=True)],
    )
    assert ("torch runs" in optimizer.report().rows[0].reason) == (name in EXTERN_EXPRESSIONS)


def test_every_decomposition_names_a_torch_operation():
    assert [
        name
        for name in METHOD_DECOMPOSITIONS
        if not (hasattr(torch.Tensor, name) or hasattr(torch, name))
    ] == []


@pytest.mark.parametrize("mask", [lambda w, g: ~g, lambda w, g: w & g, lambda w, g: (w > 0) | g])
def test_bitwise_operation_on_floats_raises_as_in_torch(mask, backend):
    (param,) = make_weights((5,))
    param.grad = torch.ones(5)
    optimizer = make_optimizer_class(lambda w, g, *, lr: Update(lr * mask(w, g)))(
        [param], backend=backend
    )
    assert_refused(optimizer, (TypeError, RuntimeError), "Boolean|not implemented for|integral")


def tiger_rule(w, g, exp_avg, *, lr, beta, weight_decay):
    exp_avg = beta * exp_avg + (1 - beta) * g
    return Update(lr * exp_avg.sign(), decay=lr * weight_decay, exp_avg=exp_avg)


Tiger = make_optimizer_class(tiger_rule, {"exp_avg": State()}, beta=0.8, weight_decay=0.3)


def test_custom_rule_supports_every_option(backend):
    params = make_weights(dtype=torch.float64)
    lion = Case("Lion", dict(lr=0.1, betas=(0.8, 0.8), weight_decay=0.3))  # the same algorithm
    optimizer = Tiger(params, backend=backend, **ALL_OPTIONS)
    oracle = Oracle(lion, params, **ALL_OPTIONS)
    run_steps(optimizer, oracle)
    assert_all_close(params, oracle.weights)
    with optimizer.averaged():
        assert_all_close(params, oracle.averages)


def test_new_state_may_be_another_state_the_weight_or_a_scalar(backend):
    def rule(w, g, a, b, previous, count, *, step, lr):
        return Update(lr * a * g.norm() / (g * b).norm(), a=b, b=a, previous=w, count=step)

    states = {
        "a": State(initial=1.0),
        "b": State(initial=2.0),
        "previous": State(),
        "count": State(),
    }
    (param,) = make_weights((20,))
    optimizer = make_optimizer_class(rule, states)([param], backend=backend)
    initial_weight = param.detach().clone()
    run_steps(optimizer, steps=2)
    state = optimizer.state[param]
    assert_all_close([param, state["previous"]], [initial_weight - 0.25, initial_weight - 0.05])
    assert [state[key].unique().tolist() for key in ("a", "b", "count")] == [[1], [2], [2]]


def test_state_is_not_stored_before_a_later_kernel_reads_it(backend):
    def rule(w, g, m, *, lr):
        momentum = m + g
        return Update(lr * m / momentum.norm(), m=momentum)

    (param,) = make_weights((20,))
    optimizer = make_optimizer_class(rule, {"m": State(initial=1.0)})([param], backend=backend)
    initial_weight = param.detach().clone()
    run_steps(optimizer, steps=1)
    assert_all_close([param], [initial_weight - 0.1 / (1 + param.grad).norm()])


def test_failing_extern_call_changes_no_weight(backend):
    def rule(w, g, *, lr):
        return Update(lr * (torch.linalg.inv(g * 1.0) if w.ndim == 2 else g))

    vector, matrix = make_weights((3,), (3, 3))
    optimizer = make_optimizer_class(rule)([vector, matrix], backend=backend)
    vector.grad = torch.ones(3)
    matrix.grad = torch.zeros(3, 3)
    assert_refused(optimizer, torch.linalg.LinAlgError, "singular")


@pytest.mark.parametrize(
    ("body", "match"),
    [
        (lambda w, g, m, lr: Update(g if lr > 0 else w, m=m), "torch.where"),
        (lambda w, g, m, lr: Update(max(lr, 0.1) * g, m=m), "torch.maximum"),
        (lambda w, g, m, lr: Update(math.sqrt(lr) * g, m=m), r"x \*\* 0.5"),
        (lambda w, g, m, lr: Update(g.norm().item() * g, m=m), "Python number"),
        (lambda w, g, m, lr: Update(g, m=m.mul_(0.9)), "in place, as mul_ does"),
        (lambda w, g, m, lr: Update(torch.add(g, w, out=m), m=m), "in place"),
        (lambda w, g, m, lr: Update(g + torch.randn(w.shape), m=m), "frozen"),
        (lambda w, g, m, lr: Update(sum(g for _ in range(lr)), m=m), "`integers`"),
        (lambda w, g, m, lr: Update(g[:lr].sum(), m=m), "`integers`"),
        (lambda w, g, m, lr: Update(g[lr], m=m), "`integers`"),
        (lambda w, g, m, lr: Update(g.topk(lr).values.sum(), m=m), "`integers`"),
        (lambda w, g, m, lr: Update(g.reshape(lr, -1).sum(), m=m), "`integers`"),
        (lambda w, g, m, lr: Update(g[g > 0].mean(), m=m), r"torch.where\(mask, g, 0"),
        (lambda w, g, m, lr: Update(g.masked_select(g > 0).sum(), m=m), "no fixed shape"),
        (lambda w, g, m, lr: Update(g[torch.where(g > 0)].sum(), m=m), "no fixed shape"),
        (lambda w, g, m, lr: Update(g.unique().sum(), m=m), "no fixed shape"),
        (lambda w, g, m, lr: Update(torch.ones(()), m=m), "from its arguments"),
        (lambda w, g, m, lr: Update(w.grad, m=m), r"cannot read \.grad"),
        (lambda w, g, m, lr: Update(g), r"\['m'\], but returned \[\]"),
        (lambda w, g, m, lr: Update(g, m=m, v=g), r"returned \['m', 'v'\]"),
        (lambda w, g, m, lr: Update(g[:2], m=m), "gave delta the shape"),
        (lambda w, g, m, lr: (g, m), "must return a schuss.Update"),
    ],
)
def test_untraceable_code_raises_an_error_with_a_remedy(body, match):
    (param,) = make_weights((5,))
    param.grad = torch.ones(5)
    optimizer = make_optimizer_class(lambda w, g, m, *, lr: body(w, g, m, lr), {"m": State()})(
        [param]
    )
    assert_refused(optimizer, TypeError, match)


@pytest.mark.parametrize(
    ("rule", "states", "match"),
    [
        (lambda w, g, *, rate: None, {}, "including lr"),
        (lambda self, w, g, *, lr: None, {}, "static method"),
        (lambda w, g, *, lr: None, {"m": State()}, "does not take it"),
        (lambda w, g, m, *, lr: None, {"m": 0.0}, "must be a schuss.State"),
        (lambda w, g, ema, *, lr: None, {"ema": State()}, "the name is reserved"),
        (lambda w, g, m, *, lr: None, {}, "uses 'm', which is neither"),
    ],
)
def test_invalid_declaration_raises(rule, states, match):
    with pytest.raises(TypeError, match=match):
        make_optimizer_class(rule, states)(make_weights())


def test_changing_a_bool_or_string_hyperparameter_retraces():
    def rule(w, g, *, lr, mode, flip, bounds):
        step = g.sign() if mode == "sign" else g.clamp(*bounds)
        return Update(-lr * step if flip else lr * step)

    param = torch.zeros(2, requires_grad=True)
    optimizer = make_optimizer_class(rule, lr=1.0, mode="sign", flip=False, bounds=(None, 2))(
        [param]
    )
    param.grad = torch.tensor([-4.0, 4.0])
    optimizer.step()
    optimizer.param_groups[0].update(mode="clamp", flip=True)
    optimizer.step()
    assert param.tolist() == [-3, 1]
    with pytest.raises(TypeError, match="is the string"):
        type(optimizer)([param], bounds=(None, "1e-3"))


def test_subclass_inherits_the_algorithm_and_loads_its_checkpoints():
    class Logged(schuss.Lion):
        def step(self, closure=None):
            self.calls = getattr(self, "calls", 0) + 1
            return super().step(closure)

    params = make_weights()
    reference = schuss.Lion(params)
    run_steps(reference)
    logged = Logged(clone_weights(params))
    logged.load_state_dict(reference.state_dict())
    run_steps(reference, logged)
    assert logged.calls == 3
    assert_identical(take_snapshot(logged), take_snapshot(reference))


@pytest.mark.parametrize("scale", [1.0, 1e-42])
def test_division_by_the_maximum_gives_exactly_one(scale, backend):
    cls = make_optimizer_class(lambda w, g, *, lr: Update(-g / g.abs().max(), decay=1.0))
    params = make_weights(*[(5,)] * 40)
    run_steps(cls(params, backend=backend), steps=1, scale=scale)
    assert {param.abs().max().item() for param in params} == {1.0}


def test_weight_decay_raises_if_the_rule_does_not_take_it():
    with pytest.raises(TypeError, match="does not take"):
        make_optimizer_class(lambda w, g, *, lr: Update(g), weight_decay=0.1)(make_weights())


def test_call_that_returns_an_unexpected_dtype_raises(backend):
    def rule(w, g, *, lr):
        return Update(schuss.call(lambda x: x.bfloat16(), g, like=w))

    (param,) = make_weights((600,))
    param.grad = torch.ones(600)
    assert_refused(
        make_optimizer_class(rule)([param], backend=backend), RuntimeError, "was traced as"
    )


@pytest.mark.parametrize("name", ["m_scale", "m_int4", "ema_int8", "weight_residual"])
def test_state_name_cannot_collide_with_a_storage_key(name):
    def rule(w, g, m, m_scale, m_int4, ema_int8, weight_residual, *, lr): ...

    with pytest.raises(TypeError, match=f"cannot name a state tensor '{name}'"):
        make_optimizer_class(rule, {"m": schuss.State(), name: schuss.State()})
