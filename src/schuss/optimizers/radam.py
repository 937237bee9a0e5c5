"""RAdam."""

from typing import Unpack

import torch
from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.adam import update_moments
from schuss.optimizers.decay import add_l2_penalty
from schuss.optimizers.width_factors import compute_adam_width_factors


def _compute_langevin(y: Tensor) -> Tensor:
    """Return coth(y) − 1 / y for a small y, by its continued fraction."""
    return y / (3 + y * y / (5 + y * y / 7))


def _compute_early_rho(beta: Tensor, step: Tensor) -> Tensor:
    """Return ρ for the first steps, where its two terms would cancel in float32."""
    y = -beta.log() / 2
    return step + _compute_langevin(y) - step * _compute_langevin(step * y)


@register
class RAdam(Optimizer):
    """Adam with a rectified variance, as `torch.optim.RAdam` (Liu et al., arXiv 1908.03265).

        ρ∞ = 2 / (1 − β2) − 1             ρ = ρ∞ − 2t · β2^t / (1 − β2^t)
        r = √((ρ − 4)(ρ − 2) ρ∞ / ((ρ∞ − 4)(ρ∞ − 2) ρ))
        w ← w − lr · m̂ · r · √(1 − β2^t) / (√v + eps)        while ρ ≤ 5, w ← w − lr · m̂

    m̂ is the bias-corrected first moment of `Adam`, and v its second moment.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates (β1, β2) of the EMAs of the gradient and of its square.
        eps: Added to the denominator for numerical stability.
        weight_decay: The weight decay coefficient: an L2 penalty, unless `decoupled_weight_decay`
            is set.
        decoupled_weight_decay: Apply `weight_decay` as `AdamW` does, and not as an L2 penalty.
        foreach: Accepted for compatibility with torch. It has no effect.
        maximize: Maximize the objective instead of minimizing it.
        capturable: Whether `step()` may be captured in a CUDA graph.
        differentiable: Must be False. Accepted for compatibility with torch.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.RAdam(torch.nn.Linear(4, 2))
    """

    states = {
        "exp_avg": State(relative_to="exp_avg_sq"),
        # Its rounding error rescales exp_avg, and does not cancel in the steps with ρ ≤ 5.
        "exp_avg_sq": State(nonnegative=True, min_bits=8, former_bits=4),
    }
    limits = {"betas": ("[0, 1)", "[0, 1)"), "eps": "[0, inf)"}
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
    ) -> Update:
        if not decoupled_weight_decay:
            g = add_l2_penalty(g, w, weight_decay)
        m, v = update_moments(g, exp_avg, exp_avg_sq, betas)
        bias_correction2 = 1 - betas[1] ** step
        rho_inf = 2 / (1 - betas[1]) - 1
        rho = rho_inf - 2 * step * betas[1] ** step / bias_correction2
        rho = torch.where(bias_correction2 < 0.1, _compute_early_rho(betas[1], step), rho)
        r = ((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho)).sqrt()
        adaptive_scale = torch.where(rho > 5, r * bias_correction2.sqrt() / (v.sqrt() + eps), 1.0)
        decay = lr * weight_decay if decoupled_weight_decay else None
        delta = lr / (1 - betas[0] ** step) * m * adaptive_scale
        return Update(delta, decay=decay, exp_avg=m, exp_avg_sq=v)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)
