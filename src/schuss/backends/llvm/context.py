"""The context argument of generated code: four integers, then addresses of 64-bit tables."""

from collections.abc import Sequence

from schuss.backends.llvm.instructions import IrBuilder, Register, make_constant
from schuss.compiler.program import Program

CONTEXT_FIELDS = (
    "thread_count",
    "float_mode",  # the calling thread's rounding and flush-to-zero mode
    "first_kernel",  # the range of kernels to run
    "end_kernel",
    "queues",  # for each thread: its next index into `items`, and its end index
    "items",  # the indices of the chunks or tensors to process
    "chunks",  # for each chunk of each kernel: a row from `split_into_chunks`
    "grids",  # for each tensor (as are all tables below) and kernel: GRID_WIDTH entries
    "partials",  # for each reduction: an address, and the shape that `compute_partials_shape` gives
    "active_mask",
    "pointers",
    "host_scalars",
    "device_scalars",
)
QUEUE_WIDTH = 8
"""The number of entries in a queue, padded to a cache line."""
GRID_WIDTH = 8
"""A grid holds three sizes, three chunk counts, and the start and end indices of its chunks."""


def get_reduction_names(program: Program) -> list[str]:
    return [reduction.name for kernel in program.kernels for reduction in kernel.reductions]


class KernelFunctionBuilder(IrBuilder):
    """Builds a function of (item, unused, context), the callback type of `torch_parallel_for`."""

    item = Register("%item", "i64")
    context = Register("%context", "ptr")

    def __init__(self, program: Program, native_float16: bool = False) -> None:
        super().__init__(native_float16)
        self.program = program
        self._widths = {
            "queues": QUEUE_WIDTH,
            "items": 1,
            "chunks": 10,
            "grids": GRID_WIDTH * len(program.kernels),
            "partials": 4 * len(get_reduction_names(program)),
            "active_mask": 1,
            "pointers": len(program.buffers),
            "host_scalars": len(program.host_scalars),
            "device_scalars": len(program.device_scalars),
        }

    def load_field(self, name: str, scalar: str = "ptr") -> Register:
        """Emit a load of the context field `name`."""
        return self.load(self.get_field_address(name), scalar)

    def get_field_address(self, name: str) -> Register:
        return self.get_element_pointer(self.context, "i64", CONTEXT_FIELDS.index(name))

    def get_entry_address(self, table: str, row: Register, column: int = 0) -> Register:
        """Emit the address of `table[row, column]`."""
        offset = self.binary("add", self.binary("mul", row, self._widths[table]), column)
        return self.get_element_pointer(self.load_field(table), "i64", offset)

    def load_entries(
        self, table: str, row: Register, first_column: int, count: int
    ) -> list[Register]:
        """Emit loads of `count` consecutive entries in one row of `table`."""
        return [
            self.load(self.get_entry_address(table, row, first_column + i), "i64")
            for i in range(count)
        ]

    def compute_offset(
        self, coordinates: Sequence[Register], sizes: Sequence[Register]
    ) -> Register:
        """Emit the row-major offset of `coordinates` in an array of shape `sizes`."""
        offset = make_constant(0, "i64")
        for coordinate, size in zip(coordinates, sizes, strict=True):
            offset = self.binary("add", self.binary("mul", offset, size), coordinate)
        return offset

    def get_buffer_address(self, name: str, tensor: Register) -> Register:
        """Emit the address of the device scalar or buffer `name` of one tensor."""
        if name in self.program.device_scalars:
            return self.get_entry_address(
                "device_scalars", tensor, self.program.device_scalars.index(name)
            )
        return self.load(
            self.get_entry_address("pointers", tensor, [*self.program.buffers].index(name)), "ptr"
        )

    def load_partials_info(self, name: str, tensor: Register) -> list[Register]:
        """Emit loads of the address and the shape of a reduction's partial results."""
        address, *shape = self.load_entries(
            "partials", tensor, 4 * get_reduction_names(self.program).index(name), 4
        )
        return [self.convert("inttoptr", address, "ptr"), *shape]

    def return_unless_active(self, tensor: Register) -> None:
        """Emit an early return for a tensor whose entry in `active_mask` is 0."""
        self.return_unless(
            self.binary(
                "icmp ne", self.load(self.get_entry_address("active_mask", tensor), "i64"), 0
            )
        )

    def emit_call(self, name: str, item: Register) -> None:
        """Emit a call of the function `name` on `item`, with the same context."""
        self.lines.append(f"  call void @{name}({item}, i64 0, {self.context})")

    def render_function(self, name: str) -> str:
        return self.render_definition(f"@{name}({self.item}, i64 %unused, {self.context})")
