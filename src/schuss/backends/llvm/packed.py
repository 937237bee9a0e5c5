"""Emits a kernel with 16-bit values, using vectors long enough that these fill a register.

Wider values are deinterleaved: even elements first, then odd. Converting between a 32-bit value and
its upper half then takes a shift or a mask, where memory order would need shuffles.
"""

from collections.abc import Iterable

import torch

from schuss.backends.llvm.codegen import LANES, RowLoopEmitter
from schuss.backends.llvm.instructions import Register, make_index_vector
from schuss.compiler.program import COLUMN, Node, find_reachable_nodes


def _get_deinterleave_order(lanes: int) -> list[int]:
    return [*range(0, lanes, 2), *range(1, lanes, 2)]


class PackedLoopEmitter(RowLoopEmitter):
    """Emits row loops in which values of 32 bits or more are deinterleaved."""

    @property
    def packed_lanes(self) -> int:
        """The lane count of the main loop."""
        return 2 * LANES

    @property
    def loop_widths(self) -> Iterable[int]:
        return [self.packed_lanes, *(width for width in self.widths if width < self.packed_lanes)]

    def _is_deinterleaved(self, node: Node) -> bool:
        """Return whether `node` is deinterleaved. A mask has the lane order of its operands."""
        if node.dtype == torch.bool and node.args:
            return self._is_deinterleaved(self.nodes[node.args[-1]])
        return node.dtype.itemsize >= 4

    def _reorder_lanes(
        self, x: Register, *, deinterleaved: bool, to_deinterleaved: bool
    ) -> Register:
        """Emit a shuffle of `x` between memory order and deinterleaved order, if they differ."""
        if x.lanes < self.packed_lanes or deinterleaved == to_deinterleaved:
            return x
        order = _get_deinterleave_order(x.lanes)
        return self.shuffle(
            x, x, order if to_deinterleaved else [*map(order.index, range(x.lanes))]
        )

    def emit_hoisted_splat(self, node_index: int, x: Register) -> Register:
        return super().emit_hoisted_splat(node_index, self.canonicalize_nan(x) if x.is_float else x)

    def _has_canonical_nans(self, node: Node) -> bool:
        """Return whether every NaN in the operands of `node` is already canonical.

        Only a floating-point load can introduce another NaN: CPU arithmetic preserves canonical
        ones, such as those of bfloat16.
        """
        sources = (
            self.nodes[node_index] for node_index in find_reachable_nodes(self.nodes, node.args)
        )
        loads = (source for source in sources if source.op == "load" and source.axes & COLUMN)
        return not any(source.dtype.is_floating_point for source in loads)

    def emit_node(self, node: Node, lanes: int) -> Register:
        if lanes < self.packed_lanes:
            return super().emit_node(node, lanes)
        if node.op == "tame" and self._has_canonical_nans(node):
            return self.get_operand(node.args[0], lanes)
        operand = self.nodes[node.args[0]]
        is_widened_int16 = operand.op == "cast" and self.nodes[operand.args[0]].dtype == torch.int16
        if node.op == "shl" and self._is_shift_by_16(node) and is_widened_int16:
            pairs = self.bitcast_lanes(self.get_operand(operand.args[0], lanes), "i32", lanes // 2)
            even = self.binary("shl", pairs, 16)
            odd = self.binary("and", pairs, -1 << 16)
            return self.shuffle(even, odd, range(lanes))
        is_narrowing = (node.op, node.dtype, operand.op) == ("cast", torch.int16, "shr")
        if is_narrowing and self._is_shift_by_16(operand):
            even, odd = self.split_lanes(self.get_operand(operand.args[0], lanes))
            even, odd = (
                self.bitcast_lanes(x, "i16", lanes) for x in (self.binary("lshr", even, 16), odd)
            )
            return self.shuffle(even, odd, [n + n % 2 * lanes for n in range(lanes)])
        args = []
        to_deinterleaved = self._is_deinterleaved(node)
        for arg in node.args:
            deinterleaved = (
                self._is_deinterleaved(self.nodes[arg])
                if self.nodes[arg].axes & COLUMN
                else to_deinterleaved
            )
            args.append(
                self._reorder_lanes(
                    self.get_operand(arg, lanes),
                    deinterleaved=deinterleaved,
                    to_deinterleaved=to_deinterleaved,
                )
            )
        return self.emit_operation(node, args, self.nodes[node.args[-1]])

    def _is_shift_by_16(self, shift: Node) -> bool:
        amount = self.nodes[shift.args[1]]
        return shift.dtype == torch.int32 and (amount.op, amount.name) == ("const", "16")

    def emit_streaming_load(
        self, base: Register, node_index: int, i: Register, lanes: int
    ) -> Register:
        x = super().emit_streaming_load(base, node_index, i, lanes)
        return self._reorder_lanes(
            x, deinterleaved=False, to_deinterleaved=self._is_deinterleaved(self.nodes[node_index])
        )

    def get_lane_indices(self, lanes: int) -> Register:
        return make_index_vector(
            _get_deinterleave_order(lanes) if lanes == self.packed_lanes else range(lanes)
        )

    def get_result(self, node_index: int) -> Register:
        deinterleaved = self._is_deinterleaved(self.nodes[node_index])
        return self._reorder_lanes(
            self.values[node_index], deinterleaved=deinterleaved, to_deinterleaved=False
        )
