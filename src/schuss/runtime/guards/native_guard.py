"""The checks of a `Guard` as one compiled function that uses the stable C APIs of Python and torch.

For small tensors, making the checks in Python costs more than the update. The function reads a
sequence of 64-bit fields for each parameter. In recording mode it writes them to the parameter's
snapshot. In checking mode it compares them with the snapshot, and stops at the first difference.
"""

import ctypes
import sysconfig
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from schuss._torch_internals import TYPE_OFFSET, get_dispatch_keys_offset, get_tensor_handle_offset
from schuss.backends.llvm import jit
from schuss.backends.llvm.instructions import IrBuilder, Register, make_constant
from schuss.backends.llvm.target import get_host_target
from schuss.runtime.guards.guard import (
    ABSENT,
    IDLE,
    IDLE_AND_STALE,
    NEEDS_COPY,
    READY,
    STALE,
    Guard,
    get_valid_count_range,
)
from schuss.state.memory import AddressRangeSet, get_address_ranges

_CONTEXT_FIELDS = (
    "is_recording",  # 1 to record a snapshot, and 0 to check snapshots
    "tensor_offsets",  # the start of each parameter's tensors in the flat list, then its length
    "records",  # the `_RECORD_FIELDS` of each parameter
    "statuses",
    "addresses",
    "checks_without_gradient",
    "range_count",  # these three describe `written_ranges`
    "range_starts",
    "range_ends",
)
_RECORD_FIELDS = (
    "snapshot",  # the address of the first field
    "snapshot_end",
    "grad_itemsize",
    "grad_nbytes",
    "count_address",  # 0 if the step count is not checked
    "is_count_float64",
    "min_count",
    "count_limit",
)
_STORAGE_FIELDS = ("data_ptr", "storage_size", "storage_offset")
# The object, its type, dispatch keys, dtype, device and ndim, followed by the storage fields.
_FIELDS_PER_TENSOR = 6 + len(_STORAGE_FIELDS)
_ZERO = make_constant(0, "i64")


