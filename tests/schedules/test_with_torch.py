"""`Scheduler` combined with torch's schedulers, and its `LRScheduler` interface."""

import copy
import enum
import gc
import io
import math
import operator
import pickle
from collections import UserDict, UserList
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import (
    ChainedScheduler,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    ReduceLROnPlateau,
    SequentialLR,
)
from torch.optim.swa_utils import SWALR

import schuss
from schuss.schedules import Scheduler, constant, cosine, linear

# A container that is nested in another steps its members as it is built.
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")

every_lr_type = pytest.mark.parametrize("lr_type", [float, torch.tensor], ids=["float", "tensor"])
every_order = pytest.mark.parametrize(
    "order",
    [
        ("build", "optimizer", "scheduler"),
        ("build", "scheduler", "optimizer"),
        ("optimizer", "build", "scheduler"),
    ],
    ids=", ".join,
)


def make_param():
    param = torch.zeros(1, requires_grad=True)
    param.grad = torch.ones(1)
    return param


def build_sgd(lr=1.0, lr_type=float, cls=torch.optim.SGD):
    return cls([{"params": [make_param()], "lr": lr_type(lr * ratio)} for ratio in (1, 0.1)], lr=lr)


def get_lrs(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


def record_lrs(scheduler, steps):
    """Take `steps` steps, and return the groups' learning rates in each."""
    lrs = []
    for _ in range(steps):
        scheduler.optimizer.step()
        lrs.append(get_lrs(scheduler.optimizer))
        scheduler.step()
    return lrs


def record_first_group_lrs(scheduler, steps):
    return [lrs[0] for lrs in record_lrs(scheduler, steps)]


def save_and_load(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def resume_scheduler(original, build_scheduler, optimizer, order):
    optimizer_state, scheduler_state = save_and_load(
        [original.optimizer.state_dict(), original.state_dict()]
    )
    for action in order:
        if action == "build":
            scheduler = build_scheduler(optimizer)
        elif action == "optimizer":
            optimizer.load_state_dict(optimizer_state)
        else:
            scheduler.load_state_dict(scheduler_state)
    return scheduler


class WarmUpThenPlateau:
    """A loop whose loss stalls once, so that the learning rate is halved at step 5."""

    def __init__(self, optimizer, plateau_first=False):
        self.optimizer = optimizer
        self.plateau_first = plateau_first
        self.warmup = Scheduler(optimizer, constant(warmup_steps=3))
        self.plateau = ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    def step(self):
        t = self.warmup.last_epoch + 1
        calls = [self.warmup.step, lambda: self.plateau.step(100 if t == 5 else 1 / t)]
        for call in calls[:: -1 if self.plateau_first else 1]:
            call()

    def state_dict(self):
        return [self.warmup.state_dict(), self.plateau.state_dict()]

    def load_state_dict(self, states):
        self.warmup.load_state_dict(states[0])
        self.plateau.load_state_dict(states[1])


# Each takes the optimizer, and the class that applies a curve.
SEQUENCES = {
    "first": lambda optimizer, cls: SequentialLR(
        optimizer, [cls(optimizer, constant(4)), ExponentialLR(optimizer, 0.5)], [3]
    ),
    "middle": lambda optimizer, cls: SequentialLR(
        optimizer,
        [LinearLR(optimizer), cls(optimizer, linear(5)), ExponentialLR(optimizer, 0.5)],
        [3, 6],
    ),
    "last": lambda optimizer, cls: SequentialLR(
        optimizer, [LinearLR(optimizer), cls(optimizer, constant())], [3]
    ),
    "all": lambda optimizer, cls: SequentialLR(
        optimizer,
        [cls(optimizer, constant(2)), cls(optimizer, linear(5)), cls(optimizer, cosine(9))],
        [3, 6],
    ),
    "nested": lambda optimizer, cls: SequentialLR(
        optimizer,
        [
            SequentialLR(optimizer, [cls(optimizer, constant(4)), cls(optimizer, linear(5))], [3]),
            cls(optimizer, cosine(9)),
        ],
        [6],
    ),
    "before SWALR": lambda optimizer, cls: SequentialLR(
        optimizer, [cls(optimizer, linear(5)), SWALR(optimizer, 0.01, 4)], [3]
    ),
}
SETUPS = {
    **SEQUENCES,
    "chain, first": lambda optimizer, cls: ChainedScheduler(
        [cls(optimizer, constant(3)), ExponentialLR(optimizer, 0.5)]
    ),
    "chain, middle": lambda optimizer, cls: ChainedScheduler(
        [
            LinearLR(optimizer),
            cls(optimizer, linear(5, min_factor=0.5)),
            ExponentialLR(optimizer, 0.5),
        ]
    ),
    "chain, last": lambda optimizer, cls: ChainedScheduler(
        [ExponentialLR(optimizer, 0.5), cls(optimizer, constant(3))]
    ),
    "chain of Schedulers": lambda optimizer, cls: ChainedScheduler(
        [cls(optimizer, cosine(9)), cls(optimizer, constant(3))]
    ),
    "sequence in chain": lambda optimizer, cls: ChainedScheduler(
        [SEQUENCES["all"](optimizer, cls), ExponentialLR(optimizer, 0.5)]
    ),
    "chain in sequence": lambda optimizer, cls: SequentialLR(
        optimizer,
        [
            ChainedScheduler([cls(optimizer, constant(2)), ExponentialLR(optimizer, 0.5)]),
            cls(optimizer, linear(5)),
        ],
        [4],
    ),
    "plateau after": lambda optimizer, cls: WarmUpThenPlateau(optimizer),
    "plateau before": lambda optimizer, cls: WarmUpThenPlateau(optimizer, plateau_first=True),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_matches_lambda_lr_in_sequential_lr(name):
    scheduler, reference = (SEQUENCES[name](build_sgd(), cls) for cls in (Scheduler, LambdaLR))
    assert record_lrs(scheduler, 10) == record_lrs(reference, 10)


@pytest.mark.slow
@every_order
@every_lr_type
@pytest.mark.parametrize("cls", [torch.optim.SGD, schuss.SGD], ids=["torch", "schuss"])
@pytest.mark.parametrize("name", SETUPS)
def test_resume_at_any_step_matches_uninterrupted_run(name, cls, lr_type, order):
    def build_scheduler(optimizer):
        return SETUPS[name](optimizer, Scheduler)

    expected = record_lrs(build_scheduler(build_sgd(0.3, lr_type, cls)), 10)
    for stop_step in range(9):
        original = build_scheduler(build_sgd(0.3, lr_type, cls))
        record_lrs(original, stop_step)
        restored = resume_scheduler(
            original, build_scheduler, build_sgd(123.0, lr_type, cls), order
        )
        assert record_lrs(restored, 10 - stop_step) == expected[stop_step:], stop_step


@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("name", ["middle", "nested", "chain, first", "plateau after"])
def test_copy_continues_independently(name, clone):
    scheduler = SETUPS[name](build_sgd(), Scheduler)
    record_lrs(scheduler, 5)
    assert record_lrs(clone(scheduler), 4) == record_lrs(scheduler, 4)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["all", "chain, first"])
def test_distributed_checkpoint_loads_into_fresh_state(name, tmp_path):
    from torch.distributed import checkpoint

    original, restored = (SETUPS[name](build_sgd(), Scheduler) for _ in range(2))
    record_lrs(original, 4)
    checkpoint.save({"scheduler": original}, checkpoint_id=tmp_path, no_dist=True)
    checkpoint.load({"scheduler": restored}, checkpoint_id=tmp_path, no_dist=True)
    assert record_lrs(restored, 4) == record_lrs(original, 4)


def test_release_1_sequential_lr_resumes_before_milestone():
    optimizer = build_sgd()
    schedulers = [Scheduler(optimizer, constant(4)), Scheduler(optimizer, linear(4))]
    scheduler = SequentialLR(optimizer, schedulers, [3])
    members = [{"key": "lr", "last_epoch": t, "_step_count": n} for t, n in [(1, 2), (-1, 1)]]
    scheduler.load_state_dict({"last_epoch": 1, "_schedulers": members})
    assert record_first_group_lrs(scheduler, 4) == [0.5, 0.75, 1, 0.75]


@pytest.mark.parametrize(("stop_step", "expected"), [(0, 0.5), (4, 0.8), (7, cosine(9)(1))])
def test_new_group_follows_active_member(stop_step, expected):
    scheduler = SEQUENCES["all"](build_sgd(), Scheduler)
    record_lrs(scheduler, stop_step)
    scheduler.optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 2.0})
    assert record_lrs(scheduler, 1)[0] == pytest.approx([expected, expected / 10, expected * 2])


