"""A counter-based random number generator, keyed by the tensor, the call, the element and the step.

It is stateless, so resumed runs and replicas get the same numbers, and torch's generator is not
advanced. The algorithm is Threefry-2x32-20 (Salmon et al., 2011). Stochastic rounding uses a
cheaper hash, whose quality suffices for a few bits but not for sampling.
"""

import pickle
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from schuss.compiler.axis_mapping import ALL_DIMS
from schuss.compiler.graph import TraceError
from schuss.compiler.program import Axes
from schuss.compiler.tracing import TensorProxy
from schuss.state.noise import OFFSET_SCALAR, SEED_SCALAR, wrap_to_int32

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_SCHEDULE_PARITY = 0x1BD11BDA


def compute_threefry(key: Sequence[Any], counter: Sequence[Any]) -> tuple[TensorProxy, TensorProxy]:
    """Encrypt a `counter` of two int32 words with a `key` of two, which gives 64 random bits."""
    key_schedule = (*key, key[0] ^ key[1] ^ _KEY_SCHEDULE_PARITY)
    x0 = counter[0] + key_schedule[0]
    x1 = counter[1] + key_schedule[1]
    for injection in range(1, 6):  # The key is injected after every four rounds.
        for rotation in _ROTATIONS[(injection - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << rotation) | (x1 >> (32 - rotation))) ^ x0
        x0 = x0 + key_schedule[injection % 3]
        x1 = x1 + (key_schedule[(injection + 1) % 3] + injection)
    return x0, x1


@dataclass
class RandomBitSource:
    """The source of random bits for one trace. Each call gets an independent stream."""

    step_count: TensorProxy
    seed: object  # The rule's `seed` hyperparameter, if it has one.
    stream_count: int = 0

    def __call__(self, axes: Axes) -> tuple[TensorProxy, TensorProxy]:
        """Trace 64 random bits per element if `axes` is `ALL_DIMS`, or else per tensor."""
        graph = self.step_count.graph
        self.stream_count += 1
        tensor_seed = wrap_to_int32(TensorProxy.create_leaf(graph, "host_scalar", SEED_SCALAR))
        shard_offset = wrap_to_int32(TensorProxy.create_leaf(graph, "host_scalar", OFFSET_SCALAR))
        seed = self.step_count.lift(self.seed if isinstance(self.seed, TensorProxy | int) else 0)
        seed_hash = wrap_to_int32(seed) * 0x9E3779B1 + wrap_to_int32(seed * 2.0**-31) * 0x85EBCA6B
        stream = seed_hash + self.stream_count
        element_index = (
            TensorProxy(graph, graph.add_ramp(shard_offset.index, 1)) if axes == ALL_DIMS else 0
        )
        return compute_threefry(
            (tensor_seed, stream), (element_index, wrap_to_int32(self.step_count))
        )


@contextmanager
def forbid_global_rng() -> Iterator[None]:
    """Raise if the block advances a global generator, whose sample a trace would make constant.

    The check is skipped while other threads exist, because they may use the generators too.
    """
    initial_state = _serialize_rng_states() if threading.active_count() == 1 else None
    yield
    if initial_state is None:
        return
    if initial_state != _serialize_rng_states() and threading.active_count() == 1:
        raise TraceError(
            "a rule used the global random generator of torch, NumPy or Python, so every step "
            "would reuse one sample. Write torch.rand_like(lr) for a scalar, or torch.rand_like(g)"
        )


def _serialize_rng_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()))
