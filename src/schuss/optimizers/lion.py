"""Lion."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.width_factors import compute_lion_width_factors


@register
class Lion(Optimizer):
    """Steps by the sign of an interpolated momentum (Chen et al., arXiv 2302.06675).

        w ← w · (1 − lr · weight_decay) − lr · sign(β1 · m + (1 − β1) · g)
        m ← β2 · m + (1 − β2) · g

    Every element moves by exactly `lr`, so start from a third to a tenth of AdamW's `lr`, and
    multiply `weight_decay` by the inverse of that factor.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: β1 is the coefficient of the momentum m in the update's direction, and β2 is the
            decay rate of m.
        weight_decay: The coefficient of decoupled weight decay.
        decoupled_weight_decay: Decouple the weight decay from the learning rate too: each step
            removes the fraction `weight_decay · lr / initial_lr` of a weight, where `initial_lr` is
            the constructor's `lr`. `weight_decay` must then be below 1.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.Lion(torch.nn.Linear(4, 2), lr=3e-4, weight_decay=0.1)
    """

    states = {"exp_avg": State(min_bits=8, former_bits=4)}
    limits = {"betas": ("[0, 1]", "[0, 1]"), "decay_reference_lr": "[0, inf)"}
    width_factors = staticmethod(compute_lion_width_factors)

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        exp_avg: Tensor,
        *,
        lr: Tensor,
        betas: tuple[Tensor, Tensor],
        weight_decay: Tensor,
        decoupled_weight_decay: bool,
        decay_reference_lr: Tensor,
    ) -> Update:
        beta1, beta2 = betas
        if decoupled_weight_decay:
            weight_decay = weight_decay / decay_reference_lr
        direction = (beta1 * exp_avg + (1 - beta1) * g).sign()
        exp_avg = beta2 * exp_avg + (1 - beta2) * g
        return Update(lr * direction, decay=lr * weight_decay, exp_avg=exp_avg)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        # Copy a tensor lr to a float, because a scheduler modifies the tensor in place.
        defaults = dict(
            locals(), decay_reference_lr=lr.sum().item() if isinstance(lr, Tensor) else lr
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def check_group(group: Mapping[str, Any]) -> None:
        if not group["decoupled_weight_decay"]:
            return
        weight_decay = group["weight_decay"]
        reference_lr = group["decay_reference_lr"]
        if reference_lr == 0:
            raise ValueError(
                "decoupled_weight_decay divides by the constructor's lr, which is 0. Pass the peak "
                "lr, and warm it up with a scheduler"
            )
        # A large lr alone is not an error: a range test raises it until the run diverges.
        if weight_decay >= 1 and weight_decay * group["lr"] >= reference_lr:
            raise ValueError(
                "with decoupled_weight_decay=True, weight_decay is the fraction of each weight "
                f"that a step removes, so {weight_decay:g} would erase the weights. Pass "
                f"weight_decay={weight_decay * reference_lr:g} for the equivalent decay, or omit "
                "decoupled_weight_decay"
            )
