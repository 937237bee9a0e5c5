"""Under any edit, an int8 gradient behaves like its dequantized values."""

import copy

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st

from schuss.runtime.gradients.quantized_gradient import get_quantized_values

from support.cases import clone_weights, make_weights
from support.fuzzing import ALL_CASES, STATE_DTYPES, options, scale_max_examples, seed_rng, seeds

pytestmark = pytest.mark.filterwarnings("ignore:schuss")

SHAPES = [(64, 64), (33, 127), (32, 129), (16, 3, 10, 10), (1, 4100)]
# Relative to the gradient norm. Adjacent codes near the scale differ by 1/32 to 1/16.
RELATIVE_TOLERANCE = 0.05


def run_backward(weight, operand):
    (weight * operand).sum().backward()


def run_backward_with_two_uses(weight, operand):
    (weight * operand + weight * operand.flip(0)).sum().backward()


def mask_gradient(weight, operand):
    weight.grad[operand > 0] = 0


def add_through_view(weight, operand):
    weight.grad[0].add_(operand[0])


def replace_gradient(weight, operand):
    weight.grad = weight.grad + operand


def replace_gradient_data(weight, operand):
    weight.grad.data = weight.grad.data - operand


def unscale_gradient(weight, operand):
    scaler = torch.amp.GradScaler(weight.device.type, init_scale=8.0)
    scaler.scale(torch.ones(()))
    scaler.unscale_(torch.optim.SGD([weight]))


EDITS = {
    **{
        edit.__name__: edit
        for edit in (run_backward, run_backward_with_two_uses, mask_gradient, add_through_view)
    },
    **{edit.__name__: edit for edit in (replace_gradient, replace_gradient_data, unscale_gradient)},
    "clipped": lambda weight, operand: torch.nn.utils.clip_grad_norm_(weight, 0.5),
    "clipped by its largest": lambda weight, operand: torch.nn.utils.clip_grad_norm_(
        weight, 1, "inf"
    ),
    "clamped": lambda weight, operand: torch.nn.utils.clip_grad_value_(weight, 0.5),
    "negated": lambda weight, operand: weight.grad.mul_(-3),
    "divided": lambda weight, operand: weight.grad.detach().div_(torch.tensor(7.0)),
    "weighted": lambda weight, operand: weight.grad.mul_(operand),
    "added": lambda weight, operand: weight.grad.add_(operand, alpha=-0.25),
    "added to a row": lambda weight, operand: weight.grad.add_(operand[0]),
    "decayed": lambda weight, operand: torch._foreach_add_([weight.grad], [weight.detach()]),
    "copied": lambda weight, operand: weight.grad.copy_(operand),
    "zeroed": lambda weight, operand: weight.grad.zero_(),
}


def clone_with_dequantized_gradient(weight):
    (reference,) = clone_weights([weight])
    reference.grad = weight.grad.clone()
    return reference


def assert_edit_matches_reference(weight, name, operand):
    reference = clone_with_dequantized_gradient(weight)
    for param in (weight, reference):
        EDITS[name](param, operand)
    assert (weight.grad - reference.grad).norm() <= RELATIVE_TOLERANCE * reference.grad.norm()
    torch.testing.assert_close(weight.grad.norm(), weight.grad.clone().norm(), rtol=1e-4, atol=0)


def assert_step_matches_reference(weight, optimizer, build_optimizer):
    """The reference gradient is assigned, not produced by backward, so it is not quantized."""
    reference = clone_with_dequantized_gradient(weight)
    before = weight.detach().clone()
    reference_optimizer = build_optimizer(reference)
    reference_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step()
    reference_optimizer.step()
    assert (weight - reference).norm() <= 1e-3 * (reference - before).norm() + 1e-7 * before.norm()


@pytest.mark.usefixtures("exact_arithmetic")
@scale_max_examples(0.5)
@given(seed=seeds, options=options, event_count=st.integers(4, 12))
def test_any_series_of_edits_and_steps_matches_the_dequantized_gradient(
    long_run_backend, seed, options, event_count
):
    rng = seed_rng(seed)
    case = rng.choice(ALL_CASES)
    (weight,) = make_weights(rng.choice(SHAPES))
    options = case.filter_supported_options(options) | dict(
        state_dtype=rng.choice(STATE_DTYPES), grad_dtype="int8"
    )
    note(f"{case} on {weight.shape} with {options}")

    def build_optimizer(param):
        return case.build([param], backend=long_run_backend, **options)

    optimizer = build_optimizer(weight)
    for event in [
        *rng.choices([*EDITS, *["run_backward", "step", "cleared"] * 4], k=event_count),
        "step",
    ]:
        note(event)
        operand = torch.randn_like(weight) * 10 ** rng.uniform(-2, 1)
        if weight.grad is None:
            run_backward(weight, operand.flip(-1))
            assert get_quantized_values(weight.grad) is not None
        if event == "step":
            assert_step_matches_reference(weight, optimizer, build_optimizer)
        elif event == "cleared":
            optimizer.zero_grad(set_to_none=rng.random() < 0.7)
        else:
            assert_edit_matches_reference(weight, event, operand)
