"""Simulates the behaviour of other devices, operating systems and Python builds."""

import ctypes
import sys
import sysconfig

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils._pytree import tree_leaves, tree_map_only

import schuss
from schuss.backends import launcher
from schuss.backends.llvm import jit
from schuss.optimizers import soap
from schuss.runtime.binding import binding_set
from schuss.runtime.guards.guard import NEEDS_COPY, READY, PythonGuard
from schuss.runtime.guards.native_guard import NativeGuard
from schuss.state import memory

from support.cases import (
    CLASSES_BY_ALGORITHM,
    assert_identical,
    clone_weights,
    get_case,
    make_optimizer_class,
    make_weights,
    parametrize_cases,
    run_steps,
    take_snapshot,
)

aten = torch.ops.aten


class FakeMpsTensor(torch.Tensor):
    """Wraps a CPU tensor, reports another device, and rejects the operations that MPS lacks."""

    def __new__(cls, values):
        self = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device="meta"
        )
        self.cpu_tensor = values
        return self

    def __repr__(self):
        return f"FakeMpsTensor({self.cpu_tensor})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        if operation.overloadpacket in (aten._linalg_eigh, aten.linalg_qr, aten.geqrf):
            raise NotImplementedError(f"MPS lacks {operation}")
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.cpu_tensor, (args, kwargs or {}))
        result = operation(*args, **kwargs)
        if any(getattr(x, "dtype", None) == torch.float64 for x in tree_leaves((args, result))):
            raise TypeError("MPS lacks float64")
        is_copy_to_cpu = kwargs.get("device") == torch.device("cpu")
        return result if is_copy_to_cpu else tree_map_only(torch.Tensor, cls, result)


@pytest.mark.parametrize("t", [0, 10], ids=["eigh", "qr"])
def test_soap_refreshes_its_bases_on_a_device_without_eigh_and_qr(t):
    g, m, v = torch.randn(3, 5, 4)
    covariances = torch.cat([(g @ g.T).flatten(), (g.T @ g).flatten()])
    bases = torch.cat([torch.eye(5).flatten(), torch.eye(4).flatten()])
    state = covariances, bases, m, v
    factors = soap._make_factors((5, 4), 10, False, False)
    actual = soap._update_bases(*map(FakeMpsTensor, state), factors, t)
    assert_identical(
        [tensor.cpu_tensor for tensor in actual], list(soap._update_bases(*state, factors, t))
    )


def disable_float64(monkeypatch):
    """Make the CPU upload tables and compute scalars in float32, as MPS does."""
    upload = launcher.upload_to_device

    def upload_as_float32(table, device):
        uploaded = upload(table, device)
        return uploaded.float() if uploaded.dtype == torch.float64 else uploaded

    replacements = {
        upload: upload_as_float32,
        launcher.get_widest_float: lambda device: torch.float32,
    }
    for module in [module for name, module in sys.modules.items() if name.startswith("schuss.")]:
        for original, replacement in replacements.items():
            if vars(module).get(original.__name__) is original:
                monkeypatch.setattr(module, original.__name__, replacement)


def collect_updates(cls, **options):
    """Return the updates of twelve steps, on a weight small enough to preserve their precision."""
    weight = torch.full((16, 16), 1e-3, requires_grad=True)
    optimizer = cls([weight], backend="torch", **options)
    getattr(optimizer, "train", list)()
    history = [weight.detach().clone()]
    for seed in range(12):
        run_steps(optimizer, steps=1, seed=seed)
        history.append(weight.detach().clone())
    return torch.stack(history).diff(dim=0).flatten(1)


def assert_close_without_float64(monkeypatch, cls, tolerance, **options):
    expected = collect_updates(cls, **options)
    disable_float64(monkeypatch)
    errors = (collect_updates(cls, **options) - expected).norm(dim=1)
    assert (errors <= tolerance * expected.norm(dim=1)).all()


@pytest.mark.filterwarnings("ignore:.*told apart")
@pytest.mark.parametrize("name", CLASSES_BY_ALGORITHM)
def test_default_updates_are_close_without_float64(name, monkeypatch):
    options = dict(lr=0.1) if name == "LARS" else {}
    assert_close_without_float64(monkeypatch, CLASSES_BY_ALGORITHM[name], 2e-4, **options)


@pytest.mark.parametrize("beta2", [0, 0.99, 0.9999, 0.99999])
def test_radam_warms_up_without_float64(beta2, monkeypatch):
    assert_close_without_float64(monkeypatch, schuss.RAdam, 2e-3, betas=(0.9, beta2))


def test_scalar_tanh_is_accurate_without_float64(monkeypatch):
    def rule(w, g, *, step, lr):
        return schuss.Update(lr * (step**2 / 6).tanh() * g)

    assert_close_without_float64(monkeypatch, make_optimizer_class(rule), 1e-6)


