"""The metrics that the callbacks of all frameworks log."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from schuss.language import Optimizer


def get_learning_rates(optimizer: Optimizer) -> list[Any]:
    """Return each group's effective learning rate. Call this before the scheduler steps."""
    return [group["lr"] * group["lr_mult"] for group in optimizer.param_groups]


def collect_metrics(optimizer: Optimizer, learning_rates: Sequence[Any]) -> dict[str, float]:
    """Return the metrics of the last step, keyed by their names in the log."""
    metrics: dict[str, float] = {}
    if optimizer.grad_norm is not None:
        metrics["grad_norm"] = optimizer.grad_norm.item()
        metrics["skipped_steps"] = optimizer.skipped_steps
    for index, (group, lr) in enumerate(zip(optimizer.param_groups, learning_rates, strict=False)):
        key = f"lr/{group.get('name', index)}"
        if key in metrics:  # Two groups have the same name.
            key = f"{key}/{index}"
        metrics[key] = float(lr)
    with suppress(RuntimeError):  # The last step ran without track_stats.
        for name, row in optimizer.stats().items():
            metrics |= {f"{key}/{name}": row[key] for key in ("grad_norm", "weight_norm", "ratio")}
    return {f"schuss/{key}": value for key, value in metrics.items()}
