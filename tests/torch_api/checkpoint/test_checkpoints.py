"""Saving and loading: exact resumption, other libraries' checkpoints, and invalid checkpoints."""

import copy
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import schuss

from support.cases import (
    ALL_OPTIONS,
    STANDARD_CASES,
    TORCH_CASES,
    VARIANT_CASES,
    assert_all_close,
    assert_identical,
    assert_refused,
    clone_weights,
    get_case,
    get_params,
    make_optimizer_class,
    make_weights,
    parametrize_cases,
    parametrize_optimizers,
    run_steps,
    take_snapshot,
)
from support.resuming import assert_resumes, save_and_load


@parametrize_cases(VARIANT_CASES)
def test_resumed_run_equals_uninterrupted_run(case, backend):
    assert_resumes(case, make_weights(), backend=backend)


@parametrize_optimizers
def test_resuming_with_every_option_and_int8_state(case, backend):
    params = make_weights((32, 130), (5,), dtype=torch.bfloat16)
    assert_resumes(
        case,
        params,
        backend=backend,
        state_dtype="int8",
        **case.filter_supported_options(ALL_OPTIONS),
    )


@pytest.mark.parametrize("state_dtype", [None, "float32", torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize(
    ("dtype", "rounding"),
    [
        (torch.float64, None),
        *itertools.product(
            [torch.bfloat16, torch.float16], ["stochastic", "compensated", "nearest"]
        ),
    ],
    ids=str,
)
def test_resuming_in_every_format(dtype, rounding, state_dtype, backend):
    params = make_weights((32, 130), (5,), dtype=dtype)
    assert_resumes(
        get_case("Lion"), params, backend=backend, rounding=rounding, state_dtype=state_dtype
    )


@parametrize_optimizers
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)
def test_copied_optimizer_steps_identically_and_independently(case, clone):
    optimizer = case.build(
        make_weights(dtype=torch.bfloat16), ema_decay=0.9, max_grad_norm=1.0, backend="torch"
    )
    run_steps(optimizer)
    other = clone(optimizer)
    run_steps(optimizer, other)
    assert_identical(take_snapshot(other), take_snapshot(optimizer))
    assert other.report().rows[0].backend == "torch"


@parametrize_optimizers
def test_state_loaded_from_a_live_optimizer_is_a_copy(case):
    source = case.build(make_weights(), lr=torch.tensor(0.1), ema_decay=0.5)
    run_steps(source)
    target = case.build(make_weights())
    target.load_state_dict(source.state_dict())
    before = take_snapshot(target)
    source.param_groups[0]["lr"].mul_(2)
    run_steps(source)
    assert_identical(take_snapshot(target), before)


@pytest.mark.filterwarnings("ignore:schuss. skipped")
def test_numpy_values_and_the_skip_count_are_saved():
    params = make_weights()
    optimizer = schuss.Adam(
        params, lr=np.float64(0.1), betas=(np.float32(0.5), 0.9), skip_nonfinite=True
    )
    run_steps(optimizer, steps=2, scale=torch.inf)
    resumed = schuss.Adam(clone_weights(params))
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    assert (resumed.skipped_steps, resumed.param_groups[0]["betas"]) == (2, (0.5, 0.9))


@parametrize_cases(TORCH_CASES)
def test_checkpoints_round_trip_between_torch_and_schuss(case):
    params = make_weights()
    reference = getattr(torch.optim, case.name)(params, **case.hyperparameters)
    run_steps(reference, steps=2)
    optimizer = schuss.create(case.name, clone_weights(params))
    optimizer.load_state_dict(save_and_load(reference.state_dict()))
    run_steps(reference, optimizer, steps=2)
    restored = getattr(torch.optim, case.name)(clone_weights(get_params(optimizer)))
    restored.load_state_dict(save_and_load(optimizer.state_dict()))
    run_steps(reference, restored, steps=2)
    assert_all_close(get_params(restored), params)


@pytest.mark.parametrize("decoupled", [False, True])
def test_lion_pytorch_checkpoint_loads(decoupled):
    import lion_pytorch

    params = make_weights()
    reference = lion_pytorch.Lion(
        params, lr=0.1, betas=(0.5, 0.6), weight_decay=0.05, decoupled_weight_decay=decoupled
    )
    run_steps(reference)
    optimizer = schuss.Lion(clone_weights(params), lr=0.1, decoupled_weight_decay=decoupled)
    optimizer.load_state_dict(reference.state_dict())
    run_steps(reference, optimizer)
    assert_all_close(get_params(optimizer), params)


@pytest.mark.parametrize("source", [torch.optim.AdamW, schuss.AdamW])
def test_options_that_a_checkpoint_lacks_keep_the_constructors_values(source):
    params = make_weights(dtype=torch.float16)
    saved = source(params, eps=1e-3)
    run_steps(saved)
    optimizer = schuss.AdamW(params, rounding="compensated", **ALL_OPTIONS)
    optimizer.load_state_dict(saved.state_dict())
    assert ALL_OPTIONS.items() <= optimizer.param_groups[0].items()
    assert_identical(
        optimizer.state[params[0]]["exp_avg"], saved.state[params[0]]["exp_avg"].float()
    )
    params[0].data.fill_(1)  # the model is loaded after the optimizer
    optimizer.param_groups[0]["ema_decay"] = 1.0
    run_steps(optimizer, steps=1)
    assert (optimizer.state[params[0]]["ema"] == 1).all()


def test_disabled_option_stays_disabled_and_loaded_option_applies_to_new_groups():
    source = schuss.SGD(make_weights(), max_grad_norm=1.0, ema_decay=0.9)
    source.param_groups[0]["max_grad_norm"] = None
    resumed = schuss.SGD(make_weights(), max_grad_norm=1.0)
    resumed.load_state_dict(source.state_dict())
    resumed.add_param_group({"params": make_weights()})
    assert [(g["max_grad_norm"], g["ema_decay"]) for g in resumed.param_groups] == [(None, 0.9)] * 2


def test_layer_decay_is_applied_once_after_a_checkpoint_of_torch():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    reference = torch.optim.AdamW(schuss.param_groups(model, 0.1, layer_decay=0.5))
    optimizer = schuss.AdamW(model, lr=0.1, layer_decay=0.5)
    optimizer.load_state_dict(reference.state_dict())
    assert [row.lr for row in optimizer.report().rows] == [g["lr"] for g in reference.param_groups]


def test_a_checkpoint_of_the_trainable_parameters_loads_into_the_whole_module():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2, bias=False))
    reference = torch.optim.Adam(
        [(n, p) for n, p in model.named_parameters() if p.requires_grad], lr=0.3
    )
    run_steps(reference)
    optimizer = schuss.Adam(model)
    optimizer.load_state_dict(reference.state_dict())
    assert_identical(dict(optimizer.state), dict(reference.state))
    assert {group["lr"] for group in optimizer.param_groups} == {0.3}


