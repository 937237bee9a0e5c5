"""`backward_and_step`: its results, its memory, its cached plans and its errors."""

import copy
import random
import signal
import threading
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import schuss
from schuss.backends.llvm.launcher import _Launch
from schuss.runtime import shared_state
from schuss.runtime.plan import StepPlan
from schuss.runtime.step_executor import StepExecutor
from schuss.torch_api import wrappers
from schuss.torch_api.backward import gradient_queue, step_during_backward

from support.backward import step_after_backward
from support.cases import (
    assert_identical,
    assert_refused,
    clone_weights,
    get_case,
    get_params,
    make_weights,
    parametrize_optimizers,
    take_snapshot,
)

STEP_FUNCTIONS = (schuss.backward_and_step, step_after_backward)


def build_tied_model():
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 9))
    model[3].weight = model[0].weight
    return model


def compute_loss(model, seed):
    tokens = (torch.arange(5) * (seed + 2)) % 9
    return nn.functional.cross_entropy(model(tokens), tokens.roll(1))


def build_runs(model=None, build_optimizer=schuss.AdamW, **options):
    """Return a run that calls `backward_and_step`, and an equal one that makes the three calls."""
    model = model or build_tied_model()
    return [
        SimpleNamespace(model=copied, optimizer=build_optimizer(copied, **options), step=step)
        for copied, step in zip((model, copy.deepcopy(model)), STEP_FUNCTIONS, strict=True)
    ]


def build_steady_runs(**options):
    """Return runs whose plans are cached, which they are from the third step on."""
    runs = build_runs(lr=0.1, **options)
    take_steps(runs, range(3))
    return runs


def take_steps(runs, seeds):
    for seed in seeds:
        for run in runs:
            run.step(run.optimizer, compute_loss(run.model, seed))


def assert_runs_equal(runs):
    assert_identical(*([run.model.state_dict(), run.optimizer.state_dict()] for run in runs))


def count_calls(monkeypatch, owner, name):
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or function(*args))
    return calls


def record_gradient_bytes(params):
    """Return a list that gets the bytes of all live gradients whenever one more is complete."""
    storages = []
    byte_counts = []

    def record(param):
        storages.append(weakref.ref(param.grad.untyped_storage()))
        live_storages = (reference() for reference in storages)
        byte_counts.append(sum(live.nbytes() for live in live_storages if live is not None))

    for param in params:
        param.register_post_accumulate_grad_hook(record)
    return byte_counts


@parametrize_optimizers
@pytest.mark.filterwarnings("error:schuss. backward_and_step")
def test_weights_and_state_equal_those_of_the_three_calls(case, backend):
    model = build_tied_model().bfloat16()
    runs = build_runs(model, case.build, backend=backend, ema_decay=0.9, l2=0.01)
    schedulers = [schuss.Scheduler(run.optimizer, schuss.schedules.linear(6)) for run in runs]
    for seed in range(4):
        take_steps(runs, [seed])
        for scheduler in schedulers:
            scheduler.step()
    assert_runs_equal(runs)


def test_the_ema_of_buffers_advances_once_in_each_call():
    model = nn.Sequential(nn.Embedding(9, 9), nn.BatchNorm1d(9))
    runs = build_runs(model, lr=0.1, ema_decay=0.5, ema_buffers=True)
    take_steps(runs, range(3))
    assert_identical(*(run.optimizer.averaged_state_dict(run.model) for run in runs))


FORWARD_MODES = {
    "plain": lambda layer, inputs: layer(inputs),
    "checkpoint": lambda layer, inputs: checkpoint(layer, inputs, use_reentrant=False),
    "autocast": lambda layer, inputs: torch.autocast("cpu")(layer)(inputs),
}


@pytest.mark.parametrize("context", [nullcontext, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize("mode", FORWARD_MODES)
def test_the_peak_of_gradient_memory_is_one_layer(mode, context, backend):
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(6)))
    optimizer = schuss.AdamW(model, backend=backend)
    step_after_backward(optimizer, model(torch.ones(8)).sum())  # It leaves a plan of its own.
    byte_counts = record_gradient_bytes(model.parameters())
    for _ in range(3):
        hidden = torch.ones(8)
        with context():
            for layer in model:
                hidden = FORWARD_MODES[mode](layer, hidden)
            schuss.backward_and_step(optimizer, hidden.sum())
    assert byte_counts == [model[0].weight.nbytes] * 18


