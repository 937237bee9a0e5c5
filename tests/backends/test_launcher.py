"""The tables that `KernelLauncher` keeps for every backend."""

import torch

import schuss
from schuss.state.noise import SEED_SCALAR


def test_group_scalars_have_one_row_for_each_group_and_no_tensor_constants():
    params = [torch.ones(4, dtype=torch.bfloat16, requires_grad=True) for _ in range(5)]
    groups = [{"params": params[:2], "lr": 0.5}, {"params": params[2:], "lr": 0.25}]
    optimizer = schuss.SGD(groups, backend="torch")
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    (bucket,) = optimizer._executor.plans[None].active_buckets
    launcher = bucket.launcher
    seed_column = launcher.program.host_scalars.index(SEED_SCALAR)
    seeds = launcher.host_scalars[:, seed_column].tolist()

    optimizer.param_groups[1]["lr"] = 0.125
    optimizer.step()

    lr_column = launcher.hyperparameter_names.index("lr")
    assert launcher.group_positions.tolist() == [0, 0, 1, 1, 1]
    assert launcher.get_group_scalars()[:, lr_column].tolist() == [0.5, 0.125]
    assert SEED_SCALAR not in launcher.hyperparameter_names
    assert len(set(seeds)) == len(params)
    assert launcher.host_scalars[:, seed_column].tolist() == seeds
