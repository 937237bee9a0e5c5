"""Compares loops that call `backward_and_step` with the same loops on torch's SGD."""

from functools import partial

import torch
from torch import nn

import schuss

INPUTS = torch.linspace(-1, 2, 12).reshape(3, 4)


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def compute_loss(model):
    return model(INPUTS).square().mean()


def step_after_backward(optimizer, loss):
    """Make the three calls that `backward_and_step` must equal."""
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_matches_torch(train, build_model=build_network):
    """Run `train(model, build_optimizer, step)` both ways, and compare the weights."""
    options = {"lr": 0.05, "momentum": 0.5}
    model = build_model()
    train(model, partial(schuss.SGD, **options), schuss.backward_and_step)
    expected = build_model()
    train(expected, partial(torch.optim.SGD, **options), step_after_backward)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