class NativeGuard(Guard):
    """Records and checks snapshots with a function that LLVM compiles on first use."""

    def __init__(self, parameter_count: int, *, has_dtensors: bool) -> None:
        super().__init__(parameter_count, has_dtensors=has_dtensors)
        self._records = np.zeros((parameter_count, len(_RECORD_FIELDS)), dtype=np.int64)
        self._snapshots: dict[int, object] = {}
        self._context: Any = None
        self._context_ranges: AddressRangeSet | None = None

    def _record_snapshot(
        self, index: int, entry: Any, tensors: list[Tensor], count: Tensor | None, grad: Tensor
    ) -> None:
        field_count = 2 + 2 * len(entry or ())  # the dict, its keys and values, and a terminator
        field_count += sum(_FIELDS_PER_TENSOR + 2 * tensor.ndim for tensor in (*tensors, grad))
        snapshot = (ctypes.c_int64 * field_count)()
        self._snapshots[index] = snapshot
        start = ctypes.addressof(snapshot)
        end = start + ctypes.sizeof(snapshot)
        grad_nbytes = 0 if grad.is_meta else grad.nbytes
        self._records[index] = start, end, grad.itemsize, grad_nbytes, 0, 0, 0, 0

        tensor_offsets = np.array([0, len(tensors)], dtype=np.int64)
        unused = np.zeros(1, np.int64)  # receives the status and the address
        context = self._build_context(
            tensor_offsets, self._records[index:], unused, unused, is_recording=True
        )
        _compile_guard_function()([entry], tensors, [grad], context[0])
        if count is not None:
            count_range = get_valid_count_range(count.dtype)
            self._records[index, 4:] = count.data_ptr(), count.itemsize == 8, *count_range

    def _check_snapshots(self, entries: list[Any], tensors: list[Tensor], grads: list[Any]) -> None:
        if self._context_ranges is not self.written_ranges:
            self._context = self._build_context(
                self._tensor_offsets,
                self._records,
                self.statuses,
                self.addresses,
                is_recording=False,
            )
            self._context_ranges = self.written_ranges
        _compile_guard_function()(entries, tensors, grads, self._context[0])

    def _build_context(self, *arrays: Any, is_recording: bool) -> Any:
        """Return a C array of the `_CONTEXT_FIELDS`, and the `arrays` that it must keep alive."""
        ranges = self.written_ranges
        context = (ctypes.c_int64 * len(_CONTEXT_FIELDS))(
            is_recording,
            *(array.ctypes.data for array in (*arrays, self.checks_without_gradient)),
            len(ranges.starts),
            ranges.starts.ctypes.data,
            ranges.ends.ctypes.data,
        )
        return context, arrays

    @classmethod
    def run_self_test(cls) -> None:
        """Raise unless the compiled function returns the expected statuses for sample tensors."""
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            raise RuntimeError("NativeGuard relies on the GIL, and this Python is free-threaded")
        weight, grad = (torch.zeros(3, 2, device="cpu")[1:] for _ in range(2))
        entry = {"state": weight}
        guard = cls(1, has_dtensors=False)
        guard.written_ranges = AddressRangeSet(get_address_ranges([weight]))
        guard.record_snapshot(0, entry, [weight], None, grad)
        negated = torch.view_as_complex(torch.zeros(2, 2, 2, device="cpu")).conj().imag
        samples = (None, grad.T, weight, negated, grad)
        statuses = [guard.check_snapshots([entry], [sample])[0] for sample in samples]
        address = guard.addresses[0]
        weight.data = weight.clone()
        statuses.append(guard.check_snapshots([entry], [grad])[0])
        expected = [ABSENT, NEEDS_COPY, NEEDS_COPY, NEEDS_COPY, READY, STALE]
        if statuses != expected or address != grad.data_ptr():
            raise RuntimeError("NativeGuard returned wrong results in its self-test")


@cache
def _compile_guard_function() -> Any:
    """Compile the checks. The result holds the GIL, so no thread can change what it reads."""
    module = jit.CompiledModule(_GuardEmitter().text, get_host_target())
    prototype = ctypes.PYFUNCTYPE(None, *[ctypes.py_object] * 3, ctypes.c_void_p)
    function = prototype(_get_function_address(module["check_parameters"]))
    vars(function)["module"] = module  # The machine code lives as long as the module.
    return function


