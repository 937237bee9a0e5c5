"""`Scheduler` on torch and schuss optimizers."""

import io
import itertools
import math
import pickle

import pytest
import torch
from torch.optim import lr_scheduler

import schuss
from schuss.schedules import Scheduler, constant, cosine, linear


def make_param():
    param = torch.zeros(1, requires_grad=True)
    param.grad = torch.ones(1)
    return param


def build_optimizer(cls=torch.optim.SGD, lr=1.0, **options):
    return cls(
        [{"params": [make_param()]}, {"params": [make_param()], "lr": lr / 10}], lr=lr, **options
    )


def run_steps(optimizer, *schedulers, steps):
    for _ in range(steps):
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()


def get_group_values(optimizer, key="lr"):
    return [group[key] for group in optimizer.param_groups]


def save_and_load(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_groups_keep_their_ratio_at_every_step():
    optimizer = build_optimizer()
    schedule = cosine(8, warmup_steps=2)
    scheduler = Scheduler(optimizer, schedule)
    assert isinstance(scheduler, lr_scheduler.LRScheduler)
    for t in range(10):
        assert get_group_values(optimizer) == pytest.approx([schedule(t), schedule(t) / 10])
        assert scheduler.get_last_lr() == get_group_values(optimizer) == scheduler.values_at(t)
        run_steps(optimizer, scheduler, steps=1)


def test_step_continues_from_jump():
    optimizer = build_optimizer()
    scheduler = Scheduler(optimizer, linear(10))
    scheduler.step(step=10)
    scheduler.step(step=4)
    scheduler.step()
    assert get_group_values(optimizer) == pytest.approx([0.5, 0.05])


@pytest.mark.parametrize("lr", [1.0, torch.tensor(1.0)])
@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("cls", [torch.optim.SGD, schuss.SGD])
def test_group_added_later_is_scheduled_from_first_step(lr, pickled, cls):
    optimizer = cls([make_param()], lr=lr * 1)
    scheduler = Scheduler(optimizer, constant(10))
    if pickled:
        optimizer, scheduler = pickle.loads(pickle.dumps((optimizer, scheduler)))
    run_steps(optimizer, scheduler, steps=2)
    default_lr_param = make_param()
    custom_lr_param = make_param()
    optimizer.add_param_group({"params": [default_lr_param]})
    optimizer.add_param_group({"params": [custom_lr_param], "lr": 2.0})
    run_steps(optimizer, scheduler, steps=2)
    assert [default_lr_param.item(), custom_lr_param.item()] == pytest.approx([-0.7, -1.4])


def test_tensor_lr_is_written_in_place():
    lr = torch.tensor(1.0)
    optimizer = torch.optim.SGD([{"params": [make_param()]}, {"params": [make_param()]}], lr=lr)
    scheduler = Scheduler(optimizer, linear(4))
    run_steps(optimizer, scheduler, steps=2)
    scheduler.get_last_lr()[0].zero_()
    assert all(value is lr for value in get_group_values(optimizer))
    assert lr.item() == 0.5


@pytest.mark.parametrize("as_tensor", [False, True])
def test_lr_scale_is_applied_once_and_only_to_lr(as_tensor):
    groups = [{"params": [make_param()], "lr_scale": scale} for scale in (0.5, 1.0)]
    optimizer = torch.optim.SGD(groups, lr=torch.tensor(1.0) if as_tensor else 1.0, momentum=0.5)
    schedulers = [Scheduler(optimizer, linear(4), key) for key in ("lr", "momentum")]
    run_steps(optimizer, *schedulers, steps=2)
    assert get_group_values(optimizer) == [0.25, 0.5]
    assert get_group_values(optimizer, "momentum") == [0.25, 0.25]


ACTIONS = ["build schedulers", "load optimizer", "load schedulers"]


@pytest.mark.parametrize(
    "order",
    [
        order
        for order in itertools.permutations(ACTIONS)
        if order.index("build schedulers") < order.index("load schedulers")
    ],
    ids=", ".join,
)
@pytest.mark.parametrize("cls", [torch.optim.AdamW, schuss.AdamW])
def test_resuming_in_any_order_gives_the_same_values(order, cls):
    def build_schedulers(optimizer):
        keys = {"lr": cosine(9, warmup_steps=2), "weight_decay": linear(20), "betas[0]": linear(50)}
        return [Scheduler(optimizer, schedule, key) for key, schedule in keys.items()]

    optimizer = build_optimizer(cls)
    schedulers = build_schedulers(optimizer)
    run_steps(optimizer, *schedulers, steps=4)
    optimizer_state, *states = save_and_load(
        [component.state_dict() for component in (optimizer, *schedulers)]
    )

    resumed = build_optimizer(cls, lr=123.0, weight_decay=4.0)
    for action in order:
        if action == "build schedulers":
            resumed_schedulers = build_schedulers(resumed)
        elif action == "load optimizer":
            resumed.load_state_dict(optimizer_state)
        else:
            for scheduler, state in zip(resumed_schedulers, states, strict=True):
                scheduler.load_state_dict(state)
    for _ in range(3):
        assert resumed.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
        assert resumed_schedulers[0].get_last_lr() == schedulers[0].get_last_lr()
        run_steps(optimizer, *schedulers, steps=1)
        run_steps(resumed, *resumed_schedulers, steps=1)


def test_one_beta_can_be_scheduled():
    optimizer = build_optimizer(torch.optim.Adam, betas=(0.8, 0.99))
    scheduler = Scheduler(optimizer, linear(4), key="betas[0]")
    run_steps(optimizer, scheduler, steps=2)
    assert get_group_values(optimizer, "betas") == [(0.4, 0.99)] * 2
    assert scheduler.get_last_lr() == [1.0, 0.1]
    assert optimizer.defaults["betas"] == (0.8, 0.99)


def test_groups_without_key_are_unchanged():
    optimizer = torch.optim.SGD(
        [{"params": [make_param()]}, {"params": [make_param()], "noise": 2}]
    )
    Scheduler(optimizer, constant(4), key="noise")
    assert [group.get("noise") for group in optimizer.param_groups] == [None, 0.5]


def test_loads_torch_scheduler_state():
    optimizer = build_optimizer()
    reference = lr_scheduler.LambdaLR(optimizer, linear(10))
    run_steps(optimizer, reference, steps=3)
    scheduler = Scheduler(build_optimizer(), linear(10))
    scheduler.load_state_dict(reference.state_dict())
    assert scheduler.get_last_lr() == reference.get_last_lr()


def test_works_in_sequential_lr():
    optimizer = build_optimizer()
    parts = [Scheduler(optimizer, constant(2)), Scheduler(optimizer, linear(4))]
    scheduler = lr_scheduler.SequentialLR(optimizer, parts, [3])
    actual = []
    for _ in range(6):
        actual.append(scheduler.get_last_lr()[0])
        run_steps(optimizer, scheduler, steps=1)
    assert actual == [0.5, 1, 1, 1, 0.75, 0.5]


@pytest.mark.parametrize("prepare_first", [False, True])
def test_accelerate_accumulation_steps_do_not_advance_position(prepare_first):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    if prepare_first:
        model, optimizer = accelerator.prepare(model, optimizer)
        scheduler = accelerator.prepare(Scheduler(optimizer, linear(4)))
    else:
        scheduler = Scheduler(optimizer, linear(4))
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    for _ in range(4):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.ones(1)).sum())
            run_steps(optimizer, scheduler, steps=1)
    assert scheduler.get_last_lr() == [0.5]


