"""`state_device="cpu"`: the same results, with the state in host memory."""

import copy
import io
import pickle
import warnings
from unittest import mock

import pytest
import torch

import schuss
from schuss.backends.host_memory import is_host_tensor

from support.cases import (
    ALL_OPTIONS,
    CLASSES_BY_ALGORITHM,
    assert_identical,
    assert_refused,
    clone_weights,
    get_case,
    get_params,
    make_optimizer_class,
    make_weights,
    run_steps,
    take_snapshot,
)
from support.offload import DeviceMeter, ensure_offload_device, simulate_offload_device

SHAPES = (48, 136), (40, 32), (19,)
MANY_SHAPES = [(64, 256)] * 24


@pytest.fixture
def offload_backend(backend):
    """Yield each backend, on a GPU or on the simulated one."""
    with ensure_offload_device(torch.get_default_device()):
        yield backend


@pytest.fixture
def device():
    with simulate_offload_device() as simulated:
        yield simulated


def build_pair(case, params, **options):
    """Return an optimizer with offloaded state, and one without on copies of `params`."""
    expected = case.build(clone_weights(params), **options)
    return case.build(params, state_device="cpu", **options), expected


def count_state_bytes(optimizer, *, on_host):
    tensors = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    return sum(tensor.nbytes for tensor in tensors if is_host_tensor(tensor) == on_host)


def assert_offloaded(optimizer):
    """Assert that only scalars and vectors of a matrix's state are in the device's memory."""
    assert count_state_bytes(optimizer, on_host=True)
    for param, entry in optimizer.state.items():
        for key, tensor in entry.items():
            assert is_host_tensor(tensor) or tensor.numel() <= max(param.shape), key


def assert_same_run(actual, expected):
    assert_identical(take_snapshot(actual), take_snapshot(expected))


def save_and_load(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", CLASSES_BY_ALGORITHM)
def test_every_algorithm_gives_the_same_bits(name, offload_backend):
    case = get_case(name)
    options = case.filter_supported_options(dict(ema_decay=0.8, max_grad_norm=1.0))
    actual, expected = build_pair(
        case, make_weights(*SHAPES[:2]), backend=offload_backend, **options
    )
    run_steps(actual, expected)
    assert_offloaded(actual)
    assert not count_state_bytes(expected, on_host=True)
    assert_same_run(actual, expected)


@pytest.mark.parametrize(
    "options",
    [
        dict(state_dtype="int4", ema_decay=0.8, ema_dtype="int8"),
        dict(state_dtype="int8", rounding="compensated"),
        pytest.param(dict(state_dtype="bfloat16", **ALL_OPTIONS), marks=pytest.mark.slow),
    ],
    ids=["int4", "int8", "bfloat16"],
)
def test_every_format_gives_the_same_bits(options, offload_backend):
    params = make_weights(*SHAPES, dtype=torch.bfloat16)
    actual, expected = build_pair(get_case("AdamW"), params, backend=offload_backend, **options)
    run_steps(actual, expected)
    assert_offloaded(actual)
    assert_same_run(actual, expected)


def test_custom_rule_with_an_extern_call_gives_the_same_bits(offload_backend):
    def rule(w, g, m, *, lr):
        return schuss.Update(lr * (g + m.cumsum(0)), m=0.5 * m + g)

    optimizer_class = make_optimizer_class(rule, {"m": schuss.State()})
    params = make_weights((12, 20))
    expected = optimizer_class(clone_weights(params), backend=offload_backend)
    actual = optimizer_class(params, backend=offload_backend, state_device="cpu")
    run_steps(actual, expected)
    assert_offloaded(actual)
    assert_same_run(actual, expected)


def test_sparse_gradients_give_the_same_bits(device):
    params = make_weights((50, 128))
    expected = schuss.SparseAdam(clone_weights(params), backend="torch")
    actual = schuss.SparseAdam(params, backend="torch", state_device="cpu")
    for step in range(3):
        grad = torch.randn(50, 128) * (torch.arange(50) % 4 == step)[:, None]
        for optimizer in (actual, expected):
            get_params(optimizer)[0].grad = grad.to_sparse(1)
            optimizer.step()
    assert_offloaded(actual)
    assert_same_run(actual, expected)


def test_option_changes_nothing_for_cpu_weights():
    actual, expected = build_pair(get_case("AdamW"), make_weights(*SHAPES), backend="torch")
    run_steps(actual, expected)
    assert not count_state_bytes(actual, on_host=True)
    assert_same_run(actual, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(state_device="cuda"), "state_device must be one of 'cpu', not 'cuda'"),
        (dict(grad_device="cpu"), "grad_device='cpu' needs grad_dtype='int8'"),
    ],
)
def test_invalid_placement_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        schuss.AdamW(make_weights(), **options)


