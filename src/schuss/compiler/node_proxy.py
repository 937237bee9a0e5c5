"""A proxy for a graph node, with the primitives that decompositions and storage formats use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import torch

from schuss.compiler.axis_mapping import ALL_DIMS, PER_BLOCK
from schuss.compiler.graph import SIZE_PREFIX, Graph
from schuss.compiler.program import Axes, Node


class NodeProxy:
    """A reference to one node of `graph`, whose methods add nodes to that graph."""

    def __init__(self, graph: Graph, index: int) -> None:
        self.graph = graph
        self.index = index

    @classmethod
    def create_leaf(
        cls, graph: Graph, op: str, name: str, dtype: torch.dtype = torch.float64, axes: Axes = 0
    ) -> Self:
        """Add a node without inputs, which reads the buffer or scalar `name`."""
        return cls(graph, graph.add_node(Node(op, (), dtype, axes, name)))

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.index]

    @property
    def axes(self) -> Axes:
        return self.node.axes

    def lift(self, other: NodeProxy | float) -> Self:
        """Convert `other` to a proxy in this graph. A Python number becomes a constant."""
        if isinstance(other, NodeProxy):
            return self._wrap_node(other.index)
        dtype = torch.bool if isinstance(other, bool) else torch.float64
        return self._wrap_node(self.graph.add_constant(other, dtype))

    def apply(self, op: str, *args: NodeProxy | float) -> Self:
        """Add the elementwise primitive `op` on `args`, which need not include `self`."""
        indices = [self.lift(arg).index for arg in args]
        return self._wrap_node(self.graph.apply(op, *indices))

    def cast(self, dtype: torch.dtype) -> Self:
        """Convert the value to `dtype`."""
        return self._wrap_node(self.graph.cast(self.index, dtype))

    def bitcast(self, dtype: torch.dtype) -> Self:
        """Reinterpret the bits as `dtype`."""
        node = Node("bitcast", (self.index,), dtype, self.axes)
        return self._wrap_node(self.graph.add_node(node))

    def reduce(self, kind: str, kept: Axes = 0) -> Self:
        """Compute a `sum`, `max` or `norm` over all axes except `kept`."""
        return self._wrap_node(self.graph.reduce(kind, self.index, kept))

    def block_max(self) -> Self:
        """Compute the maximum of this int32 value within each quantization block."""
        node = Node("block_max", (self.index,), torch.int32, PER_BLOCK)
        return self._wrap_node(self.graph.add_node(node))

    def broadcast(self, axes: Axes) -> Self:
        """Broadcast to `axes`, so that a reduction or a store covers all of them."""
        return self._wrap_node(self.graph.broadcast(self.index, axes))

    def count_reduced_elements(self, kept: Axes) -> Self:
        """Count the inputs per result of a reduction to `kept`, without specializing the shape."""
        return self.create_leaf(
            self.graph, "host_scalar", f"{SIZE_PREFIX}{self.axes & ~kept & ALL_DIMS}"
        )

    def _wrap_node(self, index: int) -> Self:
        return type(self)(self.graph, index)

    if TYPE_CHECKING:
        # The subclass in `tracing` implements these through `operations`, which uses them in turn.
        @property
        def dtype(self) -> torch.dtype: ...
        @property
        def ndim(self) -> int: ...
        def __add__(self, other: NodeProxy | float, /) -> Self: ...
        def __radd__(self, other: float, /) -> Self: ...
        def __sub__(self, other: NodeProxy | float, /) -> Self: ...
        def __rsub__(self, other: float, /) -> Self: ...
        def __mul__(self, other: NodeProxy | float, /) -> Self: ...
        def __rmul__(self, other: float, /) -> Self: ...
        def __truediv__(self, other: NodeProxy | float, /) -> Self: ...
        def __rtruediv__(self, other: float, /) -> Self: ...
        def __and__(self, other: NodeProxy | int, /) -> Self: ...
        def __or__(self, other: NodeProxy | int, /) -> Self: ...
        def __xor__(self, other: NodeProxy | int, /) -> Self: ...
        def __lshift__(self, bits: int, /) -> Self: ...
        def __rshift__(self, bits: int, /) -> Self: ...
        def __lt__(self, other: NodeProxy | float, /) -> Self: ...
        def __gt__(self, other: NodeProxy | float, /) -> Self: ...
        def __eq__(self, other: object, /) -> Self: ...  # type: ignore[override]
        def __ne__(self, other: object, /) -> Self: ...  # type: ignore[override]
        def __neg__(self) -> Self: ...
        def __abs__(self) -> Self: ...
        def __invert__(self) -> Self: ...
