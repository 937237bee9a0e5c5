"""A parameter group that records the multiplier included in its learning rate."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


class ScaledGroup(dict[str, Any]):
    """A group from `param_groups`, whose ``lr`` is ``base_lr * lr_mult``.

    Other libraries' optimizers need the product. A schuss optimizer separates the two again, so
    that a scheduler which assigns one ``lr`` to all groups cannot erase the multiplier. They are
    attributes because an extra key would end up in other libraries' checkpoints.
    """

    def __init__(self, items: Mapping[str, Any], base_lr: float | Tensor, lr_mult: float) -> None:
        super().__init__(items, lr=base_lr * lr_mult)
        self._base_lr = base_lr
        self._lr_mult = lr_mult

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # Unpickling another library's optimizer must not need schuss.

    def extract_lr_mult(self, default_lr_mult: float) -> dict[str, Any]:
        """Return a copy with the multiplier moved from ``lr`` to ``lr_mult``.

        The effective learning rate is preserved, even if ``lr`` was edited after construction.
        """
        group = dict(self)
        for key in group.keys() & {"lr", "initial_lr"}:
            if group[key] == self._base_lr * self._lr_mult:
                group[key] = self._base_lr  # Exact, which the division is not.
            elif self._lr_mult:
                group[key] = group[key] / self._lr_mult
            else:
                return dict(self)
        group["lr_mult"] = group.get("lr_mult", default_lr_mult) * self._lr_mult
        return group