def test_group_key_moves_the_state_in_either_direction(device):
    first, second = make_weights(*SHAPES[:2])
    expected = schuss.AdamW(
        [{"params": [p]} for p in clone_weights([first, second])], backend="torch"
    )
    groups = [{"params": [first], "state_device": torch.device("cpu")}, {"params": [second]}]
    actual = schuss.AdamW(groups, backend="torch")
    for placements in ([True, False], [False, True]):
        run_steps(actual, expected, steps=2)
        assert [is_host_tensor(actual.state[p]["exp_avg"]) for p in (first, second)] == placements
        actual.param_groups[0]["state_device"] = None
        actual.param_groups[1]["state_device"] = "cpu"
    assert_identical(take_snapshot(actual)["state"], take_snapshot(expected)["state"])


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("saved_device", [None, "cpu"])
def test_checkpoint_moves_between_placements(mode, saved_device, offload_backend):
    options = dict(state_dtype="int8", ema_decay=0.8, backend=offload_backend)
    loaded_device = None if saved_device else "cpu"
    saver = schuss.AdamW(make_weights(*SHAPES), state_device=saved_device, **options)
    run_steps(saver, steps=2)
    getattr(saver, mode)()
    loaders = []
    for checkpoint in (saver.state_dict(), save_and_load(saver.state_dict())):
        params = clone_weights(get_params(saver))
        loaders.append(schuss.AdamW(params, state_device=loaded_device, **options))
        loaders[-1].load_state_dict(checkpoint)
    for loader in loaders:
        if loaded_device:
            assert_offloaded(loader)
        else:
            assert not count_state_bytes(loader, on_host=True)
        loader.train()
    saver.train()
    run_steps(saver, *loaders, steps=2, seed=3)
    for loader in loaders:
        assert_same_run(loader, saver)


