"""Orders the expressions of a kernel, and plans which of them reuse an operand's memory.

A buffer that is loaded, modified and stored is updated in place. The added operations are:

| Operation        | Meaning                                                                     |
|------------------|-----------------------------------------------------------------------------|
| `sum max norm`   | Reduces its operand, and accumulates that into the results `name`           |
| `store`          | Copies its operand to buffer `name`                                         |
| `destination`    | Memory in which to compute a value that is stored to `name`                 |
| `store_in_place` | A store whose operand was computed in the load or `destination` of `name`   |
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeGuard

from schuss.backends.eager.operations import ELEMENTWISE_OPS
from schuss.backends.eager.rewrites import Expression, Rewrite, rewrite_kernel
from schuss.compiler.program import BLOCKS, REDUCTIONS, KernelSpec

_VIEWS = ("bitcast", "broadcast", "upper_half")
_COMMUTATIVE = ("add", "mul")
Allocation = str | Expression
"""Identifies memory by the name of a buffer, or by the expression that allocated it."""


@dataclass(frozen=True)
class Instruction:
    """One torch operation, with the values that it overwrites and frees."""

    result: Expression
    args: tuple[Expression, ...] = ()  # the operands of `result`, possibly commuted
    output: Expression | None = None  # the value to overwrite
    frees: tuple[Expression, ...] = ()


@dataclass(frozen=True)
class InstructionSchedule:
    """The instructions of one kernel, and their memory use."""

    scalar_instructions: tuple[Instruction, ...]  # run once, for all chunks
    element_instructions: tuple[Instruction, ...]  # run for each batch of slabs
    temporary_bytes: int  # peak size of live temporaries, per element
    buffer_bytes: int  # size of all loads and stores, per element


@lru_cache(maxsize=256)
def schedule_kernel(
    kernel: KernelSpec, rewrites: tuple[Rewrite, ...], aliases: frozenset[str]
) -> InstructionSchedule:
    """Rewrite `kernel`, order its expressions and plan their memory.

    `aliases` names the loaded buffers that share memory with a stored one. They are copied first.
    """
    values = rewrite_kernel(
        kernel, (*rewrites, lambda expr: _make_copy(expr) if expr.name in aliases else None)
    )
    copies = [expr for expr, node in zip(values, kernel.nodes, strict=True) if node.name in aliases]
    order = _sort_expressions(kernel, values, first=copies)
    scalars = [expr for expr in order if not (expr.axes or any(arg.axes for arg in expr.args))]
    order = list(dict.fromkeys(scalars + order))
    planner = _MemoryPlanner(order)
    instructions = _attach_frees(
        [
            instruction
            for time, expr in enumerate(order)
            for instruction in planner.plan_instructions(expr, time)
        ]
    )
    buffer_bytes = sum(
        expr.dtype.itemsize for expr in order if expr.op in ("load", "store") and expr.axes
    )
    return InstructionSchedule(
        scalar_instructions=instructions[: len(scalars)],
        element_instructions=instructions[len(scalars) :],
        temporary_bytes=planner.peak_bytes,
        buffer_bytes=buffer_bytes,
    )


def _make_copy(expr: Expression) -> Expression:
    return Expression("cast", (expr,), expr.dtype, expr.axes)


def _sort_expressions(
    kernel: KernelSpec, values: list[Expression], first: list[Expression]
) -> list[Expression]:
    """Return the live expressions in program order, with reductions early and stores last."""
    packed_values = (expr.args[0] if expr.op == "unpack" else expr for expr in values)
    loads = {expr.name: expr for expr in packed_values if expr.op == "load"}
    computations = []
    stores = []
    for index, value in enumerate(values):
        reductions = (reduction for reduction in kernel.reductions if reduction.node == index)
        computations += [
            value,
            *(Expression(r.kind, (value,), value.dtype, r.axes, r.name) for r in reductions),
        ]
    for name, index in kernel.stores.items():
        value = source = values[index]
        while source.op in _VIEWS:
            source = source.args[0]
        if kernel.predicate is not None:
            old_value = loads.get(name) or Expression("load", (), value.dtype, value.axes, name)
            value = Expression(
                "where", (values[kernel.predicate], value, old_value), value.dtype, value.axes
            )
        elif source.op == "load" and source.name in kernel.stores:  # a swap needs a copy
            value = _make_copy(value)
        computations.append(value)
        stores.append(Expression("store", (value,), value.dtype, value.axes, name))

    order: dict[Expression, None] = {}

    def visit(expr: Expression) -> None:
        if expr not in order:
            for arg in expr.args:
                visit(arg)
            order[expr] = None

    for expr in first + computations + stores:
        visit(expr)
    needed = {expr for expr in order if expr.op in ("store", *REDUCTIONS)}
    for expr in reversed(order):
        needed.update(expr.args if expr in needed else ())
    return [expr for expr in order if expr in needed]


class _MemoryPlanner:
    """Assigns an allocation to each expression, in execution order."""

    def __init__(self, order: list[Expression]) -> None:
        self.peak_bytes = 0
        self._allocations: dict[Expression, Allocation] = {}
        self._stores = {expr.name: expr.args[0] for expr in order if expr.op == "store"}
        # For each value: the last time that it or a view of it is read, and its dependent stores.
        self._last_use = dict.fromkeys(order, 0)
        self._dependent_stores: dict[Expression, set[str]] = {expr: set() for expr in order}
        for time, expr in reversed(list(enumerate(order))):
            for arg in expr.args:
                self._last_use[arg] = max(
                    self._last_use[arg], self._last_use[expr] if expr.op in _VIEWS else time
                )
                self._dependent_stores[arg] |= (
                    {expr.name} if expr.op == "store" else self._dependent_stores[expr]
                )
        self._busy_until: dict[Allocation, int] = {}  # the time of the last read
        for expr in order:
            if expr.op == "load":
                self._busy_until[expr.name] = max(
                    self._busy_until.get(expr.name, 0), self._last_use[expr]
                )

    def plan_instructions(self, expr: Expression, time: int) -> list[Instruction]:
        """Allocate the result of `expr`, whose index in the order is `time`, and emit it."""
        if expr.op == "store":
            is_in_place = self._allocations[expr.args[0]] == expr.name
            return [
                Instruction(replace(expr, op="store_in_place") if is_in_place else expr, expr.args)
            ]
        if expr.op in ("load", *_VIEWS):
            self._allocations[expr] = self._allocations[expr.args[0]] if expr.args else expr.name
            return [Instruction(expr, expr.args)]
        output = None
        if expr.axes and expr.op in ("cast", *ELEMENTWISE_OPS):
            output = self._select_output(expr, time)
        allocation = self._allocations[expr] = self._allocations[output] if output else expr
        self._busy_until[allocation] = self._last_use[expr]
        live_bytes = sum(
            other.dtype.itemsize
            for other, last_use in self._busy_until.items()
            if last_use >= time and _is_temporary(other) and not other.axes & BLOCKS
        )
        self.peak_bytes = max(self.peak_bytes, live_bytes)
        # foreach operations work in place on their first operand only.
        args = expr.args[::-1] if expr.op in _COMMUTATIVE and output is expr.args[1] else expr.args
        instruction = Instruction(expr, args, output)
        if output and output.op == "destination":
            return [Instruction(output), instruction]
        return [instruction]

    def _select_output(self, expr: Expression, time: int) -> Expression | None:
        """Return the value that `expr` can overwrite, or None if it needs new memory.

        In order of preference: the buffer that `expr` is stored to, a buffer whose store depends on
        `expr`, and a dead temporary.
        """

        def is_free(allocation: Allocation) -> bool:
            overlapping = (arg for arg in expr.args if self._allocations[arg] == allocation)
            return self._busy_until.get(allocation, 0) <= time and all(
                map(_fills_allocation, overlapping)
            )

        compatible = (arg for arg in expr.args if (arg.dtype, arg.axes) == (expr.dtype, expr.axes))
        reusable = {
            self._allocations[arg]: arg for arg in compatible if is_free(self._allocations[arg])
        }
        for name, value in self._stores.items():
            if value is expr and is_free(name):
                destination = reusable.get(name) or Expression(
                    "destination", (), expr.dtype, expr.axes, name
                )
                self._allocations[destination] = name
                return destination
        # A value that is live until the stores could be overwritten by an earlier store.
        is_live_until_stores = self._last_use[expr] >= len(self._last_use) - len(self._stores)
        store_buffers = [
            arg
            for allocation, arg in reusable.items()
            if allocation in self._dependent_stores[expr] and not is_live_until_stores
        ]
        temporaries = [arg for allocation, arg in reusable.items() if _is_temporary(allocation)]
        return next(iter(store_buffers + temporaries), None)


def _is_temporary(allocation: Allocation) -> TypeGuard[Expression]:
    """Return whether `allocation` is an elementwise temporary that may be overwritten."""
    return (
        isinstance(allocation, Expression)
        and bool(allocation.axes)
        and allocation.op != "chunk_ramp"
    )


def _fills_allocation(expr: Expression) -> bool:
    """Return whether `expr` maps one to one onto its allocation, unlike a broadcast or a slice."""
    return _fills_allocation(expr.args[0]) if expr.op == "bitcast" else expr.op not in _VIEWS


def _attach_frees(instructions: list[Instruction]) -> tuple[Instruction, ...]:
    """Return `instructions`, each with `frees` set to the values that it is the last to use."""
    last_users = {
        expr: instruction
        for instruction in instructions
        for expr in (instruction.result, *instruction.args, instruction.output)
        if expr
    }
    frees: dict[Instruction, list[Expression]] = {instruction: [] for instruction in instructions}
    for expr, instruction in last_users.items():
        frees[instruction].append(expr)
    return tuple(
        replace(instruction, frees=tuple(frees[instruction])) for instruction in instructions
    )