@every_lr_type
@pytest.mark.parametrize("name", ["plateau before", "plateau after"])
def test_plateau_reduction_persists(name, lr_type):
    actual = record_first_group_lrs(SETUPS[name](build_sgd(0.3, lr_type), Scheduler), 8)
    assert actual == pytest.approx([0.1, 0.2, 0.3, 0.3, 0.3, 0.15, 0.15, 0.15])


def test_chained_decay_accumulates_after_warmup():
    assert record_first_group_lrs(SETUPS["chain, first"](build_sgd(), Scheduler), 5)[2:] == [
        0.5,
        0.25,
        0.125,
    ]


def build_with_reduced_lr(schedule=None):
    scheduler = Scheduler(build_sgd(), schedule or constant())
    scheduler.step()
    scheduler.optimizer.param_groups[0]["lr"] = 0.25
    return scheduler


@pytest.mark.parametrize(
    "event",
    [
        lambda scheduler: scheduler.step(step=7),
        lambda scheduler: scheduler.optimizer.add_param_group({"params": [torch.zeros(1)]}),
        lambda scheduler: scheduler.optimizer.load_state_dict(scheduler.optimizer.state_dict()),
        lambda scheduler: scheduler.optimizer.param_groups[1].update(initial_lr=5.0),
    ],
)
def test_lr_reduction_survives_unrelated_changes(event):
    scheduler = build_with_reduced_lr()
    event(scheduler)
    assert record_first_group_lrs(scheduler, 2) == [0.25, 0.25]


