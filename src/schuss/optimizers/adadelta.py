"""Adadelta."""

from typing import Unpack

from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.decay import add_l2_penalty


def compute_adadelta_update(
    g: Tensor, square_avg: Tensor, acc_delta: Tensor, lr: Tensor, rho: Tensor, eps: Tensor
) -> Update:
    """Update the EMAs of the squared gradient and the squared step, and return the step."""
    square_avg = rho * square_avg + (1 - rho) * g * g
    u = g * ((acc_delta + eps) / (square_avg + eps)).sqrt()
    acc_delta = rho * acc_delta + (1 - rho) * u * u
    return Update(lr * u, square_avg=square_avg, acc_delta=acc_delta)


@register
class Adadelta(Optimizer):
    """Scales the gradient by the RMS of recent steps, as `torch.optim.Adadelta` (arXiv 1212.5701).

        g ← g + weight_decay · w
        v ← rho · v + (1 − rho) · g²
        u = g · √((d + eps) / (v + eps))
        d ← rho · d + (1 − rho) · u²
        w ← w − lr · u

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        rho: The decay rate of the EMAs of the squared gradient v and of the squared update d.
        eps: Added to both EMAs, which also sets the size of the first steps.
        weight_decay: The coefficient of the L2 penalty, which is added to the gradient.
        foreach: Accepted for compatibility with torch. It has no effect.
        capturable: Whether `step()` may be captured in a CUDA graph.
        maximize: Maximize the objective instead of minimizing it.
        differentiable: Must be False. Accepted for compatibility with torch.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.Adadelta(torch.nn.Linear(4, 2), rho=0.95)
    """

    states = {
        "step": State(),  # Unused, but torch's checkpoints contain it.
        "square_avg": State(nonnegative=True, min_bits=8, former_bits=4),
        "acc_delta": State(nonnegative=True, min_bits=8, former_bits=4),
    }
    limits = {"rho": "[0, 1]", "eps": "[0, inf)"}

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        square_avg: Tensor,
        acc_delta: Tensor,
        *,
        lr: Tensor,
        rho: Tensor,
        eps: Tensor,
        weight_decay: Tensor,
    ) -> Update:
        return compute_adadelta_update(
            add_l2_penalty(g, w, weight_decay), square_avg, acc_delta, lr, rho, eps
        )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)
