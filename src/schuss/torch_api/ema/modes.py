"""Training mode and evaluation mode: which of the training weights and their average a model holds.

In evaluation mode, the record of each group that has an average holds `EVALUATION`, and the state
of each swapped parameter holds `TRAINING_WEIGHT`. No other state changes, so a switch is exact.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from schuss.distributed import sharding
from schuss.runtime.binding.state_converter import StateConverter
from schuss.runtime.binding.step_counter import has_placeholder_copies
from schuss.runtime.interrupts import SigintBlocker
from schuss.runtime.parameters import ParameterInfo, ParamGroup, collect_parameters
from schuss.state.allocator import StateAllocator
from schuss.state.keys import EMA, STEP, infer_stored_format
from schuss.torch_api.algorithm import Algorithm
from schuss.torch_api.checkpoint.metadata import (
    EVALUATION,
    METADATA,
    TRAINING_WEIGHT,
    AverageSource,
    get_evaluation,
    set_evaluation,
)
from schuss.torch_api.ema import buffers, swapping
from schuss.torch_api.registry import get_algorithm_or_default
from schuss.torch_api.state_access import StateAccess

TRAIN_MODE = "train_mode"
"""The group key in which an algorithm with an `implicit_average` shows the mode."""


def get_average_key(group: ParamGroup, optimizer_class: type[Algorithm]) -> str | None:
    """Return the name of the state from which the average of `group` is computed, if it has one."""
    if evaluation := get_evaluation(group):
        return evaluation.key
    if implicit_average := get_algorithm_or_default(group, optimizer_class).implicit_average:
        return implicit_average[0]
    return None if group.get("ema_decay") is None else EMA


def is_training(groups: Sequence[ParamGroup], optimizer_class: type[Algorithm]) -> bool:
    """Return whether no group is in evaluation mode."""
    for group in groups:
        if EVALUATION in group.get(METADATA, ()):
            return False
        if optimizer_class.implicit_average and not group.get(TRAIN_MODE, True):
            return False
    return True


@dataclass(frozen=True)
class ModeSwitch:
    """Switches the mode. All tensors in here are local shards."""

    access: StateAccess
    module: nn.Module | None  # Set with ema_buffers.

    def enter_evaluation(self) -> None:
        """Save the training weights in the state, and write the averages into the model."""
        state = self.access.state
        sources = [self._get_source(group) for group in self.access.groups]
        averaged = list(self.iter_averaged())
        for parameter, source in averaged:
            self.read_state(parameter, source.key, check_only=True)
        shards = [sharding.get_local_tensor(parameter.tensor) for parameter, _ in averaged]
        saved = {}
        for (parameter, _), shard_copy in zip(averaged, swapping.iter_copies(shards), strict=True):
            param = parameter.tensor
            group = self.access.groups[parameter.group_index]
            allocator = StateAllocator(
                shard_copy.device, self.access.group_parser.get_state_device(group)
            )
            saved[param] = sharding.wrap_shard_like(
                allocator.offload_tensor(shard_copy), param, param.shape
            )
        with SigintBlocker():
            buffers.save_training_values(self.module, state)
            for param, weight in saved.items():
                state[param][TRAINING_WEIGHT] = weight
            self._set_mode(sources)
            self.write_averages()

    def write_averages(self) -> None:
        """In evaluation mode, write the averages into the model, whatever it holds."""
        buffers.write_averages(self.module, self.access.state)
        swapped = self._list_swapped()
        swapping.set_weights((p.tensor, self.compute_average(p, source)) for p, source in swapped)

    def enter_training(self, *, keep_overwritten: bool = True) -> None:
        """Restore the training weights. An overwritten weight stays, and becomes its average."""
        state = self.access.state
        overwritten = self.find_overwritten() if keep_overwritten else {}
        restored = self._list_restorable(overwritten)
        derived = [
            (parameter, source)
            for parameter, source in self.iter_averaged()
            if self._lacks_training_weights(self.access.groups[parameter.group_index])
        ]
        for parameter, source in derived:
            self.read_state(parameter, source.key, check_only=True)
        # A model that was saved in training mode holds the training weights, and no new values.
        is_new = [
            not swapping.are_equal(sharding.get_local_tensor(p), self._read_saved(p))
            for p in overwritten
        ]
        is_new = reduce_any(is_new, list(overwritten))
        with SigintBlocker():
            buffers.restore_training_values(self.module, state, keep_overwritten=keep_overwritten)
            swapping.set_weights(restored)
            swapping.set_weights((p.tensor, self._derive_weight(p, s)) for p, s in derived)
            for entry in state.values():
                if isinstance(entry, dict):
                    entry.pop(TRAINING_WEIGHT, None)
            self._set_mode(None)
            for (param, key), restarts in zip(overwritten.items(), is_new, strict=True):
                if restarts:
                    self.access.write_state(param, {key: param})

    def find_overwritten(self) -> dict[Tensor, str]:
        """Return the parameters that no longer hold their average, with its state key.

        For sharded parameters this is a collective call.
        """
        swapped = self._list_swapped()
        differs = []
        for parameter, source in swapped:
            shard = sharding.get_local_tensor(parameter.tensor)
            average = self.compute_average(parameter, source)
            differs.append(
                not swapping.holds_rounded(shard, average)
                and not swapping.holds_renormalized(shard, average)
            )
        differs = reduce_any(differs, [parameter.tensor for parameter, _ in swapped])
        pairs = zip(swapped, differs, strict=True)
        return {p.tensor: source.key for (p, source), is_different in pairs if is_different}

    def list_training_values(self) -> list[tuple[Tensor, Tensor]]:
        """Return each weight and buffer that holds its average, with its training value."""
        restorable = self._list_restorable(self.find_overwritten())
        return restorable + buffers.list_training_values(self.module, self.access.state)

    def _list_restorable(self, overwritten: dict[Tensor, str]) -> list[tuple[Tensor, Tensor]]:
        """Return each swapped parameter that is not in `overwritten`, with its training weight."""
        params = (parameter.tensor for parameter, _ in self._list_swapped())
        return [(param, self._read_saved(param)) for param in params if param not in overwritten]

    def iter_averaged(self) -> Iterator[tuple[ParameterInfo, AverageSource]]:
        """Yield the parameters whose average has been initialized. A frozen one has no state."""
        sources = [self._get_source(group) for group in self.access.groups]
        for parameter in collect_parameters(self.access.groups):
            source = sources[parameter.group_index]
            entry = self.access.state.get(parameter.tensor, {})
            if source and infer_stored_format(entry, source.key):
                with parameter.annotate_errors():
                    is_initialized = not has_placeholder_copies(entry.get(STEP, 1))
                if is_initialized:
                    yield parameter, source

    def read_training_weight(self, param: Tensor) -> Tensor:
        is_swapped = TRAINING_WEIGHT in self.access.state[param]
        return self._read_saved(param) if is_swapped else sharding.get_local_tensor(param)

    def compute_average(self, parameter: ParameterInfo, source: AverageSource) -> Tensor:
        values = self.read_state(parameter, source.key)
        if source.share is None:
            return values
        return interpolate_unfused(
            self.read_training_weight(parameter.tensor), values, source.share
        )

    def _list_swapped(self) -> list[tuple[ParameterInfo, AverageSource]]:
        sources = [get_evaluation(group) for group in self.access.groups]
        return [
            (parameter, source)
            for parameter in collect_parameters(self.access.groups)
            if (source := sources[parameter.group_index])
            and TRAINING_WEIGHT in self.access.state.get(parameter.tensor, ())
        ]

    def _get_source(self, group: ParamGroup) -> AverageSource | None:
        if evaluation := get_evaluation(group):
            return evaluation
        optimizer_class = get_algorithm_or_default(group, self.access.group_parser.optimizer_class)
        if optimizer_class.implicit_average:
            key, compute_share = optimizer_class.implicit_average
            return AverageSource(key, compute_share(group))
        return None if group.get("ema_decay") is None else AverageSource(EMA)

    def _lacks_training_weights(self, group: ParamGroup) -> bool:
        """Earlier releases and other libraries save an implicit average without them."""
        is_implicit = get_algorithm_or_default(
            group, self.access.group_parser.optimizer_class
        ).implicit_average
        return bool(is_implicit and not group[TRAIN_MODE] and not get_evaluation(group))

    def _derive_weight(self, parameter: ParameterInfo, source: AverageSource) -> Tensor:
        """Invert `compute_average`, up to rounding."""
        assert source.share is not None
        values = self.read_state(parameter, source.key)
        inverse_share = source.share / (source.share - 1)
        return interpolate_unfused(
            sharding.get_local_tensor(parameter.tensor), values, inverse_share
        )

    def read_state(self, parameter: ParameterInfo, key: str, *, check_only: bool = False) -> Tensor:
        """Return the state `key` as floats. With `check_only`, only validate it."""
        param = parameter.tensor
        entry = self.access.state[param]
        converter = StateConverter(
            param, sharding.get_local_tensor(param), self.access.executor.backend_selector
        )
        with parameter.annotate_errors():
            if check_only and (stored := infer_stored_format(entry, key)):
                return converter.fetch_buffers(entry, key, stored)[0]
            return converter.read_as_float(entry, key)

    def _read_saved(self, param: Tensor) -> Tensor:
        saved: Tensor = sharding.get_local_tensor(self.access.state[param][TRAINING_WEIGHT])
        return saved.to(sharding.get_local_tensor(param).device)

    def _set_mode(self, sources: Sequence[AverageSource | None] | None) -> None:
        """Record evaluation mode with a source for each group, or training mode with None."""
        for index, group in enumerate(self.access.groups):
            set_evaluation(group, sources[index] if sources else None)
            if self.access.group_parser.optimizer_class.implicit_average:
                group[TRAIN_MODE] = sources is None


def interpolate_unfused(start: Tensor, end: Tensor, share: float) -> Tensor:
    """`lerp` in separately rounded operations, whose result is the same on every device."""
    start = start.to(torch.promote_types(end.dtype, torch.float32))
    return (end - start).mul_(share).add_(start)


def reduce_any(flags: Sequence[bool], params: Sequence[Tensor]) -> list[bool]:
    """Return for each parameter whether its flag is set on any rank that holds a part of it."""
    tensors = [torch.tensor(float(flag), device="cpu") for flag in flags]
    pairs = zip(tensors, params, strict=True)
    sharding.all_reduce_partials(
        (flag, "max", sharding.get_mesh_groups(param)) for flag, param in pairs
    )
    return [bool(flag) for flag in tensors]
