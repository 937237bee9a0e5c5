"""`backward_and_step` never lets backward read a weight that it has already updated."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import schuss

from support.backward import INPUTS, assert_matches_torch, build_network, compute_loss
from support.cases import assert_identical

pytestmark = [
    pytest.mark.filterwarnings("ignore:schuss. backward_and_step kept"),
    pytest.mark.filterwarnings("ignore:schuss. backward raised"),
]


def save_by_index():
    """Return hooks that keep the tensors outside the graph, as activation offloading does."""
    saved = {}

    def pack(tensor):
        saved[key := object()] = tensor.detach()
        return key

    return saved_tensors_hooks(pack, saved.pop)


SAVING_CONTEXTS = {"plain": nullcontext, "save_on_cpu": save_on_cpu, "by_index": save_by_index}
ALIASES = {
    "detach": lambda weight: weight.detach(),
    "data": lambda weight: weight.data,
    "view": lambda weight: weight.detach().T,
}


def run_block(model, alias):
    return (model[0](INPUTS) @ alias).sin()


USES = {
    "direct": run_block,
    "checkpoint_argument": lambda model, alias: checkpoint(
        run_block, model, alias, use_reentrant=False
    ),
    "checkpoint_closure": lambda model, alias: checkpoint(
        lambda: run_block(model, alias), use_reentrant=False
    ),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("saving", SAVING_CONTEXTS)
def test_a_detached_use_of_a_weight_reads_the_value_before_the_update(saving, alias, use):
    def train(model, build_optimizer, step):
        optimizer = build_optimizer(model.parameters())
        for _ in range(3):
            with SAVING_CONTEXTS[saving]():
                loss = model[2](USES[use](model, ALIASES[alias](model[2].weight))).square().sum()
            step(optimizer, loss)

    assert_matches_torch(train)


class CustomParameter(nn.Parameter):
    pass


@pytest.mark.parametrize(
    "make_weight", [nn.Parameter, CustomParameter, torch.Tensor.requires_grad_]
)
@pytest.mark.parametrize("inner_context", [nullcontext, save_on_cpu])
@pytest.mark.parametrize("outer_context", [nullcontext, save_on_cpu])
@pytest.mark.parametrize(
    "detach", [torch.Tensor.detach, lambda weight: weight.data, torch.no_grad()(torch.clone)]
)
def test_recomputing_with_an_updated_weight_that_is_detached_is_an_error(
    detach, outer_context, inner_context, make_weight
):
    first, shared = (make_weight(torch.randn(4, 4)) for _ in range(2))
    weight_class = type(shared)
    initial_first = first.detach().clone()

    def run_checkpointed_block(inputs):
        with inner_context():
            factor = detach(shared) * 2
        return (inputs @ first @ factor).sin()

    with outer_context():
        loss = (checkpoint(run_checkpointed_block, INPUTS, use_reentrant=False) @ shared).sum()
    with pytest.raises(RuntimeError, match="already updated"):
        schuss.backward_and_step(schuss.SGD([first, shared], lr=0.5), loss)
    assert_identical(first.detach(), initial_first)
    assert type(shared) is weight_class


def test_a_weight_that_a_recomputation_aliases_while_it_is_queued_is_deferred():
    def build_model():
        torch.manual_seed(0)
        return nn.ParameterList(torch.randn(shape) for shape in [(4, 64), (64,), (64, 64)])

    def train(model, build_optimizer, step):
        first, gain, last = model  # `gain` is too small to fill a batch, and `last` fills it.
        optimizer = build_optimizer(model.parameters())
        hidden = checkpoint(lambda: (INPUTS @ first * gain.data) @ last, use_reentrant=False)
        step(optimizer, (hidden * gain).sum())

    assert_matches_torch(train, build_model)


def test_a_reentrant_recomputation_with_an_updated_weight_is_an_error():
    model = build_network()
    hidden = checkpoint(
        lambda inputs: inputs @ model[2].weight.detach(), model[0](INPUTS), use_reentrant=True
    )
    with pytest.raises(RuntimeError, match="already updated"):
        schuss.backward_and_step(schuss.SGD(model), model[2](hidden).sum())


@pytest.mark.parametrize("tie_step", [0, 3])
@pytest.mark.parametrize("shares_storage", [True, False])
@pytest.mark.parametrize("row_count", [4, 2])
def test_overlapping_parameters_get_the_ordinary_weights(row_count, shares_storage, tie_step):
    def build_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, row_count))

    def train(model, build_optimizer, step):
        optimizer = build_optimizer(model.parameters())
        for index in range(6):
            if index == tie_step and shares_storage:
                model[2].weight.data = model[1].weight.data[-row_count:]
            elif index == tie_step:
                array = model[1].weight.detach().numpy().copy()
                model[1].weight.data = torch.from_numpy(array)
                model[2].weight.data = torch.from_numpy(array[-row_count:])
            step(optimizer, model(INPUTS).sin().sum())

    assert_matches_torch(train, build_model)


@pytest.mark.filterwarnings("error")
def test_a_live_state_dict_defers_the_updates_with_a_warning():
    model = build_network()
    optimizer = schuss.SGD(model)
    state_dict = model.state_dict()
    with pytest.warns(schuss.SchussWarning, match=r"kept over 25% of .*\.weight.*state_dict"):
        schuss.backward_and_step(optimizer, compute_loss(model))
    del state_dict
    schuss.backward_and_step(optimizer, compute_loss(model))


SIDE_OUTPUTS = {
    "unused": lambda output, hidden: hidden.sin(),
    "derived": lambda output, hidden: output.view(output.size(0), -1).softmax(-1).exp(),
    "statistic": lambda output, hidden: (output.detach().abs().mean(), hidden.exp()),
}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("side_output", SIDE_OUTPUTS)
def test_a_checkpointed_block_may_end_in_a_bias_and_have_an_unused_output(side_output, in_place):
    def run_layer(layer, inputs):
        hidden = inputs.tanh() @ layer.weight
        output = (hidden * 2).add_(layer.bias) if in_place else hidden + layer.bias
        return output, SIDE_OUTPUTS[side_output](output, hidden)

    def train(model, build_optimizer, step):
        optimizer = build_optimizer(model.parameters())
        for _ in range(4):
            hidden = INPUTS
            for layer in (model[0], model[2]):
                hidden, _ = checkpoint(run_layer, layer, hidden, use_reentrant=False)
            step(optimizer, hidden.sin().sum())

    assert_matches_torch(train)


def copy_into_buffer(value):
    buffer = torch.zeros(3, 4)
    buffer[:2].add_(value.detach()[:2])
    return buffer


@pytest.mark.parametrize(
    "detach",
    [
        lambda value: value.detach().sin(),
        lambda value: value > 0,
        lambda value: value.sum().item(),
        lambda value: value.detach().requires_grad_(),
        torch.no_grad()(torch.sin),
        copy_into_buffer,
    ],
)
def test_a_value_that_is_detached_from_an_updated_bias_cannot_reach_a_gradient(detach):
    def run_layer(inputs):
        hidden = inputs @ layer.weight
        return hidden + (hidden * detach(INPUTS + layer.bias)).sin()

    layer = build_network()[0]
    initial_weight = layer.weight.detach().clone()
    loss = (checkpoint(run_layer, INPUTS, use_reentrant=False) + layer.bias).sum()
    with pytest.raises(RuntimeError, match="already updated"):
        schuss.backward_and_step(schuss.SGD(layer), loss)
    assert_identical(layer.weight.detach(), initial_weight)


@pytest.mark.parametrize("read", [lambda weight: weight, lambda weight: weight.data.T * 2])
def test_a_hook_that_computes_a_gradient_with_an_updated_weight_is_an_error(read):
    first, second = (nn.Parameter(torch.randn(4, 4)) for _ in range(2))
    initial_first = first.detach().clone()
    hidden = INPUTS @ first
    hidden.register_hook(lambda gradient: gradient @ read(second))
    with pytest.raises(RuntimeError, match=r"a hook .* already updated"):
        schuss.backward_and_step(schuss.SGD([first, second]), (hidden @ second).sum())
    assert_identical(first.detach(), initial_first)


def test_a_hook_may_log_an_updated_weight():
    model = build_network()
    norms = []
    hidden = model[0](INPUTS)
    hidden.register_hook(lambda _: norms.append(model[2].weight.norm()))
    schuss.backward_and_step(schuss.SGD(model), model[2](hidden).sum())
    assert_identical(norms[0] + 0, model[2].weight.detach().norm())
