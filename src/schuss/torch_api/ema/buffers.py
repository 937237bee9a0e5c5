"""A module's buffers, such as batch norm's statistics: their average, and keeping them safe.

The average is one flat tensor, in the state of one weight, where every checkpoint finds it.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from schuss._torch_internals import is_persistent_buffer
from schuss._warnings import emit_warning
from schuss.groups import clean_name
from schuss.lowering.config import GroupConfig
from schuss.options.averaging import Averaging
from schuss.runtime.parameters import OptimizerState, ParameterState, ParamGroup
from schuss.runtime.step_result import StepResult
from schuss.state.allocator import StateAllocator
from schuss.state.keys import EMA_BUFFERS, EMA_BUFFERS_STEPS
from schuss.torch_api.checkpoint.metadata import TRAINING_BUFFERS
from schuss.torch_api.ema import swapping

_saved_training_values = weakref.WeakKeyDictionary[nn.Module, weakref.ref[Tensor]]()
"""For each module, the `TRAINING_BUFFERS` of the optimizer that last entered evaluation mode."""


def _iter_buffers(module: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Yield each dense buffer with its module and name, sorted so that the order is stable."""
    for _, owner in sorted(module.named_modules(), key=lambda item: clean_name(item[0])):
        for name, buffer in sorted(owner.named_buffers(recurse=False)):
            if type(buffer) is Tensor and buffer.layout == torch.strided:
                yield owner, name, buffer


def _list_averaged_buffers(module: nn.Module) -> list[Tensor]:
    buffers = _iter_buffers(module)
    return [
        buffer
        for owner, name, buffer in buffers
        if buffer.is_floating_point() and is_persistent_buffer(owner, name)
    ]


def _find_state_entry(state: OptimizerState) -> ParameterState | None:
    return next(
        (entry for entry in state.values() if type(entry) is dict and EMA_BUFFERS in entry), None
    )


def update_buffer_ema(
    module: nn.Module,
    groups: Sequence[ParamGroup],
    configs: Sequence[GroupConfig],
    state: OptimizerState,
    step_result: StepResult | None,
) -> None:
    """Update the buffers' EMA with the options of the first group that has an EMA.

    If `step_result` is None, only create the state.
    """
    pairs = zip(groups, configs, strict=True)
    averaged = ((group, config) for group, config in pairs if config.static.get_option(Averaging))
    weights = (
        (param, config)
        for group, config in averaged
        for param in group["params"]
        if param.requires_grad
    )
    first_param, config = next(weights, (None, None))
    averaging = config.static.get_option(Averaging) if config else None
    if not (config and averaging and (buffers := _list_averaged_buffers(module))):
        return
    if step_result and step_result.is_skipped():
        return
    dtype = (
        torch.float64 if any(buffer.dtype == torch.float64 for buffer in buffers) else torch.float32
    )
    current_values = torch.cat(
        [buffer.reshape(-1).to(buffers[0].device, dtype) for buffer in buffers]
    )
    average, steps = _ensure_ema_state(
        _find_state_entry(state) or state[first_param], current_values
    )
    if step_result is None:
        return

    def get_scalar(name: str) -> Any:
        return (
            config.tensor_scalars[name].reshape(()).to(current_values)
            if name in config.tensor_scalars
            else config.scalars[name]
        )

    count = averaging.increment_count(steps, get_scalar)
    updated = torch.where(
        averaging.is_update_step(count, get_scalar),
        averaging.update_average(average, current_values, count, get_scalar),
        average,
    )
    new_average = torch.where(steps == 0, current_values, updated)
    average.copy_(step_result.select_unless_skipped(new_average, average))
    steps.copy_(step_result.select_unless_skipped(count, steps))


@torch.inference_mode(False)  # The state must be usable outside inference mode.
def _ensure_ema_state(entry: ParameterState, current_values: Tensor) -> tuple[Tensor, Tensor]:
    if EMA_BUFFERS in entry and entry[EMA_BUFFERS].shape != current_values.shape:
        # A restart is safe: it gives the values that the buffers would have without an EMA.
        emit_warning(
            "schuss: the module's buffers have changed in size, so their average starts again"
        )
        del entry[EMA_BUFFERS]
    if EMA_BUFFERS not in entry:
        entry.update(
            {
                EMA_BUFFERS: StateAllocator(current_values.device).clone_tensor(current_values),
                EMA_BUFFERS_STEPS: current_values.new_zeros(()),
            }
        )
    entry.update({key: entry[key].to(current_values) for key in (EMA_BUFFERS, EMA_BUFFERS_STEPS)})
    return entry[EMA_BUFFERS], entry[EMA_BUFFERS_STEPS]


