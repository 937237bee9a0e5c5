"""Rprop."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register


@register
class Rprop(Optimizer):
    """Adapts a step size for each element, as `torch.optim.Rprop` (Riedmiller and Braun, 1993).

        s ← clamp(s · etas[0] if the sign of g has changed else s · etas[1], step_sizes)
        w ← w − s · sign(g)               where the sign has changed, g counts as 0

    The step size s is unchanged where the current or the previous gradient is 0. A group's
    `lr_mult`, which `layer_decay` sets, multiplies each update.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The initial step size. Later changes, such as a scheduler's, have no effect.
        etas: The factors (decrease, increase) by which a step size is multiplied when the sign of
            the gradient changes, and when it does not.
        step_sizes: The minimum and the maximum step size.
        capturable: Whether `step()` may be captured in a CUDA graph.
        foreach: Accepted for compatibility with torch. It has no effect.
        maximize: Maximize the objective instead of minimizing it.
        differentiable: Must be False. Accepted for compatibility with torch.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.Rprop(torch.nn.Linear(4, 2))
    """

    states = {"prev": State(min_bits=8), "step_size": State(nonnegative=True, exact=True)}
    limits = {"etas": ("(0, 1)", "(1, inf)"), "step_sizes": ("[0, inf)", "[0, inf]")}

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        prev: Tensor,
        step_size: Tensor,
        *,
        step: Tensor,
        lr: Tensor,
        lr_mult: Tensor,
        etas: tuple[Tensor, Tensor],
        step_sizes: tuple[Tensor, Tensor],
    ) -> Update:
        sign_changed = g * prev < 0
        sign_kept = g * prev > 0
        step_size = torch.where(step == 1, lr, step_size)
        eta = torch.where(sign_changed, etas[0], torch.where(sign_kept, etas[1], 1.0))
        step_size = (step_size * eta).clamp(*step_sizes)
        g = torch.where(sign_changed, 0.0, g)
        return Update(lr_mult * step_size * g.sign(), prev=g, step_size=step_size)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)

    @staticmethod
    def check_group(group: Mapping[str, Any]) -> None:
        min_size, max_size = group["step_sizes"]
        if min_size > max_size:
            raise ValueError(
                f"step_sizes must be (minimum, maximum), but is ({min_size}, {max_size})"
            )
