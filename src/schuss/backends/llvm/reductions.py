"""Sums, maxima and norms, in an order that is independent of the CPU and the thread count."""

import math
from collections.abc import Sequence

from schuss.backends.llvm.instructions import IrBuilder, Register, make_constant


class Accumulator:
    """Emits a running reduction, with one stack slot for each vector width that is added."""

    def __init__(
        self, builder: IrBuilder, kind: str, scalar: str, widths: Sequence[int] = (1,)
    ) -> None:
        self.builder = builder
        self.kind = kind
        self.scalar = scalar
        self.slots = {width: builder.alloca(scalar, width) for width in widths}
        self.identity = -math.inf if (kind, scalar) == ("max", "double") else 0
        for width, slot in self.slots.items():
            builder.store(slot, make_constant(self.identity, scalar, width))

    def add_elements(self, x: Register, slot: Register | None = None) -> None:
        """Accumulate the elements `x`, lane by lane, into `slot` or the slot for their width."""
        if slot is None and x.lanes not in self.slots:
            for half in self.builder.split_lanes(x):
                self.add_elements(half)
            return
        slot = slot or self.slots[x.lanes]
        if x.scalar == self.scalar:
            self.add_partial(self.builder.binary("fmul", x, x) if self.kind == "norm" else x, slot)
            return
        x = self.builder.convert("fpext", x, self.scalar)
        if self.kind != "norm":
            self.add_partial(x, slot)
            return
        # The square of a float32 is exact in float64, so fusing it changes no bit.
        total = self.builder.load(slot, self.scalar, x.lanes)
        self.builder.store(slot, self.builder.intrinsic("fmuladd", x, x, total))

    def add_partial(self, partial: Register, slot: Register | None = None) -> None:
        """Accumulate a result of another accumulator's `get_partial`."""
        slot = slot or self.slots[partial.lanes]
        self.builder.store(
            slot,
            self._combine_partials(self.builder.load(slot, self.scalar, partial.lanes), partial),
        )

    def get_partial(self) -> Register:
        """Emit the reduction over all slots and lanes. For a norm, this is the sum of squares."""
        partials = {
            width: self.builder.load(slot, self.scalar, width) for width, slot in self.slots.items()
        }
        x = partials[max(partials)]
        while x.lanes > 1:
            x = self._combine_partials(*self.builder.split_lanes(x))
            if x.lanes in partials:
                x = self._combine_partials(x, partials[x.lanes])
        return x

    def get_result(self) -> Register:
        """Emit the final result, which for a norm includes the square root."""
        partial = self.get_partial()
        return self.builder.intrinsic("sqrt", partial) if self.kind == "norm" else partial

    def _combine_partials(self, a: Register, b: Register) -> Register:
        if self.kind == "max":
            return self.builder.emit_min_max("maximum", a, b)
        return self.builder.binary("fadd", a, b)
