"""Recognizes the step by which torch.distributed.checkpoint makes an optimizer create state."""

from collections.abc import Callable, Iterable

from torch import Tensor

from schuss.runtime.parameters import OptimizerState
from schuss.runtime.plan import has_parameter_state


def is_state_initializing_step(
    state: OptimizerState,
    learning_rates: Iterable[float | Tensor],
    grads: Iterable[Tensor | None],
    all_reduce_any: Callable[[bool], bool] = bool,
) -> bool:
    """Return whether this is a first step in which every learning rate and gradient is zero.

    Args:
        state: The optimizer's state. Once it exists, the other arguments are not read.
        learning_rates: One for each group.
        grads: One for each parameter. Reading them synchronizes.
        all_reduce_any: Combines a flag over the ranks, if `grads` are local shards.
    """
    if has_parameter_state(state) or any(learning_rates):
        return False
    present_grads = [grad for grad in grads if grad is not None]
    has_nonzero_grad = any(grad.is_meta or grad.any() for grad in present_grads)
    return not all_reduce_any(has_nonzero_grad) and bool(present_grads)
