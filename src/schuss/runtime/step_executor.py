"""Runs an optimizer's steps, given its parameter groups, their parsed configs and its state."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter, is_

import torch
from torch import Tensor

from schuss._locks import create_lock
from schuss.backends import BackendSelector
from schuss.backends.transfer import is_capturing
from schuss.distributed import sharding
from schuss.lowering.config import GroupConfig, StaticConfig
from schuss.options.global_norm import CONSECUTIVE_SKIPS, GRAD_NORM, SKIPPED_STEPS
from schuss.runtime import cuda_graphs, replicas
from schuss.runtime.binding.bucket import Bucket
from schuss.runtime.collective_groups import create_presence_check
from schuss.runtime.execution_info import ExecutionInfo, iter_execution_info
from schuss.runtime.flat_shards import FlatShardPlanCache
from schuss.runtime.interrupts import SigintBlocker
from schuss.runtime.parameters import OptimizerState, ParameterInfo, ParamGroup, collect_parameters
from schuss.runtime.plan import Gradients, StepPlan
from schuss.runtime.shared_state import SharedState
from schuss.runtime.state_initialization import is_state_initializing_step
from schuss.runtime.step_result import BucketMetrics, StepResult

_DOUBLE_DTYPES = (torch.float64, torch.complex128)
_get_static = attrgetter("static")
_get_capturable = attrgetter("capturable")


class StepExecutor:
    """Owns what an optimizer caches between steps: its plans and its shared state.

    A step calls `begin_step`, and then either `step`, or `step_subset` repeatedly and
    `end_subset_step`. After `synchronize`, all of it can be rebuilt from the groups and the state.
    """

    def __init__(self, backend_selector: BackendSelector) -> None:
        self.backend_selector = backend_selector
        self.lock = create_lock()
        self.skip_counts = {SKIPPED_STEPS: 0, CONSECUTIVE_SKIPS: 0}
        # `step` uses the key None. `step_subset` uses the id of the first tensor in each plan.
        self.plans: dict[int | None, StepPlan] = {}
        self._plan_keys: dict[int, int] = {}  # Maps `id(param)` to its key for `step_subset`.
        self._bucket_metrics: list[BucketMetrics] = []  # Collected by `step_subset` in this step.
        self._has_stepped_in_backward = False
        self._has_checked_replicas = False
        self.alternates_flat_shards = False  # Whether each `step` gets a different flat shard.
        self._flat_shard_plans = FlatShardPlanCache()
        self._groups: list[ParamGroup] = []
        self._configs: Sequence[GroupConfig] = []
        self._static_configs: list[StaticConfig] = []
        self._tensors_by_group: list[list[Tensor]] = []
        self._tensors: list[Tensor] = []
        self._parameters: dict[int, ParameterInfo] = {}
        self._located_parameters = self._parameters  # `locate_parameter` refreshes this.
        self._shared_state: SharedState | None = None
        self._past_execution_info: dict[int, ExecutionInfo] = {}
        self._is_capturable = False  # Whether any group is.
        self._is_captured = False  # Whether a CUDA graph is capturing this step.
        self.cuda_graph_resources = cuda_graphs.CudaGraphResources()
        self.step_result = StepResult()

    def begin_step(
        self,
        groups: Sequence[ParamGroup],
        configs: Sequence[GroupConfig],
        skip_counts: Mapping[str, int],
    ) -> bool:
        """Update the caches for `groups` and `configs`, and return whether they were outdated.

        They are outdated if the parameters or a static argument changed since the previous step.
        """
        self.skip_counts[SKIPPED_STEPS] = skip_counts[SKIPPED_STEPS]
        self.skip_counts[CONSECUTIVE_SKIPS] = skip_counts[CONSECUTIVE_SKIPS]
        self._is_captured = is_capturing()
        if self._is_captured:
            cuda_graphs.check_groups_capturable(groups, configs)
        is_changed = False
        # After a failed presence check, the ranks have bound different parameters.
        if self.step_result.presence_check.has_failed or not self._has_same_groups(groups):
            self._regroup(groups, list(map(_get_static, configs)))
            is_changed = True
        if is_changed or configs is not self._configs:
            is_changed |= self._set_configs(configs)
        if self._is_capturable and not self._is_captured:
            cuda_graphs.reserve_capture_memory(len(self._tensors))
        self._bucket_metrics = []
        return is_changed

    def _has_same_groups(self, groups: Sequence[ParamGroup]) -> bool:
        """Return whether `groups` and their parameters are the objects of the previous step."""
        if not len(groups) == len(self._groups) == len(self._tensors_by_group):
            return False
        for index, group in enumerate(groups):
            params = group["params"]
            old_params = self._tensors_by_group[index]
            if (
                group is not self._groups[index]
                or len(params) != len(old_params)
                or not all(map(is_, params, old_params))
            ):
                return False
        return True

    def _regroup(self, groups: Sequence[ParamGroup], static_configs: list[StaticConfig]) -> None:
        """Discard the current plans, and index the parameters of `groups`."""
        parameters = _index_unique_parameters(groups)
        tensors_by_group = [list(group["params"]) for group in groups]
        self.synchronize(self.skip_counts)
        if self.alternates_flat_shards:
            self._swap_flat_shard_plan(tensors_by_group, static_configs)
        else:
            self.invalidate()
        self._parameters = parameters
        self._located_parameters = parameters
        self._tensors_by_group = tensors_by_group
        self._tensors = list(chain.from_iterable(tensors_by_group))
        self._restart_rank_checks(static_configs)
        self._static_configs = static_configs
        self._groups = list(groups)

    def _set_configs(self, configs: Sequence[GroupConfig]) -> bool:
        """Store `configs`, and return whether they differ in a static argument."""
        static_configs = list(map(_get_static, configs))
        is_changed = static_configs != self._static_configs
        if is_changed:
            self.synchronize(self.skip_counts)
            self._reconfigure(static_configs)
            self._restart_rank_checks(static_configs)
        self._static_configs = static_configs  # Identical objects are faster to compare.
        self._is_capturable = any(map(_get_capturable, configs))
        self._configs = configs
        return is_changed

    def _restart_rank_checks(self, static_configs: list[StaticConfig]) -> None:
        """Create a new presence check, and let the next step compare the replicas."""
        presence_check = create_presence_check(self._parameters.values(), static_configs)
        self.step_result.presence_check = presence_check
        self._has_checked_replicas = not presence_check.presence_hashes

    def _swap_flat_shard_plan(
        self, tensors_by_group: Sequence[Sequence[Tensor]], static_configs: Sequence[StaticConfig]
    ) -> None:
        """Cache the current plan, and restore the plan of the incoming shard if it is cached."""
        if None in self.plans:
            self._flat_shard_plans.store_plan(self.plans[None], self._static_configs)
        self._discard_current_plans()
        if plan := self._flat_shard_plans.pop_plan(tensors_by_group, static_configs):
            self.plans[None] = plan

    def _reconfigure(self, static_configs: Sequence[StaticConfig]) -> None:
        """Apply new static arguments. Only parameters whose state must change are bound again."""
        self._shared_state = None
        has_dropped_bindings = [plan.reconfigure(static_configs) for plan in self.plans.values()]
        if any(has_dropped_bindings):
            self._save_execution_info()
        self.cuda_graph_resources.mark_outdated()

    def has_gradients(self) -> bool:
        """Return whether any parameter has a gradient, and begin the check across ranks.

        A rank without gradients takes no step, so it completes the check here.
        """
        has_any_gradient = False
        for tensor in self._tensors:
            if tensor.grad is not None:
                has_any_gradient = True
                break
        presence_check = self.step_result.presence_check
        if presence_check.presence_hashes:
            presence_check.begin_step()
            if not has_any_gradient:
                presence_check.check_pending_groups()
        return has_any_gradient

    def step(
        self, state: OptimizerState, on_complete: Callable[[StepResult | None], None]
    ) -> Tensor | None:
        """Update every parameter that has a gradient, and return the global norm if it is computed.

        SIGINT is deferred from the first write until `on_complete` has returned. `on_complete`
        receives None if the step only initialized the state.
        """
        plan = self.plans.get(None) or self._get_or_create_plan(None, self._parameters)
        step_result = self.step_result
        try:
            plan.prepare_step(self._configs, state)  # Invalid input raises here.
            if (
                step_result.presence_check.pending_groups
                and not plan.execution_list.begins_with_global_reduction
            ):
                step_result.presence_check.check_pending_groups()
            has_nonzero_lr = self._shared_state and self._configs[0].scalars["lr"]
            if not has_nonzero_lr and self._is_state_initializing_step(plan, state):
                plan.commit_state(state)
                self.invalidate()  # The first real step must copy the weights into the state.
                on_complete(None)
                return None
            if not (self._has_checked_replicas or self._is_captured):
                self._check_replicas(plan)
            shared_state = self._prepare_shared_state(plan)
            for operation in plan.execution_list.reduction_operations:
                operation.run()
            with SigintBlocker():
                plan.run_update(state)
                shared_state.advance(step_result)
                step_result.end_step(self._static_configs, plan.bucket_metrics)
                on_complete(step_result)
        finally:
            plan.release_step_inputs()
        step_result.warn_about_nonfinite()
        norm = step_result.global_values.get(GRAD_NORM)
        return None if norm is None else _cast_reported_norm(norm, plan.active_buckets)

    def _is_state_initializing_step(self, plan: StepPlan, state: OptimizerState) -> bool:
        learning_rates = map(self._get_learning_rate, self._configs)
        all_reduce_any = partial(self._all_reduce_any, plan)
        return is_state_initializing_step(state, learning_rates, plan.grads, all_reduce_any)

    def _check_replicas(self, plan: StepPlan) -> None:
        """Under `share_work`, compare the ranks' tensors in the first step of these groups."""
        bindings = [binding for _, binding in sorted(plan.bindings.by_index.items())]
        if replicated := replicas.find_replicated_bindings(bindings):
            # Ranks that lack these gradients must raise first.
            self.step_result.presence_check.check_pending_groups()
            replicas.check_replicas_are_equal(replicated)
        self._has_checked_replicas = True

    def step_subset(self, state: OptimizerState, grads: Gradients) -> None:
        """Update the parameters in `grads`, in time independent of the number of other parameters.

        Parameters that first appear in the same call share a plan from then on.
        """
        new_ids = [param_id for param_id in grads if param_id not in self._plan_keys]
        self._plan_keys.update((param_id, new_ids[0]) for param_id in new_ids)
        grads_by_plan: dict[int, dict[int, Tensor | None]] = defaultdict(dict)
        for param_id, grad in grads.items():
            grads_by_plan[self._plan_keys[param_id]][param_id] = grad
        # Create all plans first, so that each has its members even if an earlier one raises.
        plans = [self._get_or_create_plan(key, subset) for key, subset in grads_by_plan.items()]
        for plan, plan_grads in zip(plans, grads_by_plan.values(), strict=True):
            try:
                with torch.no_grad():
                    plan.prepare_step(self._configs, state, plan_grads)
                    self._prepare_shared_state(plan)
                    with SigintBlocker():
                        plan.run_update(state)
            finally:
                plan.release_step_inputs()
            may_run_again = len(plan_grads) < len(plan.parameters)
            self._bucket_metrics += (
                map(BucketMetrics.copy, plan.bucket_metrics)
                if may_run_again
                else plan.bucket_metrics
            )

    def end_subset_step(self, state: OptimizerState, updated: Collection[Tensor]) -> StepResult:
        """Finish a step of `step_subset` calls, which updated the parameters in `updated`.

        This advances the shared state, and the EMA of parameters that had no gradient.
        """
        if any(static.idle_state_keys for static in self._static_configs):
            idle_grads = {
                param_id: None
                for param_id, parameter in self._parameters.items()
                if parameter.tensor not in updated and state.get(parameter.tensor)
            }
            self.step_subset(state, idle_grads)
        if self._shared_state:
            self._shared_state.advance(self.step_result)
        self.step_result.end_step(self._static_configs, self._bucket_metrics)
        self._has_stepped_in_backward = True
        return self.step_result

    def consume_backward_step(self) -> bool:
        """Return whether a backward pass has taken a step since the previous call."""
        has_stepped = self._has_stepped_in_backward
        self._has_stepped_in_backward = False
        return has_stepped

    def get_parameter_info(self, tensor: Tensor) -> ParameterInfo | None:
        """Return the position of `tensor` in the groups as of the last `begin_step`, or None."""
        return self._parameters.get(id(tensor))

    def locate_parameter(
        self, groups: Sequence[ParamGroup], tensor: Tensor
    ) -> ParameterInfo | None:
        """Return the current position of `tensor` in `groups`, or None if it is not in them.

        The groups are searched only if the cached position is outdated.
        """
        if (cached := self._located_parameters.get(id(tensor))) and cached.group_index < len(
            groups
        ):
            group_params = groups[cached.group_index]["params"]
            if (
                cached.index_in_group < len(group_params)
                and group_params[cached.index_in_group] is tensor
            ):
                return cached
        self._located_parameters = {
            id(parameter.tensor): parameter for parameter in collect_parameters(groups)
        }
        return self._located_parameters.get(id(tensor))

    def synchronize(self, skip_counts: Mapping[str, int]) -> Mapping[str, int]:
        """Write the device's current shared state into the groups, and return the skip counts."""
        self.skip_counts.update({key: skip_counts[key] for key in self.skip_counts})
        if self._shared_state:
            self._shared_state.synchronize()
        return self.skip_counts

    def invalidate(self) -> None:
        """Drop every reference to optimizer state. The next step rebuilds all from the groups."""
        self._discard_current_plans()
        self._flat_shard_plans.clear()

    def _discard_current_plans(self) -> None:
        self._save_execution_info()
        self.plans = {}
        self._plan_keys = {}
        self._shared_state = None
        self._groups = []
        self.cuda_graph_resources.mark_outdated()

    def _save_execution_info(self) -> None:
        """Keep the execution info, so that `report()` still works after bindings are dropped."""
        self._past_execution_info = {
            param_id: info
            for param_id, info in self.get_execution_info().items()
            if param_id in self._parameters
        }

    def get_execution_info(self) -> dict[int, ExecutionInfo]:
        """Return how each parameter was last updated, by `id(param)`."""
        return self._past_execution_info | dict(
            chain.from_iterable(map(iter_execution_info, self.plans.values()))
        )

    def _get_or_create_plan(self, key: int | None, param_ids: Iterable[int]) -> StepPlan:
        """Return the plan under `key`. If it is missing, create it for `param_ids`."""
        if key not in self.plans:
            parameters = sorted(
                map(self._parameters.__getitem__, param_ids), key=attrgetter("global_index")
            )
            self.plans[key] = StepPlan(
                parameters, self._static_configs, self.backend_selector, self.step_result
            )
        return self.plans[key]

    def _all_reduce_any(self, plan: StepPlan, flag: bool) -> bool:
        """Return whether `flag` is set on any rank that holds a shard of `plan`'s parameters."""
        mesh_groups = plan.global_reducer.mesh_groups
        presence_check = self.step_result.presence_check
        presence_check.check_pending_groups()
        local_count = torch.tensor(float(flag), device="cpu")
        (count,) = sharding.sum_across_shards(
            [(local_count, mesh_groups)], mesh_groups, presence_check.all_reduce
        )
        return bool(count)

    def _get_learning_rate(self, config: GroupConfig) -> float | Tensor:
        """Return a tensor `lr` only in the first step, where reading it may synchronize."""
        lr_tensor = config.tensor_scalars.get("lr")
        if lr_tensor is None or lr_tensor.is_meta or self._shared_state:
            return config.scalars["lr"]
        return lr_tensor

    def _prepare_shared_state(self, plan: StepPlan) -> SharedState:
        """Reset the step result, and copy the shared state to the buckets."""
        buckets = plan.active_buckets
        device = plan.global_reducer.device
        if self._shared_state is None:
            with torch.inference_mode(False), torch.no_grad():
                self._shared_state = SharedState(
                    self._groups,
                    self._configs,
                    self.skip_counts,
                    buckets,
                    device,
                    self.backend_selector,
                )
        self.step_result.begin_step(plan.parameters, device, self._configs[0])
        if self._is_captured:
            self.cuda_graph_resources.retain_buckets(
                buckets, self._configs, self._shared_state, self.step_result.skipped_step_norms
            )
        if self._shared_state.tables:
            self._shared_state.copy_to_buckets(self._configs, buckets)
        return self._shared_state


def _index_unique_parameters(groups: Sequence[ParamGroup]) -> dict[int, ParameterInfo]:
    """Return the parameters by `id(param)`, and raise if one is in several groups."""
    parameters = {id(parameter.tensor): parameter for parameter in collect_parameters(groups)}
    for group_index, group in enumerate(groups):
        for tensor in group["params"]:
            if (first_occurrence := parameters[id(tensor)]).group_index != group_index:
                raise ValueError(
                    f"{first_occurrence} is in group {group_index} too. "
                    "Put each parameter in only one group"
                )
    return parameters


def _cast_reported_norm(norm: Tensor, buckets: Sequence[Bucket]) -> Tensor:
    """Return `norm` in float32, unless a weight with a gradient has double precision."""
    for bucket in buckets:
        if bucket.has_gradients and bucket.bindings[0].weight.dtype in _DOUBLE_DTYPES:
            return norm
    return norm.float()
