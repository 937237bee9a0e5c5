"""The memory that `report()` predicts, compared with the allocations of a real run."""

import pickle
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import schuss
from benchmarks.shapes import get_llama_8b_shapes
from schuss.backends.host_memory import is_host_tensor
from schuss.runtime.binding import bucket_assignment

from support import shards
from support.cases import CLASSES_BY_ALGORITHM, get_case, run_steps
from support.offload import DeviceMeter, simulate_offload_device
from support.world import run_on_ranks

RECIPE = dict(state_dtype="int4", grad_dtype="int8")
OFFLOADED_RECIPE = dict(RECIPE, state_device="cpu", grad_device="cpu")


class AllocationMeter(DeviceMeter):
    """Ignores meta tensors, which a real run uses only as templates."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") == torch.device("meta"):
            return func(*args, **kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)


class ExternCallOptimizer(schuss.Optimizer):
    """Has an extern call that may raise, so its results for all weights exist at once."""

    def __init__(self, params, lr=1e-3, **options):
        super().__init__(params, {"lr": lr}, **options)

    @staticmethod
    def rule(w, g, *, lr):
        return schuss.Update(lr * schuss.call(torch.sin, g, like=g))


def build_model(dtype=torch.float32, device="cpu"):
    widths = [128, 384, 128, 128, 384, 128, 128, 256]
    layers = [nn.Linear(*shape, dtype=dtype, device=device) for shape in pairwise(widths)]
    return nn.Sequential(*layers)


def run_iterations(model, optimizer, micro_batch_count=2):
    """Take three steps, on micro-batches whose activations are negligible."""
    optimizer.train()
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(micro_batch_count):
            model(torch.randn(1, 128, dtype=model[0].weight.dtype)).square().mean().backward()
        optimizer.step()


def count_state_bytes(optimizer):
    return sum(tensor.nbytes for entry in optimizer.state.values() for tensor in entry.values())


@pytest.mark.parametrize(
    ("optimizer_class", "dtype", "options"),
    [
        (schuss.AdamW, torch.float32, {}),
        (schuss.AdamW, torch.bfloat16, RECIPE),
        (schuss.AdamW, torch.bfloat16, dict(rounding="compensated", ema_decay=0.9)),
        (schuss.Lion, torch.float32, dict(state_dtype="int8", grad_dtype="int8")),
        (schuss.Adafactor, torch.bfloat16, dict(max_grad_norm=1.0)),
        (schuss.Muon, torch.float32, {}),
        (schuss.NorMuon, torch.bfloat16, RECIPE),
        (schuss.SOAP, torch.float32, dict(precondition_frequency=2)),
        (schuss.SOAP, torch.bfloat16, dict(precondition_frequency=2, max_precond_dim=200)),
        (schuss.Shampoo, torch.float32, dict(precondition_frequency=2, max_precond_dim=128)),
        (ExternCallOptimizer, torch.float32, {}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value),
)
def test_prediction_is_within_5_percent_of_the_measured_peak(optimizer_class, dtype, options):
    (predicted,) = optimizer_class(build_model(dtype), **options).report().devices
    with AllocationMeter() as meter:
        model = build_model(dtype)
        assert predicted.weight_bytes == meter.live_bytes
        optimizer = optimizer_class(model, **options)
        run_iterations(model, optimizer, micro_batch_count=2 if "grad_dtype" in options else 1)
    assert predicted.state_bytes == count_state_bytes(optimizer)
    persistent_bytes = predicted.total_bytes - predicted.workspace_bytes
    assert persistent_bytes == pytest.approx(meter.live_bytes, rel=0.05)
    assert predicted.total_bytes == pytest.approx(meter.peak_bytes, rel=0.05)
    assert optimizer.report().devices == (predicted,)


@pytest.mark.parametrize("name", ["Muon", "NorMuon", "SOAP", "Shampoo"])
@pytest.mark.parametrize("shape", [(96, 256), (8, 48, 48)], ids=str)
@pytest.mark.parametrize("chunk_elements", [2**16, 2**22])
def test_workspace_is_within_5_percent_of_a_measured_step(name, shape, chunk_elements, monkeypatch):
    monkeypatch.setattr(bucket_assignment, "_CPU_CHUNK_ELEMENTS", chunk_elements)
    params = [torch.randn(shape, requires_grad=True) for _ in range(6)]
    options = {} if "Muon" in name else dict(precondition_frequency=2, max_precond_dim=128)
    optimizer = schuss.create(name, params, **options)
    (predicted,) = optimizer.report().devices
    run_steps(optimizer, steps=1)
    with AllocationMeter() as meter:
        optimizer.step()
        optimizer.step()
    assert predicted.workspace_bytes == pytest.approx(meter.peak_bytes, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSES_BY_ALGORITHM)
def test_state_bytes_equal_those_after_a_step(name):
    params = [torch.randn(shape).bfloat16().requires_grad_() for shape in [(33, 131), (5, 4)]]
    case = get_case(name)
    options = case.filter_supported_options(dict(state_dtype="int4", ema_decay=0.9))
    optimizer = case.build(params, backend="torch", **options)
    (predicted,) = optimizer.report().devices
    run_steps(optimizer, steps=1)
    assert predicted.state_bytes == count_state_bytes(optimizer)


def test_state_bytes_follow_a_changed_format_and_include_user_keys():
    param = torch.zeros(64, 128, requires_grad=True)
    optimizer = schuss.AdamW([param])
    run_steps(optimizer, steps=1)
    optimizer.state[param]["mask"] = torch.ones(10)
    optimizer.param_groups[0]["state_dtype"] = "int8"
    assert optimizer.report().rows[0].state_bytes == 2 * (64 * 128 + 64 * 4) + 4 + 40
    assert optimizer.state[param]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "dtype", "options", "host_bytes_per_gradient_element"),
    [
        ("adamw", torch.bfloat16, dict(RECIPE, state_device="cpu"), 0),
        ("adamw", torch.bfloat16, OFFLOADED_RECIPE, 1 + 4 / 128),
        ("adamw", torch.float64, OFFLOADED_RECIPE, 8),
        ("soap", torch.float32, dict(state_device="cpu", precondition_frequency=2), 0),
        ("shampoo", torch.float32, dict(state_device="cpu", precondition_frequency=2), 0),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:schuss. grad_dtype leaves")
def test_meta_model_predicts_the_device_and_host_bytes_of_an_offloaded_run(
    name, dtype, options, host_bytes_per_gradient_element, monkeypatch
):
    device, host = schuss.create(name, build_model(dtype, "meta"), **options).report().devices
    assert (device.device, host.device) == ("meta", "cpu")
    accelerator_chunk_elements = bucket_assignment._ACCELERATOR_CHUNK_ELEMENTS
    monkeypatch.setattr(bucket_assignment, "_CPU_CHUNK_ELEMENTS", accelerator_chunk_elements)
    with simulate_offload_device(), AllocationMeter() as meter:
        model = build_model(dtype)
        optimizer = schuss.create(name, model, **options)
        run_iterations(model, optimizer)
        state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
        assert host.state_bytes == sum(tensor.nbytes for tensor in filter(is_host_tensor, state))
    matrix_elements = sum(layer.weight.numel() for layer in model)
    assert host.gradient_bytes == matrix_elements * host_bytes_per_gradient_element
    assert device.total_bytes - device.workspace_bytes == pytest.approx(meter.live_bytes, rel=0.05)
    assert device.total_bytes == pytest.approx(meter.peak_bytes, rel=0.05)


def test_llama_8b_on_the_meta_device_fits_into_24_gb_with_offloading():
    params = [
        torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for shape in get_llama_8b_shapes()
    ]
    element_count = 8_030_261_248
    device, host = schuss.AdamW(params, **OFFLOADED_RECIPE).report().devices
    assert device.weight_bytes == 2 * element_count
    assert device.workspace_bytes == pytest.approx(2 * 128256 * 4096, rel=1e-3)
    assert device.total_bytes < 2.5 * element_count
    assert host.gradient_bytes == pytest.approx(element_count * (1 + 4 / 128), rel=1e-3)
    assert host.state_bytes == pytest.approx(2 * element_count * (0.5 + 4 / 128), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "muon", "soap"])
@run_on_ranks(2)
def test_sharded_prediction_equals_the_local_state(name):
    model = shards.shard_model(shards.build_model(1), "fsdp")
    optimizer = schuss.create(name, model, state_dtype="int8")
    (predicted,) = optimizer.report().devices
    shards.take_steps(model, optimizer, [0])
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    local_state = [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in state]
    assert predicted.state_bytes == sum(tensor.nbytes for tensor in local_state)
    weight_bytes = sum(param.to_local().nbytes for param in model.parameters())
    assert (predicted.weight_bytes, predicted.gradient_bytes) == (weight_bytes, weight_bytes)


def test_frozen_weights_and_buffers_have_no_gradient_or_state():
    model = nn.Sequential(nn.Linear(8, 4).requires_grad_(False), nn.BatchNorm1d(4))
    (memory,) = schuss.SGD(model[1].parameters(), model=model, momentum=0.9).report().devices
    assert memory.weight_bytes == 4 * (36 + 8) + 4 * 8 + 8
    assert (memory.gradient_bytes, memory.state_bytes) == (32, 32)


def test_an_existing_sparse_gradient_counts_with_its_own_size():
    embedding = nn.Embedding(1000, 4, sparse=True)
    optimizer = schuss.SparseAdam(embedding)
    assert optimizer.report().devices[0].gradient_bytes == 16_000
    embedding(torch.tensor([3, 5])).sum().backward()
    assert optimizer.report().devices[0].gradient_bytes == 2 * (8 + 16)


def test_a_note_names_a_parameter_whose_state_is_unknown():
    lazy_layer = nn.LazyLinear(3)
    assert "incomplete for 2 of the parameters" in str(schuss.AdamW(lazy_layer).report())
    expanded = torch.zeros(1).expand(4).requires_grad_()
    (note,) = schuss.AdamW([expanded]).report().notes
    assert "parameter 0 of group 0: several elements of the weight share one address" in note


def test_memory_table_is_printed_and_pickled():
    report = pickle.loads(pickle.dumps(schuss.AdamW([torch.ones(1000).requires_grad_()]).report()))
    header, line = str(report).splitlines()[-2:]
    assert header.split()[:5] == ["device", "weight", "bytes", "gradient", "bytes"]
    assert line.split()[:4] == ["cpu", "4,000", "4,000", "8,004"]
    assert report._repr_html_().count("<table>") == 2
