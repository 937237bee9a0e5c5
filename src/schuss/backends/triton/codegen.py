"""Emits a kernel as Triton source: a function that processes one tile, and its entry point.

The entry point looks up its tile's tensor, and dispatches to a specialization of the tile function:
one with vector loads for each line width, and a scalar one for misaligned addresses or lengths.
Dispatch happens on the device, so a change in a gradient's alignment needs no work on the host.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from textwrap import indent

import torch

from schuss.backends.triton import ptx
from schuss.backends.triton.expressions import format_constant, format_operation, get_memory_type
from schuss.backends.triton.records import (
    COLUMNS,
    DEVICE_SCALARS,
    FIRST_TILE,
    GROUP_INDEX,
    IS_ACTIVE,
    MATRICES,
    ROWS,
    RecordLayout,
)
from schuss.backends.triton.tiling import (
    TALL_FACTOR,
    TileShape,
    get_segment_count,
    get_vectorized_part_count,
    pad_to_power_of_two,
)
from schuss.compiler.program import (
    BLOCK_SIZE,
    BLOCKS,
    COLUMN,
    ELEMENT,
    PAIRS,
    ROW,
    STACK,
    Axes,
    Program,
    Reduction,
    find_reachable_nodes,
)

KERNEL_NAME = "schuss_kernel"
SIGNATURE = {"tile_to_tensor": "*i32", "records": "*i64", "groups": "*fp64"}
"""The arguments: each tile's tensor index, each tensor's record, each group's hyperparameters."""

_LOAD_BYTES = 16
# Triton cannot read lazily imported globals. A star import is never lazy, and includes `tl`.
_IMPORTS = "".join(f"from {__package__}.{name} import *\n" for name in ("library", "ptx"))
_TILE_ARGUMENTS = "record, groups, tile"
_CONSTEXPR_PARAMETERS = ", ".join(
    f"{name}: tl.constexpr" for name in ("PARTS", "HEIGHT", "WIDTH", "VECTOR", "IS_FULL")
)
_FLAT_INDICES = """\
start = (tile * PARTS + part) * WIDTH
lane = tl.arange(0, WIDTH)
mask = lane < (WIDTH if VECTOR > 1 else columns.to(tl.int32) - part * WIDTH)"""
_FLAT_PAIR_INDICES = """\
pair = tl.arange(0, WIDTH // 2)
pair_mask = pair < WIDTH // 2"""
_LINES_PER_ROW = "lines_per_row = ((columns + (WIDTH - 1)) // WIDTH).to(tl.int32)"
_CONSECUTIVE_LINES = """\
line = ((tile * PARTS + part) * HEIGHT).to(tl.int32) + tl.arange(0, HEIGHT)[:, None]
row = line // lines_per_row
line_mask = (row < matrices * rows) | IS_FULL"""
_BAND_INDICES = f"""\
band_count = (rows + ({TALL_FACTOR} * PARTS * HEIGHT - 1)) // ({TALL_FACTOR} * PARTS * HEIGHT)
band = tile // lines_per_row
line_in_row = tile - band * lines_per_row
band_start = band % band_count * ({TALL_FACTOR} * PARTS * HEIGHT)"""
_STACKED_LINES = """\
row_in_matrix = band_start + part * HEIGHT + tl.arange(0, HEIGHT)[:, None]
row = (band // band_count * rows + row_in_matrix).to(tl.int32)
line = row * lines_per_row + line_in_row.to(tl.int32)
line_mask = row_in_matrix < rows"""
# `// VECTOR * VECTOR` changes no value. It proves to the compiler that no mask splits a vector.
_LINE_INDICES = """\
column = (line - row * lines_per_row).to(tl.int64) * WIDTH
start = row * (columns // VECTOR * VECTOR) + column
length = tl.where(line_mask, tl.minimum(columns - column, WIDTH), 0).to(tl.int32)"""
_PAIR_START = """\
pairs = columns // VECTOR * (VECTOR // 2) if VECTOR > 1 else (columns + 1) // 2
pair_start = row * pairs + (line - row * lines_per_row).to(tl.int64) * (WIDTH // 2)
pair_count = length // VECTOR * (VECTOR // 2) if VECTOR > 1 else (length + 1) // 2"""
_SEGMENT_INDICES = """\
lane{segment} = tl.arange(0, WIDTH // {count})[None, :] + WIDTH // {count} * {index}
mask{segment} = lane{segment} < length // VECTOR * VECTOR"""
_SEGMENT_PAIR_INDICES = """\
pair{segment} = tl.arange(0, WIDTH // 2 // {count})[None, :] + WIDTH // 2 // {count} * {index}
pair_mask{segment} = pair{segment} < pair_count"""
_PATCH_INDICES = """\
matrix = tile * HEIGHT + tl.arange(0, HEIGHT)[:, None, None]
row = tl.arange(0, {0})[None, :, None]
column = tl.arange(0, {1})[None, None, :]"""
_ROW_INDEX_BY_AXES = {0: "0", STACK: "row // rows", ROW: "row % rows", STACK | ROW: "row"}


