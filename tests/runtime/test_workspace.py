"""Matrix rules run a chunk of weights at a time, in memory that does not grow with the model."""

import pytest
import torch

import schuss
from benchmarks.shapes import get_llama_8b_shapes, get_qwen3_expert_shapes, select_hidden_matrices
from benchmarks.traffic import Traffic
from schuss.backends import orthogonalization
from schuss.runtime.binding import bucket_assignment
from schuss.runtime.extern import workspace

from support.cases import (
    assert_all_close,
    assert_identical,
    clone_weights,
    make_weights,
    run_steps,
    take_snapshot,
)
from support.newton_schulz import record_batch_sizes, set_matmul_dtype

GIB = 2**30
MATRIX_RULES = {
    "Muon": {},
    "NorMuon": {"split": 2},
    "SOAP": {"precondition_frequency": 2},
    "Shampoo": {"precondition_frequency": 2},
}


def measure_peak_bytes(name, shapes, device, **options):
    """Return the temporary memory of an optimizer's second step."""
    params = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = schuss.create(name, params, **options)
    optimizer.step()
    with Traffic(device) as traffic:
        optimizer.step()
    return traffic.scratch


@pytest.mark.slow
@pytest.mark.parametrize(
    "shapes",
    [select_hidden_matrices(get_llama_8b_shapes()), get_qwen3_expert_shapes(layer_count=2)],
    ids=["8B", "MoE"],
)
def test_muon_needs_at_most_2_gib_for_large_models(shapes):
    assert GIB / 2 < measure_peak_bytes("Muon", shapes, "meta") <= 2 * GIB


@pytest.mark.parametrize("name", MATRIX_RULES)
def test_temporary_memory_does_not_grow_with_depth(name, monkeypatch):
    monkeypatch.setattr(bucket_assignment, "_CPU_CHUNK_ELEMENTS", 2 * 64 * 96)
    shallow, deep = (
        measure_peak_bytes(name, [(64, 96), (96, 64)] * depth, "cpu", **MATRIX_RULES[name])
        for depth in (2, 16)
    )
    assert 0 < deep <= 1.05 * shallow


@pytest.mark.parametrize("name", MATRIX_RULES)
def test_chunk_size_does_not_change_the_result(name, backend, monkeypatch):
    params = make_weights(*[(8, 20)] * 3, (20, 8), (3, 4, 8), dtype=torch.float64)
    reference_params = clone_weights(params)
    options = dict(MATRIX_RULES[name], backend=backend, max_grad_norm=1.0, ema_decay=0.9)
    run_steps(schuss.create(name, reference_params, **options))
    for device_kind in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(bucket_assignment, f"_{device_kind}_CHUNK_ELEMENTS", 1)
    run_steps(schuss.create(name, params, **options))
    assert_all_close(params, reference_params, 1e-10)


def test_a_large_stack_is_multiplied_in_several_batches(monkeypatch):
    set_matmul_dtype(monkeypatch)
    params = make_weights((7, 8, 16))
    reference_params = clone_weights(params)
    run_steps(schuss.Muon(reference_params, lr=0.1), steps=1)
    scratch_per_matrix = 8 * 16 + 4 * 8 * 8
    monkeypatch.setitem(orthogonalization._MAX_SCRATCH_ELEMENTS, "cpu", 3 * scratch_per_matrix)
    with record_batch_sizes() as batch_sizes:
        run_steps(schuss.Muon(params, lr=0.1), steps=1)
    assert batch_sizes == [3, 2, 2]
    assert_all_close(params, reference_params, 1e-5)


@pytest.mark.parametrize("shape", [(8, 20), (3, 8, 20)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [2.0**-120, 1.0, 2.0**125])
def test_kernels_normalize_at_any_scale(scale, dtype, shape, backend, monkeypatch):
    param = torch.zeros(shape, requires_grad=True)
    grad = torch.randn(shape)
    expected = -schuss.orthogonalize(grad.double())
    set_matmul_dtype(monkeypatch, dtype)
    param.grad = scale * grad
    schuss.Muon([param], lr=1.0, momentum=0.0, backend=backend).step()
    tolerance = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.06}[dtype]
    assert (param - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("name", MATRIX_RULES)
def test_failed_workspace_allocation_changes_nothing(name, monkeypatch):
    matrices = make_weights((8, 20), (20, 8))
    groups = [{"params": make_weights((5,)), "adamw": True}, {"params": matrices}]
    optimizer = schuss.create(name, groups, **MATRIX_RULES[name])
    run_steps(optimizer, steps=1)
    expected = take_snapshot(optimizer)
    monkeypatch.setattr(workspace, "_ALIGNMENT_BYTES", 2**60)
    optimizer._executor.invalidate()
    with pytest.raises(RuntimeError, match="allocate"):
        optimizer.step()
    assert_identical(take_snapshot(optimizer), expected)
