"""A loop that calls `backward_and_step` gets the weights that torch's three calls give."""

import copy
import gc
import pickle
import weakref
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim.optimizer import register_optimizer_step_pre_hook

import schuss

from support.backward import INPUTS, assert_matches_torch, build_network, compute_loss
from support.cases import assert_identical

pytestmark = pytest.mark.filterwarnings("error::schuss.SchussWarning")


def accumulate_two_batches(model, optimizer, step):
    compute_loss(model).backward()
    step(optimizer, model[0](INPUTS).sum())  # The last layer has only the earlier gradient.


def clip_in_a_separate_step(model, optimizer, step):
    compute_loss(model).backward()
    clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()


def discard_gradients(model, optimizer, step):
    compute_loss(model).backward()
    model.zero_grad()


def perturb_weights_for_forward(model, optimizer, step):
    original = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        for param in model.parameters():
            param.add_(0.1)
    compute_loss(model).backward()
    model.load_state_dict(original)
    optimizer.step()
    optimizer.zero_grad()


def step_another_optimizer(model, optimizer, step):
    other = torch.optim.Adam(model.parameters(), lr=0.05)
    compute_loss(model).backward()
    other.step()
    other.zero_grad()


def compute_saliency(model, optimizer, step):
    model(INPUTS.clone().requires_grad_()).max().backward()


def step_with_a_grad_scaler(model, optimizer, step):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(compute_loss(model)).backward()
    scaler.step(optimizer)
    optimizer.zero_grad()


def clamp_in_gradient_hooks(model, optimizer, step):
    def clamp_gradient(param):
        param.grad.clamp_(-0.1, 0.1)

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(clamp_gradient)


def change_the_learning_rate(model, optimizer, step):
    loss = compute_loss(model)
    optimizer.param_groups[0]["lr"] *= 0.5
    step(optimizer, loss)


def swap_tensors(model, optimizer, step):
    replacement = nn.Parameter(torch.ones(4))
    torch.utils.swap_tensors(model[0].bias, replacement)


@pytest.mark.parametrize(
    "event",
    [
        accumulate_two_batches,
        clip_in_a_separate_step,
        discard_gradients,
        perturb_weights_for_forward,
        step_another_optimizer,
        compute_saliency,
        step_with_a_grad_scaler,
        clamp_in_gradient_hooks,
        change_the_learning_rate,
        swap_tensors,
    ],
)
def test_an_event_between_two_calls_has_its_ordinary_effect(event):
    def train(model, build_optimizer, step):
        optimizer = build_optimizer(model.parameters())
        for _ in range(3):
            step(optimizer, compute_loss(model))
            event(model, optimizer, step)

    assert_matches_torch(train)


def clip_gradients(optimizer, *_):
    clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)


def shrink_weights_with_gradients(optimizer, *_):
    for param in optimizer.param_groups[0]["params"]:
        if param.grad is not None:
            param.data.mul_(0.9)


@pytest.mark.parametrize(
    "register_hook",
    [
        lambda optimizer: optimizer.register_step_pre_hook(clip_gradients),
        lambda optimizer: optimizer.register_step_post_hook(shrink_weights_with_gradients),
        lambda optimizer: register_optimizer_step_pre_hook(clip_gradients),
    ],
    ids=["pre", "post", "global"],
)
def test_a_step_hook_that_is_registered_later_sees_all_gradients(register_hook):
    def train(model, build_optimizer, step):
        optimizer = build_optimizer(model.parameters())
        step(optimizer, compute_loss(model))
        with register_hook(optimizer):
            step(optimizer, compute_loss(model))
        step(optimizer, compute_loss(model))

    with pytest.warns(schuss.SchussWarning, match=r"step hook \w+_gradients may") as warnings:
        assert_matches_torch(train)
    assert len(warnings) == 1


def test_an_overridden_step_sees_all_gradients():
    class ClippedSGD(schuss.SGD):
        def step(self, closure=None):
            clip_gradients(self)
            return super().step(closure)

    model = build_network()
    with pytest.warns(schuss.SchussWarning, match="overridden ClippedSGD.step"):
        schuss.backward_and_step(ClippedSGD(model.parameters(), lr=0.5), compute_loss(model))
    expected = build_network()
    compute_loss(expected).backward()
    clip_grad_norm_(expected.parameters(), 0.1)
    torch.optim.SGD(expected.parameters(), lr=0.5).step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.filterwarnings("error")  # torch warns if a scheduler steps before its optimizer.