def test_custom_state_entry_is_saved_and_invalid_idle_parameter_is_omitted():
    params = [*make_weights((3,)), torch.zeros(1).expand(4).requires_grad_()]
    optimizer = schuss.Lion(params)
    params[0].grad = torch.ones(3)
    optimizer.step()
    optimizer.state["epoch"] = 7
    resumed = schuss.Lion(params)
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.state.keys() == {params[0], "epoch"}


def test_state_dict_propagates_out_of_memory_error(monkeypatch):
    def raise_out_of_memory(*args, **kwargs):
        raise torch.OutOfMemoryError("out of memory")

    optimizer = schuss.AdamW(params := make_weights((3,), (4,)))
    params[0].grad = torch.ones(3)
    optimizer.step()
    monkeypatch.setattr(
        torch, "empty_strided", raise_out_of_memory
    )  # for the state of the second weight
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.state_dict()


def test_state_is_saved_unchanged_if_the_rule_fails_to_trace():
    def rule(w, g, m, *, lr, product):
        return schuss.Update(lr * (g @ g if product else g), m=m + g)

    run_steps(
        optimizer := make_optimizer_class(rule, {"m": schuss.State()}, product=False)(
            make_weights((2, 3))
        )
    )
    before = optimizer.state_dict()["state"]
    optimizer.param_groups[0]["product"] = True
    assert_identical(optimizer.state_dict()["state"], before)


