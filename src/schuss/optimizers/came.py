"""CAME."""

from typing import Unpack

from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.adafactor import COLUMN_FACTOR, ROW_FACTOR, UNFACTORED_MOMENT
from schuss.optimizers.width_factors import compute_lion_width_factors


def _normalize_factored(
    x: Tensor, square: Tensor, rows: Tensor, columns: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Update the factored EMA of `square`. Return `x` over its square root, and both factors."""
    rows = rows.lerp(square.mean(-1, keepdim=True), 1 - beta)
    columns = columns.lerp(square.mean(-2, keepdim=True), 1 - beta)
    normalized = x * (rows / rows.mean(-2, keepdim=True)).rsqrt() * columns.rsqrt()
    return normalized, rows, columns


@register
class CAME(Optimizer):
    """Adafactor with momentum, and a factored measure of confidence (Luo et al., arXiv 2307.02047).

        u = g / √F(g² + eps1, β2),  clipped to an RMS of clip_threshold
        m ← β1 · m + (1 − β1) · u
        w ← w · (1 − lr · weight_decay) − lr · m / √F((u − m)² + eps2, β3)

    F(x, β) is R · C / mean(R), for EMAs R and C of the means of x along its last two dimensions.
    The second moment of a vector is not factored, and its step is lr · m.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        eps: `(eps1, eps2)`, added to g² and to (u − m)² for numerical stability.
        clip_threshold: The RMS to which the update u is clipped.
        betas: The decay rates (β1, β2, β3) of the momentum m, and of the factored EMAs of the
            squared gradient and of the squared residual (u − m)².
        weight_decay: The coefficient of decoupled weight decay.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.CAME(torch.nn.Linear(4, 2))
    """

    states = {
        "exp_avg": State(),
        "exp_avg_sq": UNFACTORED_MOMENT,
        **dict.fromkeys(("exp_avg_sq_row", "exp_avg_res_row"), ROW_FACTOR),
        **dict.fromkeys(("exp_avg_sq_col", "exp_avg_res_col"), COLUMN_FACTOR),
    }
    limits = {
        "betas": ("[0, 1)", "[0, 1)", "[0, 1)"),
        "eps": ("(0, inf)", "(0, inf)"),
        "clip_threshold": "(0, inf]",
    }
    width_factors = staticmethod(compute_lion_width_factors)

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor | None,
        exp_avg_sq_row: Tensor,
        exp_avg_sq_col: Tensor,
        exp_avg_res_row: Tensor,
        exp_avg_res_col: Tensor,
        *,
        lr: Tensor,
        betas: tuple[Tensor, Tensor, Tensor],
        eps: tuple[Tensor, Tensor],
        clip_threshold: Tensor,
        weight_decay: Tensor,
    ) -> Update:
        state: dict[str, Tensor] = {}
        g_squared = g * g + eps[0]
        if exp_avg_sq is None:
            u, rows, columns = _normalize_factored(
                g, g_squared, exp_avg_sq_row, exp_avg_sq_col, betas[1]
            )
            state |= {"exp_avg_sq_row": rows, "exp_avg_sq_col": columns}
        else:
            state["exp_avg_sq"] = exp_avg_sq.lerp(g_squared, 1 - betas[1])
            u = g * state["exp_avg_sq"].rsqrt()
        u = u / (u.square().mean().sqrt() / clip_threshold).clamp(min=1)
        m = exp_avg.lerp(u, 1 - betas[0])
        direction = m
        if exp_avg_sq is None:
            instability = (u - m).square() + eps[1]
            direction, rows, columns = _normalize_factored(
                m, instability, exp_avg_res_row, exp_avg_res_col, betas[2]
            )
            state |= {"exp_avg_res_row": rows, "exp_avg_res_col": columns}
        return Update(lr * direction, decay=lr * weight_decay, exp_avg=m, **state)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-4,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)