@pytest.mark.parametrize("key", ["initial_lr", "lr_scale"])
def test_new_base_or_scale_resets_lr_reduction(key):
    scheduler = build_with_reduced_lr()
    scheduler.optimizer.param_groups[0][key] = 3.0
    assert record_first_group_lrs(scheduler, 2) == [0.25, 3]


def test_new_factor_resets_lr_reduction():
    assert record_first_group_lrs(build_with_reduced_lr(lambda t: 1 if t < 3 else 0.5), 3) == [
        0.25,
        0.25,
        0.5,
    ]


def test_new_base_does_not_affect_group_sharing_tensor():
    groups = [{"params": [torch.zeros(1)]} for _ in range(2)]
    scheduler = Scheduler(torch.optim.SGD(groups, lr=torch.tensor(1.0)), constant())
    scheduler.base_lrs = [2, 1]
    assert record_lrs(scheduler, 2) == [[1, 1], [2, 1]]


def test_loaded_final_lr_is_not_treated_as_reduction():
    earlier = Scheduler(build_sgd(), linear(1))
    scheduler = Scheduler(build_sgd(), constant())
    earlier.step()
    scheduler.optimizer.load_state_dict(earlier.optimizer.state_dict())
    assert record_first_group_lrs(scheduler, 2) == [1, 1]


@every_order
@every_lr_type
@pytest.mark.parametrize("cls", [torch.optim.SGD, schuss.SGD], ids=["torch", "schuss"])
@pytest.mark.parametrize("in_sequence", [False, True])
def test_resume_applies_longer_schedule_immediately(in_sequence, cls, lr_type, order):
    def build_scheduler(optimizer, steps=8):
        first = [LinearLR(optimizer)] if in_sequence else []
        scheduler = Scheduler(optimizer, linear(steps))
        return SequentialLR(optimizer, [*first, scheduler], [2]) if first else scheduler

    original = build_scheduler(build_sgd(1.0, lr_type, cls), steps=4)
    record_lrs(original, 4 + 2 * in_sequence)
    assert get_lrs(original.optimizer) == [0, 0]
    assert record_first_group_lrs(
        resume_scheduler(original, build_scheduler, build_sgd(123.0, lr_type, cls), order), 2
    ) == [0.5, 0.375]


