"""Adafactor."""

from dataclasses import replace
from typing import Unpack

import torch
from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register


def _is_factored(shape: tuple[int, ...]) -> bool:
    """Return False for a 1 × 1 convolution, whose factors are as large as the weight itself."""
    return shape[-2:] != (1, 1)


ROW_FACTOR = State(
    shape=lambda shape: (*shape[:-1], 1) if len(shape) > 1 else None,
    nonnegative=True,
    exact=_is_factored,
)
COLUMN_FACTOR = replace(
    ROW_FACTOR, shape=lambda shape: (*shape[:-2], 1, shape[-1]) if len(shape) > 1 else None
)
UNFACTORED_MOMENT = State(shape=lambda shape: shape if len(shape) < 2 else None, nonnegative=True)


@register
class Adafactor(Optimizer):
    """Factors the second moment of each matrix, as `torch.optim.Adafactor` (arXiv 1804.04235).

        R, C ← EMAs of the row and column means of g², with decay 1 − step^beta2_decay
        u = g / √(R · C / mean(R))
        step_size = min(lr, 1 / √step) · max(eps2, rms(w))
        w ← w · (1 − lr · weight_decay) − step_size · u / max(1, rms(u) / d)

    Rows and columns are the last two dimensions. The second moment of a vector is not factored.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate: the upper bound of the update's RMS, relative to the weight's RMS.
        beta2_decay: Sets the decay rate of the squared gradient's EMAs to 1 − step^beta2_decay.
        eps: `(eps1, eps2)`, the lower bounds of the denominator and of rms(w). An `eps1` of None is
            the machine epsilon of the compute dtype.
        d: The clipping threshold: the largest RMS of the normalized gradient u.
        weight_decay: The coefficient of decoupled weight decay.
        foreach: Accepted for compatibility with torch. It has no effect.
        maximize: Maximize the objective instead of minimizing it.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.Adafactor(torch.nn.Linear(4, 2))
    """

    states = {"row_var": ROW_FACTOR, "col_var": COLUMN_FACTOR, "variance": UNFACTORED_MOMENT}
    limits = {"beta2_decay": "(-inf, 0]", "d": "[1, inf]", "eps": ("[0, inf) or None", "[0, inf)")}

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        row_var: Tensor,
        col_var: Tensor,
        variance: Tensor | None,
        *,
        step: Tensor,
        lr: Tensor,
        lr_mult: Tensor,
        beta2_decay: Tensor,
        eps: tuple[Tensor | None, Tensor],
        d: Tensor,
        weight_decay: Tensor,
    ) -> Update:
        ema_weight = step**beta2_decay
        eps1 = torch.finfo(w.dtype).eps if eps[0] is None else eps[0]
        if variance is not None:
            variance = variance.lerp(g * g, ema_weight)
            estimate = variance
        else:
            row_var = row_var.lerp((g * g).mean(-1, keepdim=True), ema_weight)
            col_var = col_var.lerp((g * g).mean(-2, keepdim=True), ema_weight)
            estimate = row_var / row_var.mean(-2, keepdim=True).clamp(min=eps1) * col_var
        estimate = estimate.clamp(min=eps1 * eps1)
        update_rms = (g * g / estimate).mean().sqrt()  # Avoids a square root for each element.
        relative_step_size = lr_mult * lr.minimum(step**-0.5)
        step_size = relative_step_size * (w * w).mean().sqrt().clamp(min=eps[1])
        delta = step_size / (update_rms / d).clamp(min=1) * (g / estimate.sqrt())
        return Update(
            delta,
            decay=lr_mult * lr * weight_decay,
            row_var=row_var,
            col_var=col_var,
            variance=variance,
        )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)
