"""Emits a kernel over a stack of small matrices, such as the 3 × 3 patches of a convolution.

Their rows are too short to vectorize, so each iteration loads one matrix for each lane. A value
occupies one vector for each element that it has per matrix. Reductions within a matrix, and
broadcasts back to its elements, are then shuffles with compile-time masks.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from schuss.backends.launcher import Int64Array
from schuss.backends.llvm.codegen import LANES, LoopNestEmitter
from schuss.backends.llvm.instructions import LLVM_TYPES, Register
from schuss.compiler.program import COLUMN, ROW, Axes

Vectors = list[Register]

# A larger patch uses half vectors, since one value of full vectors would fill AVX2's registers.
_MAX_FULL_VECTOR_PATCH_ELEMENTS = 7


class PatchLoopEmitter(LoopNestEmitter):
    """Emits one loop over the matrices of a chunk, vectorized across matrices."""

    min_prefetch_distance = 1024  # more than one iteration reads

    def select_widths(self) -> tuple[int, ...]:
        is_small = math.prod(self.kernel.patch or ()) <= _MAX_FULL_VECTOR_PATCH_ELEMENTS
        return (LANES if is_small else LANES // 2, 1)

    def emit_loops(self) -> None:
        self.hoist_splats(list(self.values))
        with self.open_reduction_scope(0):
            for matrix, lanes in self.iter_element_loops(*self.chunk[:2]):
                self._emit_body(matrix, lanes)

    def _emit_body(self, matrix: Register, lanes: int) -> None:
        """Emit all nodes, stores and reductions for `lanes` matrices from index `matrix`."""
        node_vectors: dict[int, Vectors] = {}

        def emit_element_indices(axes: Axes) -> list[Register]:
            count = self._compute_lane_positions(axes, 1).size
            first = self.binary("mul", matrix, count)
            return [self.binary("add", first, n * lanes) for n in range(count)]

        def broadcast_operand(arg: int, axes: Axes) -> Vectors:
            source, target = (
                self._compute_lane_positions(value_axes, lanes)
                for value_axes in (self.nodes[arg].axes, axes)
            )
            if arg not in node_vectors:
                return [self.get_operand(arg, lanes)] * (target.size // lanes)
            return self._gather_lanes(
                node_vectors[arg], np.broadcast_to(source, target.shape).ravel()
            )

        for node_index, node in enumerate(self.nodes):
            if not node.axes:
                continue
            if node.op == "load":
                base = self.pointers[node.name]
                node_vectors[node_index] = [
                    self.emit_streaming_load(base, node_index, i, lanes)
                    for i in emit_element_indices(node.axes)
                ]
            elif node.op == "ramp":
                node_vectors[node_index] = [
                    self.emit_ramp(node, i, lanes) for i in emit_element_indices(node.axes)
                ]
            elif node.op.startswith("patch_"):
                node_vectors[node_index] = self._emit_patch_reduction(
                    node_index, node_vectors[node.args[0]], lanes
                )
            else:
                operands = zip(
                    *(broadcast_operand(arg, node.axes) for arg in node.args), strict=True
                )
                last_arg = self.nodes[node.args[-1]]
                node_vectors[node_index] = [
                    self.emit_operation(node, args, last_arg) for args in operands
                ]
        for name, node_index in self.kernel.stores.items():
            scalar = LLVM_TYPES[self.nodes[node_index].dtype]
            for i, value in zip(
                emit_element_indices(self.axes[name]), node_vectors[node_index], strict=True
            ):
                self.store(self.get_element_pointer(self.pointers[name], scalar, i), value)
        for node_index, accumulator, _ in self.open_reductions.values():
            for value in node_vectors[node_index]:
                accumulator.add_elements(value)

    def _compute_lane_positions(self, axes: Axes, lanes: int) -> Int64Array:
        """Return the flat lane index of each (matrix, row, column) of a value with `axes`."""
        height, width = self.kernel.patch or (1, 1)
        shape = (lanes, height if axes & ROW else 1, width if axes & COLUMN else 1)
        return np.arange(np.prod(shape)).reshape(shape)

    def _emit_patch_reduction(self, node_index: int, operand: Vectors, lanes: int) -> Vectors:
        """Emit the sum or maximum of `operand` within each matrix."""
        node = self.nodes[node_index]
        source, target = (
            self._compute_lane_positions(value_axes, lanes)
            for value_axes in (self.nodes[node.args[0]].axes, node.axes)
        )
        reduced_dims = [dim for dim in (1, 2) if source.shape[dim] != target.shape[dim]]
        terms = np.moveaxis(source, reduced_dims, range(len(reduced_dims))).reshape(-1, target.size)
        combine = (
            partial(self.binary, "fadd")
            if node.op == "patch_sum"
            else partial(self.emit_min_max, "maximum")
        )
        permuted = (self._gather_lanes(operand, term) for term in terms)
        return [reduce(combine, vectors) for vectors in zip(*permuted, strict=True)]

    def _gather_lanes(self, vectors: Sequence[Register], indices: Int64Array) -> Vectors:
        """Emit a gather of `indices` from the concatenated `vectors`, one shuffle per source."""
        lanes = vectors[0].lanes
        results = []
        for vector_indices in indices.reshape(-1, lanes):
            source, lane = np.divmod(vector_indices, lanes)
            first, *others = np.unique(source).tolist()
            result = vectors[first]
            result_lanes = lane
            for other in others:
                mask = np.where(source == other, lanes + lane, result_lanes)
                result = self.shuffle(result, vectors[other], mask.tolist())
                result_lanes = np.arange(lanes)
            in_order = (result_lanes == np.arange(lanes)).all()
            results.append(
                result if in_order else self.shuffle(result, result, result_lanes.tolist())
            )
        return results
