"""The `torch.optim.Optimizer` interface, also checked against torch's own test inputs."""

import copy
import enum
import fractions
import warnings

import hypothesis
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import schuss

from support.cases import (
    CLASSES_BY_ALGORITHM,
    assert_all_close,
    assert_identical,
    assert_refused,
    clone_weights,
    get_case,
    get_params,
    make_optimizer_class,
    make_weights,
    parametrize_cases,
    run_steps,
    take_snapshot,
)
from support.resuming import save_and_load

PROFILE = hypothesis.settings.get_current_profile_name()  # this import loads torch's own
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db  # noqa: E402

hypothesis.settings.load_profile(PROFILE)

TORCH_OPTIMIZER_INFOS = [info for info in optim_db if hasattr(schuss, info.optim_cls.__name__)]
parametrize_torch_infos = pytest.mark.parametrize(
    "info", TORCH_OPTIMIZER_INFOS, ids=lambda info: info.optim_cls.__name__
)
parametrize_algorithms = parametrize_cases([get_case(name) for name in CLASSES_BY_ALGORITHM])


def make_matrices():
    return make_weights((6, 6), (6, 6))


def convert_grads_to_sparse(optimizer, *_):
    for param in get_params(optimizer):
        param.grad = param.grad.to_sparse()


@parametrize_torch_infos
def test_torch_test_configurations_match_torch(info):
    inputs = info.optim_inputs_func("cpu", torch.float64)
    assert inputs
    for test_input in inputs:
        params = make_weights((6, 9), (4, 4), dtype=torch.float64)
        copies = clone_weights(params)
        start = clone_weights(params)
        optimizer = schuss.create(
            info.optim_cls.__name__, params, **copy.deepcopy(test_input.kwargs)
        )
        reference = info.optim_cls(copies, **copy.deepcopy(test_input.kwargs))
        if info.only_supports_sparse_grads:
            reference.register_step_pre_hook(convert_grads_to_sparse)
        run_steps(optimizer, reference, steps=4)
        tolerance = (
            0.05 if info.optim_cls is torch.optim.Muon else 1e-5
        )  # bfloat16; float32 tensors
        for param, param_copy, before in zip(params, copies, start, strict=True):
            assert (param - param_copy).norm() <= tolerance * (param_copy - before).norm(), (
                test_input.desc
            )


# Inputs that torch rejects and schuss accepts. The manual lists them.
ACCEPTED_ADAM_INPUTS = {
    "lr as Tensor doesn't work with foreach & not capturable",
    "betas must be either both floats or both Tensors",
    r"betas\[0\] as a Tensor is not supported for capturable=False and foreach=True",
}
ACCEPTED_ERROR_INPUTS = {
    "Adam": ACCEPTED_ADAM_INPUTS,
    "AdamW": ACCEPTED_ADAM_INPUTS,
    "SparseAdam": {
        "complex not supported",
        "dense params required",
        "dense params required in param_groups",
    },
    "SGD": {"dampening should be between 0 and 1"},  # only newer releases of torch refuse it
    "Muon": {"only support 2D parameters"},
}


@parametrize_torch_infos
def test_torch_error_inputs_are_rejected_unless_documented(info):
    accepted = []
    inputs = info.optim_error_inputs_func("cpu", torch.float32)
    for test_input in inputs:
        error_input = test_input.optimizer_error_input
        params = make_matrices() if error_input.params is None else error_input.params
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                optimizer = schuss.create(info.optim_cls.__name__, params, **error_input.kwargs)
                if test_input.error_on == OptimizerErrorEnum.STEP_ERROR:
                    optimizer.step()
        except (test_input.error_type, TypeError, ValueError):
            continue
        accepted.append(error_input.desc)
    descriptions = {test_input.optimizer_error_input.desc for test_input in inputs}
    assert set(accepted) == ACCEPTED_ERROR_INPUTS.get(info.optim_cls.__name__, set()) & descriptions


@parametrize_algorithms
def test_negative_lr_is_saved_and_loaded_but_rejected_by_step(case):
    params = make_matrices()
    run_steps(optimizer := case.build(params))
    optimizer.param_groups[0]["lr"] = -0.01  # as a linear OneCycleLR leaves it
    resumed = case.build(clone_weights(params))
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    assert_identical(take_snapshot(resumed), take_snapshot(optimizer))
    assert_refused(resumed, ValueError, "lr must be in")
    assert resumed.report().rows[0].lr == -0.01


def test_the_end_of_a_linear_one_cycle_is_saved():
    optimizer = schuss.AdamW(make_weights())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, anneal_strategy="linear")
    for _ in range(10):
        run_steps(optimizer, steps=1)
        scheduler.step()
    assert optimizer.state_dict()["param_groups"][0]["lr"] < -1e-3


