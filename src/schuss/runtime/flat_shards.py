"""Supports DeepSpeed, which calls `step()` once for each flat shard and swaps the groups between.

Without a cache, each of those calls would bind its tensors and build its kernel tables again.
"""

from collections.abc import Hashable, Sequence

from torch import Tensor

from schuss.lowering.config import StaticConfig
from schuss.runtime.plan import StepPlan


class FlatShardPlanCache:
    """Holds the plans of the flat shards that are not currently in the optimizer's groups."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, StepPlan] = {}

    def store_plan(self, plan: StepPlan, static_configs: Sequence[StaticConfig]) -> None:
        """Keep `plan`, which was configured with `static_configs`, until its shard returns."""
        tensors_by_group: list[list[Tensor]] = [[] for _ in static_configs]
        for parameter in plan.parameters:
            tensors_by_group[parameter.group_index].append(parameter.tensor)
        self._plans[_make_plan_key(tensors_by_group, static_configs)] = plan

    def pop_plan(
        self, tensors_by_group: Sequence[Sequence[Tensor]], static_configs: Sequence[StaticConfig]
    ) -> StepPlan | None:
        """Remove and return the plan for these tensors and static arguments, if there is one."""
        return self._plans.pop(_make_plan_key(tensors_by_group, static_configs), None)

    def clear(self) -> None:
        self._plans.clear()


def _make_plan_key(
    tensors_by_group: Sequence[Sequence[Tensor]], static_configs: Sequence[StaticConfig]
) -> Hashable:
    """Identify tensors by `id`, which is safe because a cached plan keeps its tensors alive."""
    tensor_ids = tuple(tuple(map(id, tensors)) for tensors in tensors_by_group)
    return tensor_ids, tuple(static_configs)
