"""A corrupt checkpoint is either rejected atomically with a clear error, or usable."""

import copy
import math
from functools import cache

import pytest
import torch
from hypothesis import example, given, note
from hypothesis import strategies as st

import schuss
from schuss.rules.hyperparameters import OutOfRangeError

from support.cases import (
    CLASSES_BY_ALGORITHM,
    get_case,
    get_params,
    make_weights,
    parametrize_cases,
    run_steps,
    set_train_mode,
)
from support.fuzzing import (
    PER_TENSOR_OPTIONS,
    capture_error_message,
    compute_fingerprint,
    rejects_option,
    scale_max_examples,
    seed_rng,
    seeds,
    to_bit_pattern,
)
from support.peers import SUPPORTED_PEERS, build_trained_peer

pytestmark = pytest.mark.filterwarnings("ignore:schuss")

INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    7,
    10**400,
    2.5,
    1e300,
    math.nan,
    math.inf,
    1j,
    "x",
    "1e-3",
    b"x",
]
INVALID_VALUES += [[], [[1]], [None, None], (0.5, 0.5), {}, {"a": 1}, {0: 1}]
INVALID_VALUES += [torch.ones(()), torch.ones(3), torch.ones(0), torch.ones((), device="meta")]
INVALID_VALUES += [torch.ones(2).to_sparse(), torch.ones(64, 64).int()]
TENSOR_CORRUPTIONS = [
    lambda x: x[None],
    lambda x: x.flatten()[1:],
    lambda x: x.double(),
    lambda x: x.long(),
    lambda x: x.bool(),
    lambda x: x.cfloat(),
    lambda x: x.to("meta"),
    lambda x: x.to_sparse(),
    lambda x: x.tolist(),
    lambda x: x.new_ones(()).expand_as(x),
    lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    lambda x: torch.nn.Parameter(x.float()),
]
MESSAGE_KEYWORDS = ("checkpoint", "parameter", "groups cannot differ")


def iterate_entries(container):
    """Yield (container, key) for every entry of `container`, recursively."""
    for key in list(container) if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from iterate_entries(container[key])


def corrupt_checkpoint(saved, rng):
    """Delete, rename or replace one random entry of `saved`, in place."""
    entries = list(iterate_entries(saved))
    if not entries:
        return
    container, key = rng.choice(entries)
    value = container[key]
    kind = rng.choice(["delete", "rename", "duplicate", "invalid", "invalid", "alter"])
    if kind == "delete":
        del container[key]
    elif kind == "rename" and isinstance(container, dict):
        container[rng.choice([str(key), f"{key}_int8", 9, None, "lr", "step"])] = container.pop(key)
    elif kind == "duplicate":
        other, other_key = rng.choice(entries)
        container[key] = copy.deepcopy(other[other_key])
    elif kind == "alter" and torch.is_tensor(value) and not (value.is_sparse or value.is_meta):
        container[key] = rng.choice(TENSOR_CORRUPTIONS)(value.detach())
    else:
        container[key] = copy.deepcopy(rng.choice(INVALID_VALUES))
    note(
        f"{kind}: {key!r} is now {container[key] if kind in ('invalid', 'alter') else '...'!r:.80}"
    )


def build_optimizer(case, state_dtype):
    params = list(
        zip("abc", make_weights((64, 64), (3, 2), (3, 2), dtype=torch.bfloat16), strict=True)
    )
    options = dict(state_dtype="int8", rounding="compensated", ema_decay=0.9, max_grad_norm=1.0)
    options |= PER_TENSOR_OPTIONS | {"state_dtype": "int4"} if state_dtype == "int4" else {}
    options = {
        key: value
        for key, value in options.items()
        if state_dtype and not rejects_option(case, key)
    }
    options = {"ema_decay": None} | options
    params = params if state_dtype else [param for _, param in params]
    return case.build([{"params": params[:2]}, {"params": params[2:]}], **options)


@cache
def get_checkpoint(name, state_dtype):
    optimizer = build_optimizer(get_case(name), state_dtype)
    run_steps(optimizer, steps=2)
    return optimizer.state_dict()