@pytest.mark.parametrize(("min_elements", "batch_count"), [(10, 32), (80, 16), (1000, 8)])
def test_small_gradients_form_8_to_32_batches(min_elements, batch_count, monkeypatch):
    monkeypatch.setattr(gradient_queue, "_MIN_BATCH_ELEMENTS", min_elements)
    params = make_weights(*[(10,)] * 128)
    byte_counts = record_gradient_bytes(params)
    updates = count_calls(monkeypatch, StepPlan, "run_update")
    schuss.backward_and_step(schuss.AdamW(params), sum(param.square().sum() for param in params))
    assert byte_counts == [40 * count for count in range(1, 128 // batch_count + 1)] * batch_count
    assert len(updates) == batch_count


def test_a_steady_step_reuses_its_plans_and_binds_no_tensor(monkeypatch):
    runs = build_steady_runs()
    new_plans = count_calls(monkeypatch, StepPlan, "__init__")
    rebindings = count_calls(monkeypatch, StepPlan, "_apply_status_changes")
    take_steps(runs[:1], [3])
    assert new_plans == rebindings == []


@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Muon", "ScheduleFreeAdamW"])
def test_batches_may_differ_from_step_to_step(name, long_run_backend, monkeypatch):
    """As in a mixture of experts, gradients arrive in any order, and some not at all."""
    monkeypatch.setattr(gradient_queue, "_MIN_BATCH_COUNT", 3)
    options = get_case(name).filter_supported_options(
        dict(ema_decay=0.5, track_stats=True, spike_clip=2.0)
    )
    params = make_weights(*[(4, 5), (6,)] * 6)
    group = {"adamw": "by_shape"} if name == "Muon" else {}
    optimizers = [
        get_case(name).build([group | {"params": copies}], backend=long_run_backend, **options)
        for copies in (params, clone_weights(params))
    ]
    for seed in range(6):
        order = random.Random(seed).sample(range(12), 9)
        for optimizer, step in zip(optimizers, STEP_FUNCTIONS, strict=True):
            step(optimizer, sum(get_params(optimizer)[index].sin().sum() for index in order))
        assert_identical(
            *([take_snapshot(optimizer), dict(optimizer.stats())] for optimizer in optimizers)
        )


def test_a_batch_holds_the_gradients_of_one_stream(monkeypatch):
    params = make_weights(*[(10,)] * 64)
    streams = {id(param): index % 2 for index, param in enumerate(params)}
    batches = []
    monkeypatch.setattr(gradient_queue, "_get_stream", lambda param: streams[id(param)])
    monkeypatch.setattr(
        StepExecutor, "step_subset", lambda _, state, grads: batches.append([*grads])
    )
    schuss.backward_and_step(schuss.SGD(params), sum(param.sum() for param in params))
    assert [len({*map(streams.get, batch)}) for batch in batches] == [1] * 8


@pytest.mark.parametrize(("mesh", "expected"), [("cuda", ["wait", "update"]), ("cpu", ["update"])])
def test_a_gradient_that_fsdp2_offloads_is_awaited(mesh, expected, monkeypatch):
    (weight,) = make_weights((3,))
    weight.device_mesh = SimpleNamespace(device_type=mesh)
    events = []
    monkeypatch.setattr(wrappers, "is_dtensor", lambda param: True)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: events.append("wait"))
    monkeypatch.setattr(StepPlan, "run_update", lambda *_: events.append("update"))
    schuss.backward_and_step(schuss.SGD([weight]), weight.sum())
    assert events == expected


def test_shared_state_is_read_and_advanced_once_in_each_call(monkeypatch):
    model = build_tied_model()
    optimizer = schuss.classic.SGD(model, decay=0.1)
    reads = count_calls(monkeypatch, shared_state._SharedStateTable, "read_from_groups")
    for seed in range(4):
        schuss.backward_and_step(optimizer, compute_loss(model, seed))
        assert len(reads) == seed + 1
    assert optimizer.iterations == 4


CHANGES = {
    "weight": lambda weight, _: setattr(weight, "data", weight.data.clone()),
    "layout": lambda weight, _: setattr(weight, "data", weight.data.T.contiguous().T),
    "gaps": lambda weight, _: setattr(weight, "data", weight.data.repeat(1, 2)[:, ::2]),
    "moment": lambda weight, opt: opt.state[weight].update(exp_avg=torch.ones_like(weight)),
    "entry": lambda weight, opt: opt.state.pop(weight),
    "lr": lambda _, opt: opt.param_groups[0].update(lr=0.3),
    "format": lambda _, opt: opt.param_groups[0].update(state_dtype="int8"),
    "checkpoint": lambda _, opt: opt.load_state_dict(copy.deepcopy(opt.state_dict())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_cached_plan_follows_a_change_between_calls(change):
    runs = build_steady_runs()
    for run in runs:
        CHANGES[change](run.model[1].weight, run.optimizer)
    take_steps(runs, range(3, 7))
    assert_runs_equal(runs)


@pytest.mark.parametrize("change", ["moment", "entry", "checkpoint"])
def test_a_cached_plan_follows_a_change_during_backward(change):
    def change_before_update(weight, optimizer):
        weight.register_hook(lambda _: CHANGES[change](weight, optimizer) and None)

    runs = build_steady_runs()
    for run in runs:
        change_before_update(run.model[1].weight, run.optimizer)
    take_steps(runs, [3])
    assert_runs_equal(runs)


def test_a_cached_plan_reads_a_learning_rate_that_is_a_tensor():
    runs = build_steady_runs()
    groups = [group for run in runs for group in run.optimizer.param_groups]
    for group in groups:
        group["lr"] = torch.tensor(0.1)
    for seed in range(3, 7):
        take_steps(runs, [seed])
        for group in groups:
            group["lr"].mul_(0.5)
    assert_runs_equal(runs)


def test_an_update_invalidates_graphs_that_were_built_before_it():
    weight = nn.Parameter(torch.ones(3))
    optimizer = schuss.AdamW([weight])
    for _ in range(4):
        earlier_loss = weight.square().sum()
        schuss.backward_and_step(optimizer, weight.square().sum())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier_loss.backward()


def test_ctrl_c_waits_for_the_end_of_an_update(monkeypatch):
    weight = nn.Parameter(torch.zeros(3))
    optimizer = schuss.SGD([weight], lr=1.0, backend="llvm")
    for _ in range(3):
        schuss.backward_and_step(optimizer, weight.sum())
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    launch = _Launch.__call__
    monkeypatch.setattr(
        _Launch, "__call__", lambda *args: signal.raise_signal(signal.SIGINT) or launch(*args)
    )
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="updated 1 of 1"):
        schuss.backward_and_step(optimizer, weight.sum())
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert weight.tolist() == [-4] * 3
    assert weight.grad is None


def test_it_runs_on_another_thread():
    runs = build_steady_runs()
    thread = threading.Thread(target=take_steps, args=(runs[:1], [3]))
    thread.start()
    thread.join()
    take_steps(runs[1:], [3])
    assert_runs_equal(runs)


@pytest.mark.filterwarnings("error")
def test_a_framework_may_run_backward_inside_the_closure_of_step():
    def run_closure():
        initial_values = weight.tolist()
        loss = weight.sum()
        with step_during_backward(optimizer, loss):
            (4 * weight).sum().backward()  # It does not pass through `loss`, so it accumulates.
            assert weight.tolist() == initial_values
            (loss / 2).backward()
        assert weight.grad is None

    weight = nn.Parameter(torch.zeros(2))
    optimizer = schuss.SGD([weight], lr=1.0)
    for _ in range(2):
        optimizer.step(run_closure)
    assert weight.tolist() == [-9, -9]


def test_an_exception_in_backward_warns_and_leaves_no_hook():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = schuss.classic.SGD(model)
    hidden = model[0](torch.ones(2))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError), pytest.warns(UserWarning, match="updated 2 of 4"):
        schuss.backward_and_step(optimizer, model[1](hidden).sum())
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    before = take_snapshot(optimizer)
    model(torch.ones(2)).sum().backward()
    assert_identical(take_snapshot(optimizer), before)
    schuss.backward_and_step(optimizer, model[0](torch.ones(2)).sum())
    assert optimizer.iterations == 1


def test_a_partial_step_does_not_restart_the_average_of_schedule_free():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = schuss.ScheduleFreeAdamW(model, lr=0.1)
    optimizer.train()
    for _ in range(4):
        schuss.backward_and_step(optimizer, model(torch.ones(2)).sum())
    hidden = model[0](torch.ones(2))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError), pytest.warns(UserWarning, match="updated 2 of 4"):
        schuss.backward_and_step(optimizer, model[1](hidden).sum())
    expected = copy.deepcopy(optimizer.state[model[1].weight])
    schuss.backward_and_step(optimizer, model[0](torch.ones(2)).sum())
    assert_identical(optimizer.state[model[1].weight], expected)


