"""Emits a kernel with 8-bit or 4-bit quantized state, which is compute-bound.

A row is processed in bands of eight quantization blocks, each in two phases. The first computes
only the inputs of each block's maximum, and spills them to the stack for the second. Between the
phases, the scales of the whole band are computed in one vector, with a lane for each block.
"""

from collections.abc import Collection, Iterable, Iterator

from schuss.backends.llvm.codegen import LANES
from schuss.backends.llvm.instructions import LLVM_TYPES, Register, make_constant, make_index_vector
from schuss.backends.llvm.packed import PackedLoopEmitter
from schuss.compiler.program import BLOCK_SIZE, BLOCKS, COLUMN, KernelSpec, find_reachable_nodes

_BLOCKS_PER_BAND = 8
_BAND_ELEMENTS = _BLOCKS_PER_BAND * BLOCK_SIZE


class QuantizedLoopEmitter(PackedLoopEmitter):
    """Emits the two-phase row loop of a kernel that has quantization blocks."""

    @property
    def packed_lanes(self) -> int:
        """The 16-bit lanes of one register. With more, the dequantized values would spill."""
        return max(LANES, self.register_bytes // 2)

    def emit_row(self, start: Register, stop: Register) -> None:
        with self.loop("band", start, stop, _BAND_ELEMENTS) as band:
            end = self.intrinsic("smin", self.binary("add", band, _BAND_ELEMENTS), stop)
            self._emit_band(band, end)

    def _emit_band(self, band: Register, end: Register) -> None:
        """Emit both phases for the columns from `band` to `end`."""
        nodes = self.nodes
        block_nodes = self.get_nodes_along(BLOCKS)
        maxima = [index for index in block_nodes if nodes[index].op == "block_max"]
        max_dependents = _find_dependent_nodes(self.kernel, maxima)
        first_phase, second_phase, spilled = self._partition_nodes(maxima)
        spill_arrays = {
            index: self.alloca(LLVM_TYPES[nodes[index].dtype], _BAND_ELEMENTS) for index in spilled
        }
        width = self.packed_lanes // 2
        block_maxima = {index: self.alloca("i32", _BLOCKS_PER_BAND * width) for index in maxima}

        # Load and decode the band's old scales.
        scale_loads = [index for index in block_nodes if nodes[index].op == "load"]
        for index in scale_loads:
            self.values[index] = self.masked_load(
                *self._get_scale_address_and_mask(nodes[index].name, band, end), "float"
            )
        self.emit_nodes(
            [index for index in block_nodes if nodes[index].args and index not in max_dependents],
            band,
            _BLOCKS_PER_BAND,
        )

        # First phase: spill the values, and find the maximum of each block.
        for block, elements in self._iter_block_loops(band, end, first_phase) if maxima else ():
            running_maxima = {index: self.alloca("i32", width) for index in maxima}
            for slot in running_maxima.values():
                self.store(slot, make_constant(0, "i32", width))
            for i, lanes in elements:
                self.emit_nodes(first_phase, i, lanes)
                for index, array in spill_arrays.items():
                    self.store(
                        self._get_element_address(array, index, self.binary("sub", i, band)),
                        self.values[index],
                    )
                for index, slot in running_maxima.items():
                    self._accumulate_max(self.values[nodes[index].args[0]], slot, width)
            for index, slot in running_maxima.items():
                address = self.get_element_pointer(
                    block_maxima[index], "i32", self.binary("mul", block, width)
                )
                self.store(address, self.load(slot, "i32", width))

        # Compute and store the new scales.
        self.values |= {
            index: self._reduce_block_maxima(array, width) for index, array in block_maxima.items()
        }
        self.emit_nodes(
            [index for index in block_nodes if index in max_dependents], band, _BLOCKS_PER_BAND
        )
        for name, index in self.kernel.stores.items():
            if index in block_nodes:
                self.masked_store(
                    *self._get_scale_address_and_mask(name, band, end), self.values[index]
                )

        # Second phase: reload the spilled values, then quantize and store them.
        for _, elements in self._iter_block_loops(band, end, second_phase):
            for i, lanes in elements:
                for index, array in spill_arrays.items():
                    address = self._get_element_address(array, index, self.binary("sub", i, band))
                    self.values[index] = self.load(address, LLVM_TYPES[nodes[index].dtype], lanes)
                self.emit_nodes(second_phase, i, lanes)
                self.emit_outputs(i, self.get_nodes_along(COLUMN))

    def _partition_nodes(self, maxima: Collection[int]) -> list[list[int]]:
        """Return the nodes of the first phase, of the second, and those spilled between them.

        Integer operations, such as masks and shifts, are recomputed instead of spilled.
        """
        nodes = self.nodes
        first_phase = find_reachable_nodes(nodes, maxima)
        expensive = {
            index
            for index in first_phase
            if nodes[index].op == "load" or nodes[index].dtype.is_floating_point
        }
        results = [*self.kernel.stores.values(), *(r.node for r in self.kernel.reductions)]
        second_phase = find_reachable_nodes(
            nodes, results, {*expensive, *self.get_nodes_along(BLOCKS)}
        )
        return [
            [index for index in self.get_nodes_along(COLUMN) if index in selection]
            for selection in (first_phase, second_phase - expensive, second_phase & expensive)
        ]

    def _iter_block_loops(
        self, band: Register, end: Register, node_indices: Iterable[int]
    ) -> Iterator[tuple[Register, Iterable[tuple[Register, int]]]]:
        """Emit loops over a band's blocks, and yield (block index, iterator of element loops)."""
        used = {arg for index in node_indices for arg in self.nodes[index].args}
        band_values = {
            index: self.values[index] for index in self.get_nodes_along(BLOCKS) if index in used
        }
        spill_arrays = {index: self.alloca("i64", _BLOCKS_PER_BAND) for index in band_values}
        for index, x in band_values.items():
            x = self.canonicalize_nan(x) if x.is_float else x
            # Store booleans as bytes, because LLVM stores a vector of i1 as packed bits.
            self.store(
                spill_arrays[index], self.convert("zext", x, "i8") if x.scalar == "i1" else x
            )
        full_blocks_end = self.emit_aligned_end(band, end, BLOCK_SIZE)
        for loop_start, stop, iter_loops in (
            (band, full_blocks_end, self._iter_full_block_loop),
            (full_blocks_end, end, self.iter_element_loops),
        ):
            with self.loop("block", loop_start, stop, BLOCK_SIZE) as start:
                block = self.binary("udiv", self.binary("sub", start, band), BLOCK_SIZE)
                for index, x in band_values.items():
                    self.values[index] = self.load(
                        self.get_element_pointer(spill_arrays[index], x.scalar, block), x.scalar
                    )
                yield block, iter_loops(start, end)
        self.values |= band_values

    def _iter_full_block_loop(
        self, start: Register, end: Register
    ) -> Iterator[tuple[Register, int]]:
        """Like `iter_element_loops`, but without tail loops, for a block that is full."""
        with self.loop(
            "packed", make_constant(0, "i64"), make_constant(BLOCK_SIZE, "i64"), self.packed_lanes
        ) as i:
            yield self.binary("add", start, i), self.packed_lanes

    def _get_element_address(self, array: Register, node_index: int, i: Register) -> Register:
        return self.get_element_pointer(array, LLVM_TYPES[self.nodes[node_index].dtype], i)

    def _get_scale_address_and_mask(
        self, name: str, band: Register, end: Register
    ) -> tuple[Register, Register]:
        """Emit the address of a band's scales, and a mask of the blocks that are in bounds."""
        length = self.convert("trunc", self.binary("sub", end, band), "i32")
        mask = self.binary(
            "icmp sgt",
            self.splat(length, _BLOCKS_PER_BAND),
            make_index_vector(range(0, _BAND_ELEMENTS, BLOCK_SIZE)),
        )
        first_block = self.binary("udiv", band, BLOCK_SIZE)
        return self.get_element_pointer(self.pointers[name], "float", first_block), mask

    def _accumulate_max(self, x: Register, slot: Register, width: int) -> None:
        """Emit an update of the running maximum in `slot`, which has `width` lanes, with `x`."""
        x = (
            self.emit_min_max("maximum", *self.split_lanes(x))
            if x.lanes > width
            else self.repeat_lanes(x, width)
        )
        self.store(slot, self.emit_min_max("maximum", self.load(slot, "i32", width), x))

    def _reduce_block_maxima(self, array: Register, width: int) -> Register:
        """Reduce one vector per block to one lane per block, by combining adjacent lanes."""
        x = self.load(array, "i32", _BLOCKS_PER_BAND * width)
        while x.lanes > _BLOCKS_PER_BAND:
            x = self.emit_min_max(
                "maximum", *(self.shuffle(x, x, range(n, x.lanes, 2)) for n in (0, 1))
            )
        return x


def _find_dependent_nodes(kernel: KernelSpec, roots: Collection[int]) -> set[int]:
    """Return `roots` and all nodes that depend on them."""
    dependents = set(roots)
    for node_index, node in enumerate(kernel.nodes):
        if not dependents.isdisjoint(node.args):
            dependents.add(node_index)
    return dependents
