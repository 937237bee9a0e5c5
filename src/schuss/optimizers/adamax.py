"""Adamax."""

from typing import Unpack

from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.decay import add_l2_penalty
from schuss.optimizers.width_factors import compute_adam_width_factors


@register
class Adamax(Optimizer):
    """Adam with the infinity norm instead of the L2 norm, as `torch.optim.Adamax`.

        g ← g + weight_decay · w
        m ← β1 · m + (1 − β1) · g         u ← max(β2 · u, |g| + eps)
        w ← w − lr · m / (1 − β1^step) / u

    From Kingma and Ba, arXiv 1412.6980.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates (β1, β2) of the gradient's EMA m and of its running maximum u.
        eps: Added to |g| for numerical stability.
        weight_decay: The coefficient of the L2 penalty, which is added to the gradient.
        foreach: Accepted for compatibility with torch. It has no effect.
        maximize: Maximize the objective instead of minimizing it.
        differentiable: Must be False. Accepted for compatibility with torch.
        capturable: Whether `step()` may be captured in a CUDA graph.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.Adamax(torch.nn.Linear(4, 2))
    """

    states = {
        "exp_avg": State(min_bits=8, former_bits=4),
        "exp_inf": State(nonnegative=True, min_bits=8, former_bits=4),
    }
    limits = {"betas": ("[0, 1)", "[0, 1)"), "eps": "[0, inf)"}
    width_factors = staticmethod(compute_adam_width_factors)

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        exp_avg: Tensor,
        exp_inf: Tensor,
        *,
        step: Tensor,
        lr: Tensor,
        betas: tuple[Tensor, Tensor],
        eps: Tensor,
        weight_decay: Tensor,
    ) -> Update:
        g = add_l2_penalty(g, w, weight_decay)
        m = exp_avg.lerp(g, 1 - betas[0])
        u = (betas[1] * exp_inf).maximum(g.abs() + eps)
        step_size = lr / (1 - betas[0] ** step)
        return Update(step_size * m / u, exp_avg=m, exp_inf=u)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)