def generate_module(program: Program, kernel_index: int, shape: TileShape, uses_ptx: bool) -> str:
    """Return the source of a module that defines one kernel of `program`, as KERNEL_NAME.

    The kernel writes partial results for its reductions, which `library.combine` then reduces.
    With `uses_ptx`, the source compiles only for NVIDIA GPUs.
    """
    writer = _KernelWriter(program, kernel_index, shape, uses_ptx)
    tile = _format_block(
        f"@device_function\ndef process_tile({_TILE_ARGUMENTS}, columns, {_CONSTEXPR_PARAMETERS}):",
        writer.emit_tile(),
    )
    tensor_index = "tl.load(tile_to_tensor + tl.program_id(0)).to(tl.int64)"
    body = [
        f"record = records + {tensor_index} * {writer.slots.width}",
        _format_block(f"if tl.load(record + {IS_ACTIVE}) != 0:", writer.emit_dispatch()),
    ]
    kernel = _format_block(f"@triton.jit\ndef {KERNEL_NAME}({', '.join(SIGNATURE)}):", body)
    return f"{_IMPORTS}\n\n{tile}\n\n\n{kernel}\n"


def _format_block(header: str, lines: Iterable[str]) -> str:
    """Return `header`, followed by `lines` indented by one level."""
    return "\n".join([header, *(indent(line, "    ") for line in lines)])


def _format_pointer(slot: int, dtype: torch.dtype) -> str:
    """Return an expression that loads a pointer to `dtype` from `slot` of the record."""
    return f"tl.load(record + {slot}).to(tl.pointer_type({get_memory_type(dtype)}))"


