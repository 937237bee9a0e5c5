"""Every optimizer on every backend matches an independent implementation."""

import inspect
import json
from pathlib import Path

import pytest
import torch

import schuss
from schuss.backends.transfer import is_accelerator

from support.cases import (
    CLASSES_BY_ALGORITHM,
    TORCH_CASES,
    VARIANT_CASES,
    assert_all_close,
    assert_identical,
    clone_weights,
    get_case,
    make_weights,
    parametrize_cases,
    run_steps,
)
from support.oracle import Oracle

REFERENCE = json.loads((Path(__file__).parents[1] / "data/optimizer_reference.json").read_text())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("recorded", REFERENCE["cases"], ids=lambda record: record["optimizer"])
def test_matches_the_original_implementation(recorded, dtype, backend):
    params = [
        torch.tensor(values, dtype=dtype, requires_grad=True) for values in REFERENCE["params"]
    ]
    optimizer = CLASSES_BY_ALGORITHM[recorded["optimizer"]](
        params, **recorded["kwargs"], backend=backend
    )
    for lr, grads in zip(recorded["lr_at_each_step"], REFERENCE["grads_at_each_step"], strict=True):
        optimizer.param_groups[0]["lr"] = lr
        for param, grad in zip(params, grads, strict=True):
            param.grad = torch.tensor(grad, dtype=dtype)
        optimizer.step()
    assert_all_close(
        params, [torch.tensor(w, dtype=torch.float64) for w in recorded["final_params"]]
    )
    assert optimizer.report().rows[0].backend == backend


@pytest.mark.every_rule
@parametrize_cases(VARIANT_CASES)
def test_matches_the_formula_under_a_changing_lr(case, backend):
    params = make_weights((5, 7), (19,), (), (0, 3), dtype=torch.float64)
    optimizer = case.build(params, backend=backend)
    oracle = Oracle(case, params)
    for step, factor in enumerate([1, 0.5, 0, 2]):
        optimizer.param_groups[0]["lr"] = oracle.param_groups[0]["lr"] = (
            case.hyperparameters["lr"] * factor
        )
        run_steps(optimizer, oracle, steps=1, seed=step)
    assert_all_close(params, oracle.weights)


@pytest.mark.every_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@parametrize_cases(TORCH_CASES)
def test_weights_and_state_match_torch(case, dtype, backend):
    params = make_weights(dtype=dtype)
    reference_params = clone_weights(params)
    optimizer = case.build(params, backend=backend)
    reference = getattr(torch.optim, case.name)(reference_params, **case.hyperparameters)
    run_steps(optimizer, reference)
    assert_all_close(params, reference_params)
    for param, reference_param in zip(params, reference_params, strict=True):
        extra_keys = {"step"} if case.hyperparameters.get("dampening") else set()
        assert optimizer.state[param].keys() == reference.state[reference_param].keys() | extra_keys
        for key, value in reference.state[reference_param].items():
            if is_accelerator(param.device):  # All state is on the device, and step is float64.
                value = value.to(param.device, torch.float64 if key == "step" else value.dtype)
            torch.testing.assert_close(optimizer.state[param][key], value)


@pytest.mark.every_rule
@pytest.mark.parametrize("name", sorted({case.name for case in TORCH_CASES}))
def test_arguments_and_defaults_match_torch(name):
    def describe_signature(cls):
        parameters = inspect.signature(cls).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.kind is not p.VAR_KEYWORD]

    assert describe_signature(CLASSES_BY_ALGORITHM[name]) == describe_signature(
        getattr(torch.optim, name)
    )


@pytest.mark.parametrize("decoupled", [False, True])
def test_lion_matches_lion_pytorch(decoupled, backend):
    import lion_pytorch

    params = make_weights()
    reference_params = clone_weights(params)
    hyperparameters = dict(lr=0.1, weight_decay=0.05, decoupled_weight_decay=decoupled)
    optimizer = schuss.Lion(params, **hyperparameters, backend=backend)
    run_steps(optimizer, lion_pytorch.Lion(reference_params, **hyperparameters))
    assert_all_close(params, reference_params)
    assert list(optimizer.state[params[0]]) == ["exp_avg"]


@pytest.mark.parametrize("betas", [(0, 0), (1, 1), (0, 1)])
def test_lion_accepts_betas_of_zero_and_one(betas, backend):
    params = make_weights(dtype=torch.float64)
    optimizer = get_case("Lion").build(params, betas=betas, backend=backend)
    oracle = Oracle(get_case("Lion"), params, betas=betas)
    run_steps(optimizer, oracle)
    assert_all_close(params, oracle.weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@parametrize_cases(VARIANT_CASES)
def test_a_16_bit_step_is_the_float32_step_rounded_once(case, dtype, backend):
    params = make_weights(dtype=dtype)
    float32_params = [param.detach().float().requires_grad_() for param in params]
    options = dict(backend=backend, rounding="nearest", state_dtype="float32")
    run_steps(case.build(params, **options), case.build(float32_params, **options), steps=1)
    assert_identical(
        [param.detach() for param in params], [w.detach().to(dtype) for w in float32_params]
    )


@parametrize_cases([get_case("LARS"), get_case("LAMB")])
class TestTrustRatio:
    def test_zero_weights_and_gradients_stay_finite_and_train(self, case, backend):
        params = [torch.full((9,), w, requires_grad=True) for w in (0.0, 0.0, 1.0)]
        optimizer = case.build(params, weight_decay=0, backend=backend)
        for _ in range(2):
            for param, g in zip(params, (0.0, 1.0, 0.0), strict=True):
                param.grad = torch.full_like(param, g)
            optimizer.step()
        assert (params[0] == 0).all()
        assert (params[1] < 0).all()
        assert params[1].isfinite().all()
        assert (params[2] == 1).all()

    def test_zero_weight_decay_matches_a_tiny_one(self, case, backend):
        params = make_weights()
        reference_params = clone_weights(params)
        run_steps(
            *(
                case.build(p, weight_decay=wd, backend=backend)
                for p, wd in ((params, 0), (reference_params, 1e-12))
            )
        )
        assert_all_close(params, reference_params, 1e-6)

    def test_without_trust_ratio_matches_the_base_algorithm(self, case, backend):
        params = make_weights(dtype=torch.float64)
        reference_params = clone_weights(params)
        hyperparameters = {
            key: value for key, value in case.hyperparameters.items() if key != "eta"
        }
        reference = (torch.optim.SGD if case.name == "LARS" else torch.optim.AdamW)(
            reference_params, **hyperparameters
        )
        run_steps(
            case.build([{"params": params, "trust_ratio": False}], backend=backend), reference
        )
        assert_all_close(params, reference_params)

    def test_a_vanishing_gradient_gives_a_finite_step(self, case, backend):
        params = make_weights()
        run_steps(case.build(params, weight_decay=0, backend=backend), steps=1, scale=1e-43)
        assert params[0].isfinite().all()

    def test_huge_gradients_have_a_finite_norm(self, case, backend):
        params = make_weights()
        optimizer = case.build(params, backend=backend)
        oracle = Oracle(case, params)
        run_steps(optimizer, oracle, steps=1, scale=1e20 if case.name == "LARS" else 1e15)
        assert_all_close(params, oracle.weights)


@pytest.mark.parametrize("name", ["lion", "LION", "AdamW", "lars"])
def test_create_is_case_insensitive(name):
    optimizer = schuss.create(name, make_weights(), lr=0.25)
    assert type(optimizer).__name__.lower() == name.lower()
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_create_suggests_a_name():
    with pytest.raises(ValueError, match="did you mean 'adamw'"):
        schuss.create("adamww", make_weights())