def test_a_gradient_that_arrives_in_two_parts_is_refused():
    def deliver_two_parts(_):  # FSDP2 calls the hooks itself, after each reduction.
        for _ in range(2):
            weight.grad = torch.ones(3)
            for hook in weight._post_accumulate_grad_hooks.values():
                hook(weight)

    weight, trigger = make_weights((3,), ())
    trigger.register_post_accumulate_grad_hook(deliver_two_parts)
    with pytest.raises(RuntimeError, match="in several parts"), pytest.warns(match="1 of 1"):
        schuss.backward_and_step(schuss.SGD([weight]), 2 * trigger)


def test_reentrant_checkpointing_is_refused():
    model = nn.Linear(3, 3)
    optimizer = schuss.SGD(model)
    loss = checkpoint(model, torch.ones(3, requires_grad=True), use_reentrant=True).sum()
    assert_refused(
        optimizer,
        RuntimeError,
        "use_reentrant=False",
        lambda: schuss.backward_and_step(optimizer, loss),
    )


@pytest.mark.parametrize(
    "build_optimizer",
    [
        lambda params: schuss.Lion(params, max_grad_norm=1.0),
        lambda params: schuss.Lion(params, skip_nonfinite=True),
        schuss.Prodigy,
    ],
    ids=["max_grad_norm", "skip_nonfinite", "Prodigy"],
)
def test_a_step_that_needs_all_gradients_is_refused_before_backward(build_optimizer):
    (weight,) = make_weights((3,))
    with pytest.raises(ValueError, match=r'all gradients.*grad_dtype="int8"'):
        schuss.backward_and_step(build_optimizer([weight]), weight.sum())
    assert weight.grad is None


