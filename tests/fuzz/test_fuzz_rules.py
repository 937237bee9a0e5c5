"""Random rules from all the fused operations, in every dtype and format and under any options."""

import math
import operator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from hypothesis import assume, example, given, note
from hypothesis import strategies as st

import schuss
from schuss.compiler.decompositions import FUNCTION_DECOMPOSITIONS, METHOD_DECOMPOSITIONS

from support.cases import assert_identical, make_optimizer_class, run_steps
from support.fuzzing import (
    FLOATS,
    ROUNDINGS,
    STATE_DTYPES,
    GuardedAllocator,
    options,
    scale_max_examples,
    seed_rng,
    seeds,
)

# The operands of each operation. x: numbers, for each element or for the whole tensor; e: numbers
# for each element; m: a mask; a: numbers or a mask; c: a constant; n: numbers or a constant.
EXACT = {
    **dict.fromkeys(["neg", "abs", "sign"], "x"),
    **dict.fromkeys(["square", "reciprocal"], "a"),
    **dict.fromkeys(["isnan", "isfinite", "logical_not", "clone", "detach"], "a"),
    **dict.fromkeys(["zeros_like", "ones_like"], "x"),
    **dict.fromkeys(["max", "amax", "min", "amin"], "e M"),
    **dict.fromkeys(["add", "mul", "div"], "xn aa ac"),
    **dict.fromkeys(["lt", "le", "gt", "ge", "eq", "ne"], "xn aa"),
    **dict.fromkeys(["minimum", "maximum"], "xx aa mm"),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], "mm"),
    **dict.fromkeys(["logical_and", "logical_or", "logical_xor"], "aa"),
    **dict.fromkeys(["clamp", "clip"], "xn xcc xxx"),
    **dict.fromkeys(["sub", "clamp_min", "clamp_max"], "xn"),
    **dict.fromkeys(["addcmul", "addcdiv"], "xxx"),
    "lerp": "een",
    "remainder": "xn",
    "where": "xmn ama",
    "masked_fill": "emc",
    "full_like": "xc",
    **dict.fromkeys(["float", "bitwise_not"], "m"),
    "to": "aD",
}
# The last bit depends on the summation order, or on the math library.
INEXACT = {
    **dict.fromkeys(["sqrt", "rsqrt", "exp", "log", "sigmoid", "tanh"], "x"),
    "pow": "xn xc",
    "atan2": "xx",
    "sum": "e M",
    "mean": "e",
    "norm": "e eP",
    "vector_norm": "e eP",
}
UNFUSED = {"erf": "x", "hypot": "ee", "median": "e", "cumsum": "e0"}
OPERATIONS = EXACT | INEXACT | UNFUSED

CONSTANTS = [0, 1, -1, 2, 3, 0.5, -0.5, 0.25, 1.5]
OPERATORS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **dict(bitwise_and=operator.and_, bitwise_or=operator.or_, bitwise_xor=operator.xor),
    **dict(div=operator.truediv, bitwise_not=operator.invert, remainder=operator.mod),
}
KEYWORDS = {"addcmul": "value", "addcdiv": "value"}
STATES = ("a", "b", "c", "d", "e", "f")
SHAPES = [(), (1,), (3,), (17,), (2, 16), (5, 7), (3, 1, 11), (130,)]
HYPERPARAMETERS = dict(lr=0.25, beta=0.75)


def test_the_generator_covers_every_fused_operation():
    assert {
        *METHOD_DECOMPOSITIONS,
        *(f.__name__.removeprefix("linalg_") for f in FUNCTION_DECOMPOSITIONS),
    } == {
        *EXACT,
        *INEXACT,
    }


@dataclass(frozen=True)
class Statement:
    """An assignment in a rule. An operand is a constant, or the name of an earlier value."""

    name: str
    call_style: str
    operands: tuple
    keywords: dict

    def __call__(self, values):
        args = [
            values[operand] if isinstance(operand, str) else operand for operand in self.operands
        ]
        if self.name == "vector_norm":
            return torch.linalg.vector_norm(*args)
        if self.call_style == "operator":
            return OPERATORS[self.name](*args)
        if self.call_style == "reflected":
            return OPERATORS[self.name](*reversed(args))
        if self.call_style == "function":
            args[:2] = reversed(args[:2]) if self.name == "where" else args[:2]
            return getattr(torch, self.name)(*args, **self.keywords)
        return getattr(args[0], self.name)(*args[1:], **self.keywords)


