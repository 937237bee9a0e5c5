"""Whatever changes the weights does so wholly, and the next forward sees it."""

import signal
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import schuss

from support.cases import assert_identical, clone_weights, make_weights, run_steps, take_snapshot


def assert_fresh(model, x):
    expected = nn.functional.linear(x, model.weight.detach(), model.bias.detach())
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("in_backward", [False, True])
def test_autocast_sees_each_step(in_backward):
    model = nn.Linear(4, 4)
    x = torch.randn(3, 4)
    optimizer = schuss.SGD(model, lr=0.1)
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(4):  # the later ones take the shortcut
            if in_backward:
                schuss.backward_and_step(optimizer, model(x).sum())
            else:
                model(x).sum().backward()
                optimizer.step()
            assert_fresh(model, x)


def test_autocast_sees_each_swap():
    model = nn.Linear(4, 4)
    x = torch.randn(3, 4)
    optimizer = schuss.SGD(model, lr=0.5, ema_decay=0.9)
    free = schuss.ScheduleFreeAdamW(model, 0.5)
    free.train()
    run_steps(optimizer, free)
    with torch.autocast("cpu", torch.bfloat16):
        assert_fresh(model, x)
        with optimizer.averaged():
            assert_fresh(model, x)
        assert_fresh(model, x)
        free.eval()
        assert_fresh(model, x)


class CtrlC(TorchFunctionMode):
    """Is pressed after so many copies into a tensor."""

    def __init__(self, copies):
        super().__init__()
        self.left = copies

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.left -= function is torch.Tensor.copy_
        if function is torch.Tensor.copy_ and self.left == 0:
            signal.raise_signal(signal.SIGINT)
        return result


@contextmanager
def interrupted(copies):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        with pytest.raises(KeyboardInterrupt), CtrlC(copies):
            yield
    finally:
        signal.signal(signal.SIGINT, before)


def with_buffers():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = schuss.SGD(model, lr=0.1, ema_decay=0.5, ema_buffers=True)
    for _ in range(3):
        model(torch.randn(8, 4)).square().sum().backward()
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("copies", range(1, 13))  # six on the way in, and six on the way out
def test_ctrl_c_in_a_swap_loses_no_training_weight(copies):
    model, optimizer = with_buffers()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with interrupted(copies), optimizer.averaged():
        pass
    assert_identical(model.state_dict(), before)
    optimizer.step()


def test_ctrl_c_leaves_the_average_of_the_buffers_with_its_count():
    results = []
    for context in (nullcontext(), interrupted(1)):  # the first copy is that of the average
        _, optimizer = with_buffers()
        with context:
            optimizer.step()
        results.append(take_snapshot(optimizer))
    assert_identical(*results)


@pytest.mark.parametrize("copies", [1, 2])
def test_ctrl_c_leaves_schedule_free_in_one_mode(copies):
    both = [schuss.ScheduleFreeAdamW(clone_weights(params), 0.5) for params in [make_weights()] * 2]
    for optimizer in both:
        optimizer.train()
    run_steps(*both)
    both[0].eval()
    with interrupted(copies):
        both[1].eval()
    assert_identical(*map(take_snapshot, both))


def test_two_optimizers_that_average_the_same_buffers_restore_them_in_any_order():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    options = dict(model=model, ema_decay=0.9, ema_buffers=True)
    optimizers = [schuss.SGD(layer.parameters(), **options) for layer in model]
    for batch in torch.randn(4, 8, 4):
        model(batch).sin().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    training_mean = model[1].running_mean.clone()
    averaged_mean = optimizers[0].averaged_state_dict(model)["1.running_mean"]
    for mode, expected in [("eval", averaged_mean), ("train", training_mean)] * 2:
        for optimizer in optimizers:
            getattr(optimizer, mode)()
        assert torch.equal(model[1].running_mean, expected)


def test_train_restores_weights_of_mixed_dtypes_sizes_and_strides():
    params = [
        torch.randn(3, dtype=torch.bfloat16),
        torch.randn(5, 7, dtype=torch.complex128),
        torch.randn(0, 4),
        torch.randn(()),
        torch.randn(4, 6).T,
        torch.randn(33, dtype=torch.float64),
    ]
    optimizer = schuss.SGD([param.requires_grad_() for param in params], lr=0.5, ema_decay=0.9)
    run_steps(optimizer)
    expected = [param.detach().clone() for param in params]
    optimizer.eval()
    assert not torch.equal(params[1], expected[1])
    optimizer.train()
    assert_identical([param.detach() for param in params], expected)
