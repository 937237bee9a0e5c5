"""After any sequence of events, `backward_and_step` matches the standard training loop."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import schuss

from support.backward import step_after_backward
from support.cases import assert_identical
from support.fuzzing import (
    ALL_CASES,
    PER_TENSOR_OPTIONS,
    rejects_option,
    sample_options,
    scale_max_examples,
    seed_rng,
    seeds,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:schuss"),
    pytest.mark.filterwarnings("ignore:Detected call of"),
]
EVENTS = ["step"] * 4 + [
    "add_group",
    "toggle_requires_grad",
    "accumulate_gradients",
    "fail_backward",
    "step_scheduler",
    "convert_dtype",
    "reload_state",
]
EVENTS += ["step_separately", "step_with_alias"]


class TrainingRun:
    """Four layers and an optimizer that starts with the first. `EVENTS` names the methods."""

    def __init__(self, layers, case, options, step_function):
        self.layers = copy.deepcopy(layers)
        self.added_layer_count = 1
        self.optimizer = case.build(self.layers[0].parameters(), **options)
        self.scheduler = schuss.Scheduler(
            self.optimizer, schuss.schedules.cosine(9, warmup_steps=4)
        )
        self.step_function = step_function

    def compute_loss(self, x, layer_indices):
        x = x.to(self.layers[0].weight.dtype).requires_grad_()
        for layer_index in layer_indices:
            x = self.layers[layer_index % self.added_layer_count](x).tanh()
        return x.square().sum()

    def step(self, x, layer_indices):
        self.step_function(self.optimizer, self.compute_loss(x, layer_indices))

    def step_separately(self, x, layer_indices):
        step_after_backward(self.optimizer, self.compute_loss(x, layer_indices))

    def step_with_alias(self, x, layer_indices):
        """Use one layer's weight detached, where autograd checks no version counter."""
        alias = self.layers[layer_indices[-1] % self.added_layer_count].weight.detach()
        with torch.autograd.graph.save_on_cpu():
            loss = self.compute_loss(self.layers[0](x.to(alias.dtype)) @ alias, layer_indices)
        self.step_function(self.optimizer, loss)

    def accumulate_gradients(self, x, layer_indices):
        self.compute_loss(x, layer_indices).backward()

    def fail_backward(self, x, layer_indices):
        loss = self.compute_loss(x, layer_indices)
        loss.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            self.step_function(self.optimizer, loss)

    def add_group(self, x, layer_indices):
        if self.added_layer_count < len(self.layers):
            self.optimizer.add_param_group(
                {"params": self.layers[self.added_layer_count].parameters()}
            )
            self.added_layer_count += 1

    def toggle_requires_grad(self, x, layer_indices):
        layer = self.layers[layer_indices[0] % self.added_layer_count]
        layer.requires_grad_(not layer.weight.requires_grad)

    def step_scheduler(self, x, layer_indices):
        self.scheduler.step()

    def convert_dtype(self, x, layer_indices):
        self.layers.to([torch.float32, torch.float64, torch.bfloat16][layer_indices[0] % 3])

    def reload_state(self, x, layer_indices):
        self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))


@scale_max_examples(1)
@given(seed=seeds, events=st.lists(st.sampled_from(EVENTS), min_size=8, max_size=20))
def test_any_series_of_events_gives_the_weights_of_the_ordinary_loop(seed, events):
    rng = seed_rng(seed)
    case = rng.choice([candidate for candidate in ALL_CASES if candidate.name != "Prodigy"])
    options = {"ema_decay": None if rejects_option(case, "ema_decay") else rng.choice([None, 0.7])}
    options |= sample_options(PER_TENSOR_OPTIONS | {"track_stats": True}, rng)
    layers = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(4))
    step_functions = (schuss.backward_and_step, step_after_backward)
    runs = [TrainingRun(layers, case, options, step_function) for step_function in step_functions]
    for event in [*events, "step"]:
        x = torch.randn(2, 4)
        layer_indices = rng.choices(range(12), k=rng.randint(1, 3))
        for run in runs:
            getattr(run, event)(x.clone(), layer_indices)
        assert_identical(*(run.layers.state_dict() for run in runs))
    assert_identical(*(run.optimizer.state_dict()["state"] for run in runs))
