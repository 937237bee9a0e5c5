"""AdEMAMix."""

from typing import Unpack

import torch
from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.adam import compute_adam_delta, update_moments
from schuss.optimizers.width_factors import compute_adam_width_factors


@register
class AdEMAMix(Optimizer):
    """AdamW with a second, slowly decaying momentum (Pagliardini et al., arXiv 2409.03137).

        s ← β3 · s + (1 − β3) · g
        w ← w · (1 − lr · weight_decay) − lr · (m̂ + alpha · s) / (√v̂ + eps)

    m̂ and v̂ are the bias-corrected moments of `Adam`. The paper sets `t_alpha` and `t_beta3` to the
    total number of training steps.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates (β1, β2, β3) of the EMAs of the gradient m, of its square v, and of
            the slow momentum s.
        alpha: The coefficient of the slow momentum s in the update.
        eps: Added to the denominator for numerical stability.
        weight_decay: The coefficient of decoupled weight decay.
        t_alpha: The warm-up steps of `alpha`, which rises linearly from 0. None disables the
            warm-up.
        t_beta3: The warm-up steps of β3, whose half-life rises linearly from that of β1. None
            disables the warm-up.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.AdEMAMix(torch.nn.Linear(4, 2), t_alpha=10_000, t_beta3=10_000)
    """

    states = {
        "exp_avg": State(relative_to="exp_avg_sq"),
        "exp_avg_slow": State(min_bits=8),
        # Without gradients, s outlasts v, and 4-bit rounding errors accumulate in 1 / √v.
        "exp_avg_sq": State(nonnegative=True, min_bits=8, former_bits=4),
    }
    switches = ("t_alpha", "t_beta3")
    limits = {
        "betas": ("[0, 1)",) * 3,
        **dict.fromkeys(("alpha", "eps"), "[0, inf)"),
        **dict.fromkeys(switches, "[0, inf) or None"),
    }
    width_factors = staticmethod(compute_adam_width_factors)

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        exp_avg: Tensor,
        exp_avg_slow: Tensor,
        exp_avg_sq: Tensor,
        *,
        step: Tensor,
        lr: Tensor,
        betas: tuple[Tensor, Tensor, Tensor],
        alpha: Tensor,
        eps: Tensor,
        weight_decay: Tensor,
        t_alpha: Tensor | None,
        t_beta3: Tensor | None,
    ) -> Update:
        beta1, _, beta3 = betas
        if t_alpha is not None:
            alpha = alpha * (step / t_alpha).clamp(max=1)
        if t_beta3 is not None:
            progress = (step / t_beta3).clamp(max=1)
            time_constant = torch.lerp(1 / beta1.log(), 1 / beta3.log(), progress)
            beta3 = torch.exp(-1 / time_constant.abs()).minimum(beta3)
        m, v = update_moments(g, exp_avg, exp_avg_sq, betas)
        slow_m = beta3 * exp_avg_slow + (1 - beta3) * g
        # The factor cancels the bias correction in adam_delta, which applies only to m.
        mixed_m = m + alpha * (1 - beta1**step) * slow_m
        delta = compute_adam_delta(mixed_m, v, step, lr, betas, eps)
        return Update(delta, decay=lr * weight_decay, exp_avg=m, exp_avg_slow=slow_m, exp_avg_sq=v)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)