@pytest.mark.parametrize(
    ("first", "second"), list(itertools.permutations(["float32", "bfloat16", "int8"], 2))
)
def test_state_converts_to_the_constructors_dtype(first, second, backend):
    params = make_weights((32, 130))
    optimizers = [
        schuss.AdamW(params, state_dtype=dtype, backend=backend)
        for dtype in (first, second, None, None)
    ]
    source, target, before, after = optimizers
    run_steps(source)
    target.load_state_dict(source.state_dict())
    state = target.state[params[0]]
    assert state.get("exp_avg", state.get("exp_avg_int8")).dtype == getattr(torch, second)
    assert len(state) == (5 if second == "int8" else 3)
    before.load_state_dict(source.state_dict())
    after.load_state_dict(target.state_dict())
    for key in ("exp_avg", "exp_avg_sq"):
        old = before.state[params[0]][key]
        new = after.state[params[0]][key]
        assert (new - old).norm() <= {"float32": 0, "bfloat16": 0.003, "int8": 0.02}[
            second
        ] * old.norm()


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_state_saved_in_one_layout_loads_in_another(state_dtype):
    shape = (32, 16, 3, 3)
    channels_last = (
        torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()
    )
    source = schuss.SGD([channels_last], momentum=0.9, state_dtype=state_dtype)
    channels_last.grad = torch.randn(shape) * 10.0 ** -torch.arange(16)[:, None, None].div(8)
    source.step()
    (contiguous,) = clone_weights([channels_last])
    target = schuss.SGD([contiguous], lr=1.0, state_dtype=state_dtype)
    target.load_state_dict(source.state_dict())
    target.param_groups[0].update(lr=1.0, momentum=1.0)
    contiguous.grad = torch.zeros(shape)
    target.step()
    assert (
        channels_last - contiguous - channels_last.grad
    ).norm() < 0.03 * channels_last.grad.norm()


