"""Validates one parameter and collects its kernel arguments, without changing the optimizer."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from schuss._torch_internals import (
    get_dtensor_specs,
    get_sparse_indices,
    has_own_storage,
    is_fsdp1_shard,
)
from schuss._warnings import emit_warning
from schuss.backends import BackendSelector, newton_schulz
from schuss.backends.host_memory import is_offloaded
from schuss.backends.launcher import Int64Array, get_address, get_widest_float
from schuss.compiler.graph import SIZE_PREFIX
from schuss.compiler.program import AXES, Axes, Shape
from schuss.distributed import sharding
from schuss.distributed.work_group import WorkGroup
from schuss.lowering.config import GroupConfig, StaticConfig
from schuss.lowering.layout import Layout, ParameterSpec, compute_layout
from schuss.lowering.sparse_options import check_sparse_options
from schuss.options.share_work import ShareWork
from schuss.runtime.binding.legacy_state import has_absolute_blocks
from schuss.runtime.binding.output_head import has_int4_state, unpack_head_state
from schuss.runtime.binding.state_builder import StateBuilder
from schuss.runtime.binding.state_converter import StateConverter
from schuss.runtime.binding.step_counter import parse_step_count, select_count_dtype
from schuss.runtime.gradients.codec import QuantizedValues
from schuss.runtime.parameters import ParameterInfo, ParameterState
from schuss.state.allocator import StateAllocator
from schuss.state.keys import STEP, WEIGHT
from schuss.state.memory import (
    compute_contiguous_strides,
    copy_with_strides,
    get_address_ranges,
    has_strides,
    has_valid_storage,
)
from schuss.state.noise import OFFSET_SCALAR, SEED_SCALAR
from schuss.state.quantization import QUANTIZED_FORMATS


@dataclass(eq=False)
class BoundParameter:
    """A validated parameter, with its layout and its state in the form that kernels need.

    `entry` is the parameter's state dict. It enters `optimizer.state` when the step commits.
    """

    parameter: ParameterInfo
    weight: Tensor  # the local shard
    layout: Layout
    entry: ParameterState
    allocator: StateAllocator
    work_group: WorkGroup | None = None  # the ranks among which extern calls are divided
    owner_rank: int = 0  # the rank of `work_group` that runs this weight's extern calls
    update_order: int = 0  # weights that overlap are updated one after another
    sparse_rows: Tensor | None = None  # with a sparse gradient, the only rows that can change
    sparse_dims: int = 1  # the number of leading dimensions that `sparse_rows` indexes

    @cached_property
    def state(self) -> ParameterState:
        """The tensors of `entry` that a step reads or writes."""
        layout = self.layout
        formats = {WEIGHT: layout.weight_format, **layout.state_formats}
        keys = [
            buffer.name for name, format in formats.items() for buffer in format.get_buffers(name)
        ]
        keys.remove(WEIGHT)
        keys += layout.custom_state_shapes
        if layout.has_step_count:
            keys.append(STEP)
        return {key: self.entry[key] for key in keys}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The local shards of the weight and the state, by the program's buffer names."""
        local_state = {key: sharding.get_local_tensor(value) for key, value in self.state.items()}
        return {WEIGHT: self.weight} | local_state

    @cached_property
    def addresses(self) -> dict[str, int]:
        return {name: get_address(tensor) for name, tensor in self.tensors.items()}

    @cached_property
    def address_ranges(self) -> Int64Array:
        return get_address_ranges(list(self.tensors.values()))

    @cached_property
    def is_in_place(self) -> bool:
        """Whether kernels can work on the weight's own memory."""
        return self.sparse_rows is None and _is_usable_in_place(self.weight, self.layout.strides)

    @cached_property
    def kernel_shape(self) -> tuple[int, ...]:
        """The sizes of the three kernel axes. A complex element counts as two columns."""
        shape = list(self.weight.shape)
        if self.sparse_rows is not None:
            shape = [len(self.sparse_rows), *shape[self.sparse_dims :]]
        stack_size, row_count, column_count = (
            _count_elements(shape, dim_mask) for dim_mask in self.layout.traced.axis_dim_masks
        )
        return stack_size, row_count, column_count * (1 + self.weight.is_complex())

    @cached_property
    def shard_axes(self) -> tuple[tuple[sharding.MeshDimGroup, Axes], ...]:
        """Each rank group that shards the weight, with the kernel axis that it splits."""
        return tuple(
            (ranks, axis)
            for ranks, dim in sharding.get_shard_dims(self.parameter.tensor)
            for axis in AXES
            if self.layout.get_dim_mask(axis) >> dim & 1
        )

    @property
    def uses_host_memory(self) -> bool:
        """Whether the state or the gradient is in host memory."""
        static = self.layout.static
        return is_offloaded(static.state_device or static.grad_device, self.weight.device)

    @cached_property
    def placement_key(self) -> Hashable:
        """Bindings share a bucket if this key and `layout.program_key` are equal."""
        operand_layout = None
        if self.layout.traced.program.calls:  # Extern calls stack their operands.
            operand_layout = (get_dtensor_specs([self.parameter.tensor])[0], self.layout.strides)
        return (
            self.weight.device,
            self.uses_host_memory,
            self.shard_axes,
            operand_layout,
            self.update_order,
            self.sparse_rows is None,
        )

    def gather_state(self) -> ParameterState:
        """Return `entry`, including the state that only `owner_rank` stores.

        This is a collective operation: every rank of `work_group` must call it.
        """
        work_group = self.work_group
        entry = dict(self.entry)
        for name, shape in self.layout.custom_state_shapes.items():
            if work_group and self.layout.traced.custom_state_axes[name] is None:
                full_tensor = work_group.broadcast_from_owner(entry[name], self.owner_rank, shape)
                entry[name] = (
                    work_group.shard_evenly(full_tensor)
                    if self.layout.spec.is_dtensor
                    else full_tensor
                )
        return entry

    def offload_copies(self, entry: Mapping[str, Any]) -> ParameterState:
        """Return `entry`, with the tensors that are not in `state` in the memory of the state.

        Decoded, gathered or packed copies of all weights' state would not fit on the device.
        """
        if not self.allocator.uses_host_memory:
            return dict(entry)
        return {
            key: self.allocator.offload_tensor(value)
            if isinstance(value, Tensor) and value is not self.state.get(key)
            else value
            for key, value in entry.items()
        }

    def get_constant_scalar(self, name: str) -> int | None:
        """Return the size, noise offset or seed called `name`, or None for a hyperparameter."""
        tensor = self.parameter.tensor
        if name.startswith(SIZE_PREFIX):
            dim_mask = int(name.removeprefix(SIZE_PREFIX))
            return _count_elements(tensor.shape, dim_mask) * (1 + tensor.is_complex())
        if name == OFFSET_SCALAR:
            return sharding.compute_noise_offset(tensor)
        return self.parameter.seed if name == SEED_SCALAR else None

    def create_staging_copies(self) -> dict[str, Tensor]:
        """Return dense copies of the tensors, or sparse rows, that kernels cannot use in place."""
        if self.sparse_rows is None:
            return {WEIGHT: copy_with_strides(self.weight, self.layout.strides)}
        keys = self.tensors.keys() - {STEP, *self.layout.custom_state_shapes}
        return {
            key: self._flatten_sparse_dims(key).index_select(0, self.sparse_rows).contiguous()
            for key in keys
        }

    def write_back_copies(self, copies: Mapping[str, Tensor]) -> None:
        """Copy the updated results of `create_staging_copies` into the original tensors."""
        for key, copy in copies.items():
            if self.sparse_rows is None:
                self.tensors[key].copy_(copy)
            else:
                self._flatten_sparse_dims(key).index_copy_(0, self.sparse_rows, copy)

    def _flatten_sparse_dims(self, key: str) -> Tensor:
        return self.tensors[key].flatten(0, self.sparse_dims - 1)

    def _supports_sparse_update(self, grad: Tensor, config: GroupConfig) -> bool:
        """Return whether the step may update only the rows that the sparse `grad` lists.

        A lazy rule must skip the other rows, so it raises where that is impossible.
        """
        layout = self.layout
        static = layout.static
        can_index_rows = (
            grad.is_sparse
            and grad.sparse_dim() > 0
            and self.weight.numel() > 0
            and has_own_storage(self.weight)
            and layout.strides == compute_contiguous_strides(self.weight.shape)
        )
        if not static.rule.lazy:
            return can_index_rows and layout.traced.is_zero_gradient_noop(config.scalars)
        covers_full_blocks = (
            static.formats.state_dtype not in QUANTIZED_FORMATS or grad.sparse_dim() == 1
        )
        are_rows_independent = layout.traced.is_elementwise and not static.idle_state_keys
        if can_index_rows and covers_full_blocks and are_rows_independent:
            return True
        check_sparse_options(config)
        raise ValueError(
            f"{static.rule.name} updates only the elements that a sparse gradient lists. "
            "It needs an elementwise rule, a COO gradient, a contiguous weight, and for int8 or "
            "int4 state a gradient of whole rows"
        )

    def accepts_gradient_format(self, grad: Tensor) -> bool:
        """Return whether the program was traced for the dtype or quantized format of `grad`."""
        spec = self.layout.spec
        if spec.is_grad_quantized or isinstance(grad, QuantizedValues):
            return spec.is_grad_quantized and isinstance(grad, QuantizedValues)
        return spec.grad_dtype == grad.dtype

    def bind_gradient(self, grad: Tensor, config: GroupConfig) -> tuple["BoundParameter", Tensor]:
        """Validate `grad`, and return this step's binding and a gradient that kernels can read."""
        weight = self.weight
        strides = self.layout.strides
        with self.parameter.annotate_errors():
            if (grad.shape, grad.device) != (weight.shape, weight.device):
                raise ValueError(
                    f"the weight has shape {tuple(weight.shape)} on {weight.device}, but its "
                    f"gradient has shape {tuple(grad.shape)} on {grad.device}. Set .grad to None "
                    "when you replace .data"
                )
            if grad.layout == torch.strided:
                _check_dense_storage("its gradient", grad)
            elif self._supports_sparse_update(grad, config):
                sparse_dims = grad.sparse_dim() if self.layout.static.rule.lazy else 1
                sparse_rows, row_values = _extract_sparse_rows(
                    _validate_sparse_indices(grad).coalesce(), sparse_dims
                )
                return replace(self, sparse_rows=sparse_rows, sparse_dims=sparse_dims), row_values
            else:
                grad = (_validate_sparse_indices(grad) if grad.is_sparse else grad).to_dense()
        binding = self if self.sparse_rows is None else replace(self, sparse_rows=None)
        if not _is_usable_in_place(grad, strides):
            grad = copy_with_strides(grad, strides)
        return binding, grad


