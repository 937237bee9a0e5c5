"""Emits one kernel as an LLVM function: the loop nest that processes one chunk.

    scalar values
    for each matrix, for each row:       per-row values
        full vectors, then a half vector and scalars for the tail

The vectors are target-independent: LLVM legalizes them to the target's registers.
"""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager

from schuss.backends.llvm.context import GRID_WIDTH, KernelFunctionBuilder
from schuss.backends.llvm.instructions import LLVM_TYPES, Register, make_constant, make_index_vector
from schuss.backends.llvm.reductions import Accumulator
from schuss.backends.llvm.target import Target
from schuss.compiler.program import (
    AXES,
    BLOCK_SIZE,
    BLOCKS,
    COLUMN,
    PAIRS,
    ROW,
    STACK,
    UINT4,
    Axes,
    Node,
    Program,
)

LANES = 16
_ZERO = make_constant(0, "i64")


class LoopNestEmitter(KernelFunctionBuilder):
    """Emits a scalar kernel, whose item is a tensor. Subclasses add loops over a chunk."""

    min_prefetch_distance = 0  # in bytes; a lower bound on the target's distance

    def __init__(self, program: Program, kernel_index: int, target: Target) -> None:
        super().__init__(program, target.native_float16)
        self.prefetch_distance = max(self.min_prefetch_distance, target.prefetch_distance)
        self.register_bytes = target.register_bytes
        self.kernel = kernel = program.kernels[kernel_index]
        self.nodes = kernel.nodes
        self.widths = self.select_widths()
        self.values: dict[int, Register] = {}
        self.hoisted_splats: dict[int, Register] = {}
        self.row_offset = _ZERO  # flat index of the current row's first element
        # name -> (node index, accumulator, address of the partial results if they are per column)
        self.open_reductions: dict[str, tuple[int, Accumulator, Register | None]] = {}
        entries = (
            self.load_entries("chunks", self.item, 0, 10)
            if any(kernel.axis_groups)
            else [self.item]
        )
        # `tensor` is a table row. `chunk` has (start, end, grid index) for each of the three axes.
        self.tensor, *self.chunk = entries
        self.return_unless_active(self.tensor)
        # The three loop sizes, and then the chunk count along each axis.
        self.grid = self.load_entries("grids", self.tensor, GRID_WIDTH * kernel_index, 6)
        self.axes = {n.name: n.axes for n in self.nodes if n.op in ("load", "device_scalar")}
        self.axes |= {
            name: self.nodes[node_index].axes for name, node_index in kernel.stores.items()
        }
        self.pointers = {name: self.get_buffer_address(name, self.tensor) for name in self.axes}
        self.emit_nodes([index for index, node in enumerate(self.nodes) if not node.axes], _ZERO)
        if kernel.predicate is not None:
            self.return_unless(self.values[kernel.predicate])
        self.emit_loops()

    def select_widths(self) -> tuple[int, ...]:
        """Return the vector widths. They set the order of sums, so they ignore the target."""
        # A half vector speeds up short rows, such as LoRA's, which may consist only of a tail.
        return (LANES, LANES // 2, 1) if self.kernel.axis_groups[1] else (LANES, 1)

    def emit_loops(self) -> None:
        """Emit the kernel's body, after its scalar values and its predicate."""
        self.emit_stores(self.values, _ZERO)

    def emit_stores(self, node_indices: Container[int], i: Register) -> None:
        """Emit the stores of the nodes in `node_indices`, at element index `i`."""
        for name, node_index in self.kernel.stores.items():
            if node_index in node_indices:
                value = self.get_result(node_index)
                if self.nodes[node_index].dtype == UINT4:
                    self.store_uint4(self.pointers[name], i, value)
                else:
                    self.store(
                        self.get_element_pointer(self.pointers[name], value.scalar, i), value
                    )

    def emit_nodes(self, node_indices: Iterable[int], i: Register, lanes: int = 1) -> None:
        """Emit these nodes for `lanes` elements from index `i`, and record them in `values`."""
        for node_index in node_indices:
            node = self.nodes[node_index]
            scalar = LLVM_TYPES[node.dtype]
            if node.op == "const":
                value = make_constant(node.constant, scalar)
            elif node.op == "host_scalar":
                column = self.program.host_scalars.index(node.name)
                value = self.load(
                    self.get_entry_address("host_scalars", self.tensor, column), scalar
                )
            elif node.op in ("load", "device_scalar"):
                value = self.emit_streaming_load(self.pointers[node.name], node_index, i, lanes)
            elif node.op == "ramp":
                value = self.emit_ramp(node, self.binary("add", self.row_offset, i), lanes)
            elif node.op != "block_max":
                value = self.emit_node(node, lanes)
            else:
                continue
            self.values[node_index] = value

    def emit_node(self, node: Node, lanes: int) -> Register:
        """Emit the operation of `node` on its already emitted operands."""
        args = [self.get_operand(arg, lanes) for arg in node.args]
        return self.emit_operation(node, args, self.nodes[node.args[-1]])

    def get_operand(self, node_index: int, lanes: int) -> Register:
        """Return a node's value in `lanes` lanes, from its hoisted splat if it has one."""
        is_hoisted = lanes > 1 and node_index in self.hoisted_splats
        x = (self.hoisted_splats if is_hoisted else self.values)[node_index]
        return self.repeat_lanes(x, lanes)

    def emit_streaming_load(
        self, base: Register, node_index: int, i: Register, lanes: int
    ) -> Register:
        """Emit a load of `base[i : i + lanes]`, with a prefetch for each cache line."""
        dtype = self.nodes[node_index].dtype
        if dtype == UINT4:
            return self.load_uint4(base, i, lanes)
        address = self.get_element_pointer(base, LLVM_TYPES[dtype], i)
        for line_offset in range(0, lanes * dtype.itemsize, 64) if lanes > 1 else ():
            self.prefetch(
                self.get_element_pointer(address, "i8", self.prefetch_distance + line_offset)
            )
        return self.load(address, LLVM_TYPES[dtype], lanes)

    def emit_ramp(self, node: Node, element_index: Register, lanes: int) -> Register:
        """Emit `intercept + slope * index` for each lane, as a scalar plus a constant vector."""
        intercept, slope = (self.values[arg] for arg in node.args)
        base_offset = self.binary("mul", self.convert("trunc", element_index, "i32"), slope)
        lane_offsets = self.binary("mul", self.get_lane_indices(lanes), self.splat(slope, lanes))
        return self.binary(
            "add", self.splat(self.binary("add", intercept, base_offset), lanes), lane_offsets
        )

    def get_lane_indices(self, lanes: int) -> Register:
        """Return a constant vector of each lane's element offset from the start of its vector."""
        return make_index_vector(range(lanes))

    def get_result(self, node_index: int) -> Register:
        """Return a node's value with its lanes in memory order."""
        return self.values[node_index]

    def hoist_splats(self, node_indices: Iterable[int]) -> None:
        """Broadcast the loop-invariant values of these nodes before the vector loop."""
        for node_index in node_indices:
            self.hoisted_splats[node_index] = self.emit_hoisted_splat(
                node_index, self.values[node_index]
            )

    def emit_hoisted_splat(self, node_index: int, x: Register) -> Register:
        """Emit `x` broadcast to one full register."""
        node = self.nodes[node_index]
        value = self.splat(x, self.register_bytes // max(2, node.dtype.itemsize))
        is_shift = any(n.op in ("shl", "shr") and n.args[1] == node_index for n in self.nodes)
        is_zero = node.op == "const" and node.constant == 0
        if value.scalar == "i1" or is_shift or is_zero:
            return value
        # A volatile load hides that the lanes are equal. Under register pressure, LLVM would
        # otherwise repeat the broadcast in every iteration instead of using a memory operand.
        slot = self.alloca(value.scalar, value.lanes)
        self.store(slot, value)
        return self.emit(f"load volatile {value.type}, {slot}", value.scalar, value.lanes)

    @property
    def loop_widths(self) -> Iterable[int]:
        """The lane counts of the element loops, in descending order."""
        return self.widths

    def emit_aligned_end(self, start: Register, stop: Register, multiple: int) -> Register:
        """Emit `stop`, rounded down to `start` plus a multiple of the power of two `multiple`."""
        return self.binary(
            "add", start, self.binary("and", self.binary("sub", stop, start), -multiple)
        )

    def iter_element_loops(self, start: Register, stop: Register) -> Iterable[tuple[Register, int]]:
        """Emit a loop for each width, and yield (index, lanes) for the caller to emit its body."""
        for lanes in self.loop_widths:
            end = self.emit_aligned_end(start, stop, lanes)
            with self.loop("elements", start, end, lanes) as i:
                yield i, lanes
            start = end

    @contextmanager
    def open_reduction_scope(self, level: Axes, *coordinates: Register) -> Iterator[None]:
        """Initialize reductions before the `with` block, and store their partial results after it.

        `level` selects the reductions whose innermost kept axis, ignoring COLUMN, is that axis.
        `coordinates` are the indices of the enclosing loops.
        """
        scalar_outputs = {}
        loop_indices = [*coordinates, _ZERO, _ZERO, _ZERO]
        for reduction in self.kernel.reductions:
            if level == (reduction.axes & ROW or reduction.axes & STACK):
                is_kept = [bool(reduction.axes & axis) for axis in AXES]
                partial_indices = [
                    loop_indices[axis_index] if keeps_axis else self.chunk[3 * axis_index + 2]
                    for axis_index, keeps_axis in enumerate(is_kept)
                ]
                shape = [
                    self.grid[axis_index if keeps_axis else 3 + axis_index]
                    for axis_index, keeps_axis in enumerate(is_kept)
                ]
                partials = self.load_partials_info(reduction.name, self.tensor)[0]
                partial_address = self.get_element_pointer(
                    partials, "double", self.compute_offset(partial_indices, shape)
                )
                accumulator = Accumulator(self, reduction.kind, "double", self.widths)
                self.open_reductions[reduction.name] = (
                    reduction.node,
                    accumulator,
                    partial_address if is_kept[2] else None,
                )
                if not is_kept[2]:
                    scalar_outputs[accumulator] = partial_address
                start, stop = self.chunk[6:8]
                if is_kept == [False, True, True]:  # Initialize only for the chunk's first matrix.
                    stop = self.select(
                        self.binary("icmp eq", loop_indices[0], self.chunk[0]), stop, start
                    )
                for i, lanes in self.iter_element_loops(start, stop) if is_kept[2] else ():
                    identity = make_constant(accumulator.identity, "double", lanes)
                    self.store(self.get_element_pointer(partial_address, "double", i), identity)
        yield
        for accumulator, partial_address in scalar_outputs.items():
            self.store(partial_address, accumulator.get_partial())


class RowLoopEmitter(LoopNestEmitter):
    """Emits loops over the matrices, rows and columns of a chunk."""

    def emit_loops(self) -> None:
        bases = dict(self.pointers)
        self.hoist_splats(list(self.values))
        stack, rows, columns = self.grid[:3]
        lengths = {
            axis: self.binary("udiv", self.binary("add", columns, multiple - 1), multiple)
            for axis, multiple in ((COLUMN, 1), (PAIRS, 2), (BLOCKS, BLOCK_SIZE))
        }
        row_nodes = [
            index for index, n in enumerate(self.nodes) if n.axes in (STACK, ROW, STACK | ROW)
        ]
        start, stop = self.chunk[6:8]
        with (
            self.open_reduction_scope(0),
            self.loop("matrix", self.chunk[0], self.chunk[1], 1) as matrix,
            self.open_reduction_scope(STACK, matrix),
            self.loop("row", self.chunk[3], self.chunk[4], 1) as row,
            self.open_reduction_scope(ROW, matrix, row),
        ):
            self.row_offset = self.compute_offset([matrix, row, _ZERO], [stack, rows, columns])
            for name, axes in self.axes.items():
                if axes:
                    buffer = self.program.buffers[name]
                    axes = buffer.axes if buffer.axes & PAIRS else axes
                    dimensions = {STACK: (matrix, stack), ROW: (row, rows)}
                    dimensions |= {axis: (_ZERO, length) for axis, length in lengths.items()}
                    indices, sizes = zip(
                        *(dimension for axis, dimension in dimensions.items() if axes & axis),
                        strict=True,
                    )
                    offset = self.compute_offset(indices, sizes)
                    self.pointers[name] = self.get_element_pointer(
                        bases[name], LLVM_TYPES[buffer.dtype], offset
                    )
            self.emit_nodes(row_nodes, _ZERO)
            self.hoist_splats(row_nodes)
            self.emit_row(start, stop)

    def emit_row(self, start: Register, stop: Register) -> None:
        """Emit the loops over columns `start` to `stop` of the current row."""
        for i, lanes in self.iter_element_loops(start, stop):
            self.emit_nodes(self.get_nodes_along(COLUMN), i, lanes)
            self.emit_outputs(i, self.get_nodes_along(COLUMN))

    def get_nodes_along(self, axis: Axes) -> list[int]:
        """Return the indices of the nodes that vary along `axis`."""
        return [node_index for node_index, node in enumerate(self.nodes) if node.axes & axis]

    def emit_outputs(self, i: Register, node_indices: Container[int]) -> None:
        """Emit the stores and reductions of the nodes in `node_indices`, at element index `i`."""
        self.emit_stores(node_indices, i)
        for node, accumulator, column_partials in self.open_reductions.values():
            if node in node_indices:
                accumulator.add_elements(
                    self.get_result(node),
                    column_partials and self.get_element_pointer(column_partials, "double", i),
                )
