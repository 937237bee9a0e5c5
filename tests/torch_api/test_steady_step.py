"""What a steady step caches or omits, and that each change between steps still takes effect."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

import schuss
from schuss.torch_api.ema.overwrites import WeightSamples


def make_groups(group_count=2):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(5, dtype=torch.float64, generator=generator) for _ in range(group_count)]
    for param in params:
        param.grad = torch.randn(5, dtype=torch.float64, generator=generator)
    return [{"params": [param]} for param in params]


def make_steady_optimizer(**options):
    optimizer = schuss.AdamW(make_groups(), lr=0.1, **options)
    for _ in range(3):
        optimizer.step()
    return optimizer


def get_weights(optimizer):
    return torch.cat([param for group in optimizer.param_groups for param in group["params"]])


def test_each_group_edit_between_steady_steps_matches_torch():
    first_lr = 0.1
    edits = [
        lambda group: group.update(lr=0.3),
        lambda group: group.update(lr=first_lr, betas=(0.5, 0.6)),  # An object that was replaced.
        lambda group: group.update(lr=0.2, eps=0.5),
        lambda group: group.update(weight_decay=0.0),
        lambda group: group.update(weight_decay=0.7),
        lambda group: group.update(lr=0.0),
        lambda group: group.update(lr=1),
        lambda group: group.update(lr=torch.tensor(0.25, dtype=torch.float64)),
        lambda group: group["lr"].mul_(2),
        lambda group: group.update(lr=0.4, betas=[0.8, 0.9]),
        lambda group: group["betas"].reverse(),
        lambda group: group.update(betas=(0.7, 0.8), maximize=True),
        lambda group: group.update(lr=group.pop("lr") / 2),  # This changes the order of the keys.
    ]
    optimizer = schuss.AdamW(make_groups(), lr=first_lr, weight_decay=0.1)
    expected = torch.optim.AdamW(make_groups(), lr=first_lr, weight_decay=0.1, foreach=False)
    for edit in [lambda group: None, *edits]:
        for candidate in (optimizer, expected):
            edit(candidate.param_groups[1])
            candidate.step()
            candidate.step()
        torch.testing.assert_close(get_weights(optimizer), get_weights(expected))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("lr", -0.5, "group 1: lr must be in"),
        ("lr", float("nan"), "group 1: lr must be in"),
        ("max_grad_norm", 2.0, "max_grad_norm concerns the whole step"),
    ],
)
def test_invalid_edit_raises_in_every_step_until_it_is_undone(key, value, message):
    optimizer = make_steady_optimizer(max_grad_norm=1.0)
    expected = make_steady_optimizer(max_grad_norm=1.0)
    group = optimizer.param_groups[1]
    valid_value = group[key]
    group[key] = value
    optimizer.get_state(group["params"][0])  # It parses the group with the step's reader.
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            optimizer.step()

    group[key] = valid_value
    optimizer.step()
    expected.step()
    assert torch.equal(get_weights(optimizer), get_weights(expected))


def test_hooks_run_once_in_each_step_while_they_are_registered():
    optimizer = make_steady_optimizer()
    scheduler = schuss.Scheduler(optimizer, lambda step: 0.5)
    calls = []
    for register_hook in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_post_hook,
    ):
        with register_hook(lambda *_: calls.append(len(calls))):
            optimizer.step()
        optimizer.step()
    assert calls == [0, 1, 2]

    optimizer.add_param_group(make_groups(1)[0])
    optimizer.step()
    assert scheduler.get_last_lr() == [0.05, 0.05, 0.05]


def test_profiler_records_a_steady_step():
    optimizer = make_steady_optimizer()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        optimizer.step()
    assert [event.name for event in profiler.events()].count("Optimizer.step#AdamW.step") == 1


@pytest.mark.filterwarnings("ignore:schuss. skipped a step")
def test_finite_steps_reset_the_consecutive_skips_and_keep_the_total():
    optimizer = make_steady_optimizer(max_grad_norm=1.0)
    group = optimizer.param_groups[0]
    counts = []
    for value in (torch.nan, torch.inf, 1.0, 1.0, torch.nan, 1.0):
        group["params"][0].grad.fill_(value)
        optimizer.step()
        counts.append((group["schuss"]["skipped_steps"], group["schuss"]["skipped_in_a_row"]))
    assert counts == [(1, 1), (2, 2), (2, 0), (2, 0), (3, 1), (3, 0)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_weight_samples_follow_new_values_and_new_storage(dtype):
    params = [torch.randn(shape, dtype=dtype) for shape in [(), (3,), (1000,), (20, 40)]]
    params[-1] = params[-1].T
    state = {param: {"z": None} for param in params}
    samples = None
    for _ in range(2):
        for _ in range(2):
            params[2].mul_(2)
            samples = WeightSamples.from_state(state, "z", samples, after_step=True)
            expected = torch.cat([params[0][None], params[1], params[2][::15], params[3][:, 0]])
            assert torch.equal(torch.cat(samples.values), expected.real)
        params[2].data = torch.randn(1000, dtype=dtype)


def test_weight_samples_expose_no_memory_between_weights_to_a_torch_function_mode():
    """A mode that checks its arguments for NaN would crash on the unmapped pages there."""
    element_counts = []

    class SizeRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            element_counts.extend(arg.numel() for arg in args if isinstance(arg, torch.Tensor))
            return function(*args, **(kwargs or {}))

    memory = torch.randn(1000)
    state = {memory[:10]: {"z": None}, memory[-10:]: {"z": None}}
    with SizeRecorder():
        samples = WeightSamples.from_state(state, "z", None, after_step=True)
    assert max(element_counts) <= 20
    assert torch.equal(torch.cat(samples.values), torch.cat(list(state)))


def test_a_step_after_removing_all_groups_changes_no_weight():
    optimizer = make_steady_optimizer()
    optimizer.load_state_dict(optimizer.state_dict())  # This discards the plan.
    params = [group["params"][0] for group in optimizer.param_groups]
    expected = torch.cat(params)
    optimizer.param_groups.clear()
    with pytest.warns(schuss.SchussWarning, match="finds no gradient"):
        optimizer.step()
    assert torch.equal(torch.cat(params), expected)
