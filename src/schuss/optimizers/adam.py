"""Adam and AdamW."""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.decay import add_l2_penalty
from schuss.optimizers.width_factors import compute_adam_width_factors


def update_moments(
    g: Tensor, m: Tensor, v: Tensor, betas: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor]:
    """Return the updated first and second moments."""
    m = betas[0] * m + (1 - betas[0]) * g
    v = betas[1] * v + (1 - betas[1]) * g * g
    return m, v


def compute_adam_delta(
    m: Tensor, v: Tensor, step: Tensor, lr: Tensor | float, betas: tuple[Tensor, ...], eps: Tensor
) -> Tensor:
    """Return `lr * m̂ / (√v̂ + eps)`, with the bias corrections applied to the scalars."""
    bias_correction2_sqrt = (1 - betas[1] ** step).sqrt()
    step_size = lr * bias_correction2_sqrt / (1 - betas[0] ** step)
    return step_size * m / (v.sqrt() + eps * bias_correction2_sqrt)


@register
class Adam(Optimizer):
    """Adaptive moment estimation, as `torch.optim.Adam` (Kingma and Ba, arXiv 1412.6980).

        g ← g + weight_decay · w          or, if decoupled, w ← w · (1 − lr · weight_decay)
        m ← β1 · m + (1 − β1) · g
        v ← β2 · v + (1 − β2) · g²        with amsgrad, the largest v so far is used below
        w ← w − lr · m / (1 − β1^step) / (√(v / (1 − β2^step)) + eps)

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates (β1, β2) of the EMAs of the gradient and of its square.
        eps: Added to the denominator for numerical stability.
        weight_decay: The weight decay coefficient: an L2 penalty, unless `decoupled_weight_decay`
            is set.
        amsgrad: Use the AMSGrad variant, which divides by the maximum of v over all steps.
        foreach: Accepted for compatibility with torch. It has no effect.
        maximize: Maximize the objective instead of minimizing it.
        capturable: Whether `step()` may be captured in a CUDA graph.
        differentiable: Must be False. Accepted for compatibility with torch.
        fused: Accepted for compatibility with torch. It has no effect.
        decoupled_weight_decay: Apply `weight_decay` as `AdamW` does, and not as an L2 penalty.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.Adam(torch.nn.Linear(4, 2), lr=1e-3, amsgrad=True)
    """

    states = {
        "exp_avg": State(relative_to="exp_avg_sq"),
        "exp_avg_sq": State(nonnegative=True),
        "max_exp_avg_sq": State(nonnegative=True, when="amsgrad"),
    }
    limits = {"betas": ("[0, 1)", "[0, 1)"), "eps": "[0, inf)"}
    variants: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "Adam": {"decoupled_weight_decay": False},
        "AdamW": {"decoupled_weight_decay": True},
    }
    width_factors = staticmethod(compute_adam_width_factors)

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        max_exp_avg_sq: Tensor | None,
        *,
        step: Tensor,
        lr: Tensor,
        betas: tuple[Tensor, Tensor],
        eps: Tensor,
        weight_decay: Tensor,
        amsgrad: bool,
        decoupled_weight_decay: bool,
    ) -> Update:
        if not decoupled_weight_decay:
            g = add_l2_penalty(g, w, weight_decay)
        m, v = update_moments(g, exp_avg, exp_avg_sq, betas)
        max_v = None if max_exp_avg_sq is None else max_exp_avg_sq.maximum(v)
        delta = compute_adam_delta(m, v if max_v is None else max_v, step, lr, betas, eps)
        decay = lr * weight_decay if decoupled_weight_decay else None
        return Update(delta, decay=decay, exp_avg=m, exp_avg_sq=v, max_exp_avg_sq=max_v)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)


@register
class AdamW(Adam):
    """Adam with decoupled weight decay, as `torch.optim.AdamW` (arXiv 1711.05101).

        w ← w · (1 − lr · weight_decay) − lr · m̂ / (√v̂ + eps)

    m̂ and v̂ are the bias-corrected moments of `Adam`.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates (β1, β2) of the EMAs of the gradient and of its square.
        eps: Added to the denominator for numerical stability.
        weight_decay: The coefficient of decoupled weight decay.
        amsgrad: Use the AMSGrad variant, which divides by the maximum of v over all steps.
        maximize: Maximize the objective instead of minimizing it.
        foreach: Accepted for compatibility with torch. It has no effect.
        capturable: Whether `step()` may be captured in a CUDA graph.
        differentiable: Must be False. Accepted for compatibility with torch.
        fused: Accepted for compatibility with torch. It has no effect.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.AdamW(torch.nn.Linear(4, 2), lr=1e-3, weight_decay=0.1)
    """

    algorithm = "AdamW"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(locals(), decoupled_weight_decay=True)
        super(Adam, self).__init__(params, defaults, **options)

    @staticmethod
    def check_group(group: Mapping[str, Any]) -> None:
        if not group["decoupled_weight_decay"]:
            raise ValueError(
                "decoupled_weight_decay=False is the algorithm Adam, not AdamW. Use schuss.Adam"
            )
