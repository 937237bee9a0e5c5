"""ASGD."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.decay import add_l2_penalty


@register
class ASGD(Optimizer):
    """Averaged gradient descent, as `torch.optim.ASGD` (Polyak and Juditsky, 1992).

        w ← w · (1 − lambd · η) − η · (g + weight_decay · w)        ax ← ax + μ · (w − ax)
        η ← lr / (1 + lambd · lr · step)^alpha                      μ ← 1 / max(1, step − t0)

    The step size η starts at `lr`, and a change of `lr` takes effect one step later. The averaged
    weights are in `optimizer.state[param]["ax"]`.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        lambd: The decay coefficient of both the weights and the step size η.
        alpha: The exponent in the decay of the step size η.
        t0: The step at which averaging starts.
        weight_decay: The coefficient of the L2 penalty, which is added to the gradient.
        foreach: Accepted for compatibility with torch. It has no effect.
        maximize: Maximize the objective instead of minimizing it.
        differentiable: Must be False. Accepted for compatibility with torch.
        capturable: Whether `step()` may be captured in a CUDA graph.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.ASGD(torch.nn.Linear(4, 2))
    """

    states = {"eta": State(shape=()), "mu": State(shape=(), initial=1.0), "ax": State(exact=True)}
    limits = {"lambd": "[0, inf)", "alpha": "[0, inf)", "t0": "[-inf, inf]"}

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        eta: Tensor,
        mu: Tensor,
        ax: Tensor,
        *,
        step: Tensor,
        lr: Tensor,
        lambd: Tensor,
        alpha: Tensor,
        t0: Tensor,
        weight_decay: Tensor,
    ) -> Update:
        eta = torch.where(step == 1, lr, eta)
        delta = eta * add_l2_penalty(g, w, weight_decay)
        decay = lambd * eta
        new_w = w * (1 - decay) - delta
        ax = torch.where(mu == 1, new_w, ax.lerp(new_w, mu))
        eta = lr / (1 + lambd * lr * step) ** alpha
        mu = 1 / (step - t0).clamp(min=1)
        return Update(delta, decay=decay, eta=eta, mu=mu, ax=ax)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)

    @staticmethod
    def check_group(group: Mapping[str, Any]) -> None:
        for option in ("cautious", "cautious_decay", "max_weight_norm"):
            if group[option]:
                raise ValueError(
                    f"{option} has no meaning in ASGD, because the averaged weights would not "
                    f"include its effect. Omit {option}={group[option]}"
                )