def test_torch_step_raises_on_int8_state():
    params = make_weights((64, 64))
    optimizer = schuss.AdamW(params, state_dtype="int8")
    reference = torch.optim.AdamW(params)
    run_steps(optimizer)
    reference.load_state_dict(optimizer.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        reference.step()


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_named_parameters_are_matched_by_name(prefix):
    params = make_weights((4, 4), (4, 4), (4, 4), dtype=torch.bfloat16)
    copies = clone_weights(params)
    source = schuss.AdamW(
        [
            {"params": [("a", params[0]), ("b", params[1])]},
            {"params": [("c", params[2])], "lr": 0.3},
        ]
    )
    run_steps(source)
    with torch.no_grad():
        torch._foreach_copy_(copies, params)
    a, b, c = ((prefix + name, param_copy) for name, param_copy in zip("abc", copies, strict=True))
    target = schuss.AdamW([{"params": [c]}, {"params": [b, a]}])
    target.load_state_dict(source.state_dict())
    for param, param_copy in zip(params, copies, strict=True):
        param_copy.grad = param.grad
    source.step()
    target.step()
    assert_identical(copies, params)


def test_named_torch_checkpoint_loads_into_module_groups():
    model = nn.Linear(3, 2)
    reference = torch.optim.AdamW(model.named_parameters(), lr=0.3, weight_decay=0.2)
    run_steps(reference)
    optimizer = schuss.AdamW(model, weight_decay=0.1)
    optimizer.load_state_dict(reference.state_dict())
    assert [(g["lr"], g["weight_decay"]) for g in optimizer.param_groups] == [(0.3, 0.2)] * 2
    assert_identical(optimizer.state[model.bias], reference.state[model.bias])


def test_checkpoint_of_another_algorithm_is_rejected():
    import lion_pytorch

    sources = [case.build(make_weights()) for case in STANDARD_CASES]
    foreign = [
        getattr(torch.optim, name)(make_weights()) for name in ("RAdam", "NAdam", "Adamax", "Rprop")
    ]
    foreign += [
        getattr(torch.optim, case.name)(make_weights(), **case.hyperparameters)
        for case in STANDARD_CASES
        if case in TORCH_CASES
    ]
    foreign += [lion_pytorch.Lion(make_weights())]
    run_steps(*sources, *foreign, steps=1)
    for target, source in itertools.product(sources, sources + foreign):
        source_algorithm = getattr(source, "algorithm", type(source).__name__)
        if source_algorithm != target.algorithm and {source_algorithm, target.algorithm} != {
            "Adam",
            "AdamW",
        }:
            saved = source.state_dict()
            assert_refused(
                target, ValueError, "algorithm", lambda t=target, s=saved: t.load_state_dict(s)
            )


CORRUPTIONS = {
    "shape": (lambda s: s["state"][1].update(exp_avg=torch.ones(2)), "parameter 'b'.*exp_avg"),
    "no tensor": (lambda s: s["state"][1].update(exp_avg=[1.0]), "dense tensor"),
    "missing state": (lambda s: s["state"][1].pop("exp_avg_sq"), "no 'exp_avg_sq'"),
    "missing average": (lambda s: s["state"][1].pop("ema"), "no 'ema'"),
    "missing step": (lambda s: s["state"][1].pop("step"), "no 'step'"),
    "negative step": (lambda s: s["state"][1].update(step=-1), "must be a count"),
    "missing scales": (lambda s: s["state"][0].pop("exp_avg_scale"), "no 'exp_avg'"),
    "short scales": (lambda s: s["state"][0].update(exp_avg_scale=torch.ones(3)), "exp_avg_scale"),
    "float codes": (
        lambda s: s["state"][0].update(exp_avg_int8=torch.ones(64, 64)),
        "exp_avg_int8",
    ),
    "huge step": (lambda s: s["state"][1].update(step=10**400), "must be a count"),
    "huge lr": (lambda s: s["param_groups"][0].update(lr=10**400), "checkpoint, lr must be"),
    "entry": (lambda s: s["state"].update({1: 5}), "not a dict"),
    "stray state": (lambda s: s["state"].update({9: {}}), "no group lists"),
    "names": (
        lambda s: s["param_groups"][0].update(param_names=["a", "z"]),
        r"lacks \['b'\].*\['z'\]",
    ),
    "count": (lambda s: s["param_groups"][0].update(params=[0]), "groups of"),
    "no groups": (lambda s: s.pop("param_groups"), "not an optimizer checkpoint"),
    "hyperparameter": (lambda s: s["param_groups"][0].update(lr=torch.ones(2)), "lr must be"),
    "newer": (lambda s: s["param_groups"][0]["schuss"].update(format=3), "version 3.*upgrade"),
    "skips": (lambda s: s["param_groups"][0]["schuss"].update(skipped_steps=10**400), "damaged"),
    "record": (lambda s: s["param_groups"][0].update(schuss=3), "damaged"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_checkpoint_is_rejected_and_state_is_unchanged(corruption):
    named = list(zip("ab", make_weights((64, 64), (5,)), strict=True))
    optimizer = schuss.AdamW(named, state_dtype="int8", ema_decay=0.9)
    run_steps(optimizer, steps=1)
    saved, (corrupt, match) = save_and_load(optimizer.state_dict()), CORRUPTIONS[corruption]
    run_steps(optimizer, steps=1)
    corrupt(saved)
    assert_refused(optimizer, ValueError, match, lambda: optimizer.load_state_dict(saved))


@parametrize_cases(VARIANT_CASES)
def test_first_step_with_zero_lr_and_zero_gradients_only_creates_state(case, backend):
    params = make_weights(dtype=torch.bfloat16)
    options = case.filter_supported_options(dict(backend=backend, l2=0.1, max_weight_norm=1.0))
    initialized = case.build(params, **options)
    fresh = case.build(clone_weights(params), **options)
    initialized.param_groups[0]["lr"] = 0.0
    run_steps(initialized, steps=1, scale=0.0)
    assert len(initialized.state) == len(params)
    initialized.param_groups[0]["lr"] = case.hyperparameters["lr"]
    run_steps(initialized, fresh, steps=1)
    assert_identical(take_snapshot(initialized), take_snapshot(fresh))


def test_a_sparse_count_is_made_dense_and_a_sparse_residual_is_an_error():
    optimizer = schuss.AdamW(make_weights(dtype=torch.bfloat16), rounding="compensated")
    run_steps(optimizer, steps=1)
    saved = save_and_load(optimizer.state_dict())
    entry = saved["state"][0]
    entry["step"] = entry["step"].to_sparse()
    optimizer.load_state_dict(saved)
    run_steps(optimizer, steps=1)
    entry["weight_residual"] = entry["weight_residual"].to_sparse()
    assert_refused(optimizer, ValueError, "dense tensor", lambda: optimizer.load_state_dict(saved))


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [("d", 0.5, ValueError), ("lr", torch.ones((), device="meta"), TypeError)],
)
def test_values_that_the_next_step_would_refuse_are_refused_on_loading(key, value, error):
    optimizer = schuss.Prodigy([{"params": make_weights()}, {"params": make_weights()}])
    run_steps(optimizer, steps=1)
    saved = save_and_load(optimizer.state_dict())
    saved["param_groups"][1][key] = value
    assert_refused(optimizer, error, "in the checkpoint", lambda: optimizer.load_state_dict(saved))


def test_first_step_with_zero_lr_and_nonzero_gradients_is_counted():
    params = make_weights()
    optimizer = schuss.Adam(params, lr=0)
    reference = torch.optim.Adam(clone_weights(params), lr=0)
    run_steps(optimizer, reference, steps=1)
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])


