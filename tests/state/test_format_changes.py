"""Relative and widened state formats, and loading checkpoints that predate them."""

import tempfile
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard

import schuss

from support.cases import (
    CLASSES_BY_ALGORITHM,
    assert_identical,
    assert_refused,
    get_case,
    make_optimizer_class,
    make_weights,
    parametrize_cases,
    run_steps,
    set_train_mode,
    take_snapshot,
)
from support.distributed_records import make_deterministic_tensor
from support.resuming import save_and_load
from support.shards import distribute_like, gather_full_tensor, get_mesh
from support.thin_matrices import quantize_thin_matrices
from support.world import run_on_ranks

CHANGED_FORMAT_CASES = [
    get_case(name)
    for name, optimizer_class in CLASSES_BY_ALGORITHM.items()
    if any(state.relative_to or state.former_bits for state in optimizer_class.states.values())
]
NONNEGATIVE_STATE = schuss.State(nonnegative=True)


def store_gradient_rule(w, g, m, v, *, lr):
    return schuss.Update(lr * m, m=g, v=w * w)


def build_relative_optimizer(param, **options):
    states = {"m": schuss.State(relative_to="v"), "v": NONNEGATIVE_STATE}
    return make_optimizer_class(store_gradient_rule, states, lr=1.0)(
        [param], **{"state_dtype": "int4"} | options
    )


def test_relative_int4_bytes_decode_to_documented_values():
    """Checkpoints hold these bytes. The second block of each row is an absolute block."""
    param = torch.zeros(32, 129, requires_grad=True)
    optimizer = build_relative_optimizer(param)
    optimizer.set_state(param, v=torch.tensor([16.0, 1.0, 4.0]).repeat(32, 43))
    codes = optimizer.state[param]["m_int4"].view(torch.uint8)
    codes[0, :3] = torch.tensor([0x17, 0x6F, 0x0B])
    codes[0, 64] = 0x05
    optimizer.state[param]["m_scale"][:] = torch.tensor([-0.5, 3.0])
    row = optimizer.get_state(param)["m"][0]
    assert row[[0, 1, 2, 3, 4, 5, 128]].tolist() == [44, 0.5, -22, 28, -2, 0, 1.5]


def test_ratios_are_unbiased_down_to_zero_whatever_the_reference(backend):
    rows = 512
    roots = 2.0 ** -(torch.arange(128) % 7)
    ratios = torch.linspace(-3, 3, 128)
    param = roots.repeat(rows, 1).requires_grad_()
    param.grad = (ratios * roots).repeat(rows, 1)
    optimizer = build_relative_optimizer(param, backend=backend)
    optimizer.step()
    decoded = optimizer.get_state(param)["m"]
    codes = torch.tensor([0, 1, 2, 4, 6, 10, 14, 22]) * 3 / 22
    gaps = codes.diff()[torch.bucketize(ratios.abs(), codes[1:-1])]
    error = (decoded / roots - ratios) / gaps
    assert error.abs().max() < 1
    assert error.mean(0).abs().max() < 4.5 / 2 / rows**0.5
    optimizer.step()
    assert_identical(param.detach(), roots - decoded)


def test_kernel_decodes_absolute_blocks_only_if_state_has_them():
    (param,) = make_weights((32, 128))
    lengths = []
    run_steps(old := make_release_2_class(schuss.AdamW)([param], state_dtype="int4"))
    fresh, converting, resumed = (schuss.AdamW([param], state_dtype="int4") for _ in range(3))
    for optimizer, source in ((fresh, fresh), (converting, old), (resumed, converting)):
        optimizer.load_state_dict(source.state_dict())
        run_steps(optimizer, steps=1)
        lengths.append(len(optimizer.explain()))
    run_steps(converting, steps=1)
    assert_identical(take_snapshot(resumed)["state"], take_snapshot(converting)["state"])
    assert lengths[0] == lengths[2] < lengths[1]


