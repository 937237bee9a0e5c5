"""ADOPT."""

from typing import Unpack

import torch
from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.decay import add_l2_penalty
from schuss.optimizers.width_factors import compute_adam_width_factors


@register
class ADOPT(Optimizer):
    """Adam that normalizes the gradient before the momentum (Taniguchi et al., arXiv 2411.02853).

        m ← β1 · m + (1 − β1) · clamp(g / max(√v, eps), ±(step − 1)^clip_exp)
        w ← w − lr · m                    v ← β2 · v + (1 − β2) · g²

    The first step only sets v = g².

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates (β1, β2) of the EMAs of the normalized gradient and of the squared
            gradient.
        eps: The lower bound of the denominator.
        weight_decay: The weight decay coefficient: an L2 penalty, unless `decoupled_weight_decay`
            is set.
        decoupled_weight_decay: Apply `weight_decay` as `AdamW` does, and not as an L2 penalty.
        clip_exp: The exponent in the bound on the normalized gradient. None disables the clamp.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.ADOPT(torch.nn.Linear(4, 2))
    """

    states = {"exp_avg": State(), "exp_avg_sq": State(nonnegative=True)}
    limits = {"betas": ("[0, 1)", "[0, 1)"), "eps": "(0, inf)", "clip_exp": "[0, inf) or None"}
    width_factors = staticmethod(compute_adam_width_factors)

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
        decoupled_weight_decay: bool,
        clip_exp: Tensor | None,
    ) -> Update:
        if not decoupled_weight_decay:
            g = add_l2_penalty(g, w, weight_decay)
        is_initialized = step > 1
        normalized_g = g / exp_avg_sq.sqrt().clamp(min=eps)
        if clip_exp is not None:
            clip_value = (step - 1) ** clip_exp
            normalized_g = normalized_g.clamp(-clip_value, clip_value)
        m = torch.where(is_initialized, exp_avg.lerp(normalized_g, 1 - betas[0]), 0.0)
        v = exp_avg_sq.lerp(g * g, torch.where(is_initialized, 1 - betas[1], 1.0))
        decay = is_initialized * lr * weight_decay if decoupled_weight_decay else None
        return Update(lr * m, decay=decay, exp_avg=m, exp_avg_sq=v)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.9999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        decoupled_weight_decay: bool = False,
        clip_exp: float | None = 0.25,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)