def create_binding(
    parameter: ParameterInfo,
    config: GroupConfig,
    entry: Mapping[str, Any],
    backend_selector: BackendSelector,
    grad: Tensor | None = None,
) -> BoundParameter:
    """Validate `parameter`, select its layout, and create or convert its state.

    `entry` is the existing state, and is not modified. `grad` determines the gradient format; with
    None, the gradient is assumed to have the weight's dtype.
    """
    tensor = parameter.tensor
    weight = sharding.get_local_tensor(tensor)
    with parameter.annotate_errors():
        _check_dense_storage("the weight", weight)
        entry = unpack_head_state(entry, tensor, config.static.state_declarations)
        layout = select_layout(parameter, config, entry, grad)
        if layout.spec.is_flat_shard:
            _check_flat_shard_support(layout)
        work_group = get_work_group(tensor, layout)
        owner_rank = (
            work_group.get_owner_rank(parameter.shape_ordinal, entry.values()) if work_group else 0
        )
        converter = StateConverter(tensor, weight, backend_selector, layout.static.state_device)
        builder = StateBuilder(converter, layout, entry, config.scalars)
        state = builder.build_state(work_group, owner_rank)
        if layout.is_quantization_refused and not entry:
            emit_warning(
                f"schuss: {parameter} keeps float32 state, because its shards would split "
                "blocks. Shard it by rows, or give each rank a multiple of 128 columns"
            )
        return BoundParameter(
            parameter, weight, layout, state, converter.allocator, work_group, owner_rank
        )