@parametrize_cases(VARIANT_CASES)
def test_parameter_without_gradient_resumes_with_initial_state(case):
    params = make_weights((3,), (4,))
    uninterrupted = case.build(params, ema_decay=0.5)
    assert uninterrupted.state_dict()["state"] == {}
    params[0].grad = torch.ones(3)
    uninterrupted.step()
    resumed = case.build(clone_weights(params))
    resumed.load_state_dict(uninterrupted.state_dict())
    assert params[1] not in uninterrupted.state
    run_steps(uninterrupted, resumed)
    assert_identical(take_snapshot(resumed), take_snapshot(uninterrupted))


def test_flag_fixed_by_the_class_replaces_any_saved_value():
    run_steps(reference := torch.optim.AdamW(make_weights(), weight_decay=0.1), steps=1)
    saved = reference.state_dict()
    optimizer = schuss.AdamW(make_weights())
    saved["param_groups"][0]["decoupled_weight_decay"] = torch.ones(3)
    with pytest.warns(UserWarning, match="weight_decay in another way"):
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["decoupled_weight_decay"] is True


def test_hooks_run_around_saving_and_loading():
    optimizer = schuss.SGD(make_weights())
    calls = []
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(calls.append)
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == [optimizer]


FORMAT_1_RECORDS = torch.load(
    Path(__file__).parents[2] / "data/checkpoints_format_1.pt", weights_only=True
)


@pytest.mark.parametrize("name", FORMAT_1_RECORDS)
def test_format_1_checkpoint_reproduces_the_recorded_step(name):
    """Never regenerate this file: it represents users' existing checkpoints."""
    record = FORMAT_1_RECORDS[name]
    params = [weight.clone().requires_grad_() for weight in record["weights"]]
    first = record["optimizer"]["state"].get(0, {})  # there, the average followed state_dtype
    ema_dtype = "int8" if "ema_int8" in first else getattr(first.get("ema"), "dtype", None)
    formats = dict(state_dtype=record["state_dtype"], ema_dtype=ema_dtype)
    optimizer = get_case(record["algorithm"]).build(params, lr=0.77, **formats)
    optimizer.load_state_dict(record["optimizer"])
    assert_identical(optimizer.state_dict()["state"], record["optimizer"]["state"])
    for param, grad in zip(params, record["grads"], strict=True):
        param.grad = grad
    optimizer.step()
    if params[0].itemsize > 2 or optimizer.param_groups[0]["rounding"] not in (None, "stochastic"):
        assert_all_close(params, record["next_weights"], 1e-6)
        return

    # The noise is not that of release 1, so both must be a neighbour of the same unrounded value.
    float32_params = [weight.float().requires_grad_() for weight in record["weights"]]
    exact = get_case(record["algorithm"]).build(float32_params, lr=0.77, **formats)
    exact.load_state_dict(record["optimizer"])
    for param, grad in zip(float32_params, record["grads"], strict=True):
        param.grad = grad.float()
    exact.step()
    for actual, recorded, value in zip(params, record["next_weights"], float32_params, strict=True):
        spacing = torch.finfo(actual.dtype).eps * value.abs().log2().floor().exp2()
        assert ((torch.stack([actual, recorded]) - value).abs() <= spacing).all()


