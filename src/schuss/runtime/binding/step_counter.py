"""Validates and creates the `step` tensor in a parameter's state."""

import math
from typing import Any, cast

import torch
from torch import Tensor

from schuss.backends.launcher import get_widest_float
from schuss.backends.transfer import is_accelerator
from schuss.distributed import sharding
from schuss.state.allocator import StateAllocator
from schuss.state.keys import STEP
from schuss.state.memory import has_valid_storage

EXACT_FLOAT32_STEPS = 2**24
ZERO_WITH_COPIES = -0.0
"""The step count when weight copies, such as the EMA, were set explicitly before the first step.

With a count of +0, the copies are placeholders that the first step overwrites with the weight.
The flag is the sign and not a key, because a distributed checkpoint would drop an extra key.
"""


def parse_step_count(step: Any) -> float:
    """Return `step`, a tensor or a number, as a float. Raise unless it is an integer >= 0."""
    if (
        isinstance(step, Tensor)
        and step.layout == torch.strided
        and not has_valid_storage(sharding.get_local_tensor(step))
    ):
        raise ValueError(
            f"the storage behind state {STEP!r} has been freed. Restore it before the step"
        )
    try:
        count = 1.0 if getattr(step, "is_meta", False) else float(step)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        count = -1.0
    if isinstance(step, str) or not (0 <= count < 2**53 and count.is_integer()):
        raise ValueError(f"state {STEP!r} must be a count (an integer >= 0), but is {step!r}")
    return count


def has_placeholder_copies(step: Any) -> bool:
    """Return whether `step` is +0, which marks the weight copies in the state as placeholders."""
    count = parse_step_count(step)
    return count == 0 and math.copysign(1, count) > 0


def select_count_dtype(count: float, device: torch.device) -> torch.dtype:
    """Return the dtype of a step counter that holds `count` on `device`.

    This is float32, as in torch, while that is exact. An accelerator always gets its widest float,
    because the host cannot read the count there without synchronizing.
    """
    fits_float32 = not is_accelerator(device) and count < EXACT_FLOAT32_STEPS
    return torch.float32 if fits_float32 else get_widest_float(device)


def ensure_step_counter(step: Any, count: float, allocator: StateAllocator) -> Tensor:
    """Return `step` if kernels can increment it, and else a new counter that holds `count`."""
    dtype = select_count_dtype(count, allocator.device)
    if _is_valid_counter(step, dtype, allocator.device):
        return cast(Tensor, step)
    return allocator.allocate_counter(count, dtype)


def move_counter_to_cpu(step: Any) -> Any:
    """Return an accelerator's `step` tensor as a CPU tensor, as torch.optim stores it."""
    if not (isinstance(step, Tensor) and is_accelerator(step.device)):
        return step
    count = parse_step_count(step)
    dtype = torch.float32 if count < EXACT_FLOAT32_STEPS else torch.float64
    return torch.full((), count, dtype=dtype, device="cpu")


def _is_valid_counter(step: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether `step` is a 0-d tensor of `dtype` on `device` that a kernel can increment."""
    if type(step) is not Tensor or step.requires_grad or step.is_neg():
        return False
    metadata = (step.layout, step.dtype, step.ndim, step.device)
    return metadata == (torch.strided, dtype, 0, device) and has_valid_storage(step)


def is_accelerator_counter(step: Any, device: torch.device) -> bool:
    """Return whether `step` is a valid counter on an accelerator, where reading synchronizes."""
    return is_accelerator(device) and _is_valid_counter(step, get_widest_float(device), device)
