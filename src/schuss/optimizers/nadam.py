"""NAdam."""

from typing import Unpack

from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.adam import update_moments
from schuss.optimizers.decay import add_l2_penalty
from schuss.optimizers.width_factors import compute_adam_width_factors


@register
class NAdam(Optimizer):
    """Adam with Nesterov momentum, as `torch.optim.NAdam` (Dozat, 2016).

        μ(t) = β1 · (1 − 0.96^(t · momentum_decay) / 2),  with the product Π = μ(1) ⋯ μ(t)
        n = μ(t + 1) · m / (1 − Π · μ(t + 1)) + (1 − μ(t)) · g / (1 − Π)
        w ← w − lr · n / (√v̂ + eps)

    m is the first moment of `Adam`, and v̂ its bias-corrected second moment.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates (β1, β2) of the EMAs of the gradient and of its square.
        eps: Added to the denominator for numerical stability.
        weight_decay: The weight decay coefficient: an L2 penalty, unless `decoupled_weight_decay`
            is set.
        momentum_decay: How fast the momentum μ(t) rises towards β1.
        decoupled_weight_decay: Apply `weight_decay` as `AdamW` does, and not as an L2 penalty.
        foreach: Accepted for compatibility with torch. It has no effect.
        maximize: Maximize the objective instead of minimizing it.
        capturable: Whether `step()` may be captured in a CUDA graph.
        differentiable: Must be False. Accepted for compatibility with torch.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.NAdam(torch.nn.Linear(4, 2))
    """

    states = {
        "mu_product": State(shape=(), initial=1.0),
        "exp_avg": State(relative_to="exp_avg_sq"),
        "exp_avg_sq": State(nonnegative=True),
    }
    limits = {"betas": ("[0, 1)", "[0, 1)"), "eps": "[0, inf)", "momentum_decay": "[0, inf)"}
    width_factors = staticmethod(compute_adam_width_factors)

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        mu_product: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        *,
        step: Tensor,
        lr: Tensor,
        betas: tuple[Tensor, Tensor],
        eps: Tensor,
        weight_decay: Tensor,
        momentum_decay: Tensor,
        decoupled_weight_decay: bool,
    ) -> Update:
        if not decoupled_weight_decay:
            g = add_l2_penalty(g, w, weight_decay)
        m, v = update_moments(g, exp_avg, exp_avg_sq, betas)
        mu = betas[0] * (1 - 0.5 * 0.96 ** (step * momentum_decay))
        mu_next = betas[0] * (1 - 0.5 * 0.96 ** ((step + 1) * momentum_decay))
        mu_product = mu_product * mu
        bias_correction2_sqrt = (1 - betas[1] ** step).sqrt()
        n = mu_next / (1 - mu_product * mu_next) * m + (1 - mu) / (1 - mu_product) * g
        decay = lr * weight_decay if decoupled_weight_decay else None
        delta = lr * bias_correction2_sqrt * n / (v.sqrt() + eps * bias_correction2_sqrt)
        return Update(delta, decay=decay, mu_product=mu_product, exp_avg=m, exp_avg_sq=v)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)
