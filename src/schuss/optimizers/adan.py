"""Adan."""

from typing import Unpack

import torch
from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.width_factors import compute_adam_width_factors


@register
class Adan(Optimizer):
    """Adaptive Nesterov momentum (Xie et al., arXiv 2208.06677).

        d = g − the previous g, or 0 in the first step
        m, v, n: the EMAs of g, d and (g + β2 · d)², with β1, β2 and β3
        w ← (w − lr · (m̂ + β2 · v̂) / (√n̂ + eps)) / (1 + lr · weight_decay)

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates (β1, β2, β3) of the EMAs of the gradient m, of its difference between
            steps v, and of the squared Nesterov gradient n.
        eps: Added to the denominator for numerical stability.
        weight_decay: The coefficient of decoupled weight decay.
        no_prox: Apply `weight_decay` as `AdamW` does, instead of the proximal step, which divides
            by 1 + lr · weight_decay.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.Adan(torch.nn.Linear(4, 2))
    """

    states = {
        "exp_avg": State(min_bits=8, former_bits=4),
        "exp_avg_diff": State(relative_to="exp_avg_sq"),
        "exp_avg_sq": State(nonnegative=True, min_bits=8, former_bits=4),
        "neg_pre_grad": State(relative_to="exp_avg_sq"),
    }
    limits = {"betas": ("[0, 1)", "[0, 1)", "[0, 1)"), "eps": "[0, inf)"}
    width_factors = staticmethod(compute_adam_width_factors)

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        exp_avg: Tensor,
        exp_avg_diff: Tensor,
        exp_avg_sq: Tensor,
        neg_pre_grad: Tensor,
        *,
        step: Tensor,
        lr: Tensor,
        betas: tuple[Tensor, Tensor, Tensor],
        eps: Tensor,
        weight_decay: Tensor,
        no_prox: bool,
    ) -> Update:
        grad_diff = torch.where(step == 1, 0.0, g + neg_pre_grad)
        m = exp_avg.lerp(g, 1 - betas[0])
        v = exp_avg_diff.lerp(grad_diff, 1 - betas[1])
        n = exp_avg_sq.lerp((g + betas[1] * grad_diff).square(), 1 - betas[2])
        bias_correction1, bias_correction2, bias_correction3 = (1 - beta**step for beta in betas)
        if not no_prox:
            lr = lr / (1 + lr * weight_decay)
        bias_correction3_sqrt = bias_correction3.sqrt()
        step_size = lr * bias_correction3_sqrt
        numerator = step_size / bias_correction1 * m + step_size * betas[1] / bias_correction2 * v
        state = dict(exp_avg=m, exp_avg_diff=v, exp_avg_sq=n, neg_pre_grad=-g)
        delta = numerator / (n.sqrt() + eps * bias_correction3_sqrt)
        return Update(delta, decay=lr * weight_decay, **state)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        no_prox: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)
