"""Traces the whole step for one tensor: the loads, the options around the rule, and the stores."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import and_
from typing import Any

import torch

from schuss.compiler.axis_mapping import ALL_DIMS, OPAQUE, AxisMapping, fold_axes, get_patch_shape
from schuss.compiler.graph import SIZE_PREFIX, Graph, ShapeSpecialization, get_shape_cache_keys
from schuss.compiler.partitioner import partition_graph, partition_scalar_graph
from schuss.compiler.program import Axes, ExternCall, Program, Shape, find_reachable_nodes
from schuss.compiler.tracing import TensorProxy, TraceError, add_extern_call
from schuss.lowering.config import StaticConfig
from schuss.options.base import TraceContext
from schuss.options.global_norm import GRAD_NORM
from schuss.rules.declaration import Update
from schuss.rules.rng import RandomBitSource, forbid_global_rng
from schuss.state.formats import FloatFormat, StorageFormat
from schuss.state.keys import GRAD, STEP, WEIGHT
from schuss.state.quantization import BlockQuantizedFormat, RelativeInt4Format


@dataclass(frozen=True)
class TraceKey:
    """Everything but the tensor's shape that decides which program updates it."""

    static: StaticConfig
    dtype: torch.dtype  # of the arithmetic
    matmul_dtype: torch.dtype
    formats: tuple[tuple[str, StorageFormat], ...]  # weight, gradient and weight-shaped state
    custom_state_shapes: tuple[tuple[str, Shape], ...]  # the other state
    count_dtype: torch.dtype
    needs_step_count: bool  # even if the maths does not read the count
    is_complex: bool
    has_unsharded_patches: bool  # the last two dimensions are not sharded


@dataclass(frozen=True, eq=False)
class TracedStep:
    """The result of tracing one step: its programs, and properties of the traced graph."""

    program: Program
    shared_state_program: Program | None  # updates the shared state, once for each group
    axis_dim_masks: tuple[Axes, ...]  # the weight dimensions folded into each kernel axis
    custom_state_axes: Mapping[str, Axes | None]  # None for state that only extern calls can use
    key: Hashable  # equal for traces that one bucket can serve, whatever each rank has cached
    graph: Graph
    updated_nodes: Mapping[int, int]  # from the old value of each stored tensor to its new one
    has_decoupled_decay: bool  # whether weight_decay shrinks the weight, and is no penalty
    finite_checks: Mapping[str, str | None]  # as in `TraceContext`

    @property
    def is_elementwise(self) -> bool:
        """Whether no element affects another, except through the global norm or an 8-bit scale."""
        reduced = {
            reduction.name for kernel in self.program.kernels for reduction in kernel.reductions
        }
        mixes_elements = (
            self.program.calls
            or {*self.custom_state_axes.values()} - {0}
            or self.graph.axis_mapping.patch
        )
        return reduced <= {GRAD_NORM} and not mixes_elements

    def is_zero_gradient_noop(self, scalars: Mapping[str, float]) -> bool:
        """Return whether an element with a zero gradient is unchanged and affects no other."""
        zeros = frozenset([GRAD, *(key for key, value in scalars.items() if value == 0)])
        return _is_zero_gradient_noop(self, zeros)


@lru_cache(maxsize=256)
def _is_zero_gradient_noop(traced: TracedStep, zeros: frozenset[str]) -> bool:
    return traced.is_elementwise and traced.graph.is_identity_update(traced.updated_nodes, zeros)


