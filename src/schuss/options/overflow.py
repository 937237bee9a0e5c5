"""Skips, on the device, a step in which a `GradScaler` has found an overflow."""

from schuss.options.base import Option, TraceContext

FOUND_INF = "found_inf"
"""The optimizer attribute that the scaler sets, and the scalar that is inf after an overflow."""


class Overflow(Option):
    """Has no key. It is enabled for each step in which a scaler passes `found_inf`."""

    keys = {}

    def before_rule(self, step: TraceContext) -> None:
        """Skip the step if the scaler found an overflow. No gradient is inspected here."""
        step.skip_unless_finite(step.load_hyperparameter(FOUND_INF))
