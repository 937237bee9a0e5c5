"""Schedule-Free AdamW."""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.width_factors import compute_adam_width_factors

_UNSUPPORTED_OPTION_REASONS = {
    "cautious": "its update includes an interpolation towards z, which must not be masked",
    "max_weight_norm": "it would clip the training weights y, and not the average x",
    "ema_decay": "eval() already gives an average of the weights",
}


def _compute_average_lerp_weight(group: Mapping[str, Any]) -> float:
    """Return the interpolation weight s for which the average is x = y + s · (z − y)."""
    return 1 - 1 / float(group["betas"][0])


@register
class ScheduleFreeAdamW(Optimizer):
    """AdamW with averaging in place of momentum and a schedule (Defazio et al., arXiv 2405.15682).

        z ← z − lr · (g / (√v̂ + eps) + weight_decay · y)
        x ← (1 − c) · x + c · z           c = a / (the sum of a over all steps so far)
        y = β1 · x + (1 − β1) · z         a = step^r · (the largest lr so far)^weight_lr_power

    In training mode the model's weights are y. `eval()` replaces them with the average x, which
    you should evaluate and save, and `train()` restores y. Call `train()` before the first step
    too. Loading weights into the model during a run resets x, y and z to those weights.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate, which needs no schedule.
        betas: β1 interpolates between z and x, and β2 is the decay rate of the second moment.
        eps: Added to the denominator for numerical stability.
        weight_decay: The weight decay coefficient. The decay is computed at y.
        warmup_steps: The number of steps over which the learning rate rises linearly to `lr`.
        r: The exponent of the step count in each step's averaging weight a.
        weight_lr_power: The exponent of the learning rate in each step's averaging weight a.
        foreach: Accepted for compatibility with the `schedulefree` package. It has no effect.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.ScheduleFreeAdamW(torch.nn.Linear(4, 2), warmup_steps=100)
    >>> optimizer.train()
    >>> optimizer.eval()
    """

    states = {
        "z": State(initial="weight"),
        "exp_avg_sq": State(nonnegative=True),
        "k": State(shared="group", initial=0),
        **dict.fromkeys(("weight_sum", "lr_max"), State(shared="group")),
        "train_mode": State(shared=True, initial=False),
    }
    limits = {
        "betas": ("(0, 1)", "[0, 1)"),
        **dict.fromkeys(
            ("eps", "warmup_steps", "r", "weight_lr_power", "k", "weight_sum", "lr_max"), "[0, inf)"
        ),
    }
    implicit_average: ClassVar[Any] = "z", _compute_average_lerp_weight
    width_factors = staticmethod(compute_adam_width_factors)

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        z: Tensor,
        exp_avg_sq: Tensor,
        k: Tensor,
        weight_sum: Tensor,
        lr_max: Tensor,
        *,
        step: Tensor,
        lr: Tensor,
        lr_mult: Tensor,
        betas: tuple[Tensor, Tensor],
        eps: Tensor,
        weight_decay: Tensor,
        warmup_steps: Tensor,
        r: Tensor,
        weight_lr_power: Tensor,
    ) -> Update:
        beta1, beta2 = betas
        k = k + 1
        lr = lr * (k / warmup_steps).clamp(max=1)
        lr_max = lr_max.maximum(lr)
        weight = k**r * lr_max**weight_lr_power
        weight_sum = weight_sum + weight
        c = torch.where(weight_sum > 0, weight / weight_sum, 0.0)

        v = beta2 * exp_avg_sq + (1 - beta2) * g * g
        descent = lr * lr_mult * g / ((v / (1 - beta2**step)).sqrt() + eps)
        decay = lr * lr_mult * weight_decay
        # y receives this fraction of z's update, so x does not have to be stored.
        z_fraction = 1 - beta1 * (1 - c)
        return Update(
            c * (w - z) + z_fraction * descent,
            decay=z_fraction * decay,
            z=z - (descent + decay * w),
            exp_avg_sq=v,
            k=k,
            weight_sum=weight_sum,
            lr_max=lr_max,
        )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)

    @staticmethod
    def check_group(group: Mapping[str, Any]) -> None:
        for option, reason in _UNSUPPORTED_OPTION_REASONS.items():
            if group[option] is not None and group[option] is not False:
                raise ValueError(f"{option} has no meaning in ScheduleFreeAdamW: {reason}")

    def check_step(self, group: Mapping[str, Any]) -> None:
        if group.get("cautious_decay") and group.get("algorithm") in (None, self.algorithm):
            raise ValueError(
                "cautious_decay needs decoupled decay of the weight alone, and that of "
                "ScheduleFreeAdamW moves z too"
            )


@register
class AdamWScheduleFree(ScheduleFreeAdamW):
    """`schuss.ScheduleFreeAdamW`, under the name for which frameworks call `train` and `eval`."""