def test_a_step_from_the_averaged_weights_is_refused_before_backward():
    (weight,) = make_weights((3,))
    optimizer = schuss.SGD([weight], ema_decay=0.5)
    schuss.backward_and_step(optimizer, weight.sum())
    with optimizer.averaged():
        with pytest.raises(RuntimeError) as step_error:
            optimizer.step()
        with pytest.raises(RuntimeError) as error:
            schuss.backward_and_step(optimizer, weight.sum())
    assert str(error.value) == str(step_error.value)
    assert weight.grad is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("build_optimizer", "options"),
    [(schuss.AdamW, {"ema_decay": 0.5}), (schuss.ScheduleFreeAdamW, {})],
)
def test_evaluation_mode_is_refused_and_training_continues_after_it(build_optimizer, options):
    runs = build_runs(build_optimizer=build_optimizer, **options)
    for run in runs:
        run.optimizer.train()
        take_steps([run], range(2))
        run.optimizer.eval()
        with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\)"):
            take_steps([run], [2])
        run.optimizer.zero_grad()
        run.optimizer.train()
        take_steps([run], range(2))
    assert_runs_equal(runs)


def test_a_layer_that_replaces_one_of_the_optimizers_is_an_error():
    model = build_tied_model()
    optimizer = schuss.AdamW(model)
    model[1] = nn.Linear(6, 6)
    with pytest.raises(RuntimeError, match=r"would never be updated: '1\.weight'"):
        schuss.backward_and_step(optimizer, compute_loss(model, 0))


def test_invalid_arguments_are_refused():
    (weight,) = make_weights((3,))
    optimizer = schuss.SGD([weight])
    with pytest.raises(TypeError, match=r"schuss optimizer.*torch\.optim\.sgd\.SGD"):
        schuss.backward_and_step(torch.optim.SGD([weight]), weight.sum())
    with pytest.raises(TypeError, match=r"schuss optimizer.*SimpleNamespace"):
        schuss.backward_and_step(SimpleNamespace(optimizer=optimizer), weight.sum())
    with pytest.raises(TypeError, match="loss must be a tensor, but it is a float"):
        schuss.backward_and_step(optimizer, 1.0)
    with pytest.raises(ValueError, match="requires_grad=False"):
        schuss.backward_and_step(optimizer, weight.sum().detach())


@pytest.mark.parametrize(
    "program", ["schuss.step_in_backward", "from schuss import step_in_backward"]
)
def test_the_removed_name_fails_with_its_replacement(program):
    with pytest.raises(ImportError, match=r"schuss\.backward_and_step\(optimizer, loss\)"):
        exec(program, {"schuss": schuss})