def generate_statement(name, values, rng):
    """Return a statement that applies the operation `name` to random entries of `values`."""
    masks = [key for key, value in values.items() if value.dtype == torch.bool]
    numbers = [key for key in values if key not in masks]
    choices = {
        "x": numbers,
        "e": [key for key in numbers if values[key].ndim],
        "m": masks,
        "M": [key for key in masks if values[key].ndim],
        "a": numbers + masks * 3,
        "c": CONSTANTS,
        "n": CONSTANTS + numbers,
        "P": [1, 2, math.inf],
        "D": ["dtype"],
        "0": [0],
    }
    kinds = rng.choice(OPERATIONS[name].split())
    # Later values are likelier, so that operations build on each other.
    operands = [max(rng.choices(choices[k], k=2), key=choices[k].index) for k in kinds]
    call_styles = ["method"] + ["function"] * (name not in ("float", "to"))
    call_styles = ["function"] if name.endswith("_like") else call_styles
    call_styles += ["operator", "reflected"] * (name in OPERATORS)
    call_style = rng.choice(call_styles)
    keywords = {}
    if name in ("add", "sub") and kinds == "xn" and call_style in ("method", "function"):
        keywords = rng.choice([{}, {"alpha": rng.choice(CONSTANTS)}])
    elif name in KEYWORDS:
        keywords = rng.choice([{}, {"value": rng.choice(CONSTANTS)}])
    return Statement(name, call_style, tuple(operands), keywords)


@dataclass(frozen=True)
class Rule:
    """Statements, and the names of the values that become the update and the state."""

    lines: list
    results: dict

    @classmethod
    def generate(cls, names, rng):
        leaves = {key: torch.ones(2) for key in (*STATES, "w", "g")}
        values = cls.add_masks(
            leaves | {key: torch.tensor(1.0) for key in (*HYPERPARAMETERS, "step")}
        )
        lines = []
        for name in names:
            lines.append(generate_statement(name, values, rng))
            values[f"v{len(lines)}"] = cast_to_compute_dtype(
                lines[-1](values | {"dtype": torch.float32})
            )
        # Each line has a state tensor of its own, or else a NaN of one would hide all the others.
        state_values = [f"v{n + 1}" for n in range(len(lines))] + rng.sample(
            list(values), len(STATES)
        )
        results = dict(zip(rng.sample(STATES, len(STATES)), state_values, strict=False))
        numbers = [key for key, value in values.items() if value.dtype != torch.bool]
        results["delta"] = rng.choice(numbers[-4:])
        results["decay"] = rng.choice([None, "lr", rng.choice(numbers)])
        return cls(lines, results)

    @staticmethod
    def add_masks(leaves):
        w, g, lr, beta = (leaves[key] for key in ("w", "g", "lr", "beta"))
        return leaves | {"slow": lr < beta, "positive": w > 0, "falling": g <= 0}

    def __call__(self, leaves, evaluate=lambda line, values: line(values)):
        values = self.add_masks(leaves) | {"dtype": leaves["w"].dtype}
        for n, line in enumerate(self.lines):
            values[f"v{n + 1}"] = evaluate(line, values)
        return {key: name and values[name] for key, name in self.results.items()}

    def __str__(self):
        lines = [f"v{n + 1} = {line}" for n, line in enumerate(self.lines)]
        return "\n".join([*lines, f"return {self.results}"])

    def build_optimizer_class(self):
        def rule(w, g, a, b, c, d, e, f, *, step, lr, beta):
            leaves = dict(w=w, g=g, a=a, b=b, c=c, d=d, e=e, f=f, step=step, lr=lr, beta=beta)
            return schuss.Update(**self(leaves))

        return make_optimizer_class(
            rule, dict.fromkeys(STATES, schuss.State(initial=0.5)), **HYPERPARAMETERS
        )


def cast_to_compute_dtype(value, dtype=torch.float32):
    """Cast a non-boolean tensor to `dtype`, or to float64 if it is a scalar."""
    if value.dtype == torch.bool:
        return value
    return value.to(dtype if value.ndim else torch.float64)


@contextmanager
def use_default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def perturb_value(value, epsilon):
    """Simulate a relative rounding error of `epsilon`, with a random sign."""
    if value.dtype == torch.bool or not epsilon:
        return value
    random_sign = torch.randn_like(value).sign()
    return torch.where(value == 0, 0 * random_sign, value * (1 + epsilon * random_sign))


