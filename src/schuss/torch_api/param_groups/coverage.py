"""Detects parameters that were added to the module, or replaced, after the optimizer was built."""

import weakref
from collections.abc import Sequence

from torch import nn

from schuss.runtime.parameters import ParamGroup
from schuss.torch_api.warnings import format_names


def _get_names_by_id(module: nn.Module) -> dict[int, str]:
    return {id(param): name for name, param in module.named_parameters()}


class ModuleCoverage:
    """Checks that the optimizer still holds the parameters of its module.

    Args:
        module: The module that the optimizer was given, if any.
        covers_module: Whether the module itself was passed as `params`. Otherwise it was passed as
            `model=`, and a new parameter that replaces none may belong to another optimizer.
    """

    def __init__(self, module: nn.Module | None = None, *, covers_module: bool = False) -> None:
        self._module = None if module is None else weakref.ref(module)
        self._covers_module = covers_module
        self._initial_names = {} if module is None else _get_names_by_id(module)
        self._completed_steps = 0
        self._checked_counts: set[tuple[int, int]] = set()  # Of gradients and of groups.

    def check_if_due(self, groups: Sequence[ParamGroup], last_gradient_count: int) -> None:
        """Call `check_parameters` only in the steps that need it, since it walks the module.

        A replaced parameter stops receiving gradients, so a check is due when the previous step
        had a new number of gradients. So is one after `add_param_group`. Steps 1, 2, 4, 8, ... are
        checked too, which finds additions.
        """
        step_number = self._completed_steps + 1
        counts = last_gradient_count, len(groups)
        if step_number.bit_count() == 1 or counts not in self._checked_counts:
            self.check_parameters(groups)
            self._checked_counts.add(counts)
        self._completed_steps = step_number

    def check_parameters(self, groups: Sequence[ParamGroup]) -> None:
        """Raise if a new parameter of the module has a gradient, but is in no group."""
        module = None if self._module is None else self._module()
        if module is None:
            return
        optimized_ids = {id(param) for group in groups for param in group["params"]}
        names = _get_names_by_id(module)
        if not self._covers_module and (optimized_ids & names.keys()) - self._initial_names.keys():
            # The optimizer was given its new parameters, so any others belong to another one.
            self._initial_names = names
        # A new parameter can reuse the id of a freed one, so the name must match too. References
        # would keep replaced weights alive, and weak ones would make `swap_tensors` raise.
        initial_ids = {param_id for param_id, _ in names.items() & self._initial_names.items()}
        known_ids = optimized_ids | initial_ids
        missing_names = [
            repr(name)
            for name, param in module.named_parameters()
            if param.grad is not None and id(param) not in known_ids
        ]
        if not missing_names:
            return
        removed_ids = (optimized_ids & self._initial_names.keys()) - names.keys()
        if self._covers_module or removed_ids:
            raise RuntimeError(
                f"{type(module).__name__} has parameters that were replaced or added after the "
                f"optimizer was built, and would never be updated: {format_names(missing_names)}. "
                "Build the optimizer after changing the model, or pass them to add_param_group()"
            )