@pytest.mark.slow
@parametrize_cases([get_case(name) for name in CLASSES_BY_ALGORITHM])
@scale_max_examples(0.2)
@given(
    seed=seeds,
    state_dtype=st.sampled_from([None, "int8", "int4"]),
    corruption_count=st.integers(1, 2),
)
@example(seed=1855, state_dtype="int8", corruption_count=1)  # Muon's flatten becomes a pair
@example(
    seed=9980, state_dtype="int8", corruption_count=1
)  # Prodigy's groups come to differ in beta3
def test_a_corrupt_checkpoint_is_rejected_atomically_or_can_be_stepped(
    case, seed, state_dtype, corruption_count
):
    saved = copy.deepcopy(get_checkpoint(case.name, state_dtype))
    rng = seed_rng(seed)
    for _ in range(corruption_count):
        corrupt_checkpoint(saved, rng)
    optimizer = build_optimizer(case, state_dtype)
    run_steps(optimizer, steps=1)
    before = compute_fingerprint(optimizer)
    if error_message := capture_error_message(
        lambda: optimizer.load_state_dict(saved), (ValueError, TypeError)
    ):
        assert compute_fingerprint(optimizer) == before
        assert any(word in error_message for word in MESSAGE_KEYWORDS), (
            f"an unclear error: {error_message}"
        )
    else:
        getattr(optimizer, "train", list)()
    before = to_bit_pattern(get_params(optimizer))
    # A number that is out of range loads, and only the step refuses it.
    step_error = capture_error_message(lambda: run_steps(optimizer, steps=2), (OutOfRangeError,))
    skips_update = step_error or any(
        not group["lr"] * group["lr_mult"] for group in optimizer.param_groups
    )
    assert skips_update or to_bit_pattern(get_params(optimizer)) != before
    optimizer.load_state_dict(optimizer.state_dict())


@scale_max_examples(4)
@given(
    seed=seeds, key=st.sampled_from(["lr", "betas[0]"]), replaces_all=st.sampled_from([0, 0, 0, 1])
)
@example(seed=251, key="lr", replaces_all=0)
def test_a_corrupt_scheduler_state_is_rejected_atomically_or_can_be_stepped(
    seed, key, replaces_all
):
    rng = seed_rng(seed)
    optimizer = schuss.AdamW(make_weights())
    scheduler = schuss.Scheduler(optimizer, schuss.schedules.cosine(10, warmup_steps=2), key)
    scheduler.step(5)
    saved = scheduler.state_dict()
    scheduler.step(3)
    corrupt_checkpoint(saved, rng)
    before = compute_fingerprint(optimizer), scheduler.state_dict()
    saved = rng.choice(INVALID_VALUES) if replaces_all else saved
    if error_message := capture_error_message(
        lambda: scheduler.load_state_dict(saved), (ValueError, TypeError)
    ):
        assert (compute_fingerprint(optimizer), scheduler.state_dict()) == before
        keywords = ("scheduler", "must be", "state_dict was saved with key=")
        assert any(keyword in error_message for keyword in keywords), error_message
    scheduler.step()
    assert [type(value) for value in scheduler.state_dict().values()] == [str, int, int]
    run_steps(optimizer, steps=1)


@cache
def get_foreign_checkpoint(peer_index):
    peer_optimizer = build_trained_peer(SUPPORTED_PEERS[peer_index])
    return peer_optimizer.state_dict(), get_params(peer_optimizer)


@pytest.mark.slow
@scale_max_examples(8)
@given(seed=seeds, corruption_count=st.integers(1, 2))
def test_a_corrupt_foreign_checkpoint_is_rejected_atomically_or_can_be_stepped(
    seed, corruption_count
):
    rng = seed_rng(seed)
    peer_index = rng.choice(
        [n for n, peer in enumerate(SUPPORTED_PEERS) if "torchao" not in peer.path]
    )
    note(SUPPORTED_PEERS[peer_index])
    saved, params = copy.deepcopy(get_foreign_checkpoint(peer_index))
    for _ in range(corruption_count):
        corrupt_checkpoint(saved, rng)
    optimizer = set_train_mode(SUPPORTED_PEERS[peer_index].build_schuss_optimizer(params))
    run_steps(
        optimizer,
        steps=1,
    )
    before = compute_fingerprint(optimizer)
    if error_message := capture_error_message(
        lambda: optimizer.load_state_dict(saved), (ValueError, TypeError)
    ):
        assert compute_fingerprint(optimizer) == before
        assert any(word in error_message for word in MESSAGE_KEYWORDS), (
            f"an unclear error: {error_message}"
        )
    getattr(optimizer, "train", list)()
    # A number that is out of range loads, and is named by the step.
    error_message = capture_error_message(lambda: run_steps(optimizer, steps=1), (ValueError,))
    # In timm's Muon, only the state keys show that a parameter uses AdamW.
    is_timm_muon = SUPPORTED_PEERS[peer_index].path == "timm.optim.Muon"
    lost_adamw_assignment = is_timm_muon and "Muon is for matrices" in str(error_message)
    assert not error_message or error_message.startswith("group ") or lost_adamw_assignment
    optimizer.load_state_dict(optimizer.state_dict())
