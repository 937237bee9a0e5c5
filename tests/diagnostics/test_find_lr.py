"""The learning rate range test, and its rollback of the training state."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import schuss
from schuss import Scheduler, find_lr
from schuss.schedules import linear

from support.shards import get_mesh
from support.world import is_identical_on_all_ranks, run_on_ranks

OPTIMIZERS = {
    "schuss": lambda model: schuss.Lion(model, layer_decay=0.5, max_grad_norm=1.0, ema_decay=0.9),
    "16-bit state": lambda model: schuss.AdamW(model, state_dtype=torch.bfloat16),
    "AdamW": lambda model: torch.optim.AdamW(model.parameters()),
    "tensor lr": lambda model: torch.optim.SGD(model.parameters(), torch.tensor(0.1), 0.9),
}


class CallCounter(nn.Module):
    """Rebinds a buffer that is not in the state dict."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls = self.calls + 1
        return x


class TrainingRun:
    """A training run that uses every random number generator."""

    def __init__(self, make_optimizer):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        self.model = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), CallCounter(), nn.Linear(8, 1)
        )
        self.optimizer = make_optimizer(self.model)
        self.scheduler = Scheduler(self.optimizer, linear(100))
        inputs = torch.randn(64, 4)
        data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
        self.loader = DataLoader(data, 16, True, generator=torch.Generator().manual_seed(0))

    def compute_loss(self, batch):
        noise = 0.01 * (random.random() + np.random.rand())
        return (self.model(batch[0] + noise) - batch[1]).square().mean()

    def train_epoch(self):
        for batch in self.loader:
            self.optimizer.zero_grad()
            self.compute_loss(batch).backward()
            self.optimizer.step()
            self.scheduler.step()

    def take_snapshot(self):
        params = list(self.model.parameters())
        tensors = [*params, *self.model.buffers(), *(p.grad for p in params if p.grad is not None)]
        state = self.optimizer.state_dict()
        other_state = repr([state, getattr(self.optimizer, "grad_norm", None)])
        return [tensor.tolist() for tensor in tensors], copy.deepcopy(state["state"]), other_state


def assert_snapshots_equal(actual, expected):
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=0)
    assert actual[2] == expected[2]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("epochs_before", [0, 1])
@pytest.mark.parametrize("interrupt", [False, True])
def test_training_state_is_restored(name, epochs_before, interrupt):
    def run_training(with_test):
        run = TrainingRun(OPTIMIZERS[name])
        for _ in range(epochs_before):
            run.train_epoch()
        before = run.take_snapshot()

        def interrupting_loss_fn(batch):
            if run.model[3].calls > 30:
                raise KeyboardInterrupt
            return run.compute_loss(batch)

        if with_test and interrupt:
            with pytest.raises(KeyboardInterrupt):
                find_lr(run.model, run.optimizer, run.loader, interrupting_loss_fn, progress=False)
        elif with_test:
            find_lr(
                run.model, run.optimizer, run.loader, run.compute_loss, max_lr=1e3, progress=False
            )
        assert_snapshots_equal(run.take_snapshot(), before)
        run.train_epoch()
        return run.take_snapshot()

    assert_snapshots_equal(run_training(with_test=True), run_training(with_test=False))


