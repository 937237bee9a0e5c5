"""StableAdamW."""

from typing import Unpack

import torch
from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.adam import compute_adam_delta, update_moments
from schuss.optimizers.width_factors import compute_adam_width_factors


@register
class StableAdamW(Optimizer):
    """AdamW with update clipping for each tensor (Wortsman et al., arXiv 2304.13013).

        η = lr / max(1, √mean(g² / max(v̂, eps²)))
        w ← w · (1 − η · weight_decay) − η · m̂ / (√v̂ + eps)

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates (β1, β2) of the EMAs of the gradient and of its square.
        eps: Added to the denominator for numerical stability.
        weight_decay: The coefficient of decoupled weight decay.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.StableAdamW(torch.nn.Linear(4, 2))
    """

    states = {"exp_avg": State(relative_to="exp_avg_sq"), "exp_avg_sq": State(nonnegative=True)}
    limits = {"betas": ("[0, 1)", "[0, 1)"), "eps": "(0, inf)"}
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
    ) -> Update:
        m, v = update_moments(g, exp_avg, exp_avg_sq, betas)
        bias_correction2 = 1 - betas[1] ** step
        min_v = (bias_correction2 * eps * eps).clamp(min=torch.finfo(w.dtype).tiny)
        mean_square_ratio = bias_correction2 * (g * g / v.clamp(min=min_v)).mean()
        clipped_lr = lr / mean_square_ratio.sqrt().clamp(min=1)
        delta = compute_adam_delta(m, v, step, clipped_lr, betas, eps)
        return Update(delta, decay=clipped_lr * weight_decay, exp_avg=m, exp_avg_sq=v)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)
