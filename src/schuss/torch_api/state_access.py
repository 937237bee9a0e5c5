"""Reads and writes a parameter's state as plain float tensors, whatever its storage."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from schuss.distributed import sharding
from schuss.options.averaging import LARGEST_COUNT
from schuss.rules.hyperparameters import OutOfRangeError
from schuss.runtime.binding.bound_parameter import BoundParameter, create_binding
from schuss.runtime.binding.state_converter import StateConverter
from schuss.runtime.binding.step_counter import (
    ZERO_WITH_COPIES,
    has_placeholder_copies,
    parse_step_count,
)
from schuss.runtime.parameters import OptimizerState, ParameterInfo, ParameterState, ParamGroup
from schuss.runtime.step_executor import StepExecutor
from schuss.state.keys import EMA, EMA_STEPS, STEP, get_storage_keys, infer_stored_format
from schuss.state.quantization import RelativeInt4Format
from schuss.torch_api.param_groups.parser import ParamGroupParser


@dataclass(frozen=True)
class StateAccess:
    """A view of an optimizer's state, for use while the executor's lock is held."""

    groups: Sequence[ParamGroup]
    state: OptimizerState
    group_parser: ParamGroupParser
    executor: StepExecutor

    def read_state(self, tensor: Tensor) -> dict[str, Tensor]:
        """Return the dequantized state of the parameter `tensor`, or {} if it has none."""
        parameter = self._get_parameter_info(tensor)
        if not self.state.get(tensor):
            return {}
        binding = self._create_binding(parameter, self.state[tensor])
        layout = binding.layout
        converter = StateConverter(tensor, binding.weight, self.executor.backend_selector)
        entry = binding.gather_state()
        result = {STEP: entry[STEP]} if layout.has_step_count else {}
        result |= {key: entry[key] for key in layout.custom_state_shapes}
        for name in layout.state_formats:
            values = converter.read_as_float(
                binding.entry, name, layout.static.state_declarations[name].relative_to
            )
            result[name] = sharding.wrap_shard_like(values, tensor, layout.spec.shape)
        return binding.offload_copies(result)

    def write_state(self, tensor: Tensor, values: Mapping[str, Tensor | float]) -> None:
        """Store `values` in the state of the parameter `tensor`, in the configured formats."""
        parameter = self._get_parameter_info(tensor)
        binding = self._create_binding(parameter, self.state.get(tensor, {}))
        state_names = [
            *([STEP] if binding.layout.has_step_count else []),
            *binding.layout.state_formats,
            *binding.layout.custom_state_shapes,
        ]
        for name in values.keys() - state_names:
            raise ValueError(f"{parameter} has no state {name!r}, only {state_names}")
        values = {**self._read_dependent_states(binding, values), **values}
        replaced_keys = {key for name in values for key in get_storage_keys(name)}
        entry = {key: value for key, value in binding.entry.items() if key not in replaced_keys}
        entry |= {
            key: binding.allocator.clone_tensor(value) if isinstance(value, Tensor) else value
            for key, value in values.items()
        }
        placeholder_names = self._find_placeholder_copies(binding)
        if EMA in placeholder_names & values.keys() and EMA_STEPS in entry.keys() - values.keys():
            # Skip the warm-up, whose low decay would discard this explicit average.
            period = self.groups[parameter.group_index].get("ema_every") or 1
            entry[EMA_STEPS] = torch.full_like(entry[EMA_STEPS], LARGEST_COUNT // period * period)
        placeholder_names -= values.keys()
        deferred_keys: set[str] = set()  # The first step initializes these.
        has_copies = EMA_STEPS in values or placeholder_names != set(
            binding.layout.weight_copy_names
        )
        if has_copies and parse_step_count(entry[STEP]) == 0:
            entry[STEP] = ZERO_WITH_COPIES
            deferred_keys.update(*map(get_storage_keys, placeholder_names))
        if converted := self._create_binding(parameter, entry).entry:
            self.state[tensor].clear()
            self.state[tensor].update(
                {key: value for key, value in converted.items() if key not in deferred_keys}
            )

    def _read_dependent_states(
        self, binding: BoundParameter, names: Collection[str]
    ) -> dict[str, Tensor]:
        """Return the states that are stored relative to one of `names`, to keep their values."""
        tensor = binding.parameter.tensor
        result = {}
        converter = StateConverter(tensor, binding.weight, self.executor.backend_selector)
        for name, state_format in binding.layout.state_formats.items():
            if isinstance(state_format, RelativeInt4Format) and state_format.reference in names:
                values = converter.read_as_float(binding.entry, name, state_format.reference)
                result[name] = sharding.wrap_shard_like(values, tensor, binding.layout.spec.shape)
        return result

    def _find_placeholder_copies(self, binding: BoundParameter) -> set[str]:
        """Return the states that start as a copy of the weight, and are not initialized yet."""
        entry = self.state.get(binding.parameter.tensor, {})
        copy_names = binding.layout.weight_copy_names
        return {
            name
            for name in copy_names
            if not infer_stored_format(entry, name) or has_placeholder_copies(entry.get(STEP, 1))
        }

    def _get_parameter_info(self, tensor: Tensor) -> ParameterInfo:
        if parameter := self.executor.locate_parameter(self.groups, tensor):
            return parameter
        raise ValueError("this tensor is not among the optimizer's parameters")

    def _create_binding(self, parameter: ParameterInfo, entry: ParameterState) -> BoundParameter:
        group = self.groups[parameter.group_index]
        try:
            config = self.group_parser.parse_group(group, parameter.group_index)
        except OutOfRangeError:  # Only a step rejects such a value.
            config = self.group_parser.parse_group(group, strict=False)
        return create_binding(parameter, config, entry, self.executor.backend_selector)
