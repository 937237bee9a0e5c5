"""Creates a weight's state, or converts existing state to the format, strides and device needed."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from schuss.compiler.axis_mapping import ALL_DIMS
from schuss.compiler.program import Axes, Buffer, Shape
from schuss.distributed import sharding
from schuss.distributed.work_group import WorkGroup, tag_with_owner
from schuss.lowering.layout import Layout
from schuss.lowering.trace import get_compute_dtype
from schuss.options.averaging import LARGEST_COUNT
from schuss.rules.declaration import evaluate_state_field
from schuss.runtime.binding import legacy_state
from schuss.runtime.binding.state_converter import FLOAT32_FORMAT, StateConverter
from schuss.runtime.binding.step_counter import (
    ensure_step_counter,
    has_placeholder_copies,
    is_accelerator_counter,
    parse_step_count,
)
from schuss.runtime.parameters import ParameterState
from schuss.state.allocator import StateAllocator
from schuss.state.keys import (
    EMA,
    RESIDUAL,
    ROUNDING_ERROR,
    STEP,
    WEIGHT,
    get_storage_keys,
    infer_stored_format,
)

_PLACEHOLDER_SHAPE = (0,)  # for state that is stored under another key, or on another rank


class StateBuilder:
    """Builds the state dict that `layout` needs from `entry`, which it does not modify.

    A tensor of `entry` that already has the required form is reused without a copy.
    """

    def __init__(
        self,
        converter: StateConverter,
        layout: Layout,
        entry: Mapping[str, Any],
        scalars: Mapping[str, float],
    ) -> None:
        self._converter = converter
        self._layout = layout
        self._scalars = scalars
        self._declarations = layout.static.state_declarations
        self._allocator = converter.allocator
        for name in layout.state_formats:
            entry = legacy_state.unpack_legacy_state(
                converter, entry, name, self._declarations[name]
            )
        self._old_state = entry
        self._new_state = {
            key: value for key, value in entry.items() if key not in (RESIDUAL, ROUNDING_ERROR)
        }
        self._stored_formats = {
            name: infer_stored_format(entry, name)
            for name in (*layout.state_formats, *layout.custom_state_shapes)
        }
        self._completed_steps: float = 0
        self._has_placeholder_copies = False

    def build_state(self, work_group: WorkGroup | None, owner_rank: int) -> ParameterState:
        """Return the new state dict. `owner_rank` stores the state that only extern calls use."""
        layout = self._layout
        has_state = any(self._stored_formats.values()) or STEP in self._old_state
        if has_state:
            self._check_state_complete()
        if layout.has_step_count:
            self._build_step_counter(has_state)
        for name in sorted(
            layout.state_formats, key=lambda name: bool(self._declarations[name].relative_to)
        ):
            self._build_weight_shaped_state(name)  # Relative state follows its reference.
        self._add_legacy_placeholders()
        for name, shape in layout.custom_state_shapes.items():
            self._build_custom_shaped_state(name, shape, work_group, owner_rank)
        for buffer in layout.weight_format.get_buffers(WEIGHT)[1:]:
            residual = self._allocator.move_tensor(self._build_residual(buffer), layout.strides)
            self._set_tensor(buffer.name, residual, layout.spec.shape)
        return self._new_state

    def _set_tensor(self, key: str, local: Tensor, shape: Shape, dims: Axes = ALL_DIMS) -> None:
        """Store the shard `local` under `key`, as a DTensor of `shape` if the weight is one."""
        self._new_state[key] = self._converter.wrap_shard(
            local, shape, self._old_state.get(key), dims
        )

    def _check_state_complete(self) -> None:
        """Raise if the existing state lacks a tensor that the rule always keeps."""
        rule = self._layout.static.rule
        for name, declaration in {STEP: rule.step_state, **rule.states}.items():
            if name == STEP:
                is_missing = STEP not in self._old_state
            else:
                is_missing = name in self._stored_formats and not self._stored_formats[name]
            if not is_missing:
                continue
            is_left_to_first_step = (
                name in self._layout.weight_copy_names
                and parse_step_count(self._old_state.get(STEP, 1)) == 0
            )
            if declaration and not (declaration.when or is_left_to_first_step):
                raise ValueError(
                    f"the state has no {name!r}. Restore it, or delete optimizer.state[parameter]"
                )

    def _build_step_counter(self, has_state: bool) -> None:
        """Validate or create the step counter.

        Reading a counter on an accelerator synchronizes, so it is read only if weight copies depend
        on it.
        """
        old_step = self._old_state.get(STEP)
        if self._layout.weight_copy_names or not is_accelerator_counter(
            old_step, self._allocator.device
        ):
            self._completed_steps = parse_step_count(self._old_state.get(STEP, int(has_state)))
            self._has_placeholder_copies = has_placeholder_copies(self._completed_steps)
            self._new_state[STEP] = ensure_step_counter(
                old_step, self._completed_steps, self._allocator
            )

    def _get_initial_value(self, name: str, shape: Shape, dims: Axes) -> Tensor | float:
        """Return the declared initial value of the state `name`: a number or a local shard."""
        initial = self._declarations[name].initial
        if initial == STEP:  # An existing EMA does not warm up again.
            has_ema = self._stored_formats.get(EMA)
            return min(self._completed_steps or 0, LARGEST_COUNT) if has_ema else 0
        if isinstance(initial, str):
            return self._converter.weight if initial == WEIGHT else self._scalars[initial]
        if not callable(initial):
            return initial
        value = evaluate_state_field(initial, shape, dict(self._layout.static.arguments))
        if not isinstance(value, Tensor) or value.shape != shape:
            raise TypeError(
                f"the initial value of state {name!r} must be a tensor of shape {shape}"
            )
        return cast(Tensor, sharding.extract_shard_like(value, self._converter.param, dims))

    def _build_weight_shaped_state(self, name: str) -> None:
        """Create, reuse or convert the state `name`, which has the weight's shape."""
        converter = self._converter
        layout = self._layout
        source = self._stored_formats[name]
        target = layout.state_formats[name]
        if source is None or (name in layout.weight_copy_names and self._has_placeholder_copies):
            initial = self._get_initial_value(name, layout.spec.shape, ALL_DIMS)
            tensors = converter.create_buffers(initial, target, layout.strides, self._new_state)
        elif converter.are_formats_compatible(name, source, target):
            tensors = converter.fetch_buffers(self._old_state, name, source)
        else:
            values = converter.read_as_float(
                self._old_state, name, self._declarations[name].relative_to
            )
            tensors = converter.encode_values(values, target, layout.strides, self._new_state)
        tensors = converter.move_buffers(tensors, target, layout.strides)
        for key in get_storage_keys(name) - {buffer.name for buffer in target.get_buffers(name)}:
            self._new_state.pop(key, None)
        for buffer, tensor in zip(target.get_buffers(name), tensors, strict=True):
            self._set_tensor(buffer.name, tensor, converter.get_buffer_shape(buffer))

    def _add_legacy_placeholders(self) -> None:
        """Add an empty tensor for each legacy key that the current formats do not use.

        From a flattened checkpoint, torch loads only the keys that `optimizer.state` has.
        """
        for key in legacy_state.get_legacy_keys(self._layout):
            if key in self._new_state:
                continue
            if self._is_placeholder(key):
                self._new_state[key] = self._old_state[key]
            else:
                self._new_state[key] = self._allocator.allocate_empty(
                    _PLACEHOLDER_SHAPE, torch.float32
                )

    def _is_placeholder(self, key: str) -> bool:
        return getattr(self._old_state.get(key), "shape", None) == _PLACEHOLDER_SHAPE

    def _build_custom_shaped_state(
        self, name: str, shape: Shape, work_group: WorkGroup | None, owner_rank: int
    ) -> None:
        """Create or convert the state `name`, whose `shape` differs from the weight's.

        If only extern calls use it, ranks other than `owner_rank` store a placeholder.
        """
        axes = self._layout.traced.custom_state_axes[name]
        dims = self._layout.get_dim_mask(axes)
        dtype = get_compute_dtype(self._converter.weight.dtype)
        local_shape = self._layout.get_local_shape(axes) if axes else shape
        owner_group = work_group if axes is None else None
        # A scalar or a factor of rows is small, and a kernel reads each of its values many times.
        is_broadcast = not shape or (
            axes is not None and local_shape != self._layout.spec.local_shape
        )
        allocator = StateAllocator(self._allocator.device) if is_broadcast else self._allocator
        # The count of an EMA restarts together with the EMA.
        is_reset = self._has_placeholder_copies and self._declarations[name].initial == STEP
        has_old_values = self._stored_formats[name] and not is_reset
        if owner_group and owner_group.rank != owner_rank:
            if has_old_values and not self._is_placeholder(name):
                # All ranks must raise the same error.
                self._validate_custom_shaped_state(name, shape, local_shape, dims)
            values = self._allocator.allocate_empty(_PLACEHOLDER_SHAPE, dtype)
        elif has_old_values:
            values = self._validate_custom_shaped_state(name, shape, local_shape, dims)
            values = allocator.move_tensor(values.to(dtype))
        else:
            values = allocator.allocate_empty(local_shape, dtype)
            values[...] = self._get_initial_value(name, shape, dims)
        self._set_tensor(name, values, shape, dims)
        if owner_group:
            self._new_state[name] = tag_with_owner(self._new_state[name], owner_rank)

    def _validate_custom_shaped_state(
        self, name: str, shape: Shape, local_shape: Shape, dims: Axes
    ) -> Tensor:
        """Return the local shard of the existing state `name`, or raise if it is unusable."""
        tensor = self._old_state.get(name)
        converter = self._converter
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided and tensor.shape == shape:
            local: Tensor = sharding.extract_shard_like(tensor, converter.param, dims)
            if (
                local.shape == local_shape
                and local.is_floating_point()
                and converter.has_data(local)
            ):
                return local
        raise ValueError(f"state {name!r} must be a float tensor of shape {shape}")

    def _build_residual(self, buffer: Buffer) -> Tensor:
        """Return the residual of compensated rounding: existing, converted, or else zero."""
        converter = self._converter
        old_state = self._old_state
        strides = self._layout.strides
        if buffer.name in old_state:
            residual = legacy_state.decode_legacy_residual(old_state[buffer.name], converter.param)
            return converter.get_validated_buffer({buffer.name: residual}, buffer)
        if ROUNDING_ERROR not in old_state:
            return converter.allocate_zeros(buffer, strides)
        exact_weight = converter.weight.float() + converter.read_as_float(old_state, ROUNDING_ERROR)
        floats = converter.encode_values(exact_weight, FLOAT32_FORMAT, strides, old_state)
        rounded, residual = converter.convert_buffers(
            floats, FLOAT32_FORMAT, self._layout.weight_format, strides, old_state
        )
        return residual * (rounded == converter.weight)  # A residual must be below half an ULP.
