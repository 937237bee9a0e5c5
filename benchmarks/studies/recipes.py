"""Each optimizer's configuration, and its search grids in tuning order."""

from collections.abc import Mapping
from typing import Any

from torch import nn

import schuss
from benchmarks.studies.search import SearchGrid, Setting

BASELINE = "AdamW"
MAX_GRAD_NORM = 1.0
OTHER_ROLES = ("embedding", "head", "vector")
_FORWARDED_KEYS = ("lr", "weight_decay", "base_width")


def _build_search_grids(lr: float, warmup: float) -> dict[str, SearchGrid]:
    """Return the grids. `lr` and `weight_decay` apply to the hidden matrices.

    `warmup` is a fraction of the run.
    """
    return dict(
        lr=SearchGrid.for_learning_rate(lr),
        embedding=SearchGrid.for_learning_rate(0.032),
        head=SearchGrid.for_learning_rate(0.008),
        vector=SearchGrid.for_learning_rate(0.016),
        beta1=SearchGrid((0.3, 0.6, 0.8, 0.9, 0.95, 0.98, 0.99), 0.9),
        warmup=SearchGrid((0.002, 0.008, 0.025, 0.05, 0.1, 0.2, 0.4, 0.7), warmup),
        weight_decay=SearchGrid((0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0), 0.1),
        beta2=SearchGrid((0.8, 0.9, 0.95, 0.99, 0.999, 0.9999), 0.99),
    )


SEARCH_GRIDS: Mapping[str, Mapping[str, SearchGrid]] = {
    BASELINE: _build_search_grids(lr=0.008, warmup=0.1),
    "Muon": _build_search_grids(lr=0.02, warmup=0.025),
}


def build_options(name: str, setting: Setting) -> dict[str, Any]:
    """Return the optimizer's arguments. A role that `setting` omits uses the default `lr`."""
    betas = setting["beta1"], setting["beta2"]
    muon_options = dict(
        momentum=betas[0], adamw_betas=betas, ns_coefficients="polar_express", split="auto"
    )
    role_lrs = {role: setting[role] for role in OTHER_ROLES if role in setting}
    return dict(
        dict(betas=betas) if name == BASELINE else muon_options,
        **{key: setting[key] for key in _FORWARDED_KEYS if key in setting},
        overrides={
            f"role:{role}": {"lr": lr, "weight_decay": 0.0} for role, lr in role_lrs.items()
        },
        max_grad_norm=MAX_GRAD_NORM,
    )


def build_optimizer(name: str, model: nn.Module, setting: Setting) -> schuss.Optimizer:
    """Return the optimizer `name` for `model`, configured by `setting`."""
    return schuss.create(name, model, **build_options(name, setting))


def build_schedule(setting: Setting, steps: int) -> schuss.schedules.Schedule:
    """Return a linear decay over `steps`, with the warm-up fraction of `setting`."""
    return schuss.schedules.linear(steps, warmup_steps=round(setting["warmup"] * steps))