def compute_eager_step(rule, leaves, clip_coefficient, options, epsilon):
    """Return the new weight and state, computed with eager torch operations."""
    w = leaves["w"]
    g = leaves["g"]
    perturb = partial(perturb_value, epsilon=epsilon)

    def evaluate(line, values):
        with use_default_dtype(w.dtype):  # The default dtype is the result dtype of `mask / 1.5`.
            result = line(values)
        if line.name == "sign":  # schuss's sign() propagates NaN.
            result = result.masked_fill(values[line.operands[0]].isnan(), math.nan)
        return perturb(cast_to_compute_dtype(result, w.dtype))

    if options.keys() & {"max_grad_norm", "l1", "l2"}:
        g = perturb(
            perturb(g * clip_coefficient)
            + perturb(options.get("l1", 0) * w.sign())
            + options.get("l2", 0) * w
        )
    new = rule(leaves | {"g": g}, evaluate)
    delta = new.pop("delta")
    decay = new.pop("decay")
    if options.get("cautious"):
        agrees = delta * g > 0
        delta = delta * agrees / agrees.to(w).mean().clamp(min=1e-3)
    w = perturb(w if decay is None else w * (1 - decay)) - perturb(delta)
    if "max_weight_norm" in options and w.ndim >= 2:
        norms = w.double().flatten(1).norm(dim=1).view(-1, *[1] * (w.ndim - 1))
        max_norm = options["max_weight_norm"]
        w = w * torch.where(norms > max_norm, max_norm / norms, 1.0)
    if "ema_decay" in options:
        new["ema"] = perturb(options["ema_decay"] * leaves["ema"]) + (1 - options["ema_decay"]) * w
    return new | {"w": w}


def assert_within_rounding(actual, evaluate, epsilon):
    """Assert that each element is within the range that rounding errors of `epsilon` give.

    No fixed tolerance would do: a random rule may subtract or compare numbers that nearly agree.
    """
    trials = []
    while len(trials) < 200:
        trials.append(evaluate(epsilon if trials else 0))
        mismatches = {
            key: (value, trials[0][key])
            for key, value in actual.items()
            if not is_within_trials(value, [trial[key] for trial in trials], epsilon).all()
        }
        if not mismatches:
            return
    pytest.fail(f"actual and expected: {mismatches}")


def is_within_trials(value, trials, epsilon):
    stored = torch.finfo(value.dtype)
    trials = torch.stack([trial.double().expand(value.shape) for trial in trials])
    low = trials.nan_to_num(math.inf, math.inf, -math.inf).amin(0)
    high = trials.nan_to_num(-math.inf, math.inf, -math.inf).amax(0)
    margin = (high - low + stored.eps * high.abs().maximum(low.abs())).nan_to_num(0, 0, 0) + epsilon
    between = (low - margin <= value) & (value <= high + margin)
    overflowed = value.isinf() & (trials * value.sign() >= stored.max).any(0)
    return between | overflowed | (value.isnan() & trials.isnan().any(0))


def sample_quarters(shape, dtype):
    """Return multiples of 0.25, which are exact in every dtype and include many zeros and ties."""
    return ((torch.randn(shape) * 4).round().long() / 4).to(dtype)


def check_against_torch(rule, backend, dtype, options, rng):
    allocator = GuardedAllocator(rng)
    compute_dtype = torch.promote_types(dtype, torch.float32)
    params = [
        allocator.allocate_copy(sample_quarters(size, dtype)).requires_grad_()
        for size in rng.sample(SHAPES, 2)
    ]
    state_dtype = rng.choice(STATE_DTYPES[:3])
    optimizer = rule.build_optimizer_class()(
        params,
        backend=backend,
        state_dtype=state_dtype,
        rounding=rng.choice(ROUNDINGS),
        ema_warmup=False,
        **options,
    )
    keys = [*STATES, *["ema"] * ("ema_decay" in options)]
    before = []
    stored = getattr(torch, state_dtype) if state_dtype else compute_dtype
    for param in params:
        param.grad = allocator.allocate_copy(sample_quarters(param.shape, dtype))
        state = {
            key: allocator.allocate_copy(sample_quarters(param.shape, stored), scramble=False)
            for key in keys
        }
        state[rng.choice(STATES)].view(-1)[-1] = rng.choice([0, math.nan, math.inf, -math.inf])
        optimizer.state[param] = state | {"step": torch.tensor(2.0)}
        leaves = state | {"w": param.detach(), "g": param.grad}
        if state_dtype is None and dtype == torch.bfloat16:
            leaves |= {key: value.bfloat16() for key, value in state.items()}
        # At least 1-d, because type promotion treats a 0-d tensor as a scalar.
        before.append(
            {k: torch.atleast_1d(v.to(compute_dtype, copy=True)) for k, v in leaves.items()}
        )
    optimizer.step()

    numbers = {
        k: torch.tensor(v, dtype=torch.float64) for k, v in (HYPERPARAMETERS | {"step": 3}).items()
    }
    norm = torch.cat([leaves["g"].flatten() for leaves in before]).double().norm()
    clip_coefficient = (options.get("max_grad_norm", math.inf) / norm).clamp(max=1)
    for param, leaves in zip(params, before, strict=True):
        actual = {"w": param.detach(), **{key: optimizer.state[param][key] for key in keys}}
        assert_within_rounding(
            {key: torch.atleast_1d(value) for key, value in actual.items()},
            partial(compute_eager_step, rule, leaves | numbers, clip_coefficient, options),
            epsilon=64 * torch.finfo(compute_dtype).eps,
        )
    allocator.check_guard_zones()