@parametrize_algorithms
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda o, p: o.param_groups[0].update(lr="fast"),
        lambda o, p: o.param_groups[0].update(state_dtype="int3"),
        lambda o, p: o.param_groups.append(o.param_groups[0] | {"params": [p]}),
        lambda o, p: setattr(p, "data", torch.ones(2, 2)),
        lambda o, p: o.state[p].update(step=-1),
    ],
    ids=["text", "option", "two groups", "resized", "count"],
)
def test_state_dict_preserves_all_state_of_an_invalid_optimizer(case, corrupt):
    params = make_matrices()
    run_steps(optimizer := case.build(params))
    corrupt(optimizer, params[0])
    saved = save_and_load(optimizer.state_dict())
    assert_identical(saved["state"], dict(enumerate(optimizer.state.values())))


def test_state_dict_succeeds_if_the_rule_raises():
    def rule(w, g, kept, *, lr, flag):
        return schuss.Update({False: lr}[flag] * g, kept=kept + g)

    run_steps(
        optimizer := make_optimizer_class(rule, {"kept": schuss.State()}, flag=False)(
            make_matrices()
        )
    )
    optimizer.param_groups[0]["flag"] = True
    saved = save_and_load(optimizer.state_dict())
    assert_identical(saved["state"], dict(enumerate(optimizer.state.values())))


@pytest.mark.parametrize("invalid_value", [[], 2.0, None])
def test_invalid_ns_coefficients_in_a_checkpoint_are_rejected(invalid_value):
    run_steps(optimizer := schuss.Muon(make_matrices()))
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["ns_coefficients"] = invalid_value
    message = "coefficients must be 3 numbers"
    assert_refused(optimizer, ValueError, message, lambda: optimizer.load_state_dict(saved))


def test_group_values_are_saved_as_builtin_types():
    class Rounding(enum.Enum):
        NEAREST = "nearest"

    config = OmegaConf.create({"betas": [0.5, 0.6], "no_decay": ["0.weight"], "own": {"a": [1]}})
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = schuss.AdamW(
        model, fractions.Fraction(1, 4), config.betas, no_decay=config.no_decay
    )
    optimizer.param_groups[0].update(own=config.own, kind=Rounding.NEAREST)
    run_steps(optimizer)
    first = save_and_load(optimizer.state_dict())["param_groups"][0]
    actual = [first[key] for key in ("lr", "betas", "own", "kind")]
    assert actual == [0.25, [0.5, 0.6], {"a": [1]}, "nearest"]


@parametrize_algorithms
@pytest.mark.parametrize("base", [nn.Parameter, torch.Tensor])
def test_state_of_a_tensor_subclass_is_saved_as_plain_tensors(case, base):
    copies = make_matrices()
    subclass = type("Marked", (base,), {})
    params = [
        torch.Tensor._make_subclass(subclass, param_copy.detach().clone(), True)
        for param_copy in copies
    ]
    optimizer = case.build(params)
    reference = case.build(copies)
    run_steps(optimizer, reference)
    assert_identical(save_and_load(optimizer.state_dict()), reference.state_dict())


@pytest.mark.parametrize("counts_by_group", [False, True])
def test_missing_checkpoint_keys_use_constructor_values(counts_by_group):
    params = make_weights()
    run_steps(reference := torch.optim.AdamW(params, lr=0.1, betas=(0.5, 0.6), maximize=True))
    saved = copy.deepcopy(reference.state_dict())
    group = {
        k: saved["param_groups"][0][k] for k in ("params", "lr", "betas", "eps", "weight_decay")
    }
    for entry in saved["state"].values() if counts_by_group else ():
        group["step"] = int(entry.pop("step"))
    optimizer = schuss.AdamW(clone_weights(params), maximize=True)
    optimizer.load_state_dict({"state": saved["state"], "param_groups": [group]})
    run_steps(optimizer, reference)
    assert_all_close(get_params(optimizer), params)
    assert "step" not in optimizer.param_groups[0]


@pytest.mark.parametrize("decay", [0.0, 0.3])
@pytest.mark.parametrize(
    ("source", "target"),
    [(schuss.Adam, "AdamW"), (schuss.AdamW, "Adam"), (torch.optim.Adam, "AdamW")],
)
def test_adam_and_adamw_load_each_others_moments(source, target, decay, recwarn):
    params = make_weights()
    run_steps(saved := source(params, lr=0.1, weight_decay=decay))
    optimizer = schuss.create(target, clone_weights(params))
    optimizer.load_state_dict(saved.state_dict())
    changes_decay = (
        bool(decay) and target == "AdamW"
    )  # Adam takes either kind of decay, as in torch
    assert ["another way" in str(warning.message) for warning in recwarn] == [True] * changes_decay
    reference = torch.optim.AdamW(params, lr=0.1, weight_decay=decay)
    reference.state.update({param: copy.deepcopy(saved.state[param]) for param in params})
    run_steps(optimizer, reference)
    assert_all_close(get_params(optimizer), params)
    assert optimizer.state_dict()["param_groups"][0]["schuss"]["algorithm"] == target