class _KernelWriter:
    """Yields the source lines of one kernel.

    In that source, `v<n>` is the value of node n. `p<n>` is the pointer in record slot n, and
    `x<n>` and `r<n>` are the input and the running result of the reduction with that slot. A
    value along the columns has a name for each segment of a line, such as `v<n>_0` and `v<n>_1`.
    """

    def __init__(
        self, program: Program, kernel_index: int, shape: TileShape, uses_ptx: bool
    ) -> None:
        self.program = program
        self.shape = shape
        self.kernel = program.kernels[kernel_index]
        self.slots = RecordLayout(program)
        self.grid = self.slots.kernels[kernel_index]
        self.nodes = ptx.select_instructions(self.kernel.nodes) if uses_ptx else self.kernel.nodes
        self.unpack_function = "permute_uint4" if uses_ptx else "unpack_uint4"
        segment_count = get_segment_count(self.kernel)
        self.segments = [f"_{n}" for n in range(segment_count)] if segment_count > 1 else [""]
        self.axes = {
            node.name: node.axes for node in self.nodes if node.op in ("load", "device_scalar")
        }
        self.axes |= {name: self.nodes[index].axes for name, index in self.kernel.stores.items()}
        self.buffers = [buffer for buffer in program.buffers.values() if buffer.name in self.axes]
        self.uint4_names = {buffer.name for buffer in self.buffers if buffer.axes & PAIRS}
        is_vectorized = not self.kernel.patch
        self.vectorized_buffers = [
            b for b in self.buffers if is_vectorized and self.axes[b.name] == ELEMENT
        ]
        self.int16_names = {b.name for b in self.vectorized_buffers if b.dtype == torch.int16}
        # With one vector length for all dtypes, the same thread loads and stores an element.
        self.vector_length = _LOAD_BYTES // max(
            (b.dtype.itemsize for b in self.vectorized_buffers), default=4
        )

    def emit_dispatch(self) -> Iterator[str]:
        """Yield the code that selects a specialization by row length and alignment."""
        elements = self.shape.elements
        widths = self.shape.widths
        yield f"tile = tl.program_id(0) - tl.load(record + {self.grid[FIRST_TILE]})"
        yield f"columns = tl.load(record + {self.grid[COLUMNS]})"
        if self.kernel.patch or not any(self.kernel.axis_groups):
            height, width = pad_to_power_of_two(self.kernel.patch or (1, 1))
            matrix_count = elements // height // width
            yield f"process_tile({_TILE_ARGUMENTS}, columns, 1, {matrix_count}, 1, 1, False)"
            return
        if not widths:
            yield f"columns = tl.minimum(columns - tile * {elements}, {elements})  # in this tile"
        yield f"misaligned = columns & {(self.vector_length if widths else elements) - 1}"
        for buffer in self.vectorized_buffers:
            slot = self.slots.buffers[buffer.name]
            alignment = self.vector_length * buffer.dtype.itemsize
            yield f"misaligned |= tl.load(record + {slot}) & {alignment - 1}  # {buffer.name}"
        for branch_index, width in enumerate(widths[:-1]):
            yield _format_block(
                f"{'elif' if branch_index else 'if'} columns <= {width}:",
                self._emit_tile_calls(width),
            )
        if len(widths) > 1:
            yield _format_block("else:", self._emit_tile_calls(widths[-1]))
        else:
            yield from self._emit_tile_calls(*widths)

    def _emit_tile_calls(self, width: int | None = None) -> Iterator[str]:
        """Yield the vectorized and scalar branches for lines of `width`, or for flat tiles."""
        parts = min(get_vectorized_part_count(self.kernel), self.shape.parts)
        keyword = "if"
        if width == BLOCK_SIZE and self.kernel.has_only_blocks:  # Full blocks need no masks.
            matrices, rows = (f"tl.load(record + {self.grid[slot]})" for slot in (MATRICES, ROWS))
            is_full = f"(tile + 1) * {self.shape.elements // width} <= {matrices} * {rows}"
            yield _format_block(
                f"if (misaligned == 0) & (columns == {width}) & ({is_full}):",
                [self._format_tile_call(width, parts, self.vector_length, is_full=True)],
            )
            keyword = "elif"
        yield _format_block(
            f"{keyword} misaligned == 0:",
            [self._format_tile_call(width, parts, self.vector_length)],
        )
        yield _format_block("else:", [self._format_tile_call(width, self.shape.parts, 1)])

    def _format_tile_call(
        self, width: int | None, parts: int, vector: int, *, is_full: bool = False
    ) -> str:
        size = self.shape.elements // parts
        shape = f"{size // (width or size)}, {width or size}"
        columns = f"tl.full((), {width}, tl.int64)" if is_full else "columns"
        return f"process_tile({_TILE_ARGUMENTS}, {columns}, {parts}, {shape}, {vector}, {is_full})"

    def emit_tile(self) -> Iterator[str]:
        """Yield the body of the tile function: pointers, scalars, and the predicated loop."""
        yield f"device_scalars = {_format_pointer(DEVICE_SCALARS, torch.float64)}"
        group_width = len(self.slots.hyperparameters)
        yield f"group = groups + tl.load(record + {GROUP_INDEX}) * {group_width}"
        for buffer in self.buffers:
            slot = self.slots.buffers[buffer.name]
            pointer = _format_pointer(slot, buffer.dtype)
            if buffer in self.vectorized_buffers:
                pointer = f"tl.multiple_of({pointer}, {buffer.dtype.itemsize} * VECTOR)"
            yield f"p{slot} = {pointer}  # {buffer.name}"
        yield from self._emit_values(
            index for index, node in enumerate(self.nodes) if not node.axes
        )
        body = self._emit_part_loop() if any(self.kernel.axis_groups) else self._emit_stores()
        if self.kernel.predicate is None:
            yield from body
        else:
            yield _format_block(f"if v{self.kernel.predicate}:", body)

    def _emit_part_loop(self) -> Iterator[str]:
        """Yield the loop over a tile's parts, with the setup and the stores of its reductions."""
        kernel = self.kernel
        yield f"matrices = tl.load(record + {self.grid[MATRICES]})"
        yield f"rows = tl.load(record + {self.grid[ROWS]}).to(tl.int32)"
        if self.shape.widths:
            yield _LINES_PER_ROW
        if kernel.reduces_columns:
            yield _BAND_INDICES
        epilogue = []
        for reduction in kernel.reductions:
            slot = self.slots.partials[reduction.name]
            pointer = _format_pointer(slot, torch.float64)
            yield f"p{slot} = {pointer}  # partials of {reduction.name}"
            if not reduction.axes:
                yield f"r{slot} = {_get_identity(reduction)}"
                epilogue.append(f"tl.store(p{slot} + tile, r{slot})")
            elif reduction.axes & (ROW | COLUMN) == COLUMN:
                yield f"r{slot} = tl.zeros((WIDTH,), tl.float64) + {_get_identity(reduction)}"
                epilogue.append("column_index = line_in_row * WIDTH + tl.arange(0, WIDTH)")
                address = f"p{slot} + band * columns + column_index"
                epilogue.append(f"tl.store({address}, r{slot}, column_index < columns)")
        if kernel.reduces_columns:
            part = _format_block("if band_start + part * HEIGHT < rows:", self._emit_part())
            yield _format_block(f"for part in range({TALL_FACTOR} * PARTS):", [part])
        else:
            yield _format_block("for part in range(PARTS):", self._emit_part())
        yield from epilogue

    def _emit_part(self) -> Iterator[str]:
        """Yield the indices, values, stores and reductions of one part of a tile."""
        if self.kernel.patch:
            yield _PATCH_INDICES.format(*pad_to_power_of_two(self.kernel.patch))
        elif self.shape.widths:
            yield _STACKED_LINES if self.kernel.reduces_columns else _CONSECUTIVE_LINES
            yield _LINE_INDICES
            has_pairs = bool(self.uint4_names or self.int16_names)
            if has_pairs:
                yield _PAIR_START
            for segment_index, segment in enumerate(self.segments):
                fields = dict(segment=segment, index=segment_index, count=len(self.segments))
                yield _SEGMENT_INDICES.format(**fields)
                if has_pairs:
                    yield _SEGMENT_PAIR_INDICES.format(**fields)
        else:
            yield _FLAT_INDICES
            if self.int16_names:
                yield _FLAT_PAIR_INDICES
        yield from self._emit_values(index for index, node in enumerate(self.nodes) if node.axes)
        yield from self._emit_stores()
        for reduction in self.kernel.reductions:
            for segment in self._get_segments(self.nodes[reduction.node].axes):
                yield from self._emit_reduction(reduction, segment)

    def _emit_values(self, node_indices: Iterable[int]) -> Iterator[str]:
        # Issue the loads first, so that their latency overlaps the arithmetic.
        for node_index in sorted(
            node_indices, key=lambda index: (self.nodes[index].op != "load", index)
        ):
            for segment in self._get_segments(self.nodes[node_index].axes):
                yield f"v{node_index}{segment} = {self._format_value(node_index, segment)}"

    def _get_segments(self, axes: Axes) -> list[str]:
        """Return the suffixes of the names of a value with `axes`."""
        return self.segments if axes & COLUMN else [""]

    def _format_variable(self, node_index: int, segment: str) -> str:
        return f"v{node_index}{segment if self.nodes[node_index].axes & COLUMN else ''}"

    def _emit_stores(self) -> Iterator[str]:
        if any(map(self._needs_barrier, self.kernel.stores)):
            yield "tl.debug_barrier()"
        for name, node_index in self.kernel.stores.items():
            for segment in self._get_segments(self.axes[name]):
                value = self._format_variable(node_index, segment)
                if name in self.uint4_names:
                    value = f"pack_uint4({value}, mask{segment}, VECTOR)"
                address, mask = self._format_address_and_mask(name, segment)
                yield f"tl.store({address}, {value}, {mask})"

    def _needs_barrier(self, name: str) -> bool:
        """Return whether a thread could store to buffer `name` before another has loaded it."""
        if not any(node.name == name for node in self.nodes):
            return False
        if self.axes[name] != ELEMENT or self.kernel.patch:
            return True  # several threads read the value
        sources = (
            self.nodes[index]
            for index in find_reachable_nodes(self.nodes, [self.kernel.stores[name]])
        )
        return not any((node.op, node.name) == ("load", name) for node in sources)

    def _format_address_and_mask(self, name: str, segment: str) -> tuple[str, str]:
        """Return the address and mask expressions for the buffer or device scalar `name`."""
        if name in self.program.device_scalars:
            return f"device_scalars + {self.program.device_scalars.index(name)}", "None"
        index, mask = self._format_index_and_mask(
            PAIRS if name in self.uint4_names else self.axes[name], segment
        )
        return f"p{self.slots.buffers[name]} + {index}", mask

    def _format_index_and_mask(self, axes: Axes, segment: str) -> tuple[str, str]:
        """Return the index and bounds mask expressions for the tile's values with `axes`."""
        if not axes:
            return "0", "None"
        if self.kernel.patch:
            index = "matrix"
            mask = "(matrix < matrices)"
            for axis, name, size in zip(
                (ROW, COLUMN), ("row", "column"), self.kernel.patch, strict=True
            ):
                if axes & axis:
                    index = f"({index} * {size} + {name})"
                    mask = f"{mask} & ({name} < {size})"
            return index, mask
        if axes == ELEMENT:
            return f"start + lane{segment}", f"mask{segment}"
        if axes == PAIRS:
            return f"pair_start + pair{segment}", f"pair_mask{segment}"
        row = "line" if axes & BLOCKS else _ROW_INDEX_BY_AXES[axes & ~COLUMN]
        if axes & COLUMN:
            return f"{row} * columns + column + lane", "mask"
        return row, "line_mask"

    def _format_value(self, node_index: int, segment: str) -> str:
        """Return the expression that computes one node in one segment."""
        node = self.nodes[node_index]
        args = [self._format_variable(arg, segment) for arg in node.args]
        if node.op == "host_scalar":
            if slot := self.slots.constants.get(node.name):
                address = f"(record + {slot}).to(tl.pointer_type(tl.float64))"
            else:
                address = f"group + {self.slots.hyperparameters.index(node.name)}"
            return f"tl.load({address})  # {node.name}"
        if node.op == "const":
            return format_constant(node.constant, node.dtype)
        if node.op == "load" and node.name in self.int16_names:
            pointer = f"p{self.slots.buffers[node.name]} + start"
            indices = ", ".join(name + segment for name in ("lane", "mask", "pair", "pair_mask"))
            return f"load_int16({pointer}, {indices}, VECTOR)"
        if node.op in ("load", "device_scalar"):
            # Masked lanes are computed too. A value of 1 keeps their division on its fast path.
            address, mask = self._format_address_and_mask(node.name, segment)
            text = f"tl.load({address}, {mask}, other=1)" if node.axes else f"tl.load({address})"
            text += ".to(tl.int32)" * (node.dtype == torch.int16)
            return f"{self.unpack_function}({text})" if node.name in self.uint4_names else text
        if node.op == "ramp":
            start, lane = (
                (self._format_index_and_mask(ELEMENT, segment)[0], "0")
                if self.kernel.patch
                else ("start", f"lane{segment}")
            )
            return f"compute_ramp({', '.join(args)}, {start}, {lane})"
        if node.op == "broadcast":
            mask = self._format_index_and_mask(node.axes, segment)[1]
            return f"tl.where({mask}, {args[0]}, {args[0]})" if node.axes else args[0]
        if node.op == "block_max":
            terms = (
                f"tl.where(mask{suffix}, {self._format_variable(node.args[0], suffix)}, 0)"
                for suffix in self.segments
            )
            return f"tl.max({reduce('tl.maximum({}, {})'.format, terms)}, 1)[:, None]"
        if node.op.startswith("patch_"):
            source = self.nodes[node.args[0]].axes
            is_max = node.op == "patch_max"
            identity = format_constant(float("-inf") if is_max else 0.0, node.dtype)
            mask = self._format_index_and_mask(source, segment)[1]
            text = f"tl.where({mask}, {args[0]}, {identity})"
            for dim in (n for n, axis in ((2, COLUMN), (1, ROW)) if source & ~node.axes & axis):
                text = (
                    f"tl.expand_dims({'reduce_max' if is_max else 'tl.sum'}({text}, {dim}), {dim})"
                )
            return text
        if node.op in ptx.OPERATIONS:
            return ptx.OPERATIONS[node.op].format(*args)
        return format_operation(node, args)

    def _emit_reduction(self, reduction: Reduction, segment: str) -> Iterator[str]:
        """Yield the float64 partial result of a tile or a line. For a norm, it is the square."""
        slot = self.slots.partials[reduction.name]
        axes = reduction.axes
        node = self.nodes[reduction.node]
        x = f"x{slot}"
        result = f"r{slot}"
        mask = self._format_index_and_mask(node.axes, segment)[1]
        value = self._format_variable(reduction.node, segment)
        squares = reduction.kind == "norm"
        yield f"{x} = tl.where({mask}, {value}, {_get_identity(reduction, node.dtype)})"

        def format_reduction(axis: int | None) -> str:
            if reduction.kind == "max":
                return f"reduce_max({x}, {axis}).to(tl.float64)"
            return f"reduce_sum({x}, {axis}, {squares})"

        if axes & ROW and axes & COLUMN:
            yield f"{x} = {x}.to(tl.float64)"
            yield f"tl.store(p{slot} + start + lane, {f'{x} * ' * squares}{x}, mask)"
        elif axes and not axes & COLUMN:
            yield f"tl.store(p{slot} + line, {format_reduction(1)}[:, None], line_mask)"
        else:
            partial = format_reduction(0 if axes else None)
            yield f"{result} = combine_partials({result}, {partial}, {reduction.kind == 'max'})"


def _get_identity(reduction: Reduction, dtype: torch.dtype = torch.float64) -> str:
    """Return the expression for the identity element of `reduction`."""
    return format_constant(float("-inf") if reduction.kind == "max" else 0.0, dtype)
