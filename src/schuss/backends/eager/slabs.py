"""Groups chunks of tensors into slabs. A slab is the unit that one torch operation processes.

A large chunk is a slab by itself, and is accessed as a view. Small chunks of similar shape are
gathered into one padded tensor, so that each operation is one launch for all of them.
"""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from schuss._torch_internals import foreach_copy
from schuss.backends.launcher import (
    Int64Array,
    compute_extents,
    compute_start_offsets,
    split_into_chunks,
    upload_to_device,
)
from schuss.compiler.program import AXES, BLOCK_SIZE, BLOCKS, COLUMN, PAIRS, Axes


class SlabLayout:
    """Maps a slab's values with given axes between a padded tensor and their buffers.

    The padded tensor has the dimensions (chunks, matrices, rows, blocks, columns within a block).
    """

    def __init__(self, slab: "Slab", axes: Axes) -> None:
        columns_per_value = BLOCK_SIZE if axes & BLOCKS else 2 if axes & PAIRS else 1
        column_axes = axes & (COLUMN | BLOCKS | PAIRS)
        varies = (*(axes & axis for axis in AXES[:2]), column_axes, column_axes)
        extents = [n if flag else 1 for n, flag in zip(slab.shape, varies, strict=True)]
        extents[3] = -(-extents[3] // columns_per_value)
        self.shape = (len(slab.rows), *extents)
        self.chunk_capacity = math.prod(extents)
        self._sizes = compute_extents(slab.lengths, axes)
        self._device = slab.device
        self._counts = self._sizes.prod(axis=1)
        self.is_padded = bool((self._counts < self.chunk_capacity).any())
        self.is_view = len(slab.rows) == 1 and not self.is_padded
        # A layout is ragged if it has padding between the rows of a chunk, not only at its end.
        depth, height, width = self._sizes.T
        lacks_columns = width < extents[2] * extents[3]
        lacks_rows = height < extents[1]
        self.is_ragged = bool(
            (lacks_columns & (depth * height > 1) | lacks_rows & (depth > 1)).any()
        )

        # A chunk is always contiguous in its buffer.
        _, rows, columns = compute_extents(slab.sizes, axes).T
        matrix, row, column = (slab.starts * list(map(bool, varies[:3]))).T
        self.offsets: Int64Array = (matrix * rows + row) * columns + column // columns_per_value
        ends = self.offsets + self._counts
        self.spans = list(zip(slab.rows, self.offsets.tolist(), ends.tolist(), strict=True))
        self._padding_tensors: dict[torch.dtype, list[Tensor]] = {}

    @cached_property
    def _chunk_table(self) -> Tensor:
        """A device table of each chunk's three sizes and its offset among all chunks."""
        table = np.vstack([self._sizes.T, compute_start_offsets(self._counts)])
        return upload_to_device(table, self._device).view(4, -1, 1, 1, 1, 1)

    @cached_property
    def _segment_lengths(self) -> list[int]:
        """The length of each chunk, alternating with the length of its padding."""
        return [n for count in self._counts.tolist() for n in (count, self.chunk_capacity - count)]

    def _compute_coordinates(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return matrix, row and column indices that broadcast to the padded shape."""
        _, depth, height, *blocks = self.shape
        counts = (depth, height, math.prod(blocks))
        matrix, row, column = (torch.arange(n, device=self._device) for n in counts)
        return matrix.view(-1, 1, 1, 1), row.view(-1, 1, 1), column.view(blocks)

    def compute_padding_mask(self) -> Tensor:
        """Return a mask that is True for padding elements."""
        matrix, row, column = self._compute_coordinates()
        sizes = self._chunk_table
        return (matrix >= sizes[0]) | (row >= sizes[1]) | (column >= sizes[2])

    def compute_chunk_positions(self) -> Tensor:
        """Return each element's flat index within its chunk."""
        matrix, row, column = self._compute_coordinates()
        sizes = self._chunk_table
        return (matrix * sizes[1] + row) * sizes[2] + column

    def compute_gather_indices(self) -> Tensor | None:
        """Return indices into the concatenated chunks (-1 for padding), or None if not ragged."""
        if not self.is_ragged:
            return None
        return (
            self.compute_chunk_positions()
            .add_(self._chunk_table[3])
            .masked_fill_(self.compute_padding_mask(), -1)
            .flatten()
        )

    def gather(self, views: list[Tensor], indices: Tensor | None) -> Tensor:
        """Return the chunks `views` as one padded tensor. A single unpadded chunk is not copied."""
        if self.is_padded and not self.is_ragged:
            pairs = zip(views, self._get_padding_tensors(views[0].dtype), strict=True)
            views = [piece for pair in pairs for piece in pair]
        values = views[0] if len(views) == 1 else torch.cat(views)
        return (values if indices is None else values[indices]).view(self.shape)

    def scatter(self, views: list[Tensor], array: Tensor, indices: Tensor | None) -> None:
        """Copy the padded tensor `array` back to the chunks `views`."""
        if self.is_view:
            views[0].view(self.shape).copy_(array)
            return
        values = array.expand(self.shape).contiguous().view(-1)
        counts = self._segment_lengths[::2]
        if indices is not None:  # Index -1 writes the padding to one extra element.
            values = values.new_empty(sum(counts) + 1).index_put_((indices,), values)[:-1]
        has_trailing_padding = self.is_padded and not self.is_ragged
        chunks = (
            values.split(self._segment_lengths)[::2]
            if has_trailing_padding
            else values.split(counts)
        )
        foreach_copy(views, list(chunks))

    def _get_padding_tensors(self, dtype: torch.dtype) -> list[Tensor]:
        """Return the cached zeros that pad each chunk to `chunk_capacity`."""
        if dtype not in self._padding_tensors:
            zeros = torch.zeros(max(self._segment_lengths[1::2]), dtype=dtype, device=self._device)
            self._padding_tensors[dtype] = [zeros[:n] for n in self._segment_lengths[1::2]]
        return self._padding_tensors[dtype]


class Slab:
    """Chunks that are processed together. A slab that is written has at most one per tensor."""

    def __init__(
        self, sizes: Int64Array, chunks: Int64Array, has_blocks: bool, device: torch.device
    ) -> None:
        self.rows: list[int] = chunks[:, 0].tolist()
        self.sizes = sizes[chunks[:, 0]]
        self.device = device
        self.starts = chunks[:, 1::3]
        self.lengths = chunks[:, 2::3] - self.starts
        depth, height, width = self.lengths.max(axis=0).tolist()
        blocks = (-(-width // BLOCK_SIZE), min(width, BLOCK_SIZE)) if has_blocks else (1, width)
        self.shape = (depth, height, *blocks)
        self._layouts: dict[Axes, SlabLayout] = {}

    @cached_property
    def row_selector(self) -> slice | Tensor:
        """An index that selects the chunks' rows from a launcher's table."""
        if (np.diff(self.rows) == 1).all():
            return slice(self.rows[0], self.rows[-1] + 1)
        return upload_to_device(np.array(self.rows, dtype=np.int64), self.device)

    def get_layout(self, axes: Axes) -> SlabLayout:
        """Return the cached layout of values with `axes`."""
        if axes not in self._layouts:
            self._layouts[axes] = SlabLayout(self, axes)
        return self._layouts[axes]


def group_chunks(
    sizes: Int64Array, active_mask: Int64Array, max_slab_elements: int, max_gathered_elements: int
) -> list[Int64Array]:
    """Return the chunks of each slab, in the format of `split_into_chunks`.

    A slab has at most `max_slab_elements`, and only chunks of at most `max_gathered_elements` share
    one. It is at most half padding, unless it is so small that another slab would cost more.
    """
    _, chunks = split_into_chunks(sizes, max_slab_elements, max_slab_elements)
    lengths = chunks[:, 2::3] - chunks[:, 1::3]
    order = np.lexsort(-lengths.T)
    order = order[lengths[order].all(axis=1) & (active_mask[chunks[order, 0]] > 0)]
    is_large = lengths[order].prod(axis=1) > max_gathered_elements
    large_chunks = np.sort(order[is_large])
    order = order[~is_large]
    groups: list[dict[int, int]] = []  # for each slab: tensor index -> chunk index
    padded_shape = [0, 0, 0]
    min_elements = 0
    for chunk_index, tensor_index, chunk_shape in zip(
        order, chunks[order, 0], lengths[order].tolist(), strict=True
    ):
        padded_shape = list(map(max, padded_shape, chunk_shape))
        min_elements = min(min_elements, math.prod(chunk_shape))
        count = len(groups[-1]) + 1 if groups else 0
        max_padded_elements = min(
            max_slab_elements, max(2 * min_elements * count, 4 * max_gathered_elements)
        )
        if (
            not groups
            or math.prod(padded_shape) * count > max_padded_elements
            or tensor_index in groups[-1]
        ):
            groups.append({})
            padded_shape = chunk_shape
            min_elements = math.prod(chunk_shape)
        groups[-1][tensor_index] = chunk_index
    return [
        *(chunks[[chunk_index]] for chunk_index in large_chunks),
        *(chunks[[*group.values()]] for group in groups),
    ]