def select_layout(
    parameter: ParameterInfo, config: GroupConfig, entry: Mapping[str, Any], grad: Tensor | None
) -> Layout:
    """Return the layout for `parameter`, adjusted for the existing state in `entry`."""
    tensor = parameter.tensor
    static = config.static
    spec = _get_parameter_spec(tensor, grad)
    is_head = parameter.name in config.int8_head_names
    if is_head and not has_int4_state(entry, tensor, static.state_declarations):
        spec = replace(spec, is_int8_head=True)
    if not spec.is_dtensor and has_absolute_blocks(entry, static.state_declarations):
        spec = replace(spec, has_absolute_blocks=True)
    layout = compute_layout(static, spec)
    device = sharding.get_local_tensor(tensor).device
    widest_dtype = get_widest_float(device)
    if layout.has_step_count and spec.count_dtype != widest_dtype:
        step_count = parse_step_count(entry.get(STEP, 0))
        if select_count_dtype(step_count, device) != spec.count_dtype:
            return compute_layout(static, replace(spec, count_dtype=widest_dtype))
    return layout


def _get_parameter_spec(tensor: Tensor, grad: Tensor | None) -> ParameterSpec:
    """Return the properties of `tensor` and `grad` that determine the layout."""
    weight = sharding.get_local_tensor(tensor)
    return ParameterSpec(
        dtype=weight.dtype,
        grad_dtype=weight.dtype
        if grad is None or isinstance(grad, QuantizedValues)
        else grad.dtype,
        shape=tuple(tensor.shape),
        local_shape=tuple(weight.shape),
        strides=weight.stride(),
        count_dtype=select_count_dtype(0, weight.device),
        matmul_dtype=newton_schulz.select_matmul_dtype(weight.device, weight.dtype.to_real()),
        is_dtensor=weight is not tensor,
        has_block_aligned_shards=sharding.has_block_aligned_shards(tensor),
        has_unsharded_patches=all(
            dim < tensor.ndim - 2 for _, dim in sharding.get_shard_dims(tensor)
        ),
        is_flat_shard=is_fsdp1_shard(tensor),
        is_grad_quantized=isinstance(grad, QuantizedValues),
    )


