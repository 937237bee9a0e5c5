"""Adagrad."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register
from schuss.optimizers.decay import add_l2_penalty
from schuss.optimizers.width_factors import compute_adam_width_factors


@register
class Adagrad(Optimizer):
    """Divides the gradient by the square root of its summed squares, as `torch.optim.Adagrad`.

        g ← g + weight_decay · w
        sum ← sum + g²
        w ← w − lr / (1 + (step − 1) · lr_decay) · g / (√sum + eps)

    From Duchi, Hazan and Singer, JMLR 12 (2011).

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        lr_decay: How fast the learning rate decays with the step count.
        weight_decay: The coefficient of the L2 penalty, which is added to the gradient.
        initial_accumulator_value: The initial value of the sum of squared gradients.
        eps: Added to the denominator for numerical stability.
        foreach: Accepted for compatibility with torch. It has no effect.
        maximize: Maximize the objective instead of minimizing it.
        differentiable: Must be False. Accepted for compatibility with torch.
        fused: Accepted for compatibility with torch. It has no effect.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.Adagrad(torch.nn.Embedding(100, 8, sparse=True).parameters(), lr=0.1)
    """

    states = {"sum": State(initial="initial_accumulator_value", nonnegative=True)}
    limits = dict.fromkeys(("lr_decay", "initial_accumulator_value", "eps"), "[0, inf)")

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        sum: Tensor,
        *,
        step: Tensor,
        lr: Tensor,
        lr_decay: Tensor,
        weight_decay: Tensor,
        eps: Tensor,
    ) -> Update:
        g = add_l2_penalty(g, w, weight_decay)
        sum = sum + g * g
        step_size = lr / (1 + (step - 1) * lr_decay)
        return Update(step_size * g / (sum.sqrt() + eps), sum=sum)

    @staticmethod
    def width_factors(group: Mapping[str, Any], outputs: float, inputs: float) -> dict[str, float]:
        return compute_adam_width_factors(group, outputs, inputs) | {
            "initial_accumulator_value": outputs**-2
        }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)

    def share_memory(self) -> None:
        """Create all state and move it to shared memory, for training in several processes."""
        for group in self.param_groups:
            for param in group["params"]:
                self.set_state(param)
                # As in torch, each worker counts its own steps.
                for key in self.state[param].keys() - {"step"}:
                    self.state[param][key].share_memory_()