def trace_step(key: TraceKey, shape: Shape) -> TracedStep:
    """Trace and partition the step for a tensor of `shape`, or return a cached trace.

    A trace is reused for every shape that agrees in the properties that the rule inspected.
    """
    cache = _get_trace_cache(key)
    shape_keys = get_shape_cache_keys(shape)
    for shape_key in shape_keys:
        if shape_key in cache:
            return cache[shape_key]

    graph = Graph(key.dtype, shape, _create_axis_mapping(key, shape))
    graph.matmul_dtype = key.matmul_dtype
    tracer = _StepTracer(graph, key, shape)
    context = tracer.context
    shared_nodes = tracer.shared_state_nodes
    program = partition_graph(graph, tuple(shared_nodes))
    axis_dim_masks = graph.axis_mapping.get_dim_groups()
    shape_key = shape_keys[graph.specialization]
    shared_state_program = None
    if shared_nodes:
        shared_state_program = partition_scalar_graph(graph, shared_nodes, context.global_predicate)
    cache[shape_key] = TracedStep(
        program=program,
        shared_state_program=shared_state_program,
        axis_dim_masks=axis_dim_masks,
        custom_state_axes={
            name: None if axes == OPAQUE else fold_axes(axes, axis_dim_masks)
            for name, axes in context.custom_state_axes.items()
        },
        key=(key, shape_key) if program.calls else (key.static.rule, program.text),
        graph=graph,
        updated_nodes=tracer.updated_nodes,
        has_decoupled_decay=tracer.has_decoupled_decay,
        finite_checks=context.finite_checks,
    )
    return cache[shape_key]


@lru_cache(maxsize=256)
def _get_trace_cache(key: TraceKey) -> dict[Hashable, TracedStep]:
    return {}


def _create_axis_mapping(key: TraceKey, shape: Shape) -> AxisMapping:
    """Return an axis mapping with the splits that quantization and the options require."""
    if key.is_complex:  # two real numbers for each element
        shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
    mapping = AxisMapping(shape, get_patch_shape(shape) if key.has_unsharded_patches else None)
    is_quantized = any(isinstance(format, BlockQuantizedFormat) for _, format in key.formats)
    if is_quantized or (_has_per_slice_option(key.static) and len(shape) >= 2):
        mapping.splits = frozenset([1])
    mapping.is_frozen = key.is_complex or (is_quantized and len(shape) > 2)
    return mapping


def _has_per_slice_option(static: StaticConfig) -> bool:
    return any(option.reduces_slices for option in static.options)


