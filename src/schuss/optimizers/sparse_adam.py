"""SparseAdam."""

from typing import Unpack

from torch import Tensor, nn

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.adam import update_moments
from schuss.optimizers.width_factors import compute_adam_width_factors


@register
class SparseAdam(Optimizer):
    """Adam that updates only the entries in a sparse gradient, as `torch.optim.SparseAdam`.

        w ← w − lr · √(1 − β2^step) / (1 − β1^step) · m / (√v + eps)

    m and v are the moments of `Adam`. A dense gradient updates every entry. With sparse gradients,
    options that access the whole weight, such as `ema_decay` and `track_stats`, are an error. The
    constructor raises it if it gets the module, and otherwise the first step does. The argument
    `ema_decay` requires the module, which shows whether the gradients are dense.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates of the first and second moments.
        eps: Added to the denominator for numerical stability.
        maximize: Maximize the objective instead of minimizing it.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.SparseAdam(torch.nn.Embedding(100, 8, sparse=True))
    """

    states = {"exp_avg": State(relative_to="exp_avg_sq"), "exp_avg_sq": State(nonnegative=True)}
    limits = {"betas": ("[0, 1)", "[0, 1)"), "eps": "(0, inf)"}
    lazy = True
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
    ) -> Update:
        m, v = update_moments(g, exp_avg, exp_avg_sq, betas)
        step_size = lr * (1 - betas[1] ** step).sqrt() / (1 - betas[0] ** step)
        return Update(step_size * m / (v.sqrt() + eps), exp_avg=m, exp_avg_sq=v)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if not (isinstance(params, nn.Module) or options.get("model") is not None):
            _check_no_ema(options.get("ema_decay"))
        super().__init__(params, locals(), **options)


def _check_no_ema(ema_decay: object) -> None:
    if ema_decay is not None:
        raise ValueError(
            "SparseAdam updates only the elements that a sparse gradient lists, so it cannot apply "
            f"ema_decay={ema_decay!r}. Remove it. For parameters with dense gradients, set "
            "ema_decay in their parameter group, or pass model="
        )
