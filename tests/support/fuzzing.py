"""Helpers of the fuzz tests: strategies, guard zones and optimizer fingerprints.

`make test` runs each of those tests on a few fixed examples, and `make fuzz` on many new ones.
"""

import random

import torch
from hypothesis import settings
from hypothesis import strategies as st

from support.cases import (
    ALL_OPTIONS,
    CLASSES_BY_ALGORITHM,
    SPECIAL_HYPERPARAMETERS,
    VARIANT_CASES,
    get_case,
    get_params,
)

GUARD_ELEMENTS = 160
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
STATE_DTYPES = [None, "float32", "bfloat16", "int8", "int4"]
ROUNDINGS = ["stochastic", "compensated", "nearest"]
ALL_CASES = VARIANT_CASES + [
    get_case(name) for name in CLASSES_BY_ALGORITHM if name in SPECIAL_HYPERPARAMETERS
]

shapes = st.lists(st.sampled_from([0, 1, 1, 2, 3, 5, 16, 17]), max_size=3).map(tuple)
block_shapes = st.sampled_from([(512, 8), (33, 127), (32, 129), (16, 3, 10, 10), (1, 4100), (7, 5)])
options = st.fixed_dictionaries(
    {}, optional={key: st.just(value) for key, value in ALL_OPTIONS.items()}
)
PER_TENSOR_OPTIONS = dict(adaptive_clip=0.3, spike_clip=1.05, ema_warmup=True, ema_every=2)
"""Further options, which suit every algorithm and also work in backward."""
seeds = st.integers(0, 2**32 - 1)


def scale_max_examples(factor):
    """Return settings with `factor` times the profile's `max_examples`."""
    return settings(max_examples=max(1, round(settings().max_examples * factor)))


def seed_rng(seed):
    """Seed torch, and return a `random.Random` for choices that need no shrinking.

    Hypothesis is biased to the first of several choices, so a short run would rarely try the
    others.
    """
    torch.manual_seed(seed)
    return random.Random(seed)


def capture_error_message(action, errors=(TypeError, ValueError, RuntimeError)):
    """Call `action`, and return the message of its error, or None if it succeeds."""
    try:
        action()
    except errors as error:
        return str(error)


def sample_options(options, rng):
    return {key: value for key, value in options.items() if rng.random() < 0.5}


def rejects_option(case, option):
    """Return whether the algorithm of `case` does not support `option`."""
    return not case.filter_supported_options({option: True})


class GuardedAllocator:
    """Allocates tensors inside larger buffers, to detect out-of-bounds writes."""

    def __init__(self, rng):
        self.rng = rng
        self.allocations = []

    def allocate_copy(self, values, *, scramble=True):
        """Return a guarded copy of `values`, with random strides if `scramble` is set."""
        shape = values.shape
        strides = values.stride()
        if scramble:
            strides = [0] * len(shape)
            size = 1
            for dim in self.rng.sample(range(len(shape)), len(shape)):
                strides[dim] = size * self.rng.choice([1, 1, 1, 2])
                size = strides[dim] * max(shape[dim], 1)
        extent = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
        buffer = torch.full((extent + 2 * GUARD_ELEMENTS,), 77, dtype=values.dtype)
        view = buffer.as_strided(shape, strides, GUARD_ELEMENTS - self.rng.randrange(4))
        self.allocations.append((buffer, view))
        return view.copy_(values.detach()).detach()

    def reallocate_state(self, optimizer):
        for entry in optimizer.state.values():
            entry.update(
                {k: self.allocate_copy(v, scramble=False) for k, v in entry.items() if k != "step"}
            )

    def check_guard_zones(self):
        """Assert that no memory around the tensors was written. Overwrites the tensors."""
        for buffer, view in self.allocations:
            view.fill_(77)
            assert (buffer == 77).all()


def to_bit_pattern(value):
    """Convert `value` to a form that `==` compares bitwise, even if its storage was freed."""
    if isinstance(value, dict):
        return {key: to_bit_pattern(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_bit_pattern(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return repr(value)
    dense = value.detach().to_dense()
    if not (dense.numel() and dense.untyped_storage().nbytes()):
        return value.dtype, value.shape, None
    packed = dense.new_empty(dense.shape, device="cpu").copy_(dense).view(-1).view(torch.uint8)
    return value.dtype, value.shape, hash(packed.numpy().tobytes())


def compute_fingerprint(optimizer):
    """Return the bit patterns of the weights, gradients, state and hyperparameters."""
    values = {}
    for i, param in enumerate(get_params(optimizer)):
        values[f"weight {i}"], values[f"gradient {i}"] = param, param.grad
        values |= {f"{key} {i}": value for key, value in optimizer.state.get(param, {}).items()}
    for i, group in enumerate(optimizer.param_groups):
        values |= {f"{key} of group {i}": group[key] for key in group.keys() - {"params"}}
    return to_bit_pattern(values)