def test_unnamed_optimizer_adopts_param_names_of_the_checkpoint():
    model = nn.Linear(40, 2).bfloat16()
    run_steps(named := schuss.AdamW(model.named_parameters()))
    unnamed = schuss.AdamW(clone_weights(model.parameters()))
    unnamed.load_state_dict(named.state_dict())
    run_steps(named, unnamed)
    assert_identical(take_snapshot(unnamed), take_snapshot(named))


def test_hooks_see_the_live_optimizer_and_loading_calls_setstate():
    class Counting(schuss.SGD):
        loads = 0

        def __setstate__(self, state):
            super().__setstate__(state)
            self.loads += 1

    def edit_optimizer(optimizer):
        optimizer.param_groups[0]["lr"] = 0.5
        optimizer.state["epoch"] = 3

    optimizer = Counting(make_weights())
    optimizer.register_state_dict_pre_hook(edit_optimizer)
    optimizer.register_state_dict_post_hook(
        lambda _, saved: saved["param_groups"][0].update(l2=0.1)
    )
    saved = optimizer.state_dict()
    assert (saved["state"]["epoch"], optimizer.state["epoch"]) == (3, 3)
    optimizer.load_state_dict(saved)
    assert [optimizer.param_groups[0][key] for key in ("lr", "l2")] == [0.5, 0.1]
    assert optimizer.loads == 1


@parametrize_algorithms
def test_all_state_may_be_freed_and_restored_between_steps(case):
    params = make_matrices()
    optimizer, reference = case.build(params), case.build(clone_weights(params))
    for _ in range(2):
        run_steps(optimizer, reference, steps=2)
        for tensor in (t for entry in optimizer.state.values() for t in entry.values()):
            storage = tensor.untyped_storage()
            kept = storage.clone()
            storage.resize_(0).resize_(kept.nbytes()).copy_(kept)
    run_steps(optimizer, reference)
    assert_identical(take_snapshot(optimizer), take_snapshot(reference))


@parametrize_algorithms
def test_defaults_build_an_equal_optimizer(case):
    params = make_matrices()
    first = case.build(params, l2=0.1, lr_mult=0.5)
    first.load_state_dict(first.state_dict())  # torch adds a key to defaults here.
    second = type(first)(clone_weights(params), **first.defaults)
    getattr(second, "train", list)()
    run_steps(first, second)
    assert second.defaults == first.defaults
    assert_identical(get_params(second), params)


def test_a_group_key_may_be_given_to_the_constructor():
    params = make_weights()
    copies = clone_weights(params)
    run_steps(
        schuss.LARS(params, 0.1, trust_ratio=False),
        schuss.LARS([{"params": copies, "trust_ratio": False}], 0.1),
    )
    assert_identical(params, copies)


@parametrize_algorithms
def test_none_and_zero_disable_options(case):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    disabled_options = dict(
        no_decay=None, layers=None, backend=None, max_grad_norm=0, max_weight_norm=0.0
    )
    optimizer = case.build(model, **disabled_options)
    reference = case.build(copy.deepcopy(model))
    run_steps(optimizer, reference)
    assert_identical(get_params(optimizer), get_params(reference))
    assert optimizer.grad_norm is None


def test_unnamed_tensors_added_to_named_groups_get_module_or_index_names():
    model = nn.Sequential(nn.Linear(2, 2))
    optimizer = schuss.AdamW(model)
    model.append(nn.Linear(2, 2))
    optimizer.add_param_group({"params": model[1].parameters()})
    optimizer.add_param_group({"params": make_weights((3,))[0]})
    names = [group["param_names"] for group in optimizer.param_groups[-2:]]
    assert names == [["1.weight", "1.bias"], ["group_3.0"]]


@pytest.mark.parametrize(("frozen", "silent_step_count"), [(True, 0), (False, 19)])
def test_steps_without_gradients_warn_once(frozen, silent_step_count, recwarn):
    optimizer = schuss.AdamW(nn.Linear(2, 2).requires_grad_(not frozen))
    for _ in range(silent_step_count):
        optimizer.step()
    assert not recwarn
    for _ in range(30):
        optimizer.step()
    assert ["nothing trains" in str(warning.message) for warning in recwarn] == [True]