def test_custom_tensor_in_state_is_ignored_by_step_and_saved():
    optimizer = schuss.AdamW(make_weights())
    optimizer.state["losses"] = torch.ones(3)
    run_steps(optimizer)
    assert_identical(optimizer.state_dict()["state"]["losses"], torch.ones(3))


def test_state_can_be_read_and_exported_with_negative_lr():
    run_steps(optimizer := schuss.AdamW(params := make_weights()))
    optimizer.param_groups[0]["lr"] = -0.01
    assert_identical(optimizer.export()["state"][0], optimizer.get_state(params[0]))


def test_a_checkpoint_is_refused_inside_averaged():
    run_steps(optimizer := schuss.AdamW(make_weights(), ema_decay=0.5))
    saved = optimizer.state_dict()
    with optimizer.averaged():
        assert_refused(optimizer, RuntimeError, "lost", lambda: optimizer.load_state_dict(saved))


@pytest.mark.parametrize("group_count", [1, 2], ids=["same_groups", "regrouped"])
def test_a_failing_load_post_hook_leaves_the_optimizer_unchanged(group_count):
    def raise_key_error(optimizer):
        optimizer.param_groups[0]["eps"] = 0.5
        raise KeyError("post-hook")

    model = torch.nn.Linear(4, 2)
    groups = [{"params": [named]} for named in model.named_parameters()]
    groups[1]["lr"] = 0.5
    source = schuss.AdamW(groups if group_count == 2 else model.named_parameters(), ema_decay=0.5)
    run_steps(source)
    optimizer = schuss.AdamW(model.named_parameters(), lr=0.1)
    expected = schuss.AdamW(copy.deepcopy(model).named_parameters(), lr=0.1)
    run_steps(optimizer, expected)
    optimizer.register_load_state_dict_post_hook(raise_key_error)
    saved = source.state_dict()
    assert_refused(optimizer, KeyError, "post-hook", lambda: optimizer.load_state_dict(saved))
    assert optimizer.defaults == expected.defaults
    run_steps(optimizer, expected)
    assert_identical(take_snapshot(optimizer), take_snapshot(expected))


@pytest.mark.parametrize("source_class", [torch.optim.AdamW, schuss.AdamW], ids=["torch", "schuss"])
@pytest.mark.parametrize(
    ("saved_dtype", "weight_dtype"),
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)],
    ids=str,
)
def test_preserve_state_dtype_on_load_is_followed(source_class, saved_dtype, weight_dtype):
    run_steps(source := source_class(source_params := make_weights(dtype=saved_dtype)))
    optimizer = schuss.AdamW(params := make_weights(dtype=weight_dtype))
    with torch.optim.preserve_state_dtype_on_load():
        optimizer.load_state_dict(source.state_dict())
    assert_identical(
        optimizer.state[params[0]]["exp_avg"], source.state[source_params[0]]["exp_avg"]
    )
    run_steps(optimizer)
    assert optimizer.state[params[0]]["exp_avg_sq"].dtype == saved_dtype
    default_optimizer = schuss.AdamW(params)
    default_optimizer.load_state_dict(source.state_dict())
    assert default_optimizer.state[params[0]]["exp_avg"].dtype == weight_dtype


def test_a_state_dtype_that_cannot_be_preserved_is_refused():
    run_steps(source := torch.optim.AdamW(make_weights(dtype=torch.float64)))
    optimizer = schuss.AdamW(make_weights())
    saved = source.state_dict()
    with torch.optim.preserve_state_dtype_on_load():
        assert_refused(optimizer, ValueError, "float64", lambda: optimizer.load_state_dict(saved))


def test_torch_cannot_dampen_the_first_step_of_a_parameter_without_momentum():
    params = make_weights((3,), (4,))
    optimizer = schuss.SGD(params, lr=0.1, momentum=0.9, dampening=0.5)
    params[0].grad = torch.ones(3)
    optimizer.step()
    torch_optimizer = torch.optim.SGD(params)
    torch_optimizer.load_state_dict(optimizer.state_dict())
    assert_refused(torch_optimizer, (TypeError, RuntimeError), "str")
