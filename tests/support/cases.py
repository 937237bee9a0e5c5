"""The optimizer cases that tests are parametrized over, and helpers that step them."""

import copy
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch

import schuss
from schuss.classic import keras
from schuss.optimizers import OPTIMIZERS_BY_NAME

OPTIMIZER_CLASSES = [
    cls for cls in OPTIMIZERS_BY_NAME.values() if cls.algorithm == cls.__name__
]  # Excludes aliases.
CLASSES_BY_ALGORITHM = {cls.algorithm: cls for cls in [*OPTIMIZER_CLASSES, *keras.BY_NAME.values()]}

UNSUPPORTED_OPTIONS = {
    "ASGD": {"cautious", "cautious_decay", "max_weight_norm"},
    "Prodigy": {"max_weight_norm"},
    "ScheduleFreeAdamW": {"cautious", "max_weight_norm", "ema_decay"},
}


def set_train_mode(optimizer):
    """Put `optimizer` in training mode, if it has modes, and return it."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def assume_dense_gradients():
    """Return a context in which SparseAdam accepts `ema_decay` without the module."""
    return mock.patch("schuss.optimizers.sparse_adam._check_no_ema")


@dataclass(frozen=True)
class Case:
    """An algorithm name and the hyperparameters with which tests construct it."""

    name: str
    hyperparameters: dict = field(default_factory=dict)

    def build(self, params, **options):
        with assume_dense_gradients():
            optimizer = CLASSES_BY_ALGORITHM[self.name](params, **(self.hyperparameters | options))
        return set_train_mode(optimizer)

    def filter_supported_options(self, options):
        """Return `options` without those that this algorithm does not support."""
        return {k: v for k, v in options.items() if k not in UNSUPPORTED_OPTIONS.get(self.name, ())}

    def __str__(self):
        flags = [key for key, value in self.hyperparameters.items() if value is True]
        return "-".join([self.name, *flags])


# Learning rates and decays are large, so that a missing term is detected.
STANDARD_HYPERPARAMETERS = {
    "SGD": dict(lr=0.1, momentum=0.8, weight_decay=0.1),
    "RMSprop": dict(lr=0.02, alpha=0.8, eps=0.01, weight_decay=0.1),
    "Adagrad": dict(
        lr=0.1, lr_decay=0.2, weight_decay=0.1, initial_accumulator_value=0.3, eps=0.01
    ),
    "Adadelta": dict(lr=0.7, rho=0.7, eps=0.01, weight_decay=0.1),
    "Adam": dict(lr=0.05, betas=(0.7, 0.9), eps=0.01, weight_decay=0.2),
    "AdamW": dict(lr=0.05, betas=(0.7, 0.9), eps=0.01, weight_decay=0.4),
    "Lion": dict(lr=0.05, betas=(0.7, 0.9), weight_decay=0.4),
    "LARS": dict(lr=2.0, momentum=0.6, weight_decay=0.1, eta=0.03),
    "LAMB": dict(lr=0.05, betas=(0.7, 0.9), eps=0.01, weight_decay=0.3),
    "AdEMAMix": dict(lr=0.03, betas=(0.7, 0.9, 0.95), alpha=2.0, eps=0.01, weight_decay=0.4),
    "NAdam": dict(lr=0.05, betas=(0.7, 0.9), eps=0.01, weight_decay=0.2, momentum_decay=0.5),
    "RAdam": dict(lr=0.05, betas=(0.7, 0.9), eps=0.01, weight_decay=0.2),
    "Adamax": dict(lr=0.05, betas=(0.7, 0.9), eps=0.01, weight_decay=0.2),
    "ASGD": dict(lr=0.1, lambd=0.5, t0=0.5, weight_decay=0.1),
    "Rprop": dict(lr=0.05, step_sizes=(0.03, 0.07)),
    "SparseAdam": dict(lr=0.05, betas=(0.7, 0.9), eps=0.01),
    "ADOPT": dict(lr=0.05, betas=(0.7, 0.9), eps=0.01, weight_decay=0.2),
    "Adan": dict(lr=0.05, betas=(0.7, 0.8, 0.9), eps=0.01, weight_decay=0.4),
    "StableAdamW": dict(lr=0.05, betas=(0.7, 0.9), eps=0.01, weight_decay=0.4),
    "classic.SGD": dict(lr=0.1, momentum=0.8, decay=0.01),
    "classic.RMSprop": dict(lr=0.02, rho=0.8, epsilon=0.01),
    "classic.Adagrad": dict(lr=0.1, epsilon=0.01),
    "classic.Adadelta": dict(lr=0.7, rho=0.7, epsilon=0.01),
}
# These need matrices or per-group counters, and are covered by test_matrix_rules.py.
SPECIAL_HYPERPARAMETERS = {
    "Adafactor": dict(lr=0.1, weight_decay=0.3),
    "CAME": dict(lr=0.05, betas=(0.7, 0.9, 0.95), weight_decay=0.3),
    "Prodigy": dict(lr=1.0, d0=0.01, betas=(0.7, 0.9), weight_decay=0.3),
    "ScheduleFreeAdamW": dict(
        lr=0.05, betas=(0.7, 0.9), eps=0.01, weight_decay=0.3, warmup_steps=2
    ),
    "Muon": dict(lr=0.1, momentum=0.7, weight_decay=0.3),
    "NorMuon": dict(lr=0.1, momentum=0.7, beta2=0.8, weight_decay=0.3),
    "Shampoo": dict(
        lr=0.05, betas=(0.7, 0.9), weight_decay=0.3, precondition_frequency=2, shampoo_eps=1e-3
    ),
    "SOAP": dict(lr=0.05, betas=(0.7, 0.9), eps=0.01, weight_decay=0.3, precondition_frequency=2),
}
STANDARD_CASES = [
    Case(name, STANDARD_HYPERPARAMETERS[name])
    for name in CLASSES_BY_ALGORITHM
    if name not in SPECIAL_HYPERPARAMETERS
]  # A KeyError here means that a new algorithm needs hyperparameters above.
VARIANT_CASES = STANDARD_CASES + [
    Case(name, STANDARD_HYPERPARAMETERS[name] | changes)
    for name, changes in [
        ("SGD", dict(momentum=0)),
        ("SGD", dict(dampening=0.3, maximize=True)),
        ("SGD", dict(nesterov=True)),
        ("RMSprop", dict(centered=True, momentum=0.5, maximize=True)),
        ("Adagrad", dict(maximize=True)),
        ("Adadelta", dict(maximize=True)),
        ("Adam", dict(decoupled_weight_decay=True, maximize=True)),
        ("AdamW", dict(amsgrad=True)),
        ("Lion", dict(decoupled_weight_decay=True, weight_decay=0.03)),
        ("NAdam", dict(decoupled_weight_decay=True, maximize=True)),
        ("classic.SGD", dict(nesterov=True)),
        ("classic.SGD", dict(momentum=0, decay=0.04)),
    ]
]
TORCH_CASES = [
    case for case in VARIANT_CASES if hasattr(torch.optim, case.name) and case.name != "SparseAdam"
]
ALL_OPTIONS = dict(
    max_grad_norm=3.0, l1=0.02, l2=0.1, max_weight_norm=1.5, cautious=True, ema_decay=0.7
)


def get_case(name):
    return Case(name, (STANDARD_HYPERPARAMETERS | SPECIAL_HYPERPARAMETERS)[name])


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


parametrize_optimizers = parametrize_cases(STANDARD_CASES)
parametrize_rule_kinds = parametrize_cases(
    [get_case(name) for name in ("AdamW", "LAMB")]
)  # A one-pass rule and a two-pass rule.


def make_weights(*shapes, dtype=torch.float32):
    return [
        torch.randn(shape, dtype=dtype).requires_grad_() for shape in shapes or [(5, 7), (19,), ()]
    ]


def clone_weights(params):
    return [
        param.detach().clone(memory_format=torch.contiguous_format).requires_grad_()
        for param in params
    ]


def get_params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def run_steps(*optimizers, steps=3, seed=1, scale=1.0):
    """Step the optimizers on the same gradients, which depend only on the seed and the step."""
    for step in range(steps):
        generator = torch.Generator().manual_seed(seed + step)
        for matching_params in zip(*map(get_params, optimizers), strict=True):
            first = matching_params[0]
            grad = torch.randn(first.shape, dtype=first.dtype, generator=generator, device="cpu")
            for param in matching_params:
                param.grad = (grad * scale).to(param)
        for optimizer in optimizers:
            optimizer.step()


def assert_identical(a, b):
    """Assert exact equality, recursively through dicts, lists and tuples."""
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            assert_identical(a[key], b[key])
    elif isinstance(a, list | tuple):
        for x, y in zip(a, b, strict=True):
            assert_identical(x, y)
    elif isinstance(a, torch.Tensor):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    else:
        assert a == b


def assert_all_close(actual, expected, tolerance=None):
    for a, b in zip(actual, expected, strict=True):
        dtype_tolerance = tolerance or {8: 1e-12, 4: 2e-5}[a.dtype.to_real().itemsize]
        torch.testing.assert_close(
            a.detach().to(b), b.detach(), rtol=dtype_tolerance, atol=dtype_tolerance
        )


def take_snapshot(optimizer):
    """Return a deep copy of the weights, the state and the hyperparameters."""
    params = get_params(optimizer)
    state = [dict(optimizer.state.get(param, {})) for param in params]
    groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    return copy.deepcopy(
        {"weights": [p.detach() for p in params], "state": state, "groups": groups}
    )


def assert_refused(optimizer, error, match, action=None):
    """Assert that `action`, by default the step, raises `error` without side effects."""
    before = take_snapshot(optimizer)
    with pytest.raises(error, match=match):
        (action or optimizer.step)()
    assert_identical(take_snapshot(optimizer), before)


def make_optimizer_class(rule, states=None, **defaults):
    """Return an optimizer class with `rule`, `states` and the hyperparameters `defaults`."""

    def __init__(self, params, **options):
        hyperparameters = {
            key: options.pop(key, value) for key, value in ({"lr": 0.1} | defaults).items()
        }
        schuss.Optimizer.__init__(self, params, hyperparameters, **options)

    members = {"rule": staticmethod(rule), "states": states or {}, "__init__": __init__}
    return type("Custom", (schuss.Optimizer,), members)