@pytest.mark.parametrize(
    ("schedule", "key", "error", "message"),
    [
        (constant(2), "betas", ValueError, r"did you mean 'betas\[0\]'"),
        (constant(2), "momentum", ValueError, r"Adam has no group key.*did you mean 'betas\[0\]'"),
        (constant(2), "betas[2]", ValueError, r"choices are.*'betas\[1\]'"),
        (constant(2), "weight_deacy", ValueError, "did you mean 'weight_decay'"),
        (constant(2), "amsgrad", ValueError, "amsgrad is False"),
        (0.5, "lr", TypeError, "function from step to factor"),
        (constant, "lr", TypeError, r"pass constant\(\.\.\.\)"),
        (cosine, "lr", TypeError, r"pass cosine\(\.\.\.\)"),
        (lambda t: math.nan, "lr", ValueError, "factor at step 0"),
    ],
)
def test_invalid_constructor_argument_raises_and_changes_nothing(schedule, key, error, message):
    optimizer = build_optimizer(torch.optim.Adam)
    before = optimizer.state_dict()
    with pytest.raises(error, match=message):
        Scheduler(optimizer, schedule, key)
    assert optimizer.state_dict() == before


def test_module_in_place_of_the_optimizer_raises():
    with pytest.raises(TypeError, match=r"must be a torch\.optim\.Optimizer, not a Linear"):
        Scheduler(torch.nn.Linear(2, 2), lambda step: 1.0)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda scheduler: scheduler.step(step=-1), "step must be"),
        (lambda scheduler: scheduler.step(step=0.5), "must be an integer"),
        (lambda scheduler: scheduler.step(step=3), "factor at step 3"),
        (lambda scheduler: scheduler.load_state_dict({"state": {}}), "not a scheduler's state"),
        (
            lambda scheduler: scheduler.load_state_dict({"key": "momentum", "last_epoch": 1}),
            "key='momentum'",
        ),
    ],
)
def test_invalid_step_or_load_keeps_position(action, message):
    scheduler = Scheduler(build_optimizer(), lambda t: 1 - t)
    before = scheduler.state_dict(), scheduler.get_last_lr()
    with pytest.raises(ValueError, match=message):
        action(scheduler)
    assert (scheduler.state_dict(), scheduler.get_last_lr()) == before