def try_infer_layout(tensor: Tensor, static: StaticConfig) -> Layout | None:
    """Return the layout that `tensor` would get in its first step, or None if that would raise."""
    try:
        return compute_layout(static, _get_parameter_spec(tensor, None))
    except Exception:  # a rule may raise anything
        return None


def get_work_group(tensor: Tensor, layout: Layout) -> WorkGroup | None:
    """Return the ranks that divide the extern calls for `tensor`, or None if there are none."""
    if not layout.traced.program.calls:
        return None
    shares_work = bool(layout.static.get_option(ShareWork))
    return WorkGroup.for_parameter(tensor, replicated=shares_work)


def try_update_layout(old: Layout, static: StaticConfig) -> Layout | None:
    """Return the layout for `static` if it can reuse the tensors of `old`, and else None."""
    if static == old.static:
        return old
    try:
        new = compute_layout(static, old.spec)
    except Exception:  # `create_binding` raises it again, with the parameter's name
        return None
    return new if new.storage_key == old.storage_key and not old.spec.is_flat_shard else None


def _check_flat_shard_support(layout: Layout) -> None:
    """Raise if `layout` depends on a shape, which the flat shards of FSDP1 do not preserve."""
    if not layout.supports_flat_shards or layout.static.formats.state_dtype in QUANTIZED_FORMATS:
        raise ValueError(
            "the weight is a flat shard of FullyShardedDataParallel, so its rows, its norm and the "
            "global norm cannot be computed. Use fully_shard (FSDP2), or a rule without norms and "
            "no clipping, skip_nonfinite, cautious, max_weight_norm, or int8 or int4 state"
        )


def _validate_sparse_indices(grad: Tensor) -> Tensor:
    """Return `grad`, or raise if an index is out of bounds, which torch does not check."""
    if not grad.is_cpu:  # Reading the indices would synchronize.
        return grad
    indices = get_sparse_indices(grad).numpy().astype(np.uint64)  # Negative ones become huge.
    for dim_indices, size in zip(indices, grad.shape, strict=False):
        if len(dim_indices) and dim_indices.max() >= size:
            raise ValueError(
                f"the sparse gradient has indices outside its shape {tuple(grad.shape)}"
            )
    return grad


def _extract_sparse_rows(grad: Tensor, sparse_dims: int) -> tuple[Tensor, Tensor]:
    """Return the row indices and dense row values of a coalesced `grad`.

    Rows are counted after flattening the first `sparse_dims` dimensions.
    """
    row_indices, *inner_indices = grad.indices()
    values = grad.values()
    if sparse_dims == grad.sparse_dim():
        for size, index in zip(grad.shape[1:], inner_indices, strict=False):
            row_indices = row_indices * size + index
        return row_indices, copy_with_strides(values, compute_contiguous_strides(values.shape))
    unique_rows, inverse_indices = row_indices.unique_consecutive(return_inverse=True)
    row_values = values.new_zeros((len(unique_rows), *grad.shape[1:]))
    row_values[(inverse_indices, *inner_indices)] = values
    return unique_rows, row_values


def _count_elements(shape: Sequence[int], dim_mask: Axes) -> int:
    """Return the product of the sizes in `shape` whose bits are set in `dim_mask`."""
    return math.prod(size for dim, size in enumerate(shape) if dim_mask >> dim & 1)


def _is_usable_in_place(tensor: Tensor, strides: Shape) -> bool:
    """Return whether `tensor` has `strides` and its own storage, unlike a wrapper subclass."""
    return has_own_storage(tensor) and has_strides(tensor, strides)


def _check_dense_storage(description: str, tensor: Tensor) -> None:
    """Raise unless `tensor` is strided, and its storage covers all of its elements."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{description} must be a dense tensor, and is {tensor.layout}")
    if has_own_storage(tensor) and not has_valid_storage(tensor):
        raise ValueError(f"the storage behind {description} has been freed or shrunk")
