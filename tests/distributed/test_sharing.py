"""Ranks partition the `schuss.call` work of matrix rules, and the state that only it uses."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import schuss

from support.cases import assert_identical, get_case, make_optimizer_class
from support.newton_schulz import record_batch_sizes
from support.shards import (
    build_model,
    gather_full_tensor,
    gather_weights,
    set_gradients,
    shard_model,
    take_steps,
)
from support.world import is_identical_on_all_ranks, record_collectives, run_on_ranks

pytestmark = pytest.mark.slow


def get_matrices(model):
    return [param for param in model.parameters() if param.ndim == 2 and len(param) > 1]


@pytest.mark.parametrize("name", ["Muon", "NorMuon", "SOAP", "Shampoo"])
@run_on_ranks(2)
def test_share_work_keeps_replicas_identical_and_matches_one_process(name):
    model = build_model(3, hidden=40)
    reference_model = build_model(3, hidden=40)
    optimizer = get_case(name).build(DistributedDataParallel(model), share_work=True)
    take_steps(model, optimizer, range(3))
    assert all(map(is_identical_on_all_ranks, model.parameters()))
    reference_optimizer = get_case(name).build(reference_model)
    take_steps(reference_model, reference_optimizer, range(3))
    assert_identical(gather_weights(model), gather_weights(reference_model))
    assert_identical(optimizer.state_dict()["state"], reference_optimizer.state_dict()["state"])

    optimizer.load_state_dict(copy.deepcopy(reference_optimizer.state_dict()))
    take_steps(model, optimizer, [3, 4])
    take_steps(reference_model, reference_optimizer, [3, 4])
    assert_identical(gather_weights(model), gather_weights(reference_model))


@run_on_ranks(2)
def test_share_work_splits_orthogonalization_and_the_default_does_not_communicate():
    for share_work, expected_count in ((True, 4), (None, 8)):
        model = build_model(4)
        set_gradients(model, 0)
        with record_collectives() as names, record_batch_sizes() as batch_sizes:
            schuss.Muon(get_matrices(model), share_work=share_work).step()
        assert (sum(batch_sizes), bool(names)) == (expected_count, bool(share_work))


@pytest.mark.parametrize("name", ["SOAP", "Shampoo"])
@pytest.mark.parametrize("layout", ["fsdp", None])
@run_on_ranks(2)
def test_each_preconditioner_is_stored_on_one_rank(name, layout):
    model = shard_model(build_model(2, hidden=40), layout)
    optimizer = get_case(name).build(params := get_matrices(model), share_work=True)
    take_steps(model, optimizer, range(2))
    is_owner = torch.tensor([optimizer.state[param]["covariances"].numel() > 0 for param in params])
    assert is_owner.sum() == len(params) // 2
    owner_counts = is_owner.int()
    dist.all_reduce(owner_counts)
    assert owner_counts.tolist() == [1] * len(params)

    before = [gather_full_tensor(optimizer.get_state(param)["covariances"]) for param in params]
    assert all(covariances.numel() == 33**2 + 40**2 and covariances.any() for covariances in before)
    optimizer.param_groups[0]["params"].reverse()
    assert_identical(
        [gather_full_tensor(optimizer.get_state(param)["covariances"]) for param in params], before
    )


@pytest.mark.parametrize("layout", ["fsdp", None])
@run_on_ranks(2)
def test_state_dict_raises_if_state_cannot_be_gathered(layout):
    def raise_connection_error(*args):
        raise RuntimeError("Connection closed by peer")

    model = shard_model(build_model(1, hidden=40), layout)
    optimizer = schuss.SOAP(get_matrices(model), share_work=True)
    take_steps(model, optimizer, [0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", raise_connection_error)
        with pytest.raises(RuntimeError, match="closed by peer"):
            optimizer.state_dict()
    optimizer.param_groups[0]["lr"] = "fast"
    with pytest.raises(ValueError, match="lies on one rank"):
        optimizer.state_dict()


def clone_or_raise(x):
    if x.isnan().any() or x[0, 0] == 7:
        raise ArithmeticError("this call failed")
    return x.clone()


@run_on_ranks(2)
def test_a_call_that_fails_on_one_rank_changes_nothing_on_any():
    cls = make_optimizer_class(
        lambda w, g, *, lr: schuss.Update(lr * schuss.call(clone_or_raise, g, like=g))
    )
    model = build_model(2)
    before = gather_weights(model)
    params = get_matrices(model)
    optimizer = cls(params, share_work=True, skip_nonfinite=True)
    set_gradients(model, 0)
    params[0].grad[0, 0] = 7
    with pytest.raises((ArithmeticError, RuntimeError), match="failed"):
        optimizer.step()
    params[0].grad[0, 0] = torch.nan
    with pytest.warns(UserWarning, match="skipped"):
        optimizer.step()
    assert_identical(gather_weights(model), before)


@run_on_ranks(2)
def test_sharing_is_refused_where_ranks_may_hold_other_weights():
    with pytest.raises(ValueError, match="share_work"):
        ZeroRedundancyOptimizer(get_matrices(build_model()), schuss.Muon, share_work=True)
    single_rank_group = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    model = DistributedDataParallel(build_model(), process_group=single_rank_group)
    start = gather_weights(model)
    model(torch.full((2, 33), 1.0 + dist.get_rank())).square().sum().backward()
    with pytest.raises(ValueError, match="same weights and gradients on all 2 ranks"):
        schuss.Muon(get_matrices(model), share_work=True).step()
    assert_identical(gather_weights(model), start)

    set_gradients(model, 0)
    get_matrices(model)[0].data.add_(dist.get_rank())
    with pytest.raises(ValueError, match="same weights and gradients on all 2 ranks"):
        schuss.Muon(get_matrices(model), share_work=True).step()


class LossModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = build_model(2, hidden=40)

    def forward(self, x):
        return {"loss": self.blocks(x).square().mean()}


@pytest.mark.parametrize(
    ("name", "save_strategy", "is_refused"),
    [("SOAP", "steps", True), ("SOAP", "no", False), ("Muon", "steps", False)],
)
@run_on_ranks(2)
def test_trainer_saves_all_state_on_rank_0_or_is_refused(name, save_strategy, is_refused, tmp_path):
    from transformers import Trainer, TrainingArguments

    model = LossModel()
    before = gather_weights(model)
    optimizer = get_case(name).build(params := get_matrices(model), share_work=True)
    arguments = TrainingArguments(
        tmp_path, max_steps=2, save_steps=2, save_strategy=save_strategy, use_cpu=True, report_to=[]
    )
    data = [{"x": x} for x in torch.randn(32, 33)]
    trainer = Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
    if is_refused:
        with pytest.raises(ValueError, match="Trainer saves only rank 0's"):
            trainer.train()
        assert_identical(gather_weights(model), before)
        return
    trainer.train()
    dist.barrier()
    assert not torch.equal(params[0], before["blocks.0.up.weight"])
    if save_strategy != "no":
        saved = torch.load(tmp_path / "checkpoint-2/optimizer.pt")
        assert_identical(saved["state"], optimizer.state_dict()["state"])
