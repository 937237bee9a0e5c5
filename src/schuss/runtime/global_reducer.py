"""Computes global reductions, such as the gradient norm, over all parameters, buckets and ranks."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from schuss.backends.eager import reduce_dims
from schuss.backends.launcher import get_widest_float, upload_to_device
from schuss.compiler.program import GlobalReduction
from schuss.distributed import sharding
from schuss.distributed.gradient_presence import GradientPresenceCheck
from schuss.options.global_norm import GRAD_NORM
from schuss.rules.declaration import Rule
from schuss.runtime.binding.bucket import Bucket
from schuss.runtime.step_result import GlobalValues, StepResult


def get_reduction_key(rule: Rule | None, name: str) -> Hashable:
    """Return a key in `GlobalValues`. The gradient norm spans all rules, and others span one."""
    return name if name == GRAD_NORM else (rule, name)


class _PartialKey(NamedTuple):
    """Identifies the partial results that can be reduced together."""

    is_sharded: tuple[bool, ...]  # For each mesh group, whether its ranks hold different partials.
    reduction: Hashable  # From `get_reduction_key`.
    kind: str


@dataclass(frozen=True)
class GlobalReducer:
    """The device and the ranks on which the global reductions of one plan are computed."""

    parameter_count: int
    device: torch.device
    mesh_groups: Sequence[sharding.MeshDimGroup]


class GlobalReductionRunner:
    """Computes the global reductions that end one phase, for the buckets' current gradients."""

    def __init__(
        self,
        reducer: GlobalReducer,
        reductions: Sequence[tuple[Bucket, GlobalReduction]],
        step_result: StepResult,
    ) -> None:
        self._reducer = reducer
        self._step_result = step_result
        # A column of a bucket's device scalars holds its partials, and then receives the result.
        sources: dict[_PartialKey, list[tuple[Bucket, Tensor]]] = defaultdict(list)
        targets: list[tuple[Hashable, Tensor, torch.device]] = []
        for bucket, reduction in reductions:
            column = bucket.launcher.device_scalars_by_name[reduction.name]
            key = get_reduction_key(bucket.static.rule, reduction.name)
            targets.append((key, column, column.device))
            if bucket.has_gradients:
                sharding_groups = bucket.get_reduction_groups(reduction.reduced_axes)
                is_sharded = tuple(group in sharding_groups for group in reducer.mesh_groups)
                sources[_PartialKey(is_sharded, key, reduction.kind)].append((bucket, column))
        self._sources = sorted(sources.items(), key=lambda item: item[0].is_sharded)
        # A result is missing if none of the rule's parameters has a gradient.
        computed_keys = {key.reduction for key in sources}
        self._targets = [target for target in targets if target[0] in computed_keys]

    def run(self) -> None:
        """Reduce the per-parameter partials in the device scalars, and write the results back."""
        step_result = self._step_result
        presence_check = step_result.presence_check
        local_values: list[tuple[_PartialKey, Tensor]] = []
        norms = None  # For each parameter. Sums of its shards' norms suffice to find a NaN.
        for key, columns in self._sources:
            partials = self._gather_partials(columns)
            local_values.append((key, _reduce_partials(key.kind, partials)))
            if key.reduction == GRAD_NORM:
                norms = partials if norms is None else norms + partials
        if mesh_groups := self._reducer.mesh_groups:
            values, norms = _reduce_across_ranks(local_values, norms, mesh_groups, presence_check)
        else:
            values = {key.reduction: value for key, value in local_values}
        if presence_check.pending_groups:  # The reduction did not involve every mesh group.
            presence_check.check_pending_groups()
        step_result.global_values |= values
        if norms is not None:
            step_result.record_gradient_norms(norms)
        for reduction_key, column, device in self._targets:
            column.copy_(upload_to_device(values[reduction_key], device))

    def _gather_partials(self, columns: Sequence[tuple[Bucket, Tensor]]) -> Tensor:
        """Return the partials in parameter order, so that results do not depend on buckets."""
        device = self._reducer.device
        parameter_count = self._reducer.parameter_count
        if len(columns[0][0].bindings) == parameter_count:
            return _mask_partials(*columns[0])
        partials = torch.zeros(parameter_count, dtype=get_widest_float(device), device=device)
        for bucket, column in columns:
            indices = upload_to_device(bucket.device_indices, device)
            partials.index_copy_(
                0, indices, upload_to_device(_mask_partials(bucket, column), device)
            )
        return partials


def _mask_partials(bucket: Bucket, column: Tensor) -> Tensor:
    """Return `column` with 0 for each parameter of `bucket` that has no gradient."""
    if bucket.gradient_mask is None:
        return column
    return torch.where(upload_to_device(bucket.gradient_mask, column.device), column, 0.0)


def _reduce_partials(kind: str, partials: Tensor) -> Tensor:
    if kind == "norm" and partials.dtype == torch.float64:
        return torch.linalg.vector_norm(partials)  # type: ignore[no-any-return]
    return reduce_dims(kind, partials, (0,), partials.dtype)[0]


def _reduce_across_ranks(
    local_values: Sequence[tuple[_PartialKey, Tensor]],
    norms: Tensor | None,
    mesh_groups: Sequence[sharding.MeshDimGroup],
    presence_check: GradientPresenceCheck,
) -> tuple[GlobalValues, Tensor | None]:
    """Return the global values, and the sum of `norms` over all ranks."""
    terms: list[tuple[Tensor, Sequence[sharding.MeshDimGroup]]] = []
    for key, value in local_values:
        summand = value.square() if key.kind == "norm" else value
        terms.append((summand, list(compress(mesh_groups, key.is_sharded))))
    if norms is not None:
        terms.append((norms, mesh_groups))
    reduced_terms = sharding.sum_across_shards(terms, mesh_groups, presence_check.all_reduce)
    if norms is not None:
        norms = reduced_terms.pop()

    sums: dict[tuple[Hashable, str], Any] = defaultdict(float)
    for (key, _), value in zip(local_values, reduced_terms, strict=True):
        sums[key.reduction, key.kind] += value
    global_values = {
        reduction: value.sqrt() if kind == "norm" else value
        for (reduction, kind), value in sums.items()
    }
    return global_values, norms