@pytest.mark.parametrize("copy_optimizer", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copied_optimizer_offloads_its_own_state(copy_optimizer, device):
    original = schuss.AdamW(make_weights(*SHAPES), state_device="cpu", backend="torch")
    run_steps(original, steps=1)
    copied = copy_optimizer(original)
    run_steps(original, copied)
    assert_offloaded(copied)
    assert_same_run(copied, original)


def test_deepcopy_does_not_bring_the_state_onto_the_device(device):
    params = make_weights(*MANY_SHAPES)
    original = schuss.AdamW(params, state_device="cpu", ema_decay=0.8, backend="torch")
    run_steps(original, steps=1)
    original.zero_grad()
    original.eval()
    copied_weights = dict(zip(map(id, params), clone_weights(params), strict=True))
    with DeviceMeter() as meter:
        copied = copy.deepcopy(original, copied_weights)
    assert_offloaded(copied)
    assert meter.peak_bytes < 2 * params[0].nbytes
    assert_same_run(copied, original)


def test_offloaded_state_stays_in_host_memory_on_the_way_to_the_cpu_and_back():
    other_device = torch.device("cpu", 0)  # `to` copies a CPU tensor for an indexed device.
    optimizer = schuss.AdamW(make_weights(*SHAPES[:1]), state_device="cpu", backend="torch")
    with simulate_offload_device():
        run_steps(optimizer, steps=1)
    (entry,) = optimizer.state.values()
    on_cpu = entry["exp_avg"].to(other_device)
    with simulate_offload_device():
        on_device = on_cpu.to(device=other_device, non_blocking=True)
        conversions = [on_device.to(torch.float64), on_device.to(torch.float32, copy=True)]
    assert list(map(is_host_tensor, (entry["exp_avg"], on_cpu, on_device))) == [True, False, True]
    assert on_device.to("cpu") is on_device
    assert not any(map(is_host_tensor, conversions))
    assert_identical(on_device, entry["exp_avg"])


def test_checkpoint_file_holds_plain_tensors(device):
    optimizer = schuss.AdamW(make_weights(*SHAPES), state_device="cpu", backend="torch")
    run_steps(optimizer, steps=1)
    entries = save_and_load(optimizer.state_dict())["state"].values()
    assert {type(tensor) for entry in entries for tensor in entry.values()} == {torch.Tensor}


def test_set_state_and_a_format_change_keep_the_placement(device):
    optimizers = build_pair(get_case("AdamW"), make_weights(*SHAPES), backend="torch")
    run_steps(*optimizers, steps=1)
    for optimizer in optimizers:
        param = get_params(optimizer)[0]
        optimizer.set_state(param, exp_avg=optimizer.get_state(param)["exp_avg"] * 2)
        optimizer.param_groups[0]["state_dtype"] = "int8"
    assert_offloaded(optimizers[0])
    run_steps(*optimizers, steps=2)
    device.synchronize()
    assert_offloaded(optimizers[0])
    assert_same_run(*optimizers)


def test_steady_step_neither_allocates_nor_synchronizes(device):
    optimizer = schuss.AdamW(make_weights(*SHAPES), state_device="cpu", backend="torch")
    run_steps(optimizer, steps=1)
    counts = device.allocation_count, device.synchronization_count
    run_steps(optimizer)
    assert (device.allocation_count, device.synchronization_count) == counts


@pytest.mark.parametrize("state_dtype", [None, "int4"])
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_torch_backend_moves_each_state_byte_once_each_way(state_dtype, max_grad_norm, device):
    params = make_weights((128, 256), (64, 128), (40, 128))
    options = dict(state_dtype=state_dtype, max_grad_norm=max_grad_norm, backend="torch")
    optimizer = schuss.AdamW(params, state_device="cpu", **options)
    run_steps(optimizer, steps=1)
    with DeviceMeter() as meter:
        optimizer.step()
    state_bytes = count_state_bytes(optimizer, on_host=True)
    assert (meter.bytes_to_device, meter.bytes_to_host) == (state_bytes, state_bytes)


@pytest.mark.parametrize("name", ["AdamW", "ScheduleFreeAdamW"])
def test_no_operation_brings_the_state_onto_the_device(name, device):
    params = make_weights(*MANY_SHAPES)
    options = get_case(name).filter_supported_options(dict(ema_decay=0.8, state_dtype="int8"))
    optimizer = get_case(name).build(params, state_device="cpu", **options)
    for param in params:
        param.grad = torch.randn_like(param)
    with DeviceMeter() as meter:
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
        decoded_state = list(map(optimizer.get_state, params))
        optimizer.eval()
        assert_offloaded(optimizer)
        optimizer.train()
    assert len(decoded_state) == len(params)
    assert meter.peak_bytes < 6 * params[0].nbytes < count_state_bytes(optimizer, on_host=True) / 4


@pytest.mark.slow
def test_preconditioners_are_staged_a_chunk_at_a_time(device):
    options = dict(state_device="cpu", precondition_frequency=10, backend="torch")
    params = make_weights(*[(128, 128)] * 48)
    optimizer = schuss.SOAP(params, **options)
    run_steps(optimizer, steps=2)
    with DeviceMeter() as meter:
        optimizer.step()
    state_bytes = count_state_bytes(optimizer, on_host=True)
    assert meter.peak_bytes < state_bytes / 2
    # Of the six matrices of each weight, the two bases are unchanged, and are not written back.
    assert meter.bytes_to_host == state_bytes * 4 // 6


def test_export_decodes_the_state_into_host_memory(device):
    optimizers = build_pair(get_case("AdamW"), make_weights(*SHAPES), state_dtype="int8")
    run_steps(*optimizers, steps=1)
    with warnings.catch_warnings(action="ignore"):
        actual, expected = (optimizer.export() for optimizer in optimizers)
    assert all(is_host_tensor(entry["exp_avg"]) for entry in actual["state"].values())
    assert_identical(actual, expected)


@pytest.mark.parametrize("operation", ["step", "eval", "load"])
def test_too_little_host_memory_changes_nothing(operation, device):
    options = dict(ema_decay=0.8, backend="torch")
    actual, expected = build_pair(get_case("AdamW"), make_weights(*[(256, 256)] * 5), **options)
    if operation != "step":
        run_steps(actual, expected, steps=1)
    for param in get_params(actual):
        param.grad = torch.ones_like(param)
    actions = dict(
        step=actual.step,
        eval=actual.eval,
        load=lambda: actual.load_state_dict(expected.state_dict()),
    )

    def run_with_full_host():  # The snapshots of `assert_refused` take host memory too.
        capacity = max(device.pinned_bytes, 3 << 20)
        with mock.patch.object(device, "host_capacity", capacity):
            actions[operation]()

    assert_refused(actual, MemoryError, "state_device='cpu'.* pinned host", run_with_full_host)
    run_steps(actual, expected, steps=2)
    assert_same_run(actual, expected)