def save_training_values(module: nn.Module | None, state: OptimizerState) -> None:
    """Copy the buffers into the state, if their average has been initialized."""
    entry = _find_state_entry(state)
    if module is None or not (entry and entry[EMA_BUFFERS_STEPS]):
        return
    buffers = [buffer for buffer, _ in _split_by_buffer(module, entry[EMA_BUFFERS])]
    reference = _saved_training_values.get(module)
    values = reference() if reference else None  # If so, the buffers hold another's average.
    if values is None:
        values = torch.cat([buffer.reshape(-1).to(entry[EMA_BUFFERS]) for buffer in buffers])
    entry[TRAINING_BUFFERS] = values
    _saved_training_values[module] = weakref.ref(values)


def write_averages(module: nn.Module | None, state: OptimizerState) -> None:
    for buffer, average, _ in _list_swapped(module, state):
        _write_if_changed(buffer, average.to(buffer))


def restore_training_values(
    module: nn.Module | None, state: OptimizerState, *, keep_overwritten: bool
) -> None:
    """Undo `write_averages`. A buffer that was overwritten may stay, and become its average."""
    for buffer, average, training_value in _list_swapped(module, state):
        if not keep_overwritten or swapping.holds_rounded(buffer, average):
            _write_if_changed(buffer, training_value.to(buffer))
        elif not swapping.are_equal(buffer, training_value):
            average.copy_(buffer)
    if entry := _find_state_entry(state):
        entry.pop(TRAINING_BUFFERS, None)


def list_training_values(
    module: nn.Module | None, state: OptimizerState
) -> list[tuple[Tensor, Tensor]]:
    """Return each buffer that holds its average, with its training value if that differs."""
    return [
        (buffer, training_value)
        for buffer, average, training_value in _list_swapped(module, state)
        if swapping.holds_rounded(buffer, average)
        and not swapping.are_equal(buffer, training_value)
    ]


def _list_swapped(
    module: nn.Module | None, state: OptimizerState
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """In evaluation mode, return each buffer with its average and its training value."""
    entry = _find_state_entry(state)
    if module is None or not entry or TRAINING_BUFFERS not in entry:
        return []
    if sum(map(Tensor.numel, _list_averaged_buffers(module))) != len(entry[TRAINING_BUFFERS]):
        return []  # They were resized. The next step restarts their average, with a warning.
    averages = _split_by_buffer(module, entry[EMA_BUFFERS])
    training_values = [value for _, value in _split_by_buffer(module, entry[TRAINING_BUFFERS])]
    return [(*pair, value) for pair, value in zip(averages, training_values, strict=True)]


def _split_by_buffer(module: nn.Module, values: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return each averaged buffer with its view of the flat tensor `values`."""
    buffers = _list_averaged_buffers(module)
    sizes = [buffer.numel() for buffer in buffers]
    if sum(sizes) != len(values):
        raise ValueError("the module's buffers have changed in size since they were averaged")
    return [
        (buffer, view.view(buffer.shape))
        for buffer, view in zip(buffers, values.split(sizes), strict=True)
    ]


@contextmanager
def preserve_buffers(module: nn.Module | None) -> Iterator[None]:
    """Restore each buffer's tensor object and its values after the block."""
    buffers = () if module is None else _iter_buffers(module)
    snapshots = [(owner, name, buffer, buffer.detach().clone()) for owner, name, buffer in buffers]
    try:
        yield
    finally:
        for owner, name, buffer, values in snapshots:
            setattr(owner, name, buffer)
            _write_if_changed(buffer, values)


def _write_if_changed(buffer: Tensor, values: Tensor) -> None:
    """Only if they differ, since a constant may be an expanded view, or be needed by autograd."""
    if not (buffer.is_meta or torch.equal(buffer, values)):
        with torch.inference_mode(buffer.is_inference()), torch.no_grad():
            buffer.resize_as_(values).copy_(values)
