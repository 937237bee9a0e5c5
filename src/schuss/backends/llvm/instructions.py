"""Emits each primitive operation as LLVM instructions, on scalars or vectors of any width."""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from schuss.compiler.program import UINT4, Node

# float16 is represented as i16: LLVM's `half` would call a runtime library on some CPUs.
LLVM_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "i16",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    UINT4: "i16",
    torch.bool: "i1",
}
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "fmod": "frem"}
_FLOAT_OPS |= {"rough_div": "fdiv"}
_FLOAT_COMPARISONS = {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_INTEGER_OPS = {
    "shr": "lshr",
    **{op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")},
}
_INTEGER_COMPARISONS = {"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "exp": "exp", "log": "log", "pow": "pow"}
_INTRINSICS |= {"mul_add": "fmuladd", "rough_sqrt": "sqrt"}
_SUFFIXES = {"double": "f64", "float": "f32"}


@dataclass(frozen=True)
class Register:
    """A typed LLVM value. As text it is an operand: `<8 x float> %r3`."""

    name: str
    scalar: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return format_vector_type(self.scalar, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.scalar in _SUFFIXES

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def format_vector_type(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _format_intrinsic_suffix(x: Register) -> str:
    """Return the overload suffix for the type of `x`, such as `v8f32`."""
    return ("" if x.lanes == 1 else f"v{x.lanes}") + _SUFFIXES.get(x.scalar, x.scalar)


def make_constant(number: float, scalar: str, lanes: int = 1) -> Register:
    """Return a constant of type `scalar` with `number` in every lane."""
    # LLVM writes a float literal as the hexadecimal bits of the equal double.
    text = "0x" + struct.pack(">d", number).hex() if scalar in _SUFFIXES else str(int(number))
    return Register(text if lanes == 1 else f"splat ({scalar} {text})", scalar, lanes)


def make_index_vector(numbers: Sequence[int]) -> Register:
    """Return a constant i32 vector, or a scalar if `numbers` has one entry."""
    elements = ", ".join(f"i32 {n}" for n in numbers)
    return Register(f"<{elements}>" if len(numbers) > 1 else str(numbers[0]), "i32", len(numbers))


class IrBuilder:
    """Builds the IR text of one function, without fast-math flags.

    As in llvmlite's IRBuilder, a method that emits one instruction is named after it.
    """

    def __init__(self, native_float16: bool) -> None:
        self.native_float16 = native_float16
        self.lines: list[str] = []
        self.variables: list[str] = []
        self.declarations: set[str] = set()
        self._name_count = 0

    def render_definition(self, signature: str) -> str:
        """Return the text of the function definition."""
        body = [*self.variables, *self.lines, "  ret void"]
        return "\n".join([f"define void {signature} nounwind {{", *body, "}"])

    def make_unique_name(self, prefix: str) -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def emit(self, text: str, scalar: str, lanes: int = 1) -> Register:
        """Append the instruction `text`, and return its result register."""
        result = Register(self.make_unique_name("%r"), scalar, lanes)
        self.lines.append(f"  {result.name} = {text}")
        return result

    def binary(self, instruction: str, a: Register, b: Register | float) -> Register:
        """Emit a binary operation or a comparison. A Python number `b` takes the type of `a`."""
        b = b if isinstance(b, Register) else make_constant(b, a.scalar, a.lanes)
        scalar = "i1" if "cmp" in instruction else a.scalar
        return self.emit(f"{instruction} {a}, {b.name}", scalar, a.lanes)

    def convert(self, instruction: str, x: Register, scalar: str) -> Register:
        """Emit a conversion, such as `zext`, to the element type `scalar`."""
        return self.emit(
            f"{instruction} {x} to {format_vector_type(scalar, x.lanes)}", scalar, x.lanes
        )

    def bitcast_lanes(self, x: Register, scalar: str, lanes: int) -> Register:
        """Emit a bitcast of `x` to a vector with a different lane count."""
        return self.emit(f"bitcast {x} to {format_vector_type(scalar, lanes)}", scalar, lanes)

    def select(self, condition: Register, a: Register, b: Register) -> Register:
        return self.emit(f"select {condition}, {a}, {b}", a.scalar, a.lanes)

    def intrinsic(self, name: str, *args: Register) -> Register:
        """Declare and call `llvm.<name>`, overloaded on the type of the last argument."""
        x = args[-1]
        signature = (
            f"{format_vector_type(x.scalar, x.lanes)} @llvm.{name}.{_format_intrinsic_suffix(x)}"
        )
        self.declarations.add(f"declare {signature}({', '.join(arg.type for arg in args)})")
        return self.emit(f"call {signature}({', '.join(map(str, args))})", x.scalar, x.lanes)

    def splat(self, x: Register, lanes: int) -> Register:
        """Emit a broadcast of the scalar `x` to `lanes` lanes."""
        if x.lanes == lanes:
            return x
        vector_type = format_vector_type(x.scalar, lanes)
        first = self.emit(f"insertelement {vector_type} poison, {x}, i32 0", x.scalar, lanes)
        mask = f"{format_vector_type('i32', lanes)} zeroinitializer"
        return self.emit(f"shufflevector {first}, {vector_type} poison, {mask}", x.scalar, lanes)

    def shuffle(self, a: Register, b: Register, lane_indices: Sequence[int]) -> Register:
        """Emit a selection of `lane_indices` from the concatenation of `a` and `b`."""
        if len(lane_indices) == 1:
            return self.emit(f"extractelement {a}, i32 {lane_indices[0]}", a.scalar)
        return self.emit(
            f"shufflevector {a}, {b}, {make_index_vector(lane_indices)}",
            a.scalar,
            len(lane_indices),
        )

    def repeat_lanes(self, x: Register, lanes: int) -> Register:
        """Emit `x`, tiled to `lanes` lanes."""
        if x.lanes in (1, lanes):
            return self.splat(x, lanes)
        return self.shuffle(x, x, [lane % x.lanes for lane in range(lanes)])

    def split_lanes(self, x: Register) -> list[Register]:
        """Emit the lower and upper halves of the vector `x`."""
        half = x.lanes // 2
        return [self.shuffle(x, x, range(first, first + half)) for first in (0, half)]

    # Memory.

    def get_element_pointer(self, base: Register, scalar: str, index: Register | int) -> Register:
        index = index if isinstance(index, Register) else make_constant(index, "i64")
        return self.emit(f"getelementptr {scalar}, {base}, {index}", "ptr")

    def load(self, address: Register, scalar: str, lanes: int = 1) -> Register:
        return self.emit(
            f"load {format_vector_type(scalar, lanes)}, {address}, align 1", scalar, lanes
        )

    def store(self, address: Register, value: Register) -> None:
        self.lines.append(f"  store {value}, {address}, align 1")

    def masked_load(self, address: Register, mask: Register, scalar: str) -> Register:
        """Emit a load of the lanes where `mask` is set. The others are zero, and are not read."""
        zeros = make_constant(0, scalar, mask.lanes)
        signature = f"{zeros.type} @llvm.masked.load.{_format_intrinsic_suffix(zeros)}.p0"
        self.declarations.add(f"declare {signature}(ptr, i32, {mask.type}, {zeros.type})")
        return self.emit(f"call {signature}({address}, i32 1, {mask}, {zeros})", scalar, mask.lanes)

    def masked_store(self, address: Register, mask: Register, x: Register) -> None:
        signature = f"void @llvm.masked.store.{_format_intrinsic_suffix(x)}.p0"
        self.declarations.add(f"declare {signature}({x.type}, ptr, i32, {mask.type})")
        self.lines.append(f"  call {signature}({x}, {address}, i32 1, {mask})")

    def load_uint4(self, base: Register, i: Register, lanes: int) -> Register:
        """Emit a load of 4-bit values from index `i` into i16 lanes. A vector needs an even `i`."""
        address = self.get_element_pointer(base, "i8", self.binary("lshr", i, 1))
        if lanes == 1:
            byte = self.convert("zext", self.load(address, "i8"), "i16")
            return self.binary("and", self.binary("lshr", byte, self._compute_nibble_shift(i)), 15)
        pairs = self.convert("zext", self.load(address, "i8", lanes // 2), "i32")
        pairs = self.binary("or", pairs, self.binary("shl", pairs, 12))
        return self.binary("and", self.bitcast_lanes(pairs, "i16", lanes), 15)

    def store_uint4(self, base: Register, i: Register, x: Register) -> None:
        """Emit a store of 4-bit values at index `i`. A scalar store keeps the other nibble."""
        address = self.get_element_pointer(base, "i8", self.binary("lshr", i, 1))
        if x.lanes == 1:
            changed_bits = self.binary("xor", x, self.load_uint4(base, i, 1))
            changed_bits = self.convert(
                "trunc", self.binary("shl", changed_bits, self._compute_nibble_shift(i)), "i8"
            )
            self.store(address, self.binary("xor", self.load(address, "i8"), changed_bits))
            return
        pairs = self.bitcast_lanes(x, "i32", x.lanes // 2)
        pairs = self.binary("or", pairs, self.binary("lshr", pairs, 12))
        self.store(address, self.convert("trunc", pairs, "i8"))

    def _compute_nibble_shift(self, i: Register) -> Register:
        return self.binary("shl", self.binary("and", self.convert("trunc", i, "i16"), 1), 2)

    def prefetch(self, address: Register) -> None:
        """Emit a prefetch hint, which is safe at any address."""
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.lines.append(f"  call void @llvm.prefetch.p0({address}, i32 0, i32 3, i32 1)")

    def alloca(self, scalar: str, count: int = 1) -> Register:
        """Allocate `count` elements on the stack, in the function's entry block."""
        result = Register(self.make_unique_name("%variable"), "ptr")
        self.variables.append(
            f"  {result.name} = alloca {format_vector_type(scalar, count)}, align 64"
        )
        return result

    # Control.

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    def jump(self, label: str) -> None:
        self.lines.append(f"  br label %{label}")

    def branch(self, condition: Register, true_label: str, false_label: str) -> None:
        self.lines.append(f"  br {condition}, label %{true_label}, label %{false_label}")

    def return_unless(self, condition: Register) -> None:
        """Emit an early return for the case that `condition` is false."""
        name = self.make_unique_name("unless")
        self.branch(condition, f"{name}.stay", name)
        self.lines += [f"{name}:", "  ret void", f"{name}.stay:"]

    @contextmanager
    def loop(self, name: str, start: Register, stop: Register, step: int) -> Iterator[Register]:
        """Emit `for i in range(start, stop, step)` around the `with` block, and yield `i`."""
        name = self.make_unique_name(name)
        counter = self.alloca("i64")
        self.store(counter, start)
        self.jump(name)
        self.label(name)
        i = self.load(counter, "i64")
        self.branch(self.binary("icmp slt", i, stop), f"{name}.body", f"{name}.end")
        self.label(f"{name}.body")
        yield i
        self.store(counter, self.binary("add nsw", i, step))
        self.jump(name)
        self.label(f"{name}.end")

    # Operations.

    def emit_operation(self, node: Node, args: Sequence[Register], last_arg: Node) -> Register:
        """Emit the operation of `node` on `args`. `last_arg` is the node of the last of them."""
        op = node.op
        x = args[0]
        if op == "broadcast":
            return x
        if op == "where":
            return self.select(*args)
        if op == "cast":
            return self._emit_cast(x, last_arg.dtype, node.dtype)
        if op == "bitcast":
            return self.convert("bitcast", x, LLVM_TYPES[node.dtype])
        if op in ("minimum", "maximum"):
            if x.is_float and last_arg.op == "const" and abs(last_arg.constant) > 0:
                return self._emit_constant_min_max(op, *args)
            return self.emit_min_max(op, *args)
        if not x.is_float:
            return self.binary((_INTEGER_OPS | _INTEGER_COMPARISONS)[op], *args)
        if op == "neg":
            return self.negate(x)
        if op == "tame":
            return self.canonicalize_nan(x)
        if op == "mul_sub":
            return self.intrinsic("fmuladd", *args[:2], self.negate(args[2]))
        if op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[op], *args)
        return self.binary((_FLOAT_OPS | _FLOAT_COMPARISONS)[op], *args)

    def negate(self, x: Register) -> Register:
        return self.emit(f"fneg {x}", x.scalar, x.lanes)

    def canonicalize_nan(self, x: Register) -> Register:
        """Emit `x` with every NaN replaced by the canonical quiet NaN."""
        return self.select(
            self.binary("fcmp uno", x, x), make_constant(math.nan, x.scalar, x.lanes), x
        )

    def emit_min_max(self, op: str, a: Register, b: Register) -> Register:
        """Emit a "minimum" or "maximum" that propagates NaN."""
        if not a.is_float:
            return self.intrinsic("s" + op[:3], a, b)
        selects_a = self.binary("fcmp olt" if op == "minimum" else "fcmp ogt", a, b)
        return self.select(self.binary("fcmp uno", a, a), a, self.select(selects_a, a, b))

    def _emit_constant_min_max(self, op: str, x: Register, bound: Register) -> Register:
        """Emit `emit_min_max` for a `bound` that is neither NaN nor 0: one instruction on x86."""
        selects_bound = self.binary("fcmp olt" if op == "minimum" else "fcmp ogt", bound, x)
        return self.select(selects_bound, bound, x)

    def _emit_cast(self, x: Register, source: torch.dtype, target: torch.dtype) -> Register:
        if LLVM_TYPES[source] == LLVM_TYPES[target]:
            return x
        if source == torch.float16:
            return self._emit_float16_to_float32(x)
        if target == torch.float16:
            return self._emit_float32_to_float16(x)
        widens = target.itemsize > source.itemsize
        signed = source.is_signed
        if source.is_floating_point and target.is_floating_point:
            instruction = "fpext" if widens else "fptrunc"
        elif source.is_floating_point:
            instruction = "fptosi"
        elif target.is_floating_point:
            instruction = "sitofp" if signed else "uitofp"
        else:
            instruction = ("sext" if signed else "zext") if widens else "trunc"
        return self.convert(instruction, x, LLVM_TYPES[target])

    def _emit_float16_to_float32(self, x: Register) -> Register:
        if self.native_float16:
            return self.convert("fpext", self.convert("bitcast", x, "half"), "float")
        bits = self.convert("sext", x, "i32")
        magnitude = self.binary("and", bits, 0x7FFF)
        # Rebias the exponent from float16 to float32. Infinity and NaN need the offset twice.
        normal = self.binary("add", self.binary("shl", magnitude, 13), 112 << 23)
        special = self.binary("add", normal, 112 << 23)
        subnormal = self.binary("fmul", self.convert("sitofp", magnitude, "float"), 2.0**-24)
        result = self.select(self.binary("icmp sge", magnitude, 0x7C00), special, normal)
        is_subnormal = self.binary("icmp slt", magnitude, 0x0400)
        result = self.select(is_subnormal, self.convert("bitcast", subnormal, "i32"), result)
        signed = self.binary("or", result, self.binary("and", bits, -(1 << 31)))
        return self.convert("bitcast", signed, "float")

    def _emit_float32_to_float16(self, x: Register) -> Register:
        if self.native_float16:
            return self.convert("bitcast", self.convert("fptrunc", x, "half"), "i16")
        bits = self.convert("bitcast", x, "i32")
        magnitude = self.binary("and", bits, 0x7FFFFFFF)
        odd = self.binary("and", self.binary("lshr", magnitude, 13), 1)
        rounded = self.binary("add", self.binary("add", magnitude, 0x0FFF - (112 << 23)), odd)
        infinity, nan = (make_constant(n, "i32", x.lanes) for n in (0x7C00, 0x7E00))
        result = self.emit_min_max("minimum", self.binary("lshr", rounded, 13), infinity)
        # The ulp of 0.5 equals the spacing of float16 subnormals, so this addition rounds to them.
        shifted = self.binary("fadd", self.intrinsic("fabs", x), 0.5)
        subnormal = self.binary("sub", self.convert("bitcast", shifted, "i32"), 0x3F000000)
        result = self.select(self.binary("icmp slt", magnitude, 113 << 23), subnormal, result)
        result = self.select(self.binary("fcmp uno", x, x), nan, result)
        sign = self.binary("and", self.binary("lshr", bits, 16), 0x8000)
        return self.convert("trunc", self.binary("or", result, sign), "i16")