def _get_function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _GuardEmitter(IrBuilder):
    """Emits the LLVM IR of `check_parameters(entries, tensors, grads, context)` into `text`.

    Before each group of checks, the code stores the status that applies if one of them fails. A
    failed check jumps to the label "done", which continues with the next parameter.
    """

    def __init__(self) -> None:
        super().__init__(native_float16=False)
        names = ("entries", "tensors", "grads", "context")
        arguments = [Register(f"%{name}", "ptr") for name in names]
        entries, tensors, grads, self._context = arguments
        is_recording = self._load_context_field("is_recording", "i64")
        self._is_recording = self.binary("icmp ne", is_recording, 0)
        self._cursor = self.alloca("ptr")  # the next field of the current snapshot
        parameter_count = self._call_c_function(ctypes.pythonapi.PyList_Size, "i64", grads)
        tensor_count = self._call_c_function(ctypes.pythonapi.PyList_Size, "i64", tensors)
        with self.loop("parameter", _ZERO, parameter_count, 1) as index:
            self._record = self._get_record_pointer(index)
            status = self._get_context_element("statuses", index)
            self.store(status, make_constant(ABSENT, "i64"))
            grad = self._get_list_item(grads, index)
            has_grad = self.binary("icmp ne", self.convert("ptrtoint", grad, "i64"), id(None))
            is_forced = self.load(
                self._get_context_element("checks_without_gradient", index), "i64"
            )
            self._emit_check(self.binary("or", has_grad, self.binary("icmp ne", is_forced, 0)))

            stale = make_constant(STALE, "i64")
            idle_and_stale = make_constant(IDLE_AND_STALE, "i64")
            self.store(status, self.select(has_grad, stale, idle_and_stale))
            offsets = self._get_context_element("tensor_offsets", index)
            start = self.load(offsets, "i64")
            end = self.load(self.get_element_pointer(offsets, "i64", 1), "i64")
            self._emit_check(self.binary("icmp slt", start, end))
            self.store(self._cursor, self._load_record_field("snapshot", "ptr"))
            weight = self._get_list_item(tensors, start)
            self._prefetch_tensors(grads, index, parameter_count, 1, substitute=weight)
            self._prefetch_record(entries, index, parameter_count)
            self._check_state_entry(self._get_list_item(entries, index))
            with self.loop("tensor", start, end, 1) as tensor_index:
                self._prefetch_tensors(tensors, tensor_index, tensor_count, 4)
                tensor = self._get_list_item(tensors, tensor_index)
                self._check_field(tensor)
                for field in self._check_tensor_metadata(tensor):
                    self._check_field(field)
            self._check_step_count()

            self.store(status, make_constant(IDLE, "i64"))
            self._emit_check(has_grad)
            self.store(status, make_constant(NEEDS_COPY, "i64"))
            self.store(self._get_context_element("addresses", index), self._check_gradient(grad))
            self.store(status, make_constant(READY, "i64"))
            self.jump("done")
            self.label("done")
        function = self.render_definition(f"@check_parameters({', '.join(map(str, arguments))})")
        self.text = "\n".join([function, *self.declarations])

    def _check_state_entry(self, entry: Register) -> None:
        """Check the identity of the state dict `entry`, and of each of its keys and values."""
        position, key, value = (self.alloca("i64") for _ in range(3))
        self._check_field(entry)
        self.store(position, _ZERO)
        self.jump("next_item")
        self.label("next_item")
        has_item = self._call_c_function(
            ctypes.pythonapi.PyDict_Next, "i32", entry, position, key, value
        )
        self.branch(self.binary("icmp ne", has_item, 0), "item", "no_item")  # also for a non-dict
        self.label("item")
        self._check_field(self.load(key, "i64"))
        self._check_field(self.load(value, "i64"))
        self.jump("next_item")
        self.label("no_item")
        self._check_field(_ZERO)

    def _check_tensor_metadata(self, tensor: Register) -> list[Register]:
        """Check the type, dtype, device, shape and strides. Return the `_STORAGE_FIELDS`."""
        self._check_field(self.load(self.get_element_pointer(tensor, "i8", TYPE_OFFSET), "i64"))
        handle = self.get_element_pointer(tensor, "i8", get_tensor_handle_offset())
        # Dispatch keys come first: they encode the layout, device type, negation and conjugation.
        keys = self.get_element_pointer(self.load(handle, "ptr"), "i8", get_dispatch_keys_offset())
        self._check_field(self.load(keys, "i64"))
        for name in ("dtype", "device_index"):
            self._check_field(self._query_tensor(name, handle))
        ndim = self._query_tensor("dim", handle)
        self._check_field(ndim)
        for name in ("sizes", "strides"):
            has_dims = self.intrinsic("smin", ndim, make_constant(1, "i64"))
            with self.loop("if_has_dims", _ZERO, has_dims, 1):
                array = self._query_tensor(name, handle, "ptr")
                with self.loop("dim", _ZERO, ndim, 1) as dim:
                    self._check_field(self.load(self.get_element_pointer(array, "i64", dim), "i64"))
        return [self._query_tensor(name, handle) for name in _STORAGE_FIELDS]

    def _check_step_count(self) -> None:
        """Check that the step count, if it is on the CPU, is an integer in its valid range."""
        has_count = self.binary("icmp ne", self._load_record_field("count_address"), 0)
        self.branch(has_count, "load_count", "count_checked")
        self.label("load_count")
        count_slot = self.alloca("double")
        address = self._load_record_field("count_address", "ptr")
        is_float64 = self.binary("icmp ne", self._load_record_field("is_count_float64"), 0)
        self.branch(is_float64, "load_double", "load_float")
        for scalar in ("double", "float"):
            self.label(f"load_{scalar}")
            value = self.load(address, scalar)
            if scalar == "float":
                value = self.convert("fpext", value, "double")
            self.store(count_slot, value)
            self.jump("count_loaded")
        self.label("count_loaded")
        count = self.load(count_slot, "double")
        for comparison, field in (("fcmp oge", "min_count"), ("fcmp olt", "count_limit")):
            bound = self.convert("sitofp", self._load_record_field(field), "double")
            self._emit_check(self.binary(comparison, count, bound))
        truncated = self.convert("sitofp", self.convert("fptosi", count, "i64"), "double")
        self._emit_check(self.binary("fcmp oeq", count, truncated))
        self.jump("count_checked")
        self.label("count_checked")

    def _check_gradient(self, grad: Register) -> Register:
        """Check the metadata, storage size and aliasing of `grad`, and return its address."""
        address, storage_size, storage_offset = self._check_tensor_metadata(grad)
        nbytes = self._load_record_field("grad_nbytes")
        offset_bytes = self.binary("mul", storage_offset, self._load_record_field("grad_itemsize"))
        fits = self.binary("icmp sle", self.binary("add", offset_bytes, nbytes), storage_size)
        has_storage = self.binary("and", self.binary("icmp ne", address, 0), fits)
        written_end = self._search_written_ranges(self.binary("add", address, nbytes))
        is_disjoint = self.binary("icmp sle", written_end, address)
        is_empty = self.binary("icmp eq", nbytes, 0)
        self._emit_check(self.binary("or", is_empty, self.binary("and", has_storage, is_disjoint)))
        return address

    def _search_written_ranges(self, end: Register) -> Register:
        """Return the highest end address of the written ranges that start before `end`.

        This is the binary search of `AddressRangeSet.intersects`.
        """
        low_slot = self.alloca("i64")
        high_slot = self.alloca("i64")
        self.store(low_slot, _ZERO)
        self.store(high_slot, self._load_context_field("range_count", "i64"))
        self.jump("search")
        self.label("search")
        low = self.load(low_slot, "i64")
        high = self.load(high_slot, "i64")
        self.branch(self.binary("icmp slt", low, high), "bisect", "search_done")
        self.label("bisect")
        middle = self.binary("lshr", self.binary("add", low, high), 1)
        start = self.load(self._get_context_element("range_starts", middle), "i64")
        starts_before = self.binary("icmp slt", start, end)
        self.store(low_slot, self.select(starts_before, self.binary("add", middle, 1), low))
        self.store(high_slot, self.select(starts_before, high, middle))
        self.jump("search")
        self.label("search_done")
        return self.load(self._get_context_element("range_ends", low), "i64")

    def _prefetch_tensors(
        self,
        items: Register,
        index: Register,
        count: Register,
        stride: int,
        substitute: Register | None = None,
    ) -> None:
        """Prefetch the tensors that follow `items[index]`, using `substitute` in place of None.

        Cache misses are most of the cost. This covers the Python object, the four cache lines of
        its TensorImpl, and the storage in the third word of that. A wrong address only wastes a
        prefetch.
        """
        self.prefetch(self._get_item_ahead(items, index, count, 4 * stride))
        tensor_impls = []
        for distance in (2 * stride, stride):
            item = self._get_item_ahead(items, index, count, distance)
            if substitute:
                is_none = self.binary("icmp eq", self.convert("ptrtoint", item, "i64"), id(None))
                item = self.select(is_none, substitute, item)
            tensor_impls.append(
                self.load(self.get_element_pointer(item, "i8", get_tensor_handle_offset()), "ptr")
            )
        storage = self.load(self.get_element_pointer(tensor_impls[1], "i64", 2), "ptr")
        for start, line_count in ((tensor_impls[0], 4), (storage, 2)):
            for line in range(line_count):
                self.prefetch(self.get_element_pointer(start, "i8", 64 * line))

    def _prefetch_record(self, entries: Register, index: Register, count: Register) -> None:
        """Prefetch the state dict and the snapshot of parameters that follow `index`."""
        self.prefetch(self._get_item_ahead(entries, index, count, 4))
        later_index = self.intrinsic(
            "smin", self.binary("add", index, 2), self.binary("sub", count, 1)
        )
        snapshot = self.load(self._get_record_pointer(later_index), "ptr")
        for line in range(8):
            self.prefetch(self.get_element_pointer(snapshot, "i8", 64 * line))

    # The context, records and snapshots.

    def _get_context_element(self, name: str, index: Register) -> Register:
        """Return a pointer to element `index` of the context's int64 array `name`."""
        return self.get_element_pointer(self._load_context_field(name), "i64", index)

    def _get_record_pointer(self, index: Register) -> Register:
        records = self._load_context_field("records")
        return self.get_element_pointer(records, f"[{len(_RECORD_FIELDS)} x i64]", index)

    def _load_context_field(self, name: str, scalar: str = "ptr") -> Register:
        return self.load(
            self.get_element_pointer(self._context, "i64", _CONTEXT_FIELDS.index(name)), scalar
        )

    def _load_record_field(self, name: str, scalar: str = "i64") -> Register:
        return self.load(
            self.get_element_pointer(self._record, "i64", _RECORD_FIELDS.index(name)), scalar
        )

    def _check_field(self, field: Register) -> None:
        """Record `field` in the snapshot's next slot, or check that it equals that slot."""
        field = self.convert("ptrtoint", field, "i64") if field.scalar == "ptr" else field
        slot = self.load(self._cursor, "ptr")
        self._emit_check(
            self.binary("icmp ult", slot, self._load_record_field("snapshot_end", "ptr"))
        )
        expected = self.select(self._is_recording, field, self.load(slot, "i64"))
        self.store(slot, expected)
        self.store(self._cursor, self.get_element_pointer(slot, "i64", 1))
        self._emit_check(self.binary("icmp eq", field, expected))

    def _emit_check(self, condition: Register) -> None:
        """Emit a branch that ends this parameter's checks unless `condition` is true."""
        passed = self.make_unique_name("passed")
        self.branch(condition, passed, "done")
        self.label(passed)

    # Python and torch.

    def _call_c_function(self, function: Any, scalar: str, *arguments: Register) -> Register:
        target = self.convert(
            "inttoptr", make_constant(_get_function_address(function), "i64"), "ptr"
        )
        return self.emit(f"call {scalar} {target.name}({', '.join(map(str, arguments))})", scalar)

    def _get_list_item(self, items: Register, index: Register) -> Register:
        return self._call_c_function(ctypes.pythonapi.PyList_GetItem, "ptr", items, index)

    def _get_item_ahead(
        self, items: Register, index: Register, count: Register, distance: int
    ) -> Register:
        last_index = self.binary("sub", count, 1)
        return self._get_list_item(
            items, self.intrinsic("smin", self.binary("add", index, distance), last_index)
        )

    def _query_tensor(self, name: str, handle: Register, scalar: str = "i64") -> Register:
        """Emit a call of `aoti_torch_get_<name>`, check its error code, and return its result."""
        result = self.alloca("i64")
        self.store(result, _ZERO)  # some results have only 32 bits
        function = getattr(jit.load_libtorch(), f"aoti_torch_get_{name}")
        self._emit_check(
            self.binary("icmp eq", self._call_c_function(function, "i32", handle, result), 0)
        )
        return self.load(result, scalar)
