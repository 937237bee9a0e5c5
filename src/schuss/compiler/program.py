"""The compiler's output: a program of kernels, each a list of primitive operations.

Kernels view a tensor as a stack of matrices. The *axes* of a value are those of the three along
which it varies: a row mean has `STACK | ROW`, and a per-tensor scalar has none.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from textwrap import indent
from typing import Any, Protocol, Self

import torch

Shape = tuple[int, ...]
Axes = int
"""A set of axes, as a bitmask."""

STACK = 1
ROW = 2
COLUMN = 4
AXES = (STACK, ROW, COLUMN)
ELEMENT = STACK | ROW | COLUMN
BLOCKS = 1 << 64
"""Replaces COLUMN in a value with one number per BLOCK_SIZE consecutive elements of a row."""
BLOCK_SIZE = 128
"""The number of elements in a quantization block. It is part of the checkpoint format."""
PAIRS = 1 << 67
"""Replaces COLUMN in a uint4 buffer. A byte holds two elements, the first in its low nibble."""
UINT4: torch.dtype = vars(torch)["uint4"]  # torch's type stubs lack it.
RELAXED_OPS = ("mul_add", "mul_sub", "rough_div", "rough_sqrt")
"""The operations with relaxed precision, whose results may differ between backends."""
REDUCTIONS = ("sum", "max", "norm")

_AXES_LABELS = {
    0: "tensor",
    STACK: "matrix",
    ROW: "row across matrices",
    STACK | ROW: "row",
    COLUMN: "column",
    STACK | COLUMN: "column of a matrix",
    ROW | COLUMN: "element across matrices",
    ELEMENT: "element",
}


@dataclass(frozen=True)
class Node:
    """A primitive operation. `args` are indices of earlier nodes, and operands share one dtype.

    | Kind     | Operations                                                                      |
    |----------|---------------------------------------------------------------------------------|
    | leaves   | `const`, `host_scalar`, `device_scalar`, `load`                                 |
    | floats   | `add sub mul div fmod neg abs sqrt exp log pow minimum maximum` (propagate NaN) |
    | relaxed  | `mul_add mul_sub` may round once; `rough_div rough_sqrt` have an error ≤ 2⁻²²   |
    | NaN      | `tame` replaces a float32 NaN by one whose lower 16 bits are zero               |
    | integers | `add sub mul` (wrapping), `minimum maximum`, `and or xor shl shr` (zero-fill)   |
    | booleans | `lt le eq ne`, `and or xor`, `where`                                            |
    | dtypes   | `cast` (floats truncate to integers, integers wrap), `bitcast`                  |
    | axes     | `broadcast` and `ramp` add axes. `block_max`, and `patch_sum` and `patch_max`   |
    |          | within a small matrix, remove axes without ending the kernel                    |

    `ramp` is an int32 plus a constant times the element's index in memory, and wraps.
    `block_max` takes int32, and may include 0 among its inputs. uint4 is only loaded, stored and
    cast, in kernels that have blocks. int16 doubles the lanes of a CPU vector, but a backend may
    compute it in 32 bits, so no result may depend on int16 overflow.
    """

    op: str
    args: tuple[int, ...]
    dtype: torch.dtype
    axes: Axes
    name: str = ""  # The buffer or scalar that a leaf reads, or the repr of a constant.

    @property
    def constant(self) -> float:
        """The value of a `const` node."""
        return float(self.name) if self.dtype.is_floating_point else int(self.name)


def find_reachable_nodes(
    nodes: Sequence[Node], roots: Iterable[int], leaves: Container[int] = ()
) -> set[int]:
    """Return the indices of `roots` and their transitive inputs, without expanding `leaves`."""
    indices = set(roots)
    for index in reversed(range(len(nodes))):
        if index in indices and index not in leaves:
            indices.update(nodes[index].args)
    return indices


@dataclass(frozen=True)
class Buffer:
    """Per-tensor memory that kernels read or write. bfloat16 is represented as int16."""

    name: str
    dtype: torch.dtype
    axes: Axes = ELEMENT

    @classmethod
    def from_load(cls, leaf: Node) -> Self:
        """Describe the buffer that the `load` node `leaf` reads."""
        if leaf.dtype == UINT4:
            return cls(leaf.name, torch.uint8, STACK | ROW | PAIRS)
        return cls(leaf.name, leaf.dtype, leaf.axes)


@dataclass(frozen=True)
class Reduction:
    """A float64 `sum`, `max` or L2 `norm` of a node. Without axes, it writes a device scalar."""

    name: str
    kind: str
    node: int
    axes: Axes  # The kernel's axes that remain. The reduced ones are adjacent.
    reduced_axes: Axes  # The tensor's axes that are reduced.


@dataclass(frozen=True, eq=False)
class KernelSpec:
    """One kernel: a loop over some axes of each tensor. Loads see the values before any store.

    A kernel has three axes of its own, to which the axes of its nodes refer.

    Attributes:
        axis_groups: The tensor's axes that each kernel axis covers. An elementwise kernel merges
            all three into one long row.
        nodes: The operations, in topological order.
        stores: The index of the node to store in each buffer. A kernel without axes can also
            store device scalars.
        reductions: The reductions that the kernel accumulates.
        predicate: The index of a scalar node. Where it is false, the kernel skips the tensor.
        patch: The size of the matrices, if they fit in registers.
    """

    axis_groups: tuple[Axes, ...]
    nodes: tuple[Node, ...]
    stores: Mapping[str, int]
    reductions: tuple[Reduction, ...] = ()
    predicate: int | None = None
    patch: tuple[int, int] | None = None

    @cached_property
    def loads(self) -> frozenset[str]:
        """The names of the buffers that the kernel reads."""
        return frozenset(node.name for node in self.nodes if node.op == "load")

    @cached_property
    def has_blocks(self) -> bool:
        """Whether any node has one value per quantization block."""
        return any(node.axes & BLOCKS for node in self.nodes)

    @cached_property
    def has_only_blocks(self) -> bool:
        """Whether the kernel distinguishes rows only because blocks end at row boundaries."""
        used_axes = {node.axes for node in self.nodes}
        used_axes |= {reduction.axes for reduction in self.reductions}
        return self.has_blocks and all(axes in (0, ELEMENT) or axes & BLOCKS for axes in used_axes)

    @cached_property
    def reduces_columns(self) -> bool:
        """Whether any reduction has one result per column."""
        return any(reduction.axes & COLUMN for reduction in self.reductions)

    def __str__(self) -> str:
        lines = [f"# frame {self.axis_groups}, patch {self.patch}"] if self.axis_groups[1] else []
        for index, node in enumerate(self.nodes):
            operands = node.name or ", ".join(f"v{arg}" for arg in node.args)
            assignment = f"v{index} = {node.op}({operands})"
            dtype_name = str(node.dtype).removeprefix("torch.")
            lines.append(f"{assignment:44} # {dtype_name} per {_format_axes(node.axes)}")
        if self.predicate is not None:
            lines.append(f"only if v{self.predicate}:")
        for reduction in self.reductions:
            assignment = f"{reduction.name} = {reduction.kind}(v{reduction.node})"
            lines.append(f"{assignment} per {_format_axes(reduction.axes)}")
        lines += [f"{name} <- v{index}" for name, index in self.stores.items()]
        return "\n".join(lines)


@dataclass(frozen=True)
class Operand:
    """A traced argument of an extern call."""

    leaf: Node  # Where the value is stored.
    dtype: torch.dtype  # The dtype that the rule saw.
    has_dims: bool  # Whether it has the weight's dimensions, of size 1 where it does not vary.


@dataclass(frozen=True, eq=False)
class ExternCall:
    """An extern call: an operation that torch runs between kernels, such as a matrix product."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    opaque: bool = False  # It takes scalars as Python numbers, and returns no views.
    stacked: bool = False  # `function` is a `BatchedFunction`.
    may_raise: bool = True  # If False, it may run after other weights have been updated.
    name: str = ""  # The buffer that holds its result.
    operand_names: frozenset[str] = frozenset()  # The names of its operands.


