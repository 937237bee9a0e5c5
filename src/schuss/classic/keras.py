"""The optimizers of early Keras, for recipes that were tuned on them."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor

from schuss.language import (
    Optimizer,
    Options,
    Params,
    State,
    Update,
)
from schuss.optimizers.adadelta import compute_adadelta_update
from schuss.rules.hyperparameters import make_limit_parser
from schuss.torch_api.registry import get_optimizer_class

_OPTION_ALIASES = {"clipnorm": "max_grad_norm", "maxnorm": "max_weight_norm"}


class KerasOptions(Options, total=False):
    """The shared options, two of them also under their names in Keras."""

    clipnorm: float | None
    """`max_grad_norm`, where 0 disables it."""
    maxnorm: float | None
    """`max_weight_norm`, where 0 disables it."""


class _KerasOptimizer(Optimizer):
    """Translates Keras's option names to the shared options."""

    def __init__(
        self, params: Params, defaults: Mapping[str, Any], **options: Unpack[KerasOptions]
    ) -> None:
        shared_options: Any = dict(options)
        for alias, option in _OPTION_ALIASES.items():
            limit = make_limit_parser("[0, inf] or None")(alias, shared_options.pop(alias, None))
            if limit and shared_options.get(option) is not None:
                raise TypeError(f"{alias} is an alias of {option}: pass only one of them")
            if limit:
                shared_options[option] = limit
        super().__init__(params, defaults, **shared_options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for alias, option in _OPTION_ALIASES.items():
            if isinstance(param_group, dict) and alias in param_group:
                raise ValueError(
                    f"in a group, write {option} in place of {alias}, with None to disable it"
                )
        super().add_param_group(param_group)


class SGD(_KerasOptimizer):
    """SGD with the learning rate inside the velocity, and a linear learning rate decay.

        r = max(0, lr − decay · iterations)
        v ← momentum · v − r · g
        w ← w + v                         with nesterov, w + momentum · v − r · g

    Args:
        params: A module, parameters, or parameter groups.
        lr: The learning rate.
        momentum: The decay of the velocity. With 0, no velocity is stored.
        decay: The amount by which the learning rate decreases in each step.
        nesterov: Whether to use Nesterov momentum.
        **options: The shared options, and ``clipnorm`` and ``maxnorm``.

    >>> optimizer = schuss.classic.SGD(torch.nn.Linear(4, 2).parameters(), momentum=0.9, clipnorm=1)
    """

    algorithm = "classic.SGD"
    states = {
        "velocity": State(when="momentum", min_bits=8, former_bits=4),
        "iterations": State(shared=True, initial=0),
    }
    limits = {"decay": "[0, inf)", "iterations": "[0, inf)"}

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        velocity: Tensor | None,
        iterations: Tensor,
        *,
        lr: Tensor,
        lr_mult: Tensor,
        momentum: Tensor,
        decay: Tensor,
        nesterov: bool,
    ) -> Update:
        descent = lr_mult * (lr - decay * iterations).clamp(min=0) * g
        if velocity is not None:
            velocity = momentum * velocity - descent
            descent = descent - momentum * velocity if nesterov else -velocity
        return Update(descent, velocity=velocity, iterations=iterations + 1)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.01,
        momentum: float = 0.0,
        decay: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(params, locals(), **options)

    @property
    def iterations(self) -> int:
        """The number of finished steps. Reading it synchronizes with the device."""
        self._synchronize_counters()
        return int(self.param_groups[0]["iterations"]) if self.param_groups else 0


class RMSprop(_KerasOptimizer):
    """RMSprop with epsilon under the root.

        a ← rho · a + (1 − rho) · g²
        w ← w − lr · g / √(a + epsilon)

    Args:
        params: A module, parameters, or parameter groups.
        lr: The learning rate.
        rho: The decay of the moving averages.
        epsilon: The term added under the square root.
        **options: The shared options, and ``clipnorm`` and ``maxnorm``.

    >>> optimizer = schuss.classic.RMSprop(torch.nn.Linear(4, 2).parameters(), rho=0.95)
    """

    algorithm = "classic.RMSprop"
    states = {"square_avg": State(nonnegative=True)}
    limits = {"rho": "[0, 1]", "epsilon": "[0, inf)"}

    @staticmethod
    def rule(
        w: Tensor, g: Tensor, square_avg: Tensor, *, lr: Tensor, rho: Tensor, epsilon: Tensor
    ) -> Update:
        square_avg = rho * square_avg + (1 - rho) * g * g
        return Update(lr * g / (square_avg + epsilon).sqrt(), square_avg=square_avg)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        rho: float = 0.9,
        epsilon: float = 1e-6,
        **options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(params, locals(), **options)