@pytest.mark.parametrize("optimizer_first", [False, True])
def test_release_1_state_keeps_optimizer_values(optimizer_first):
    original, restored = (SEQUENCES["first"](build_sgd(), Scheduler) for _ in range(2))
    record_lrs(original, 5)
    state = save_and_load(original.state_dict())
    state["_schedulers"][0]["key"] = "lr"
    loads = [(restored, state), (restored.optimizer, original.optimizer.state_dict())]
    for target, state_dict in reversed(loads) if optimizer_first else loads:
        target.load_state_dict(state_dict)
    assert record_lrs(restored, 3) == record_lrs(original, 3)


@pytest.mark.parametrize("cls", [torch.optim.SGD, schuss.SGD], ids=["torch", "schuss"])
def test_unscheduled_checkpoint_lrs_become_bases(cls):
    scheduler = Scheduler(build_sgd(123.0, cls=cls), constant(2))
    scheduler.optimizer.load_state_dict(build_sgd(cls=cls).state_dict())
    assert record_lrs(scheduler, 2) == [[0.5, 0.05], [1, 0.1]]


@every_order
@pytest.mark.parametrize("sizes", [[3], [1, 2], [1, 1, 1]], ids=str)
@pytest.mark.parametrize("name", ["plateau after", "all", "chain of Schedulers"])
def test_resume_when_load_regroups_parameters(name, sizes, order):
    def build_scheduler(optimizer):
        return SETUPS[name](optimizer, Scheduler)

    def build_optimizer(sizes, lrs):
        named = ((name, make_param()) for name in "abc")
        groups = [{"params": [next(named) for _ in range(n)], "lr": next(lrs)} for n in sizes]
        return schuss.SGD(groups, lr=1.0)

    def get_lrs_by_name(scheduler):
        groups = scheduler.optimizer.param_groups
        return {name: group["lr"] for group in groups for name in group["param_names"]}

    for stop_step in range(9):
        original = build_scheduler(build_optimizer([2, 1], iter([1.0, 0.1])))
        record_lrs(original, stop_step)
        restored = resume_scheduler(
            original, build_scheduler, build_optimizer(sizes, iter([7.0, 8.0, 9.0])), order
        )
        for _ in range(4):
            assert get_lrs_by_name(restored) == pytest.approx(
                get_lrs_by_name(original), rel=1e-12
            ), stop_step
            record_lrs(restored, 1)
            record_lrs(original, 1)


def test_uniform_lr_reduction_transfers_to_different_groups():
    original = build_with_reduced_lr()
    restored = Scheduler(torch.optim.SGD([torch.zeros(1)], lr=2.0), constant())
    original.optimizer.param_groups[1]["lr"] = 0.025
    restored.load_state_dict(original.state_dict())
    assert record_first_group_lrs(restored, 2) == [0.5, 0.5]


def test_unequal_lr_reductions_raise_for_different_groups():
    scheduler = Scheduler(torch.optim.SGD([torch.zeros(1)], lr=1.0), linear(4))
    with pytest.raises(ValueError, match=r"each of 2 groups.*Load the optimizer first"):
        scheduler.load_state_dict(build_with_reduced_lr().state_dict())
    assert (scheduler.last_epoch, scheduler.get_last_lr()) == (0, [1])


@pytest.mark.parametrize(
    "lr", [-1e-9, math.inf, np.float32(0.5), np.array(0.5), torch.tensor(0.5), Fraction(1, 2)]
)
def test_any_numeric_lr_round_trips_as_builtin(lr):
    original = Scheduler(build_sgd(), constant())
    restored = Scheduler(build_sgd(), constant())
    original.optimizer.param_groups[0]["lr"] = lr
    restored.load_state_dict(save_and_load(original.state_dict()))
    assert restored.get_last_lr() == save_and_load(original.get_last_lr()) == [lr, 0.1]


@pytest.mark.parametrize("invalid_lr", [None, "1e-3", object()])
def test_non_numeric_lr_does_not_prevent_save(invalid_lr):
    original = Scheduler(build_sgd(), linear(4))
    restored = Scheduler(build_sgd(), linear(4))
    original.step()
    original.optimizer.param_groups[0]["lr"] = invalid_lr
    restored.load_state_dict(save_and_load(original.state_dict()))
    assert record_first_group_lrs(restored, 2)[1] == 0.5