class BatchedFunction(Protocol):
    """Updates its first argument in place, for many weights at once. The others are scalars."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the operand and of the result."""

    @property
    def is_stack(self) -> bool:
        """Whether the slices along a weight's first dimension are independent."""

    def estimate_cost(self) -> int:
        """Return a number that is proportional to the work for one weight."""

    def prepare(self, element_count: int, device: torch.device, *, use_kernels: bool) -> int:
        """Do all that may fail for a batch of this size, and return the scratch bytes it needs."""

    def __call__(
        self, batch: torch.Tensor, scratch: torch.Tensor, *scalars: float, use_kernels: bool
    ) -> None:
        """Update the contiguous `batch`. With `use_kernels`, it may launch Triton kernels."""


@dataclass(frozen=True)
class Stage:
    """Extern calls followed by kernels. Sharded tensors all-reduce the reductions afterwards."""

    calls: tuple[ExternCall, ...]
    kernel_indices: range


@dataclass(frozen=True)
class GlobalReduction:
    """A reduction over all tensors, also called a total.

    The phase with index `phase` writes each tensor's partial result to the device scalar `name`.
    """

    name: str
    kind: str
    phase: int
    reduced_axes: Axes


@dataclass(frozen=True, eq=False)
class Program:
    """The kernels and extern calls of one step, and the buffers and scalars that they use.

    Attributes:
        kernels: All kernels, in execution order.
        phases: The stages of each phase. Every phase but the last ends in global reductions, and
            only the last modifies a weight or its state.
        totals: The global reductions.
        buffers: The buffers by name. A backend keeps one address per tensor for each.
        scratch: The temporary buffers between kernels, which are smaller than the tensor.
        host_scalars: The names of the per-tensor scalars that the CPU supplies.
        device_scalars: The names of the per-tensor scalars that are stored on the device.
        side_stores: For each state that no kernel accesses, the extern call that replaces it.
        no_grad_kernel_indices: The trailing kernels, in no phase, which run on the tensors without
            a gradient.
    """

    kernels: tuple[KernelSpec, ...]
    phases: tuple[tuple[Stage, ...], ...]
    totals: tuple[GlobalReduction, ...]
    buffers: Mapping[str, Buffer]
    scratch: tuple[str, ...]
    host_scalars: tuple[str, ...]
    device_scalars: tuple[str, ...]
    side_stores: Mapping[str, str]
    no_grad_kernel_indices: range

    @cached_property
    def calls(self) -> tuple[ExternCall, ...]:
        """All extern calls, in execution order."""
        return tuple(call for phase in self.phases for stage in phase for call in stage.calls)

    @cached_property
    def is_streamable(self) -> bool:
        """Whether it has extern calls, all of which are in the last phase and cannot raise."""
        has_early_calls = any(stage.calls for phase in self.phases[:-1] for stage in phase)
        may_raise = any(call.may_raise for call in self.calls)
        return bool(self.calls) and not (has_early_calls or may_raise)

    @cached_property
    def text(self) -> str:
        """A listing of the program. Programs with equal kernels have equal listings."""
        lines = []
        for phase in self.phases:
            lines.append("update:" if phase is self.phases[-1] else "reductions over all weights:")
            for stage in phase:
                lines += [f"{call.name} = torch: {call.function.__name__}" for call in stage.calls]
                lines += map(self._format_kernel, stage.kernel_indices)
        if self.no_grad_kernel_indices:
            lines.append("without a gradient:")
        lines += map(self._format_kernel, self.no_grad_kernel_indices)
        return "\n".join(lines)

    def _format_kernel(self, index: int) -> str:
        kernel = self.kernels[index]
        heading = f"kernel {index}, for each {_format_axes(sum(kernel.axis_groups))}:"
        return f"{heading}\n{indent(str(kernel), '    ')}"


def _format_axes(axes: Axes) -> str:
    return "block" if axes & BLOCKS else _AXES_LABELS[axes]