class _StepTracer:
    """Traces one step into `graph`."""

    def __init__(self, graph: Graph, key: TraceKey, shape: Shape) -> None:
        self.graph = graph
        self.static = key.static
        self.rule = key.static.rule
        self.custom_state_axes = {
            name: self._infer_state_axes(state_shape, shape)
            for name, state_shape in key.custom_state_shapes
        }
        if (
            any(self.custom_state_axes.values())
            or graph.axis_mapping.splits
            or _has_per_slice_option(key.static)
        ):
            graph.specialization = ShapeSpecialization.STRUCTURE
        formats = dict(key.formats) | dict.fromkeys(
            self.custom_state_axes, FloatFormat(graph.dtype)
        )
        inputs = {
            name: self._load_tensor(name, formats, dict(key.custom_state_shapes))
            for name in formats
        }
        previous_count = TensorProxy.create_leaf(graph, "load", STEP, key.count_dtype)
        stored_count = (previous_count + 1).cast(key.count_dtype)
        step_count = stored_count.cast(torch.float64)
        tensor_scalar_names = key.static.tensor_scalar_names
        context = TraceContext(
            graph,
            self.rule,
            tensor_scalar_names,
            formats,
            self.custom_state_axes,
            inputs,
            step_count,
            inputs[GRAD],
            inputs[WEIGHT],
        )
        self.context = context
        options = key.static.options

        for option in options:
            option.before_rule(context)
        self._apply_rule()
        for option in options:
            option.after_rule(context)
        decayed = context.weight if context.decay is None else context.weight * (1 - context.decay)
        context.weight = decayed - context.delta
        for option in options:
            option.after_update(context)
        self._store_results(context.new_state | {WEIGHT: context.weight})
        self._mark_output_precision()
        for option in options:
            option.after_stores(context)
        for option in options:
            option.when_idle(context)

        results = [*graph.stores.values(), *graph.side_stores.values(), *graph.totals]
        if key.needs_step_count or step_count.index in find_reachable_nodes(graph.nodes, results):
            graph.stores[STEP] = stored_count.index

    def _store_results(self, new_values: dict[str, Any]) -> None:
        """Add a store for each tensor in `new_values` that the step changes."""
        graph = self.graph
        context = self.context
        self.shared_state_nodes = {
            name: new_values.pop(name).index for name in self.rule.shared if name in new_values
        }
        self.updated_nodes = {
            context.inputs[name].index: value.index for name, value in new_values.items()
        }
        new_values = new_values | self._replace_outliers(new_values)
        changed = {
            name for name, value in new_values.items() if value.index != context.inputs[name].index
        }
        for name, value in new_values.items():
            format = context.formats[name]
            if isinstance(format, RelativeInt4Format) and changed & {name, format.reference}:
                value = format.divide_by_reference(value, new_values[format.reference])
            elif name not in changed:
                continue
            if self.custom_state_axes.get(name) != OPAQUE:
                context.store_tensor(name, value, context.step_count)
                continue
            if graph.predicate != context.global_predicate:  # The host sees only the latter.
                value = value.where(context.load_predicate(graph.predicate), context.inputs[name])
            graph.side_stores[name] = value.index

    def _mark_output_precision(self) -> None:
        """Mark the stores of the weight and the rule's state as low or full precision.

        The state of options is left out, so that enabling an EMA does not change the weights.
        """
        graph = self.graph
        formats = self.context.formats
        stored = graph.stores | graph.side_stores
        for name in formats.keys() & {WEIGHT, *self.rule.states}:
            outputs = (
                graph.low_precision_outputs
                if formats[name].is_coarse
                else graph.full_precision_outputs
            )
            outputs += [
                stored[buffer.name]
                for buffer in formats[name].get_buffers(name)
                if buffer.name in stored
            ]

    def _replace_outliers(self, new_values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values to store so that an outlier cannot inflate its block's scale.

        Where a quantized second moment is replaced, the element's other state keeps its old value.
        Otherwise the first moment would grow without the second, and so would the update.
        """
        declarations = self.rule.states
        names = [
            name
            for name in declarations
            if name in new_values and name not in self.custom_state_axes
        ]
        detections = {}
        for name in names:
            format = self.context.formats[name]
            if isinstance(format, BlockQuantizedFormat) and not format.signed:
                detections[name] = format.detect_outliers(self.graph, name, new_values[name])
        if not detections:
            return {}
        has_no_outlier = reduce(and_, (is_inlier for is_inlier, _ in detections.values()))
        results = {
            name: torch.where(has_no_outlier, new_values[name], self.context.inputs[name])
            for name in names
            if declarations[name].initial != WEIGHT and name not in detections
        }
        for name, (is_inlier, replacement) in detections.items():
            results[name] = torch.where(is_inlier, new_values[name], replacement)
        return results

    def _infer_state_axes(self, state_shape: Shape, shape: Shape) -> Axes:
        """Return the axes along which a state varies, or OPAQUE if kernels cannot index it."""
        if not state_shape:
            return 0
        is_broadcastable = len(state_shape) == len(shape) and all(
            state_size in (1, weight_size)
            for state_size, weight_size in zip(state_shape, shape, strict=True)
        )
        axes = self.graph.axis_mapping.get_axes(
            dim for dim, size in enumerate(state_shape) if size != 1
        )
        return (
            axes if is_broadcastable and self.graph.axis_mapping.try_register_axes(axes) else OPAQUE
        )

    def _load_tensor(
        self, name: str, formats: Mapping[str, StorageFormat], shapes: Mapping[str, Shape]
    ) -> TensorProxy:
        """Return the decoded value of the weight, gradient or state called `name`."""
        format = formats[name]
        axes = self.custom_state_axes.get(name, ALL_DIMS)
        if isinstance(format, RelativeInt4Format):
            reference = self._load_tensor(format.reference, formats, shapes)
            return format.load_with_reference(self.graph, name, reference)
        if axes != OPAQUE:
            return format.load(self.graph, name, axes)
        side = TensorProxy.create_leaf(self.graph, "side", name, self.graph.dtype, OPAQUE)
        self.graph.examples[side.index] = torch.empty(shapes[name], dtype=side.dtype, device="meta")
        return side

    def _apply_rule(self) -> None:
        """Call the rule, and check what it returns: the delta, the decay and the new state."""
        rule = self.rule
        context = self.context
        nodes = self.graph.nodes
        weight = context.weight
        inputs = context.inputs
        arguments = {
            key: self._trace_argument(key, signature) for key, signature in self.static.arguments
        }
        if "lr_mult" not in rule.parameter_names:
            arguments["lr"] = arguments["lr"] * context.load_hyperparameter("lr_mult")
        state = {name: inputs[name] for name in rule.states if name in inputs}
        state |= {
            name: TensorProxy.create_leaf(self.graph, "device_scalar", name)
            for name in rule.shared
            if name in rule.parameter_names
        }
        arguments |= state | {STEP: context.step_count}
        self.graph.generate_random_bits = RandomBitSource(context.step_count, arguments.get("seed"))
        with forbid_global_rng():
            update = rule.function(
                weight, context.grad, **{key: arguments.get(key) for key in rule.parameter_names}
            )
        if not isinstance(update, Update):
            raise TraceError(
                f"{rule.name}.rule must return a schuss.Update, not {type(update).__name__}"
            )
        returned = [name for name, value in update.state.items() if value is not None]
        if set(returned) != set(state):
            raise TraceError(
                f"{rule.name}.rule must return a new value for each state tensor that it keeps, "
                f"which are {list(state)}, but returned {returned}"
            )
        new_state = {
            name: self._broadcast_result(name, update.state[name], like)
            for name, like in state.items()
        }
        context.new_state = new_state | context.new_state
        context.decay = (
            None if update.decay is None else self._broadcast_result("decay", update.decay, weight)
        )
        context.delta = self._broadcast_result("delta", update.delta, weight)
        sources = find_reachable_nodes(
            nodes, [] if context.decay is None else [context.decay.index]
        )
        self.has_decoupled_decay = any(nodes[index].name == "weight_decay" for index in sources)

    def _trace_argument(self, key: str, signature: Any) -> Any:
        """Return the rule's argument `key`: a load for each `float` in `signature`, else as is."""
        if isinstance(signature, tuple):
            return tuple(
                self._trace_argument(f"{key}[{index}]", item)
                for index, item in enumerate(signature)
            )
        return self.context.load_hyperparameter(key) if signature is float else signature

    def _broadcast_result(self, name: str, result: Any, like: TensorProxy) -> TensorProxy:
        """Validate the rule's `result` for `name`, and broadcast it to the shape of `like`."""
        if not isinstance(result, TensorProxy | float | int):
            raise TraceError(f"{self.rule.name}.rule must compute {name} from its arguments")
        value = like.lift(result)
        if name in self.rule.shared:
            return self._validate_shared_state(name, value)
        if OPAQUE not in (value.axes, like.axes) and not value.axes & ALL_DIMS & ~like.axes:
            return value
        example = like.get_example()
        try:
            value.get_example().expand(example.shape)
        except RuntimeError as error:
            shapes = f"{tuple(value.shape)}, where {tuple(example.shape)} is needed"
            raise TraceError(f"{self.rule.name}.rule gave {name} the shape {shapes}") from error
        owns_memory = value.index in self.graph.calls and self.graph.calls[value.index].opaque
        if value.index == like.index or (owns_memory and like.axes == OPAQUE):
            return value
        call = ExternCall(broadcast, (value, example.shape, example.dtype))
        return add_extern_call(self.graph, call, example, like.axes)

    def _validate_shared_state(self, name: str, value: TensorProxy) -> TensorProxy:
        """Return `value` as float64, or raise if it depends on an individual weight."""
        nodes = self.graph.nodes
        sources = [
            nodes[index] for index in find_reachable_nodes(nodes, [value.index], self.graph.totals)
        ]
        if any(
            node.axes or node.op in ("load", "call") or node.name.startswith(SIZE_PREFIX)
            for node in sources
        ):
            raise TraceError(
                f"{self.rule.name}.rule must compute the shared state {name!r} from "
                "hyperparameters, shared state and schuss.total(...) alone, with operations that "
                "fuse. It cannot depend on one weight, or on its step count"
            )
        return value.cast(torch.float64)


def broadcast(x: torch.Tensor, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """Return a new tensor that holds `x`, cast to `dtype` and expanded to `shape`."""
    return x.to(dtype).expand(shape).clone()


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the arithmetic for weights of `dtype`: float64 or float32."""
    return torch.float64 if dtype.to_real() == torch.float64 else torch.float32
