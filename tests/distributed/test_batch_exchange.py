"""Muon's exchange of chunks between ranks."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import schuss
from schuss.backends import newton_schulz
from schuss.runtime.binding import bucket_assignment

from support.newton_schulz import record_batch_sizes
from support.world import run_on_ranks


def step_muon(shapes, *, is_sharded, dtype=torch.float64, **options):
    """Take two steps on fixed data, and return the optimizer and the unsharded weights."""
    generator = torch.Generator().manual_seed(0)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def create_tensor(shape):
        tensor = torch.randn(shape, generator=generator, dtype=dtype)
        return (
            distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
            if is_sharded
            else tensor
        )

    params = [torch.nn.Parameter(create_tensor(shape)) for shape in shapes]
    optimizer = schuss.Muon([{"params": params, "flatten": False}], lr=0.1, **options)
    for _ in range(2):
        for param in params:
            param.grad = create_tensor(param.shape)
        optimizer.step()
    return optimizer, [param.full_tensor() if is_sharded else param for param in params]


@pytest.mark.parametrize("is_sharded", [True, False], ids=["sharded", "share_work"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@run_on_ranks(2)
def test_pipelined_chunks_match_one_process(dtype, is_sharded):
    shapes = [(7, 12)] * 9 + [(12, 5)] * 3 + [(1, 6), (3, 4, 8), (1, 4, 8), (5, 2, 2, 2)]
    with mock.patch.object(newton_schulz, "select_matmul_dtype", return_value=dtype):
        _, expected = step_muon(shapes, is_sharded=False, dtype=dtype)
        with mock.patch.object(bucket_assignment, "_CPU_CHUNK_ELEMENTS", 1):
            _, actual = step_muon(shapes, is_sharded=is_sharded, dtype=dtype, share_work=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=200 * torch.finfo(dtype).eps)


@run_on_ranks(2)
def test_the_next_chunk_is_sent_before_the_current_one_is_multiplied():
    with mock.patch.object(bucket_assignment, "_CPU_CHUNK_ELEMENTS", 1):
        optimizer, _ = step_muon([(4, 8)] * 6, is_sharded=True)
    lines = optimizer.explain().partition("\n\n")[0].splitlines()
    verbs = [line.split()[0] for line in lines if "all-to-all" in line or "orthogonalize" in line]
    assert " ".join(verbs) == "start start torch start torch finish torch finish finish"


@run_on_ranks(2)
def test_each_element_is_sent_once_each_way_in_the_matmul_dtype_and_experts_are_not_sent():
    shapes = [(8, 16)] * 3 + [(4, 8, 16)]
    with (
        mock.patch.object(newton_schulz, "select_matmul_dtype", return_value=torch.float16),
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all,
    ):
        step_muon(shapes, is_sharded=True, dtype=torch.float32)
    sent_bytes = torch.tensor(sum(call.args[1].nbytes for call in all_to_all.call_args_list))
    dist.all_reduce(sent_bytes)
    step_count = direction_count = 2
    assert sent_bytes == step_count * direction_count * 3 * 8 * 16 * torch.float16.itemsize


@run_on_ranks(2)
def test_remainders_go_to_the_rank_with_the_fewest_flops():
    with record_batch_sizes() as batch_sizes:
        step_muon([(32, 32), (4, 4), (6, 4), (8, 4)], is_sharded=True)
    assert sum(batch_sizes) == 2 * [1, 3][dist.get_rank()]
