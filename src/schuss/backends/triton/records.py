"""The tables that kernels read: a record for each tensor, and hyperparameters for each group.

A scheduler changes only the second, which is small.
"""

from collections.abc import Iterable
from itertools import count

from schuss.backends.launcher import is_tensor_constant, list_hyperparameters
from schuss.compiler.program import Program

IS_ACTIVE, DEVICE_SCALARS, GROUP_INDEX = range(3)
"""The first slots of a record."""
FIRST_TILE, MATRICES, ROWS, COLUMNS = range(4)
"""Indices into an entry of `RecordLayout.kernels`."""


class RecordLayout:
    """Assigns a record's 64-bit slots after GROUP_INDEX. `width` is the total slot count."""

    def __init__(self, program: Program) -> None:
        free_slots = count(GROUP_INDEX + 1)

        def allocate_slots[Key](keys: Iterable[Key]) -> dict[Key, int]:
            return {key: next(free_slots) for key in keys}

        self.buffers = allocate_slots(program.buffers)
        self.constants = allocate_slots(filter(is_tensor_constant, program.host_scalars))
        self.partials = allocate_slots(
            reduction.name for kernel in program.kernels for reduction in kernel.reductions
        )
        self.kernels = [list(allocate_slots(range(4)).values()) for _ in program.kernels]
        self.width = next(free_slots)
        self.hyperparameters = list_hyperparameters(program)