XPU_BASE_ADDRESS = 0xFF00_0000_0000_0000  # The start of an Intel GPU's address space.


class UnreadableTensor(torch.Tensor):
    def __repr__(self):  # The default would read the memory, and crash.
        return f"UnreadableTensor({self.data_ptr():#x})"


def make_tensor_at(address):
    """Return a 64-byte tensor whose data pointer is `address`, which must not be read."""
    signed_address = ctypes.c_int64(address).value
    storage = torch._C._construct_storage_from_data_pointer(signed_address, torch.device("cpu"), 64)
    return torch.empty(0).set_(storage).as_subclass(UnreadableTensor)


def test_overlaps_are_detected_at_high_addresses():
    addresses = [
        XPU_BASE_ADDRESS,
        XPU_BASE_ADDRESS + 64,
        XPU_BASE_ADDRESS + 124,
        XPU_BASE_ADDRESS - 2**63,
        XPU_BASE_ADDRESS + 2**48,
        4096,
    ]
    assert memory.find_overlapping_ranges(
        memory.get_address_ranges([make_tensor_at(address) for address in addresses])
    ) == [[1, 2]]


@pytest.mark.parametrize("cls", [PythonGuard, NativeGuard])
@pytest.mark.parametrize(
    ("offset", "status"),
    [(-64, READY), (-60, NEEDS_COPY), (0, NEEDS_COPY), (60, NEEDS_COPY), (64, READY)],
)
def test_guard_detects_an_aliased_gradient_at_a_high_address(cls, offset, status):
    weight = make_tensor_at(XPU_BASE_ADDRESS + 4096)
    grad = make_tensor_at(XPU_BASE_ADDRESS + 4096 + offset)
    guard = cls(1, has_dtensors=False)
    guard.written_ranges = memory.AddressRangeSet(
        memory.get_address_ranges([weight, make_tensor_at(4096)])
    )
    guard.record_snapshot(0, None, [weight], None, make_tensor_at(XPU_BASE_ADDRESS))
    assert guard.check_snapshots([None], [grad]).tolist() == [status]
    if status == READY:
        assert guard.addresses.view("uint64").tolist() == [XPU_BASE_ADDRESS + 4096 + offset]


def test_steps_at_high_addresses_give_the_same_weights_and_copy_no_gradient(monkeypatch):
    params = make_weights()
    optimizer, reference = (
        get_case("LAMB").build(tensors, backend="torch")
        for tensors in (params, clone_weights(params))
    )
    run_steps(reference)
    data_ptr = torch.Tensor.data_ptr
    monkeypatch.setattr(
        torch.Tensor, "data_ptr", lambda t: data_ptr(t) and data_ptr(t) | XPU_BASE_ADDRESS
    )
    monkeypatch.setattr(
        binding_set, "select_guard_class", lambda: PythonGuard
    )  # It calls data_ptr().
    run_steps(optimizer)
    assert optimizer.report() == reference.report()
    assert_identical(take_snapshot(optimizer), take_snapshot(reference))


def test_libtorch_resolves_to_the_loaded_library_regardless_of_torch_path(monkeypatch, tmp_path):
    def get_function_address(library):
        return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value

    expected = get_function_address(jit.load_libtorch())
    (tmp_path / "lib").mkdir()
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        (tmp_path / "lib" / name).write_text("not the library")
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    assert get_function_address(jit.load_libtorch.__wrapped__()) == expected


def test_libtorch_is_loaded_by_file_name_on_windows(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(ctypes, "CDLL", str)
        library_name = jit.load_libtorch.__wrapped__()
    assert library_name == "torch_cpu.dll"


def test_free_threaded_python_falls_back_to_python_guard_with_a_warning(monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    with pytest.warns(schuss.SchussWarning, match="free-threaded.*making them in Python"):
        assert binding_set.select_guard_class.__wrapped__() is PythonGuard


@pytest.mark.filterwarnings("ignore:.*told apart")
@parametrize_cases([get_case(name) for name in CLASSES_BY_ALGORITHM])
def test_state_initializing_step_of_distributed_checkpoint_has_no_effect(case):
    options = case.filter_supported_options(dict(state_dtype="int4", spike_clip=1.5, ema_decay=0.7))
    model = torch.nn.Linear(70, 70, bias=False)
    reference = case.build(clone_weights(model.parameters()), **options)
    optimizer = case.build(list(model.parameters()), **options)
    assert get_optimizer_state_dict(model, optimizer)["state"]
    run_steps(optimizer, reference)
    assert_identical(take_snapshot(optimizer), take_snapshot(reference))
