"""Random shaped and shared state, reductions and mixed algorithms, with random gradients."""

import itertools

import pytest
import torch
from hypothesis import example, given, note

import schuss
from schuss import State, Update
from schuss.optimizers import OPTIMIZERS_BY_NAME

from conftest import USES_INTERPRETER
from support.cases import (
    assert_all_close,
    assert_identical,
    clone_weights,
    get_params,
    make_optimizer_class,
)
from support.fuzzing import GuardedAllocator, scale_max_examples, seed_rng, seeds
from support.resuming import save_and_load
from support.rules import EagerRuleOptimizer

pytestmark = pytest.mark.slow

SIZES = [1, 1, 2, 3, 3, 5, 17, 40]
MIXABLE_ALGORITHMS = sorted(OPTIMIZERS_BY_NAME.keys() - {"schedulefreeadamw", "adamwschedulefree"})


def set_random_gradients(rng, *optimizers):
    """Give all optimizers the same gradients: each is None, contiguous or transposed."""
    for matching_params in zip(*map(get_params, optimizers), strict=True):
        grad = torch.randn(matching_params[0].shape, dtype=matching_params[0].dtype)
        grad = rng.choice([None, grad, grad.transpose(0, -1).contiguous().transpose(0, -1)])
        for param in matching_params:
            param.grad = grad


def generate_optimizer_class(rng, ndim):
    """Return an optimizer class with two randomly reduced states and one shared state."""
    subsets = [s for n in range(ndim) for s in itertools.combinations(range(ndim), n + 1)]
    dims = rng.choices(subsets, k=3)
    kinds = rng.choices(["sum", "mean", "amax", "amin", "vector_norm"], k=3)
    uses_old_state, uses_total = rng.choices([True, False], k=2)
    note(str((dims, kinds, uses_old_state, uses_total)))

    def apply_reduction(x, n):
        return getattr(torch.linalg if kinds[n] == "vector_norm" else torch, kinds[n])(
            x, dim=dims[n], keepdim=True
        )

    def rule(w, g, a, b, level, *, step, lr):
        new_a = 0.5 * a + apply_reduction(g, 0)
        new_b = b / step + apply_reduction(g * (a if uses_old_state else new_a), 1)
        mixed = (
            (b if uses_old_state else new_b)
            + apply_reduction(new_a * w, 2)
            + apply_reduction(new_a, 1) * new_b.mean()
        )
        level = 0.5 * level + (schuss.total(new_a).tanh() if uses_total else 1)
        return Update(lr * (mixed + level).tanh() * g, a=new_a, b=new_b, level=level)

    def declare_state(n):
        return State(
            shape=lambda s: tuple(1 if d in dims[n] else m for d, m in enumerate(s)), initial=0.25
        )

    return make_optimizer_class(
        rule, {"a": declare_state(0), "b": declare_state(1), "level": State(shared=True)}
    )


@scale_max_examples(0.5)
@given(seed=seeds)
def test_a_random_rule_with_shaped_and_shared_state_matches_eager_execution(backend, seed):
    rng = seed_rng(seed)
    ndim = rng.randint(1, 4)
    allocator = GuardedAllocator(rng)
    shapes = [tuple(rng.choices(SIZES if ndim < 4 else SIZES[:-1], k=ndim)) for _ in range(2)]
    note(str(shapes))
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in (*shapes, shapes[0])]
    params = [
        allocator.allocate_copy(tensor, scramble=rng.random() < 0.3).requires_grad_()
        for tensor in tensors
    ]
    cls = generate_optimizer_class(rng, ndim)
    options = rng.choice([{}, {}, {"skip_nonfinite": True}, {"max_weight_norm": 1e9}])
    optimizer = cls(params, backend=backend, **options)
    reference = EagerRuleOptimizer(cls(clone_weights(params)))
    for _ in range(1 if backend == "triton" and USES_INTERPRETER else 3):
        set_random_gradients(rng, optimizer, reference)
        optimizer.step()
        reference.step()
        allocator.reallocate_state(optimizer)
    assert_all_close(params, get_params(reference), 1e-8)
    level = optimizer.state_dict()["param_groups"][0]["level"]  # Synchronizes the device.
    assert level == pytest.approx(reference.shared["level"], abs=1e-8)
    allocator.check_guard_zones()


@scale_max_examples(0.3)
@given(seed=seeds)
@example(seed=164917)  # SOAP, which decays by default, after SparseAdam
@example(seed=502)  # AdamW after NorMuon
def test_mixed_algorithms_match_separate_optimizers_across_a_resume(long_run_backend, seed):
    rng = seed_rng(seed)
    names = rng.sample(MIXABLE_ALGORITHMS, 3)
    note(str(names))
    options = dict(lr=0.05, backend=long_run_backend, rounding="nearest")
    without_weight_decay = {"rprop", "sparseadam"}
    all_decay = without_weight_decay.isdisjoint(names)
    options |= {"weight_decay": 0.1} if all_decay else {}
    options |= rng.choice([{}, {"cautious": "asgd" not in names}, {"skip_nonfinite": True}])
    param_lists = [
        [torch.randn(5, 5, dtype=torch.float64).requires_grad_() for _ in range(2)] for _ in names
    ]
    # If the first algorithm has no weight decay, the others keep their defaults.
    decay_override = {} if all_decay or names[0] in without_weight_decay else {"weight_decay": 0}
    decays = [{} if n in without_weight_decay else decay_override for n in names]
    separate_optimizers = [
        schuss.create(n, clone_weights(p), **options, **decay)
        for n, p, decay in zip(names, param_lists, decays, strict=True)
    ]

    def build_mixed_optimizer():
        groups = [{"params": p, "algorithm": n} for n, p in zip(names, param_lists, strict=True)]
        if "adamw" in names:  # Matrix rules have separate AdamW defaults for lr and betas.
            groups[names.index("adamw")] |= {"lr": 0.05, "betas": (0.9, 0.999)}
        if all_decay:  # only a decay of the same kind is inherited
            groups = [group | {"weight_decay": 0.1} for group in groups]
        return schuss.create(names[0], groups, **options, **decays[0])

    mixed = build_mixed_optimizer()
    copies = [param for separate in separate_optimizers for param in get_params(separate)]
    for _ in range(4):
        set_random_gradients(rng, mixed)
        for param, reference_param in zip(get_params(mixed), copies, strict=True):
            reference_param.grad = param.grad
        for optimizer in (mixed, *separate_optimizers):
            optimizer.step()
        if rng.random() < 0.3:
            saved = save_and_load(mixed.state_dict())
            mixed = build_mixed_optimizer()
            mixed.load_state_dict(saved)
    assert_identical(get_params(mixed), copies)