@pytest.mark.parametrize("position", [np.int64(2), np.array(2), torch.tensor(2), Fraction(2), 2.0])
@pytest.mark.parametrize("key", [np.str_("lr"), enum.Enum("Key", {"LR": "lr"}, type=str).LR])
def test_keys_and_positions_are_converted_to_builtins(key, position):
    scheduler = Scheduler(build_sgd(), linear(4), key)
    scheduler.load_state_dict(UserDict(num_updates=position))
    assert record_first_group_lrs(scheduler, 1) == [0.5]
    scheduler.last_epoch = position
    assert (
        repr(save_and_load(scheduler.state_dict()))
        == "{'key': 'lr', 'last_epoch': 2, '_step_count': 4}"
    )


def test_numpy_base_becomes_float():
    optimizer = build_sgd()
    optimizer.param_groups[0]["initial_lr"] = np.float32(2)
    Scheduler(optimizer, constant())
    assert save_and_load(optimizer.state_dict())["param_groups"][0]["initial_lr"] == 2


@pytest.mark.parametrize("sequence", [UserList, np.array])
def test_element_of_any_sequence_is_scheduled(sequence):
    optimizer = torch.optim.Adam([{"params": [torch.zeros(1)], "betas": sequence([0.5, 0.75])}])
    Scheduler(optimizer, constant(2), "betas[0]")
    assert save_and_load(optimizer.state_dict())["param_groups"][0]["betas"] == (0.25, 0.75)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda scheduler: scheduler.step(1, epoch=1), "only one"),
        (lambda scheduler: setattr(scheduler, "base_lrs", [1.0]), "must have 2 values"),
        (lambda scheduler: setattr(scheduler, "base_lrs", [2.0, -1.0]), "each of base_lrs"),
        (
            lambda scheduler: scheduler.load_state_dict({"last_epoch": math.nan}),
            "must be finite, not",
        ),
        (
            lambda scheduler: scheduler.load_state_dict({"last_epoch": 1, "key": ("lr", 1, 2)}),
            "not a scheduler's",
        ),
        (
            lambda scheduler: scheduler.load_state_dict(
                {"last_epoch": 1, "key": ("lr", [2, "x"], [])}
            ),
            "a number",
        ),
    ],
)
def test_invalid_call_raises_and_changes_nothing(action, message):
    scheduler = Scheduler(build_sgd(), linear(4))
    before = scheduler.state_dict(), scheduler.optimizer.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        action(scheduler)
    assert (scheduler.state_dict(), scheduler.optimizer.state_dict()) == before


@pytest.mark.filterwarnings("ignore:The epoch parameter", "ignore:To get the last learning rate")
@pytest.mark.parametrize(
    "action",
    [
        lambda scheduler: scheduler.step(epoch=5),
        lambda scheduler: scheduler._update_lr(),
        lambda scheduler: setattr(scheduler, "last_epoch", -1),
        lambda scheduler: setattr(scheduler, "last_epoch", 4),
        lambda scheduler: setattr(scheduler, "base_lrs", [2.0, 3.0]),
        lambda scheduler: operator.setitem(scheduler.base_lrs, 1, 3.0),
        lambda scheduler: scheduler._initial_step(),
    ],
)
def test_lr_scheduler_interface_matches_lambda_lr(action):
    def record_behavior(cls):
        scheduler = cls(build_sgd(), linear(8))
        record_lrs(scheduler, 2)
        action(scheduler)
        return (
            record_lrs(scheduler, 2),
            scheduler.last_epoch,
            scheduler._step_count,
            scheduler.base_lrs,
            scheduler.get_lr(),
            scheduler._last_lr,
        )

    assert record_behavior(Scheduler) == record_behavior(LambdaLR)


def test_collected_scheduler_removes_hooks():
    optimizer = Scheduler(build_sgd(), constant()).optimizer
    gc.collect()
    assert not any(hooks for name, hooks in vars(optimizer).items() if name.endswith("_hooks"))


def test_overriding_get_lr_raises():
    class HalvingScheduler(Scheduler):
        def get_lr(self):
            return [lr / 2 for lr in self.base_lrs]

    with pytest.raises(TypeError, match=r"HalvingScheduler overrides get_lr\(\)"):
        HalvingScheduler(build_sgd(), constant())