class Adagrad(_KerasOptimizer):
    """Adagrad with epsilon under the root.

        a ← a + g²
        w ← w − lr · g / √(a + epsilon)

    Args:
        params: A module, parameters, or parameter groups.
        lr: The learning rate.
        epsilon: The term added under the square root.
        **options: The shared options, and ``clipnorm`` and ``maxnorm``.

    >>> optimizer = schuss.classic.Adagrad(torch.nn.Linear(4, 2).parameters(), l2=1e-4)
    """

    algorithm = "classic.Adagrad"
    states = {"sum": State(nonnegative=True)}
    limits = {"epsilon": "[0, inf)"}

    @staticmethod
    def rule(w: Tensor, g: Tensor, sum: Tensor, *, lr: Tensor, epsilon: Tensor) -> Update:
        sum = sum + g * g
        return Update(lr * g / (sum + epsilon).sqrt(), sum=sum)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.01,
        epsilon: float = 1e-6,
        **options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(params, locals(), **options)


class Adadelta(_KerasOptimizer):
    """The rule of `schuss.Adadelta`, with the names and defaults of Keras.

        a ← rho · a + (1 − rho) · g²
        u = g · √((d + epsilon) / (a + epsilon))
        d ← rho · d + (1 − rho) · u²
        w ← w − lr · u

    Args:
        params: A module, parameters, or parameter groups.
        lr: The learning rate.
        rho: The decay of the moving averages.
        epsilon: The term added under the square root.
        **options: The shared options, and ``clipnorm`` and ``maxnorm``.

    >>> optimizer = schuss.classic.Adadelta(torch.nn.Linear(4, 2).parameters(), maxnorm=3)
    """

    algorithm = "classic.Adadelta"
    states = {
        "square_avg": State(nonnegative=True, min_bits=8, former_bits=4),
        "acc_delta": State(nonnegative=True, min_bits=8, former_bits=4),
    }
    limits = {"rho": "[0, 1]", "epsilon": "[0, inf)"}

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        square_avg: Tensor,
        acc_delta: Tensor,
        *,
        lr: Tensor,
        rho: Tensor,
        epsilon: Tensor,
    ) -> Update:
        return compute_adadelta_update(g, square_avg, acc_delta, lr, rho, epsilon)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        **options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(params, locals(), **options)


sgd, rmsprop, adagrad, adadelta = SGD, RMSprop, Adagrad, Adadelta
BY_NAME: dict[str, type[Optimizer]] = {
    "sgd": sgd,
    "rmsprop": rmsprop,
    "adagrad": adagrad,
    "adadelta": adadelta,
}


def get(
    identifier: str | torch.optim.Optimizer, params: Params | None = None, **options: Any
) -> torch.optim.Optimizer:
    """Build one of these optimizers by name. An optimizer instance is returned unchanged.

    Args:
        identifier: "sgd", "rmsprop", "adagrad" or "adadelta", or an optimizer instance.
        params: A module, parameters, or parameter groups. Required with a name.
        **options: Constructor arguments. An instance must already have these values.

    >>> optimizer = schuss.classic.get("rmsprop", torch.nn.Linear(4, 2).parameters(), lr=0.01)
    >>> schuss.classic.get(optimizer) is optimizer
    True
    """
    if isinstance(identifier, torch.optim.Optimizer):
        mismatched_keys = [
            key for key, value in options.items() if not _has_default(identifier, key, value)
        ]
        if mismatched_keys:
            raise ValueError(
                f"the optimizer is already built, with different values of {mismatched_keys}: "
                "pass them to its constructor, or pass its name as identifier"
            )
        return identifier
    optimizer_class = get_optimizer_class(identifier, BY_NAME)
    if params is None:
        raise TypeError(f"get({identifier!r}) needs the parameters to optimize")
    optimizer: Optimizer = optimizer_class(params, **options)
    return optimizer


def _has_default(optimizer: torch.optim.Optimizer, key: str, value: Any) -> bool:
    default = optimizer.defaults.get(_OPTION_ALIASES.get(key, key))
    return bool((default or 0) == (value or 0))  # None and 0 both disable an option.
