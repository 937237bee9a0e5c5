"""Stochastic gradient descent."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.decay import add_l2_penalty


@register
class SGD(Optimizer):
    """Gradient descent with momentum, as `torch.optim.SGD`.

        g ← g + weight_decay · w
        buf ← momentum · buf + (1 − dampening) · g        on the first step, buf ← g
        w ← w − lr · buf                                  with nesterov, lr · (g + momentum · buf)

    Nesterov momentum follows Sutskever et al. (2013), but `lr` is applied outside the buffer.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        momentum: The momentum factor.
        dampening: The fraction of each gradient that is left out of the momentum.
        weight_decay: The coefficient of the L2 penalty, which is added to the gradient.
        nesterov: Use Nesterov momentum. Requires `momentum > 0` and `dampening=0`.
        maximize: Maximize the objective instead of minimizing it.
        foreach: Accepted for compatibility with torch. It has no effect.
        differentiable: Must be False. Accepted for compatibility with torch.
        fused: Accepted for compatibility with torch. It has no effect.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.SGD(torch.nn.Linear(4, 2), lr=0.1, momentum=0.9, nesterov=True)
    """

    states = {
        "step": State(when=("momentum", "dampening")),  # Dampening skips the first step.
        "momentum_buffer": State(when="momentum", min_bits=8, former_bits=4),
    }
    limits = {"dampening": "(-inf, inf)"}
    switches = ("dampening",)

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        momentum_buffer: Tensor | None,
        *,
        step: Tensor,
        lr: Tensor,
        momentum: Tensor,
        dampening: Tensor | None,
        weight_decay: Tensor,
        nesterov: bool,
    ) -> Update:
        g = add_l2_penalty(g, w, weight_decay)
        if momentum_buffer is None:
            return Update(lr * g)
        dampened_g = g if dampening is None else torch.where(step == 1, 1.0, 1 - dampening) * g
        momentum_buffer = momentum * momentum_buffer + dampened_g
        direction = g + momentum * momentum_buffer if nesterov else momentum_buffer
        return Update(lr * direction, momentum_buffer=momentum_buffer)

    @staticmethod
    def width_factors(group: Mapping[str, Any], outputs: float, inputs: float) -> dict[str, float]:
        return {"lr": outputs / inputs}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)
        # As in torch, only the constructor checks this, since a schedule may set momentum to 0.
        if nesterov and (not momentum or dampening):
            raise ValueError(
                "nesterov=True needs a momentum above 0 and no dampening, but got "
                f"momentum={momentum} and dampening={dampening}"
            )
