import copy

import pytest
import torch
from torch import nn

import schuss

from support.cases import assert_identical, get_case, parametrize_cases

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def make_train_step(model, optimizer, *, closure):
    def run_backward(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    def train_step(x):
        if closure:
            return optimizer.step(lambda: run_backward(x)).detach()
        loss = run_backward(x)
        optimizer.step()
        return loss.detach()

    return train_step


@pytest.mark.parametrize("closure", [False, True], ids=["plain", "closure"])
@parametrize_cases([get_case("AdamW"), get_case("LARS")])
def test_compiled_training_step_matches_eager_and_new_lr_does_not_recompile(case, closure):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    def build_step_and_scheduler(model):
        optimizer = case.build(model, max_grad_norm=0.5)
        scheduler = schuss.Scheduler(optimizer, schuss.schedules.cosine(8))
        return make_train_step(model, optimizer, closure=closure), scheduler

    model = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2))
    eager_model = copy.deepcopy(model)
    initial_state = copy.deepcopy(model.state_dict())
    (train_step, scheduler), (eager_step, eager_scheduler) = (
        build_step_and_scheduler(model),
        build_step_and_scheduler(eager_model),
    )
    compiled = torch.compile(train_step, backend=record_graph)
    for step in range(6):
        x = torch.randn(4, 6)
        with torch.compiler.set_stance("fail_on_recompile" if step >= 2 else "default"):
            assert_identical(compiled(x), eager_step(x))
        scheduler.step()
        eager_scheduler.step()
    assert graphs or closure  # a closure runs inside `step`, which the compiler leaves alone
    assert_identical(model.state_dict(), eager_model.state_dict())
    assert not torch.equal(model[0].weight, initial_state["0.weight"])


def test_the_step_alone_can_be_compiled(backend):
    weight = torch.ones(5, requires_grad=True)
    weight.grad = torch.ones(5)
    optimizer = schuss.SGD([weight], lr=1.0, backend=backend)
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    step()
    with torch.compiler.set_stance("fail_on_recompile"):
        for lr in (0.5, 0.25, 0.125):
            optimizer.param_groups[0]["lr"] = lr
            step()
    assert weight.tolist() == [-0.875] * 5