def test_a_torch_scheduler_sets_the_learning_rate():
    def train(model, build_optimizer, step):
        optimizer = build_optimizer(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for _ in range(25):  # More than it takes for a warning about steps without gradients.
            step(optimizer, compute_loss(model))
            scheduler.step()

    assert_matches_torch(train)


@pytest.mark.parametrize("order", ["cg", "gc", "cccg"])
def test_a_gan_updates_only_the_network_whose_optimizer_is_passed(order):
    def train(model, build_optimizer, step):
        generator = model[0]
        critic = model[2]
        generator_optimizer = build_optimizer(generator.parameters())
        critic_optimizer = build_optimizer(critic.parameters())
        for network in order * 3:
            fake = generator(INPUTS)
            if network == "c":
                critic_optimizer.zero_grad()
                step(critic_optimizer, (critic(fake.detach()).sin() - critic(INPUTS).sin()).sum())
            else:
                step(generator_optimizer, -critic(fake).sin().sum())

    assert_matches_torch(train)


def test_two_optimizers_may_alternate_on_the_same_weights():
    def train(model, build_optimizer, step):
        optimizers = [build_optimizer(model.parameters()) for _ in range(2)]
        for optimizer in optimizers * 3:
            step(optimizer, compute_loss(model))

    assert_matches_torch(train)


def test_unfrozen_weights_and_new_groups_are_updated():
    def train(model, build_optimizer, step):
        model[0].bias.requires_grad_(False)
        optimizer = build_optimizer(model[0].parameters())
        step(optimizer, compute_loss(model))
        model[0].bias.requires_grad_(True)
        optimizer.add_param_group({"params": model[2].parameters()})
        step(optimizer, compute_loss(model))

    assert_matches_torch(train)


def test_a_lazy_module_is_updated_once_it_has_run():
    def build_lazy_network():
        torch.manual_seed(0)
        return nn.ModuleList([nn.LazyLinear(4), nn.LazyLinear(4)])

    def train(model, build_optimizer, step):
        optimizer = build_optimizer(model.parameters())
        for layer in model:
            step(optimizer, compute_loss(layer))

    assert_matches_torch(train, build_lazy_network)


def test_replaced_weights_are_freed_and_their_replacements_train():
    def train(model, build_optimizer, step):
        previous_model = build_network()
        optimizer = build_optimizer(previous_model.parameters())
        step(optimizer, compute_loss(previous_model))
        references = list(map(weakref.ref, previous_model.parameters()))
        del previous_model
        optimizer.param_groups[0]["params"] = list(model.parameters())
        optimizer.state.clear()
        step(optimizer, compute_loss(model))
        gc.collect()
        assert [reference() for reference in references] == [None] * 4

    assert_matches_torch(train)


def test_the_optimizer_can_be_pickled_and_is_not_kept_alive():
    model = build_network()
    optimizer = schuss.AdamW(model)
    schuss.backward_and_step(optimizer, compute_loss(model))
    copied_model, copied_optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    schuss.backward_and_step(optimizer, compute_loss(model))
    compute_loss(copied_model).backward()
    copied_optimizer.step()
    assert_identical(model.state_dict(), copied_model.state_dict())
    reference = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_a_compiled_model_is_compiled_once():
    graphs = []

    def train(model, build_optimizer, step):
        optimizer = build_optimizer(model.parameters())
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
        for _ in range(3):
            step(optimizer, compute_loss(compiled))
        torch.compiler.reset()

    assert_matches_torch(train)
    assert len(graphs) == 2  # one for each of the two runs


@pytest.fixture
def build_accelerator():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    with ExitStack() as cleanup:
        cleanup.callback(AcceleratorState._reset_state, reset_partial_state=True)
        cleanup.callback(GradientState._reset_state)
        yield lambda **options: Accelerator(cpu=True, **options)


@pytest.mark.slow
def test_accelerates_optimizer_steps_only_at_the_end_of_accumulation(build_accelerator):
    def train(model, build_optimizer, step):
        accelerator = build_accelerator(gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(model, build_optimizer(model.parameters()))
        for index in range(4):
            with accelerator.accumulate(model):
                step(optimizer, compute_loss(model) * (index + 1) / 2)
            assert (model[0].weight.grad is None) == (index % 2 == 1)

    assert_matches_torch(train)


@pytest.mark.slow
def test_accelerates_grad_scaler_is_refused(build_accelerator):
    model = build_network()
    optimizer = build_accelerator().prepare(schuss.SGD(model))
    optimizer.scaler = torch.amp.GradScaler("cpu")  # accelerate creates one only for a GPU.
    with pytest.raises(ValueError, match=r'GradScaler.*grad_dtype="int8"'):
        schuss.backward_and_step(optimizer, compute_loss(model))
    assert_identical(model.state_dict(), build_network().state_dict())
