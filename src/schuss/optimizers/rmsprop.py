"""RMSprop."""

from typing import Unpack

from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.decay import add_l2_penalty
from schuss.optimizers.width_factors import compute_adam_width_factors


def _needs_exact_state(shape: tuple[int, ...], centered: bool) -> bool:
    """Return `centered`: rounding would dominate a small difference between two EMAs."""
    return centered


@register
class RMSprop(Optimizer):
    """Divides the gradient by its running root mean square, as `torch.optim.RMSprop`.

        g ← g + weight_decay · w
        v ← alpha · v + (1 − alpha) · g²
        u = g / (√v + eps)                if centered, v minus the squared EMA of g
        w ← w − lr · u                    with momentum, buf ← momentum · buf + u replaces u

    From Hinton's lecture notes (2012).

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        alpha: The decay rate of the EMA of the squared gradient (torch's smoothing constant).
        eps: Added to the denominator for numerical stability.
        weight_decay: The coefficient of the L2 penalty, which is added to the gradient.
        momentum: The momentum factor.
        centered: Divide by the gradient's standard deviation, and not by its RMS.
        capturable: Whether `step()` may be captured in a CUDA graph.
        foreach: Accepted for compatibility with torch. It has no effect.
        maximize: Maximize the objective instead of minimizing it.
        differentiable: Must be False. Accepted for compatibility with torch.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.RMSprop(torch.nn.Linear(4, 2), lr=1e-3, momentum=0.9)
    """

    states = {
        "step": State(),  # Unused, but torch's checkpoints contain it.
        "square_avg": State(nonnegative=True, exact=_needs_exact_state),
        "momentum_buffer": State(when="momentum", exact=_needs_exact_state),
        "grad_avg": State(when="centered", exact=True),
    }
    limits = {"alpha": "[0, 1]", "eps": "[0, inf)"}
    width_factors = staticmethod(compute_adam_width_factors)

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        square_avg: Tensor,
        momentum_buffer: Tensor | None,
        grad_avg: Tensor | None,
        *,
        lr: Tensor,
        alpha: Tensor,
        eps: Tensor,
        weight_decay: Tensor,
        momentum: Tensor,
        centered: bool,
    ) -> Update:
        g = add_l2_penalty(g, w, weight_decay)
        square_avg = alpha * square_avg + (1 - alpha) * g * g
        variance = square_avg
        if grad_avg is not None:
            grad_avg = grad_avg.lerp(g, 1 - alpha)
            variance = square_avg - grad_avg * grad_avg
        u = g / (variance.sqrt() + eps)
        if momentum_buffer is not None:
            momentum_buffer = momentum * momentum_buffer + u
            u = momentum_buffer
        return Update(
            lr * u, square_avg=square_avg, momentum_buffer=momentum_buffer, grad_avg=grad_avg
        )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)
