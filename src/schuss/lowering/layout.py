"""Decides, for one weight, how its state is stored and in which order kernels visit it."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch

from schuss.compiler.program import (
    AXES,
    BLOCK_SIZE,
    BLOCKS,
    ELEMENT,
    PAIRS,
    ROW,
    STACK,
    Axes,
    Buffer,
    Shape,
)
from schuss.lowering.config import StaticConfig
from schuss.lowering.trace import TracedStep, TraceKey, get_compute_dtype, trace_step
from schuss.options.share_work import ShareWork
from schuss.rules.declaration import State, evaluate_state_field
from schuss.state.formats import FLOAT_FORMATS, FloatFormat, StorageFormat
from schuss.state.gradient_format import QUANTIZED_GRADIENT_FORMAT
from schuss.state.keys import GRAD, STEP, WEIGHT
from schuss.state.memory import (
    are_strides_equivalent,
    compute_contiguous_strides,
    compute_dense_strides,
    has_internal_overlap,
)
from schuss.state.quantization import (
    QUANTIZED_FORMATS,
    BlockQuantizedFormat,
    Int8Format,
    apply_relative_encoding,
)

SUPPORTED_DTYPES = (
    *(torch.float32, torch.float64, torch.bfloat16, torch.float16),
    *(torch.complex64, torch.complex128),
)
_MIN_QUANTIZED_ELEMENTS = 4096
_MIN_QUANTIZED_ROW_LENGTH = 8  # a row carries at least one 4-byte scale
_THIN_ROW_LENGTH = 64
_MAX_THIN_ELEMENTS = 2**21


@dataclass(frozen=True)
class ParameterSpec:
    """The properties of a weight that determine its layout.

    `shape` is the unsharded shape, and `local_shape` is that of this rank's shard.
    """

    dtype: torch.dtype
    grad_dtype: torch.dtype
    shape: Shape
    local_shape: Shape
    strides: Shape
    count_dtype: torch.dtype = torch.float32
    matmul_dtype: torch.dtype = torch.float32  # of Newton-Schulz on the weight's device
    is_dtensor: bool = False
    has_block_aligned_shards: bool = True  # no shard boundary splits a quantization block
    has_unsharded_patches: bool = True  # the last two dimensions are not sharded
    is_flat_shard: bool = False  # of FullyShardedDataParallel
    is_grad_quantized: bool = False  # the gradient is stored as block-quantized int8
    has_absolute_blocks: bool = False  # see `RelativeInt4Format`
    is_int8_head: bool = False  # an output head, which gets int8 state in place of int4


@dataclass(frozen=True, eq=False)
class Layout:
    """The traced step of one weight, with the strides and storage formats that it assumes."""

    static: StaticConfig
    spec: ParameterSpec
    traced: TracedStep
    strides: Shape  # that the weight, the gradient and the state must have for a kernel
    weight_format: StorageFormat
    state_formats: Mapping[str, StorageFormat]  # of the states that have the weight's shape
    custom_state_shapes: Mapping[str, Shape]
    weight_copy_names: tuple[str, ...]  # the states that the first step initializes from the weight
    is_quantization_refused: bool  # the state is float32 because shards would split its blocks

    @property
    def has_step_count(self) -> bool:
        return STEP in self.traced.program.buffers

    @property
    def supports_flat_shards(self) -> bool:
        """Whether the step gives the same result on any flattened slice of the weights."""
        traced = self.traced
        states = self.static.rule.states.values()
        depends_on_shape = traced.graph.specialization or any(state.shape for state in states)
        return traced.is_elementwise and not (depends_on_shape or traced.program.totals)

    @cached_property
    def program_key(self) -> Hashable:
        """A key that is equal for layouts with the same program and shared-state program."""
        shared = self.traced.shared_state_program
        return self.traced.key, shared and (self.static, shared.text)

    @cached_property
    def storage_key(self) -> object:
        """A key that is equal for layouts of one weight that can use the same state tensors."""
        tensors = (
            self.strides,
            self.weight_format,
            self.state_formats,
            self.custom_state_shapes,
            self.weight_copy_names,
            self.has_step_count,
        )
        ownership = bool(self.traced.program.calls), self.static.get_option(ShareWork)
        axes = self.traced.axis_dim_masks, self.traced.custom_state_axes
        return tensors, axes, ownership, self.static.state_device, self.static.grad_device

    def get_dim_mask(self, axes: Axes | None) -> Axes:
        """Return a bit mask of the weight dimensions that are folded into the kernel `axes`."""
        return sum(
            dim_mask
            for axis, dim_mask in zip(AXES, self.traced.axis_dim_masks, strict=True)
            if axis & (axes or 0)
        )

    def get_local_shape(self, axes: Axes) -> Shape:
        """Return the local shape of a tensor that varies only along the kernel `axes`."""
        dims = self.get_dim_mask(axes)
        return tuple(
            size if dims >> dim & 1 else 1 for dim, size in enumerate(self.spec.local_shape)
        )


def get_matrix_shape(shape: Shape) -> tuple[int, int]:
    """Return `shape` as (rows, columns), with all dimensions after the first flattened."""
    return (shape[0], math.prod(shape[1:])) if shape else (1, 1)


def compute_buffer_shape(buffer: Buffer, shape: Shape) -> Shape:
    """Return the shape of `buffer` for a weight of `shape`."""
    columns_per_element = {BLOCKS: BLOCK_SIZE, PAIRS: 2}.get(buffer.axes)
    if columns_per_element is None:
        return shape
    row_count, column_count = get_matrix_shape(shape)
    return row_count, -(-column_count // columns_per_element)


def compute_state_shapes(static: StaticConfig, shape: Shape) -> dict[str, Shape]:
    """Return the shape of each state for a weight of `shape`. The rule may reject it by raising."""
    arguments = dict(static.arguments)
    shapes = {}
    for name, state in static.state_declarations.items():
        state_shape = (
            shape if state.shape is None else evaluate_state_field(state.shape, shape, arguments)
        )
        if state_shape is None:
            continue
        if not isinstance(state_shape, tuple | list) or not all(
            type(size) is int and size >= 0 for size in state_shape
        ):
            raise TypeError(
                f"the shape of state {name!r} must be whole numbers, not {state_shape!r}"
            )
        shapes[name] = tuple(state_shape)
    return shapes


@lru_cache(maxsize=4096)
def compute_layout(static: StaticConfig, spec: ParameterSpec) -> Layout:
    """Select the storage formats for a weight, trace its step, and select its kernel strides."""
    _validate_spec(static, spec)
    declarations = static.state_declarations
    shapes = compute_state_shapes(static, spec.shape)
    scalar_names = {name for name in shapes if declarations[name].shape == ()}
    custom_shapes = {
        name: shape for name, shape in shapes.items() if shape != spec.shape or name in scalar_names
    }
    copy_names = tuple(name for name in shapes if declarations[name].initial == WEIGHT)
    if spec.dtype.is_complex:
        invalid_names = custom_shapes.keys() - scalar_names
    else:
        invalid_names = custom_shapes.keys() & copy_names
    for name in invalid_names:
        raise ValueError(
            f"state {name!r} has another shape than the weight, {custom_shapes[name]}, so it "
            "cannot be complex or a copy of the weight"
        )

    state_formats = {
        name: select_state_format(static, spec, name, declarations[name])
        for name in shapes
        if name not in custom_shapes
    }
    real_dtype = spec.dtype.to_real()
    weight_format = static.formats.get_weight_format(real_dtype)
    grad_format = (
        QUANTIZED_GRADIENT_FORMAT
        if spec.is_grad_quantized
        else FloatFormat(spec.grad_dtype.to_real())
    )
    trace_key = TraceKey(
        static=static,
        dtype=get_compute_dtype(real_dtype),
        matmul_dtype=spec.matmul_dtype,
        formats=((WEIGHT, weight_format), (GRAD, grad_format), *state_formats.items()),
        custom_state_shapes=tuple(custom_shapes.items()),
        count_dtype=spec.count_dtype,
        needs_step_count=static.needs_step_count or bool(copy_names),
        is_complex=spec.dtype.is_complex,
        has_unsharded_patches=spec.has_unsharded_patches,
    )
    traced = trace_step(trace_key, spec.shape)
    if traced.program.calls and spec.dtype.is_complex:
        name = traced.program.calls[0].function.__name__.lstrip("_")
        raise ValueError(
            f"the weight is complex, so its rule can use fused operations only, not {name}"
        )
    return Layout(
        static=static,
        spec=spec,
        traced=traced,
        strides=_select_program_strides(spec, traced),
        weight_format=weight_format,
        state_formats=state_formats,
        custom_state_shapes=custom_shapes,
        weight_copy_names=copy_names,
        is_quantization_refused=_is_quantization_refused(static, spec, state_formats),
    )


def _is_quantization_refused(
    static: StaticConfig, spec: ParameterSpec, names: Iterable[str]
) -> bool:
    """Return whether a state in `names` would be quantized if the shards were block-aligned."""
    if spec.has_block_aligned_shards:
        return False
    aligned_spec = replace(spec, has_block_aligned_shards=True)
    formats = (
        select_state_format(static, aligned_spec, name, static.state_declarations[name])
        for name in names
    )
    return any(isinstance(format, BlockQuantizedFormat) for format in formats)


def _select_program_strides(spec: ParameterSpec, traced: TracedStep) -> Shape:
    """Return the strides in which the kernels of `traced` access the weight and its state."""
    # Kernels can use the weight's memory order if they distinguish at most its first dimension.
    by_rows = traced.axis_dim_masks[:2] == (0, 1)
    ignores_column_order = all(
        buffer.axes & ELEMENT in (0, STACK | ROW, ELEMENT)
        for buffer in traced.program.buffers.values()
    )
    if not traced.axis_dim_masks[1] or (by_rows and ignores_column_order):
        return _select_kernel_strides(spec, by_rows=by_rows)
    return compute_contiguous_strides(spec.local_shape)


def select_state_format(
    static: StaticConfig, spec: ParameterSpec, name: str, state: State, *, widens_thin: bool = True
) -> StorageFormat:
    """Return the storage format of the state `name`, which has the weight's shape.

    With `widens_thin`, a thin matrix gets bfloat16 in place of a quantized format.
    """
    exact = evaluate_state_field(state.exact, spec.shape, dict(static.arguments))
    state_dtype = static.get_state_dtype(name)
    if state.initial == WEIGHT and name in static.rule.states:
        is_compensated = static.formats.rounding == "compensated"
        return _select_float_format(spec, None, exact=exact or is_compensated)
    format_class = QUANTIZED_FORMATS.get(state_dtype or "")
    can_quantize = _is_quantizable(spec.shape) and spec.has_block_aligned_shards
    if not format_class or exact or not can_quantize:
        return _select_float_format(spec, state_dtype, exact=exact)
    if state.min_bits == 16 or (widens_thin and is_thin_matrix(spec.shape)):
        return _select_float_format(spec, "bfloat16")
    if format_class.bits < state.min_bits or spec.is_int8_head:
        format_class = Int8Format
    strides = _select_kernel_strides(spec, by_rows=True)
    channels_last = strides != compute_contiguous_strides(spec.local_shape)
    return apply_relative_encoding(
        format_class(signed=not state.nonnegative, channels_last=channels_last),
        state.relative_to,
        # All ranks must run the same program, whichever blocks they hold.
        reads_absolute_blocks=spec.has_absolute_blocks or spec.is_dtensor,
    )


def compute_example_layout(static: StaticConfig, shape: Shape | None = None) -> Layout:
    """Return the layout for a contiguous float32 weight, to inspect what a rule computes."""
    shape = (2, 2) if shape is None else shape
    return compute_layout(
        static,
        ParameterSpec(
            torch.float32, torch.float32, shape, shape, compute_contiguous_strides(shape)
        ),
    )


def _select_kernel_strides(spec: ParameterSpec, *, by_rows: bool) -> Shape:
    """Return the weight's own strides if they are dense, and else contiguous strides.

    With `by_rows`, the only accepted alternative to contiguous is channels-last.
    """
    shape = spec.local_shape
    contiguous = compute_contiguous_strides(shape)
    if spec.is_dtensor or are_strides_equivalent(shape, spec.strides, contiguous):
        return contiguous
    if by_rows:
        candidate = compute_contiguous_strides(shape, channels_last=len(shape) > 2)
    else:
        candidate = compute_dense_strides(
            shape, sorted(range(len(shape)), key=lambda dim: -spec.strides[dim])
        )
    return candidate if are_strides_equivalent(shape, spec.strides, candidate) else contiguous


def benefits_from_quantization(shape: Shape) -> bool:
    """Return whether a tensor of `shape` is large and wide enough to be stored quantized."""
    return _is_quantizable(shape) and not is_thin_matrix(shape)


def is_thin_matrix(shape: Shape) -> bool:
    """Return whether `shape` is small with short rows, as half of LoRA's matrices are.

    For these, a scale for each row would be slow and save little memory.
    """
    return get_matrix_shape(shape)[1] < _THIN_ROW_LENGTH and math.prod(shape) <= _MAX_THIN_ELEMENTS


def _is_quantizable(shape: Shape) -> bool:
    return (
        math.prod(shape) >= _MIN_QUANTIZED_ELEMENTS
        and get_matrix_shape(shape)[1] >= _MIN_QUANTIZED_ROW_LENGTH
    )


def _select_float_format(
    spec: ParameterSpec, state_dtype: str | None, *, exact: bool = False
) -> StorageFormat:
    """Return the unquantized format for `state_dtype`, or the compute dtype if `exact`."""
    real_dtype = spec.dtype.to_real()
    if exact or spec.dtype.is_complex or (state_dtype is None and real_dtype != torch.bfloat16):
        return FloatFormat(get_compute_dtype(real_dtype))
    return FLOAT_FORMATS[
        "float32" if state_dtype in QUANTIZED_FORMATS else state_dtype or "bfloat16"
    ]


def _validate_spec(static: StaticConfig, spec: ParameterSpec) -> None:
    """Raise if the dtypes or strides in `spec` are unsupported."""
    for description, dtype in (("the weight", spec.dtype), ("its gradient", spec.grad_dtype)):
        if dtype not in SUPPORTED_DTYPES:
            raise TypeError(
                f"{description} is {dtype}, and schuss supports "
                f"{', '.join(map(str, SUPPORTED_DTYPES))}"
            )
    if spec.dtype.is_complex != spec.grad_dtype.is_complex:
        raise TypeError(f"the weight is {spec.dtype}, but its gradient is {spec.grad_dtype}")
    for option in static.options:
        option.check_weight(spec.dtype)
    if has_internal_overlap(spec.local_shape, spec.strides):
        raise ValueError(
            f"several elements of the weight share one address (strides={spec.strides}). "
            "Call clone() on an expanded tensor"
        )
