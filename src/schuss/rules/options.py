"""The types of the keyword options, for editors and command lines. `options/` implements them."""

from typing import Literal

import torch
from torch import nn

from schuss.groups import GroupOptions


class Options(GroupOptions, total=False):
    """Keyword options of every optimizer. Each is disabled, at no cost, by default.

    Given a module, `layer_decay`, `layers`, `no_decay` and `overrides` define its groups.
    Every optimizer also takes torch's `maximize` and `capturable`.
    """

    model: nn.Module | None
    """The model, if `params` is a list of parameters or groups. Some options require it."""
    base_width: int | nn.Module | None
    """Enables µP: the width at which the hyperparameters were tuned, or that proxy model itself.

    The learning rate and other hyperparameters are scaled to the width of the model.
    """
    max_grad_norm: float | None
    """Clip the gradients to this global L2 norm, within the step. `.grad` is not modified."""
    skip_nonfinite: bool | None
    """Skip a step whose gradients hold a NaN or infinity. By default, on with `max_grad_norm`."""
    spike_clip: float | None
    """Clip each gradient to this multiple of the EMA of its norm, and skip a non-finite one."""
    adaptive_clip: float | None
    """Clip the gradient of each slice `w[i]` to this fraction of that slice's norm."""
    l1: float | None
    """Add `l1 * sign(w)` to the gradient."""
    l2: float | None
    """Add `l2 * w` to the gradient."""
    max_weight_norm: float | None
    """Clip the norm of each slice `w[i]`, in tensors of two or more dimensions."""
    cautious: bool | None
    """Zero the elements of an update whose sign disagrees with the gradient."""
    cautious_decay: bool | None
    """Apply decoupled weight decay only where it has the same sign as the update."""
    ema_decay: float | None
    """Keep an EMA of the weights with this decay. `optimizer.eval()` loads it into the model."""
    ema_warmup: bool | None
    """Cap `ema_decay` at (1 + n) / (10 + n) in step n. On unless `ema_decay` is scheduled."""
    ema_every: int | None
    """Update the EMA only in every k-th step, with the decay to the power k."""
    ema_buffers: bool | None
    """Average the module's floating-point buffers too."""
    ema_dtype: torch.dtype | Literal["float32", "bfloat16", "int8"] | None
    """The storage format of the EMA. The default is float32, or float64 for float64 weights."""
    track_stats: bool | None
    """Measure each tensor's norms within the step, for `optimizer.stats()`."""
    state_dtype: torch.dtype | Literal["float32", "bfloat16", "int8", "int4"] | None
    """The state's storage format. The default is the weight's dtype, or float32 for float16.

    With "int4" and a module, the output head uses "int8", unless its group sets `state_dtype`.
    """
    grad_dtype: torch.dtype | Literal["int8"] | None
    """With "int8", `.grad` is quantized to one byte per element. The training loop is unchanged."""
    state_device: torch.device | Literal["cpu"] | None
    """With "cpu", the state and the EMA are in pinned host memory, where the GPU updates them."""
    grad_device: torch.device | Literal["cpu"] | None
    """With "cpu", the quantized gradients are in pinned host memory. It needs `grad_dtype`."""
    rounding: Literal["stochastic", "compensated", "nearest"] | None
    """How 16-bit weights are rounded. By default, stochastically."""
    share_work: bool | None
    """Under DDP, compute each weight's matrix products and preconditioner on only one rank."""
    backend: Literal["auto", "torch", "llvm", "triton"] | None
    """The backend that runs the step. An explicit backend that is unavailable is an error."""
