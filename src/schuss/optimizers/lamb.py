"""LAMB."""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.adam import compute_adam_delta, update_moments


@register
class LAMB(Optimizer):
    """Adam with a trust ratio for each tensor (You et al., arXiv 1904.00962).

        u = m̂ / (√v̂ + eps) + weight_decay · w        m̂, v̂: Adam's bias-corrected moments
        w ← w − lr · (‖w‖ / ‖u‖) · u

    The trust ratio ‖w‖ / ‖u‖ is 1 if either norm is 0, and in groups with `trust_ratio=False`.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates (β1, β2) of the EMAs of the gradient and of its square.
        eps: Added to the denominator for numerical stability.
        weight_decay: The weight decay coefficient. The trust ratio scales the decay too.
        trust_clip: Clamp the trust ratio to at most 1.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.LAMB(torch.nn.Linear(4, 2), lr=5e-3, max_grad_norm=1.0)
    """

    states = {"exp_avg": State(relative_to="exp_avg_sq"), "exp_avg_sq": State(nonnegative=True)}
    limits = {"betas": ("[0, 1)", "[0, 1)"), "eps": "[0, inf)"}
    no_decay_keys: ClassVar[Mapping[str, Any]] = {"trust_ratio": False}

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        *,
        step: Tensor,
        lr: Tensor,
        betas: tuple[Tensor, Tensor],
        eps: Tensor,
        weight_decay: Tensor,
        trust_ratio: bool,
        trust_clip: bool = False,
    ) -> Update:
        m, v = update_moments(g, exp_avg, exp_avg_sq, betas)
        direction = compute_adam_delta(m, v, step, 1.0, betas, eps)
        if trust_ratio:
            weight_norm = w.norm()
            update_norm = (direction + weight_decay * w).norm()
            trust = torch.where(
                (weight_norm == 0) | (update_norm == 0), 1.0, weight_norm / update_norm
            )
            lr = lr * (trust.clamp(max=1) if trust_clip else trust)
            lr = lr.clamp(max=torch.finfo(w.dtype).max)  # trust overflows as ‖u‖ approaches 0
        return Update(lr * direction, decay=lr * weight_decay, exp_avg=m, exp_avg_sq=v)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        trust_clip: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, dict(locals(), trust_ratio=True), **options)