def test_relative_state_is_unchanged_when_only_its_reference_changes():
    def grow_reference_rule(w, g, m, v, *, lr):
        return schuss.Update(lr * g, m=m, v=4 * v)

    (param,) = make_weights((32, 128))
    states = {
        "m": schuss.State(relative_to="v", initial=7.0),
        "v": replace(NONNEGATIVE_STATE, initial=1.0),
    }
    run_steps(
        optimizer := make_optimizer_class(grow_reference_rule, states)([param], state_dtype="int4"),
        steps=2,
    )
    torch.testing.assert_close(optimizer.get_state(param)["m"], torch.full_like(param, 7))
    optimizer.set_state(param, v=torch.full_like(param, 1024))
    torch.testing.assert_close(optimizer.get_state(param)["m"], torch.full_like(param, 7))


def test_small_moments_survive_set_state_beside_large_ones():
    (param,) = make_weights((16, 4, 8, 8))
    param.data = param.data.contiguous(memory_format=torch.channels_last)
    m = 10.0 ** -torch.randint(4, param.shape) * torch.randn(param.shape).sign()
    optimizer = schuss.AdamW([param], state_dtype="int4")
    optimizer.set_state(param, exp_avg=m, exp_avg_sq=m * m, step=5)
    assert (optimizer.get_state(param)["exp_avg"] / m - 1).abs().max() < 0.25


@pytest.mark.parametrize(
    ("m", "v", "message"),
    [
        (dict(relative_to="u"), NONNEGATIVE_STATE, "must name a non-negative state"),
        (dict(relative_to="v"), schuss.State(), "must name a non-negative state"),
        (
            dict(relative_to="v"),
            replace(NONNEGATIVE_STATE, when="lr"),
            "must name a non-negative state",
        ),
        (
            dict(relative_to="v"),
            replace(NONNEGATIVE_STATE, shape=()),
            "must name a non-negative state",
        ),
        (dict(relative_to="v", nonnegative=True), NONNEGATIVE_STATE, "must be signed"),
        (dict(former_bits=8), NONNEGATIVE_STATE, "former_bits must be"),
        (dict(former_bits=4, exact=True), NONNEGATIVE_STATE, "former_bits must be"),
    ],
)
def test_bad_declarations_are_refused(m, v, message):
    with pytest.raises(TypeError, match=message):
        make_optimizer_class(store_gradient_rule, {"m": schuss.State(**m), "v": v})


def test_loading_relative_state_without_relative_to_raises():
    (param,) = make_weights((32, 128))
    run_steps(saver := build_relative_optimizer(param), steps=1)
    absolute_optimizer = make_optimizer_class(
        store_gradient_rule, {"m": schuss.State(), "v": NONNEGATIVE_STATE}
    )([param], state_dtype="int4")
    saved = saver.state_dict()
    assert_refused(
        absolute_optimizer,
        ValueError,
        "relative_to",
        lambda: absolute_optimizer.load_state_dict(saved),
    )


def test_widened_state_with_scales_of_both_signs_is_refused():
    run_steps(optimizer := schuss.Lion(make_weights((32, 128)), state_dtype="int4"), steps=1)
    saved = save_and_load(optimizer.state_dict())
    saved["state"][0]["exp_avg_scale"][3] *= -1
    assert_refused(optimizer, ValueError, "damaged", lambda: optimizer.load_state_dict(saved))


def make_release_2_class(optimizer_class):
    """Return a subclass of `optimizer_class` with the state declarations of release 2."""
    states = {}
    for name, state in optimizer_class.states.items():
        legacy_fields = dict(exact=False, min_bits=state.former_bits) if state.former_bits else {}
        states[name] = replace(state, relative_to=None, former_bits=None, **legacy_fields)
    members = dict(
        states=states, rule=staticmethod(optimizer_class.rule), algorithm=optimizer_class.algorithm
    )
    return type(optimizer_class.__name__, (optimizer_class,), members)


