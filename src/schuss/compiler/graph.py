"""The traced graph: deduplicated nodes in topological order, with explicit dtype conversions."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch

from schuss.compiler.axis_mapping import ALL_DIMS, AxisMapping, get_patch_shape
from schuss.compiler.program import Axes, ExternCall, Node, Shape

COMPARISONS = ("lt", "le", "eq", "ne")
SIZE_PREFIX = "tensor.size."
"""Followed by a dimension mask, names the host scalar with their unsharded element count."""
MAX_OPERATIONS = 20_000
"""The limit on calls of `Graph.add_node` for one graph, which bounds the time spent in tracing."""

# Stand for the constants in symbolic simplification. No node has a negative index.
_ZERO = -1
_ONE = -2
_IDENTITY_ELEMENTS = {"add": _ZERO, "sub": _ZERO, "mul": _ONE}


class TraceError(TypeError):
    """A rule did something that cannot be traced."""


class ShapeSpecialization(IntEnum):
    """How much of the shape a trace depends on. Each value is an index into the cache keys."""

    NONE = 0
    STRUCTURE = 1  # The number of dimensions, which of them have size 1, and the patch shape.
    FULL = 2


def get_shape_cache_keys(shape: Shape) -> tuple[Hashable, ...]:
    """Return the trace cache key of `shape` for each level of shape specialization."""
    singleton_flags = tuple(size == 1 for size in shape)
    return None, (singleton_flags, get_patch_shape(shape)), shape


@dataclass
class Effects:
    """The outputs of a graph or of one of its branches, as node indices."""

    stores: Mapping[str, int] = field(default_factory=dict)
    predicate: int | None = None  # A boolean scalar. Nothing is stored or measured if it is false.
    measures: Sequence[int] = ()  # Named reductions, which the CPU reads.
    side_stores: Mapping[str, int] = field(default_factory=dict)  # Results of extern calls.


class Graph:
    """The operations on one tensor of `shape`, whose elements are computed in `dtype`.

    Methods take and return indices into `nodes`.

    Attributes:
        low_precision_outputs: The results that are rounded stochastically to a few bits.
        full_precision_outputs: The results that must be computed at full precision.
        measures: The per-tensor reductions that are outputs, such as the norms for `stats()`.
        branches: Conditional outputs, which are computed after the main ones.
        idle_branches: The outputs for tensors without a gradient.
        totals: The global reductions, which span all tensors.
        calls: The extern call of each `call` node.
        examples: Meta tensors with the shape and dtype of the values that only torch computes.
        specialization: How much of the shape the traced code has read.
        generate_random_bits: Traces two new random int32 values. Set only while a rule is traced.
    """

    generate_random_bits: Callable[[Axes], tuple[Any, Any]]

    def __init__(self, dtype: torch.dtype, shape: Shape, axis_mapping: AxisMapping) -> None:
        self.dtype = dtype
        self.matmul_dtype = dtype  # of Newton-Schulz on the weight's device
        self.axis_mapping = axis_mapping
        self.nodes: list[Node] = []
        self.stores: dict[str, int] = {}
        self.low_precision_outputs: list[int] = []
        self.full_precision_outputs: list[int] = []
        self.side_stores: dict[str, int] = {}
        self.predicate: int | None = None
        self.measures: list[int] = []
        self.branches: list[Effects] = []
        self.idle_branches: list[Effects] = []
        self.totals: list[int] = []
        self.total_counts: Counter[str] = Counter()  # The number of totals of each kind.
        self.calls: dict[int, ExternCall] = {}
        self.examples: dict[int, Any] = {}
        self.specialization = ShapeSpecialization.NONE
        self._shape = torch.Size(shape)
        self._index_by_node: dict[Node, int] = {}
        self._element_dependent: set[int] = set()
        self._operation_count = 0

    @property
    def shape(self) -> torch.Size:
        """The tensor's shape. Reading it specializes the trace to that shape."""
        self.specialization = ShapeSpecialization.FULL
        return self._shape

    @property
    def ndim(self) -> int:
        """The tensor's number of dimensions. Reading it specializes the trace to that number."""
        self.specialization = max(self.specialization, ShapeSpecialization.STRUCTURE)
        return len(self._shape)

    @property
    def effects(self) -> Effects:
        """The outputs outside any branch."""
        return Effects(
            stores=self.stores,
            predicate=self.predicate,
            measures=self.measures,
            side_stores=self.side_stores,
        )

    @contextmanager
    def branch(self, predicate: int | None, *, idle: bool = False) -> Iterator[None]:
        """Put the block's stores and measures in separate kernels, conditional on `predicate`.

        These kernels run last, so their loads see the step's stores. With `idle`, they run only on
        the tensors without a gradient, on which no other kernel runs.
        """
        outer_stores = self.stores
        outer_measures = self.measures
        self.stores = {}
        self.measures = []
        yield
        branches = self.idle_branches if idle else self.branches
        branches.append(Effects(stores=self.stores, predicate=predicate, measures=self.measures))
        self.stores = outer_stores
        self.measures = outer_measures

    def add_node(self, node: Node) -> int:
        """Append `node` unless an equal one exists, and return its index."""
        self._operation_count += 1
        if self._operation_count > MAX_OPERATIONS:
            raise TraceError(
                f"the rule exceeds the limit of {MAX_OPERATIONS:,} primitive operations in one "
                "step. Python loops are unrolled when a rule is traced: move a long loop into "
                "schuss.call"
            )
        if node not in self._index_by_node:
            index = len(self.nodes)
            self._index_by_node[node] = index
            self.nodes.append(node)
            if node.axes or not self._element_dependent.isdisjoint(node.args):
                self._element_dependent.add(index)
        return self._index_by_node[node]

    def add_constant(self, number: float, dtype: torch.dtype) -> int:
        """Add a constant. A float is rounded to `dtype`, and an integer wraps to 32 bits."""
        if dtype.is_floating_point:
            value = torch.tensor(float(number), dtype=dtype, device="cpu").item()
        else:
            value = (int(number) + 2**31) % 2**32 - 2**31
        return self.add_node(Node("const", (), dtype, 0, repr(value)))

    def cast(self, index: int, dtype: torch.dtype) -> int:
        """Convert a node to `dtype`, with constant folding."""
        node = self.nodes[index]
        if node.dtype == dtype:
            return index
        if node.op == "const":
            return self.add_constant(node.constant, dtype)
        return self.add_node(Node("cast", (index,), dtype, node.axes))

    def get_compute_dtype(self, axes: Axes) -> torch.dtype:
        """Return the compute dtype for `axes`. Scalars use float64, at no cost in bandwidth."""
        return self.dtype if axes & ALL_DIMS else torch.float64

    def apply(self, op: str, *args: int) -> int:
        """Add the elementwise operation `op`, after promoting its operands to one dtype."""
        axes = self.axis_mapping.broadcast_axes(*(self.nodes[arg].axes for arg in args))
        condition = args[:1] if op == "where" else ()
        operands = args[len(condition) :]
        operand_dtype = self._promote_dtypes(op, [self.nodes[arg] for arg in operands], axes)
        operands = tuple(self.cast(arg, operand_dtype) for arg in operands)
        result_dtype = torch.bool if op in COMPARISONS else operand_dtype
        return self.add_node(Node(op, (*condition, *operands), result_dtype, axes))

    def _promote_dtypes(self, op: str, operands: list[Node], axes: Axes) -> torch.dtype:
        """Return the dtype in which `op` is computed."""
        dtypes = {node.dtype for node in operands}
        if dtypes == {torch.bool} and op in ("and", "or", "xor", "where"):
            return torch.bool
        # Storage formats compute in integers and float32, regardless of the weight's dtype.
        for integer_dtype in (torch.int32, torch.int16):
            if integer_dtype in dtypes:
                return integer_dtype
        non_constant_dtypes = {node.dtype for node in operands if node.op != "const"}
        if non_constant_dtypes == {torch.float32} and axes & ALL_DIMS:
            return torch.float32
        return self.get_compute_dtype(axes)

    def broadcast(self, index: int, axes: Axes) -> int:
        """Broadcast a node to `axes`."""
        node = self.nodes[index]
        if node.axes == axes:
            return index
        return self.add_node(Node("broadcast", (index,), node.dtype, axes))

    def add_ramp(self, start: int, slope: int) -> int:
        """Add an elementwise int32: the node `start`, plus `slope` times the index in memory."""
        return self.add_node(
            Node("ramp", (start, self.add_constant(slope, torch.int32)), torch.int32, ALL_DIMS)
        )

    def depends_on_elements(self, index: int) -> bool:
        """Return whether a node or any of its transitive inputs has axes."""
        return index in self._element_dependent

    def reduce(self, kind: str, index: int, kept: Axes) -> int:
        """Add a `sum`, `max` or `norm` that leaves the axes `kept`, which the mapping supports."""
        axes = self.nodes[index].axes
        index = self.cast(index, self.get_compute_dtype(axes))
        if axes & ALL_DIMS == kept & ALL_DIMS:  # Each result has a single input.
            return self.broadcast(self.apply("abs", index) if kind == "norm" else index, kept)
        if self.axis_mapping.patch and kept & ALL_DIMS:
            return self.cast(self._reduce_within_patches(kind, index, kept), self.dtype)
        # A kernel reduces only adjacent axes, so those after the last kept one are reduced first.
        intermediate_axes = self.axis_mapping.add_leading_axes(axes, kept)
        if intermediate_axes not in (kept, axes):
            index = self.reduce(kind, index, intermediate_axes)
        reduced = self.add_node(Node(kind, (index,), torch.float64, kept))
        return self.cast(reduced, self.get_compute_dtype(kept))

    def _reduce_within_patches(self, kind: str, index: int, kept: Axes) -> int:
        """Add a reduction inside each small matrix, which needs no kernel boundary."""
        node = self.nodes[index]
        if kind != "norm":
            return self.add_node(Node(f"patch_{kind}", (index,), node.dtype, kept))
        widened = self.cast(index, torch.float64)  # The squares could overflow float32.
        squares = self.add_node(Node("mul", (widened, widened), torch.float64, node.axes))
        sum_of_squares = self._reduce_within_patches("sum", squares, kept)
        return self.add_node(Node("sqrt", (sum_of_squares,), torch.float64, kept))

    def add_measure(self, kind: str, index: int, name: str) -> int:
        """Add a reduction over the whole tensor, which is stored in the device scalar `name`."""
        operand = self.cast(index, self.get_compute_dtype(self.nodes[index].axes))
        return self.add_node(Node(kind, (operand,), torch.float64, 0, name))

    def add_global_reduction(self, kind: str, index: int, name: str) -> int:
        """Add a `sum` or `norm` over all tensors of the step."""
        reduction = self.add_measure(kind, index, name)
        self.totals.append(reduction)
        self.total_counts[kind] += 1
        return reduction

    def is_identity_update(self, changes: Mapping[int, int], zeros: frozenset[str]) -> bool:
        """Return whether algebraic simplification proves that an update changes nothing.

        Args:
            changes: The node index of each new value, by the index of the old one.
            zeros: The names of the buffers and host scalars that are known to be zero.
        """
        simplified: list[int] = []
        for index, node in enumerate(self.nodes):
            args = [simplified[arg] for arg in node.args]
            simplified.append(_simplify_node(node, index, args, zeros))
        return all(simplified[new] == simplified[old] for old, new in changes.items())


def _simplify_node(node: Node, index: int, args: list[int], zeros: frozenset[str]) -> int:
    """Return `_ZERO`, `_ONE` or the index of a node equal to `node`, given simplified `args`."""
    if node.op == "const":
        return {0.0: _ZERO, 1.0: _ONE}.get(node.constant, index)
    if node.op in ("load", "host_scalar"):
        return _ZERO if node.name in zeros else index
    if node.op == "mul" and _ZERO in args:
        return _ZERO
    if node.op == "cast" and args[0] in (_ZERO, _ONE):
        return args[0]
    if node.op in ("div", "neg", "abs", "sqrt", "bitcast", "shl"):
        return _ZERO if args[0] == _ZERO else index
    if node.op == "where" and args[1] == args[2]:
        return args[1]
    identity_element = _IDENTITY_ELEMENTS.get(node.op)
    if identity_element in args[1:]:
        return args[0]
    if node.op != "sub" and identity_element in args:
        return args[1]
    return index