def run_on_quadratic(curvature=1.0, **options):
    """SGD on curvature * w² / 2 is fastest at lr = 1 / curvature, and diverges past twice that."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    options.setdefault("loss_fn", lambda x: curvature * (model.weight - x).square().sum() / 2)
    options = {"batches": [1e-3, -1e-3], "progress": False, **options}
    return find_lr(model, torch.optim.SGD(model.parameters()), **options)


@pytest.mark.parametrize("curvature", [1.0, 100.0])
def test_suggests_stable_lr_and_stops_at_divergence(curvature):
    result = run_on_quadratic(curvature, max_lr=1e4)
    assert result.diverged
    assert 2 / curvature < result.lrs[-1] < 100 / curvature
    assert 0.03 / curvature < result.suggestion < 0.3 / curvature
    assert len(result.lrs) == len(result.losses) == len(result.smoothed) < 100


def test_short_range_warns_and_shows_progress(capsys):
    with pytest.warns(UserWarning, match="still falling"):
        result = run_on_quadratic(min_lr=1e-4, max_lr=1e-1, steps=4, progress=True)
    assert result.lrs == pytest.approx([1e-4, 1e-3, 1e-2, 1e-1])
    assert not result.diverged
    assert "4/4" in capsys.readouterr().err


def test_non_decreasing_loss_gives_no_suggestion():
    with pytest.warns(UserWarning, match="did not fall"):
        assert run_on_quadratic(min_lr=3, max_lr=100).suggestion is None


def test_groups_keep_lr_ratios_when_schedule_is_at_zero():
    model = nn.Linear(1, 1)
    groups = [{"params": [model.weight], "lr": 0.1}, {"params": [model.bias], "lr_scale": 0.5}]
    optimizer = torch.optim.SGD(groups, lr=1.0)
    Scheduler(optimizer, linear(1)).step()
    recorded = []

    def compute_loss(batch):
        recorded.append([group["lr"] for group in optimizer.param_groups])
        return model(batch).square().sum()

    result = find_lr(model, optimizer, [torch.ones(1)], compute_loss, max_lr=100, progress=False)
    np.testing.assert_allclose(recorded, [[0.1 * lr, 0.5 * lr] for lr in result.lrs])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"min_lr": 1, "max_lr": 0.1}, ValueError, "must be below max_lr"),
        ({"min_lr": 0}, ValueError, "min_lr must be above 0"),
        ({"steps": 1}, ValueError, "steps"),
        ({"batches": []}, ValueError, "ran out after 0"),
        ({"batches": iter([0.0] * 3)}, ValueError, "ran out after 3"),
        ({"loss_fn": nn.MSELoss()}, TypeError, "takes one batch"),
        ({"loss_fn": lambda _: torch.ones(3)}, TypeError, r"one element, not \(3,\)"),
        ({"loss_fn": lambda _: torch.tensor(math.nan)}, ValueError, "before any update"),
    ],
)
def test_invalid_argument_raises(options, error, message):
    with pytest.raises(error, match=message):
        run_on_quadratic(**options)


@pytest.mark.parametrize("wrapper", ["DDP", "fully_shard"])
@run_on_ranks(2)
def test_all_ranks_stop_together_and_agree_on_suggestion(wrapper):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    if wrapper == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=get_mesh(2))
    batches = torch.randn(8, 64, 4) * (1 + 2 * torch.distributed.get_rank())
    optimizer = torch.optim.SGD(model.parameters())
    result = find_lr(model, optimizer, batches, lambda x: model(x).square().mean(), progress=False)
    assert result.diverged
    assert is_identical_on_all_ranks(torch.tensor([result.suggestion, *result.losses]))


def test_lr_scale_from_classic_schedule_is_applied_once():
    model = nn.Linear(2, 1)
    recorded = []
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr_scale": 0.5}]
    optimizer = torch.optim.SGD(groups)
    schuss.classic.NoneSchedule(optimizer, 0.1)

    def compute_loss(x):
        recorded.append(optimizer.param_groups[1]["lr"] / optimizer.param_groups[0]["lr"])
        return model(x).square().mean()

    find_lr(model, optimizer, torch.randn(4, 64, 2), compute_loss, progress=False)
    assert set(recorded) == {0.5}


@pytest.mark.parametrize(
    "build_optimizer",
    [lambda model: schuss.AdamW(model, ema_decay=0.9), schuss.AdamWScheduleFree],
    ids=["EMA", "Schedule-Free"],
)
def test_evaluation_mode_is_restored(build_optimizer):
    def run_training(with_range_test):
        run = TrainingRun(build_optimizer)
        run.optimizer.train()
        run.train_epoch()
        run.optimizer.eval()
        before = run.take_snapshot()
        if with_range_test:
            find_lr(run.model, run.optimizer, run.loader, run.compute_loss, progress=False)
        assert_snapshots_equal(run.take_snapshot(), before)
        run.optimizer.train()
        run.train_epoch()
        return run.take_snapshot()

    assert_snapshots_equal(run_training(with_range_test=True), run_training(with_range_test=False))
