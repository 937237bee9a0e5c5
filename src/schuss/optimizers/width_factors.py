"""The µP scaling factors of rules whose update size does not depend on the gradient's scale."""

from collections.abc import Mapping
from typing import Any


def compute_lion_width_factors(
    group: Mapping[str, Any], outputs: float, inputs: float
) -> dict[str, float]:
    """Return the µP factors of a rule that is invariant to the scale of the gradient."""
    return {"lr": 1 / inputs}


def compute_adam_width_factors(
    group: Mapping[str, Any], outputs: float, inputs: float
) -> dict[str, float]:
    """Return the µP factors of such a rule with an `eps`, which must scale with the gradient."""
    return {"lr": 1 / inputs, "eps": 1 / outputs}