def build_names_strategy(operations):
    return st.lists(st.sampled_from(list(operations)), min_size=1, max_size=len(STATES))


PARTITION_COUNT = math.ceil(len(OPERATIONS) / len(STATES))


@pytest.mark.parametrize("partition", range(PARTITION_COUNT))
@scale_max_examples(0.08)
@given(seed=seeds)
def test_each_operation_matches_eager_execution(backend, partition, seed):
    rng = seed_rng(seed + partition)
    names = list(OPERATIONS)[partition::PARTITION_COUNT]
    rule = Rule.generate(rng.sample(names, len(names)), rng)
    note(str(rule))
    check_against_torch(rule, backend, rng.choice([torch.float32, torch.float64]), {}, rng)


@scale_max_examples(0.4)
@given(
    seed=seeds,
    names=build_names_strategy(OPERATIONS),
    dtype=st.sampled_from(FLOATS),
    options=options,
)
@example(
    seed=867925,
    names=["neg", "neg", "neg", "addcmul", "lerp", "neg"],
    dtype=torch.float32,
    options={},
)
@example(seed=0, names=["neg", "div"], dtype=torch.float64, options={})
def test_a_random_rule_matches_eager_execution(backend, seed, names, dtype, options):
    rng = seed_rng(seed)
    rule = Rule.generate(names, rng)
    note(str(rule))
    check_against_torch(rule, backend, dtype, options, rng)


@pytest.mark.usefixtures("exact_arithmetic")
@scale_max_examples(0.2)
@given(seed=seeds, names=build_names_strategy(EXACT), options=options)
def test_backends_store_the_same_bits_for_a_random_rule(backend, seed, names, options):
    rng = seed_rng(seed)
    rule = Rule.generate(names, rng)
    allocator = GuardedAllocator(rng)
    dtype = rng.choice(FLOATS)
    note(str(rule))
    sizes = [rng.choice([(33, 127), (32, 129), (16, 3, 10, 10)]), rng.choice([(0, 3), *SHAPES])]
    params = [
        allocator.allocate_copy(sample_quarters(size, dtype)).requires_grad_() for size in sizes
    ]
    copies = [
        torch.empty_strided(p.shape, p.stride(), dtype=dtype).copy_(p.detach()) for p in params
    ]
    options = {key: value for key, value in options.items() if not key.endswith("_norm")}
    options |= dict(state_dtype=rng.choice([*STATE_DTYPES, "int8"]), rounding=rng.choice(ROUNDINGS))
    reference = "llvm" if backend == "torch" and params[0].is_cpu else "torch"
    optimizer = rule.build_optimizer_class()(params, backend=backend, **options)
    reference_optimizer = rule.build_optimizer_class()(copies, backend=reference, **options)
    for step in range(2):
        run_steps(optimizer, reference_optimizer, steps=1, seed=step)
        allocator.reallocate_state(optimizer)
        # A quantized block cannot represent NaN: the stored code depends on its sign and payload.
        scales = [
            x for entry in optimizer.state.values() for key, x in entry.items() if "_scale" in key
        ]
        assume(all((scale < 2.0**126).all() for scale in scales))
    assert_identical(
        [[p.detach() for p in params], optimizer.state_dict()],
        [copies, reference_optimizer.state_dict()],
    )
    allocator.check_guard_zones()