@parametrize_cases(CHANGED_FORMAT_CASES)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("method", ["file", "distributed", "flattened"])
@pytest.mark.parametrize("age", ["old", "new"])
def test_checkpoints_of_both_formats_load_all_state(case, age, method, tmp_path):
    model = nn.Conv2d(15, 32, 3, bias=False).to(memory_format=torch.channels_last)  # odd rows
    optimizer_class = CLASSES_BY_ALGORITHM[case.name]
    hyperparameters = case.hyperparameters | dict(state_dtype="int4")
    saver = set_train_mode(
        (make_release_2_class(optimizer_class) if age == "old" else optimizer_class)(
            [model.weight], **hyperparameters
        )
    )
    run_steps(saver)
    saver.zero_grad()  # or torch shows no state for the loader
    loader = set_train_mode(optimizer_class([model.weight], **hyperparameters))
    if method == "file":
        loader.load_state_dict(save_and_load(saver.state_dict()))
    else:
        options = StateDictOptions(flatten_optimizer_state_dict=method == "flattened")
        dcp.save(get_optimizer_state_dict(model, saver, options=options), checkpoint_id=tmp_path)
        template = get_optimizer_state_dict(model, loader, options=options)
        dcp.load(template, checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, loader, template, options=options)

    actual, expected = (optimizer.get_state(model.weight) for optimizer in (loader, saver))
    for name, state in optimizer_class.states.items():
        if age == "old" and state.former_bits and state.nonnegative:  # 8 bits have other codes
            torch.testing.assert_close(actual.pop(name), expected.pop(name), rtol=0.13, atol=0)
        if state.min_bits == 16:
            expected[name] = expected[name].bfloat16()
    assert_identical(actual, expected)
    before = take_snapshot(saver)["state"]
    run_steps(loader, steps=1)
    assert_identical(take_snapshot(saver)["state"], before)
    assert model.weight.isfinite().all()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("state_dtype", ["int8", "int4"])
@pytest.mark.parametrize("age", ["old", "new"])
def test_thin_matrices_use_bfloat16_and_load_legacy_quantized_state(age, state_dtype, tmp_path):
    model = nn.Linear(9, 512, bias=False)
    optimizer_classes = (
        make_release_2_class(schuss.AdamW) if age == "old" else schuss.AdamW,
        schuss.AdamW,
    )
    saver, loader = (
        optimizer_class([model.weight], state_dtype=state_dtype)
        for optimizer_class in optimizer_classes
    )
    with quantize_thin_matrices() if age == "old" else nullcontext():
        run_steps(saver)
        saver.zero_grad()
        expected = saver.get_state(model.weight)
        saved = save_and_load(saver.state_dict())
        dcp.save(get_optimizer_state_dict(model, saver), checkpoint_id=tmp_path)
    dcp.load(template := get_optimizer_state_dict(model, loader), checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, loader, template)
    (float32_optimizer := schuss.AdamW([model.weight])).load_state_dict(saved)
    for name in ("exp_avg", "exp_avg_sq"):
        assert_identical(loader.state[model.weight][name], expected[name].bfloat16())
        assert_identical(float32_optimizer.state[model.weight][name], expected[name].float())


def test_gradients_of_thin_matrices_are_not_quantized():
    model = nn.Sequential(nn.Linear(512, 8), nn.Linear(8, 512))
    optimizer = schuss.AdamW(model, grad_dtype="int8")
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    assert [type(layer.weight.grad) is torch.Tensor for layer in model] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Lion", "Shampoo", "Muon"])
@pytest.mark.parametrize("age", ["old", "new"])
@run_on_ranks(2)
def test_widened_state_loads_into_shards(name, age):
    model = fully_shard(nn.Linear(129, 33, bias=False), mesh=get_mesh(2))
    optimizer_class = CLASSES_BY_ALGORITHM[name]
    saver = (make_release_2_class(optimizer_class) if age == "old" else optimizer_class)(
        [model.weight], state_dtype="int4"
    )
    model.weight.grad = distribute_like(
        make_deterministic_tensor((33, 129), 0).float(), model.weight
    )
    saver.step()
    saver.zero_grad()
    loader = optimizer_class([model.weight], state_dtype="int4")
    directory = [None]
    with tempfile.TemporaryDirectory() as directory[0]:
        dist.broadcast_object_list(directory)
        dcp.save(get_optimizer_state_dict(model, saver), checkpoint_id=directory[0])
        dcp.load(template := get_optimizer_state_dict(model, loader), checkpoint_id=directory[0])
        dist.barrier()
    set_optimizer_state_dict(model, loader, template)
    key = next(iter(optimizer_class.states))
    actual, expected = (
        gather_full_tensor(optimizer.get_state(model.weight)[key]) for optimizer in (loader, saver)
    )
    assert expected.norm() > 0
    assert_identical(actual, expected.bfloat16() if name == "Muon" else expected)
