"""Muon's coefficients, splits and scales, NorMuon, and cautious decay."""

import pytest
import pytorch_optimizer
import torch
import transformers
from torch import nn

import schuss
from schuss import _linalg
from schuss.groups import find_fused_projections

from support.cases import (
    assert_all_close,
    assert_identical,
    assert_refused,
    clone_weights,
    get_case,
    make_weights,
    run_steps,
)
from support.newton_schulz import set_matmul_dtype

DOUBLE = torch.float64
COEFFICIENTS = [(4.0, -6.5, 2.9), (3.0, -3.2, 1.2), (1.875, -1.25, 0.375)]


def make_matrix(values, columns):
    """Return a matrix with the singular values `values`, and its singular vectors."""
    sides = (len(values), columns)
    left, right = (torch.linalg.qr(torch.randn(n, len(values), dtype=DOUBLE)).Q for n in sides)
    return left * values @ right.T, left, right


@pytest.mark.parametrize("band", [4, 1000], ids=["in bands", "whole"])
@pytest.mark.parametrize("columns", [14, 50])
@pytest.mark.parametrize("tall", [False, True])
def test_each_iteration_uses_its_own_coefficients(columns, tall, band, monkeypatch):
    monkeypatch.setattr(_linalg, "_CPU_BAND_ROWS", band)
    values = torch.logspace(0, -3, 14, dtype=DOUBLE)
    matrix, left, right = make_matrix(values, columns)
    values = values / values.norm()
    for a, b, c in COEFFICIENTS:
        values = a * values + b * values**3 + c * values**5
    expected = left * values @ right.T
    (param,) = make_weights(matrix.T.shape if tall else matrix.shape, dtype=DOUBLE)
    param.detach().zero_()
    param.grad = -matrix.T if tall else -matrix
    schuss.Muon([param], lr=1, ns_coefficients=COEFFICIENTS, adjust_lr_fn="match_rms_adamw").step()
    assert_all_close([param], [0.2 * columns**0.5 * (expected.T if tall else expected)], 1e-10)


@pytest.mark.parametrize(("steps", "error"), [(5, 0.16), (8, 1e-6)])
def test_polar_express_maps_a_thousandfold_range_close_to_one(steps, error):
    values = torch.tensor([1, *torch.logspace(-1.5, -2.99, 39)], dtype=DOUBLE)
    actual = schuss.orthogonalize(make_matrix(values, 64)[0], "polar_express", steps)
    assert (torch.linalg.svdvals(actual) - 1).abs().max() < error


@pytest.mark.parametrize("coefficients", [(3.4445, -4.775, 2.0315), "polar_express"], ids=str)
@pytest.mark.parametrize("power", [0, 0.5, 1, 2])
def test_the_gram_form_in_float16_is_as_accurate_as_bfloat16(coefficients, power, monkeypatch):
    matrix = make_matrix(torch.arange(1.0, 65, dtype=DOUBLE) ** -power, 256)[0]
    exact = schuss.orthogonalize(matrix, coefficients)
    errors = []
    for dtype in (torch.float16, torch.bfloat16):
        set_matmul_dtype(monkeypatch, dtype)
        errors.append((schuss.orthogonalize(matrix.float(), coefficients) - exact).norm())
    assert errors[0] < errors[1]


def test_banded_products_stay_accurate_over_many_iterations(monkeypatch):
    matrix = make_matrix(torch.logspace(0, -7, 64, dtype=DOUBLE), 200)[0]
    exact = schuss.orthogonalize(matrix, steps=12)
    monkeypatch.setattr(_linalg, "_CPU_BAND_ROWS", 16)
    set_matmul_dtype(monkeypatch, torch.float32)
    assert (schuss.orthogonalize(matrix.float(), steps=12) - exact).norm() < 0.03 * exact.norm()


def test_spectral_unclamped_scales_a_wide_matrix_down():
    params = make_weights((4, 16), (16, 4), dtype=DOUBLE)
    reference_params = clone_weights(params)
    groups = [{"params": reference_params[:1], "lr": 0.05}, {"params": reference_params[1:]}]
    optimizer = schuss.Muon(params, 0.1, 0, adjust_lr_fn="spectral_unclamped")
    run_steps(optimizer, schuss.Muon(groups, 0.1, 0))
    assert_all_close(params, reference_params)


@pytest.mark.parametrize("cls", [schuss.Muon, schuss.NorMuon])
@pytest.mark.parametrize(("split", "sizes"), [(3, [4, 4, 4]), ([8, 2, 2], [8, 2, 2])])
@pytest.mark.parametrize("transposed", [False, True])
def test_split_weight_matches_its_separate_parts(cls, split, sizes, transposed, backend):
    def orient_matrix(x):
        return x.T if transposed else x

    (fused,) = make_weights((5, 12) if transposed else (12, 5), dtype=DOUBLE)
    parts = clone_weights(orient_matrix(fused).split(sizes))
    group = {"params": [fused], "split": split, "transposed": transposed}
    fused_optimizer = cls([group], 0.1, backend=backend)
    parts_optimizer = cls(parts, 0.1, backend=backend)
    for seed in range(2):
        run_steps(fused_optimizer, steps=1, seed=seed)
        for part, grad in zip(parts, orient_matrix(fused.grad).split(sizes), strict=True):
            part.grad = grad.clone()
        parts_optimizer.step()
    assert_all_close([orient_matrix(fused)], [torch.cat(parts)], 1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(split=5), "12 outputs, which split=5"),
        (dict(split=[6, 5]), "does not divide"),
        (dict(split=0), "split must be"),
        (dict(split=2.5), "split must be"),
        (dict(split="auto"), "needs the module"),
        (dict(ns_coefficients="polar"), "polar_express"),
        (dict(ns_coefficients=[(1, 2, 3), (1, 2)]), "3 for each iteration"),
        (dict(ns_coefficients=COEFFICIENTS, ns_steps=4), "3 iterations, but ns_steps is 4"),
    ],
    ids=str,
)
def test_invalid_arguments_are_named_in_the_error(options, message):
    with pytest.raises(ValueError, match=message):
        schuss.Muon(make_weights((12, 5)), **options)


@pytest.mark.parametrize(
    "coefficients",
    ["abc", 2.0, (), (1, 2), (1, 2, None), (1, 2, "x"), (1, 2, float("inf")), [(1, 2, 3), 4]],
    ids=str,
)
def test_muon_and_orthogonalize_reject_the_same_coefficients(coefficients):
    with pytest.raises(ValueError, match="ns_coefficients must be 3 numbers"):
        schuss.Muon(make_weights((4, 5)), ns_coefficients=coefficients)
    with pytest.raises(ValueError, match=r"^coefficients must be 3 numbers"):
        schuss.orthogonalize(torch.ones(4, 5), coefficients)


SMALL_CONFIG = dict(vocab_size=32, num_hidden_layers=1, hidden_size=32, num_attention_heads=4)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: nn.TransformerEncoderLayer(8, 2, 24), {"in_proj_weight": (8, 8, 8)}),
        (
            lambda: transformers.GPT2Model(transformers.GPT2Config(**SMALL_CONFIG)),
            {"c_attn": (32, 32, 32)},
        ),
        (
            lambda: transformers.Phi3Model(
                transformers.Phi3Config(
                    **SMALL_CONFIG, num_key_value_heads=1, intermediate_size=48, pad_token_id=0
                )
            ),
            {"qkv_proj": (32, 8, 8), "gate_up_proj": (48, 48)},
        ),
        (lambda: transformers.GPTNeoXModel(transformers.GPTNeoXConfig(**SMALL_CONFIG)), {}),
    ],
    ids=["torch", "GPT-2", "Phi-3", "interleaved heads"],
)
def test_fused_projections_are_found(build, expected):
    sizes = find_fused_projections(model := build())
    names = {param: name.removesuffix(".weight") for name, param in model.named_parameters()}
    assert {
        names[param].split(".")[-1]: split_sizes for param, split_sizes in sizes.items()
    } == expected


def test_split_auto_assigns_sizes_to_fused_weights_and_resumes():
    def build_optimizer():
        return schuss.Muon(model, split="auto")

    model = transformers.GPT2Model(transformers.GPT2Config(**SMALL_CONFIG))
    run_steps(optimizer := build_optimizer())
    (group,) = [group for group in optimizer.param_groups if group["split"] not in (None, "auto")]
    assert (group["param_names"], group["transposed"]) == (["h.0.attn.c_attn.weight"], True)
    (resumed := build_optimizer()).load_state_dict(optimizer.state_dict())
    assert_identical(resumed.state_dict(), optimizer.state_dict())


def test_split_auto_warns_without_fused_projections():
    with pytest.warns(UserWarning, match="no fused projection"):
        schuss.Muon(
            nn.Sequential(*(nn.Linear(4, 12 if n == 1 else 4) for n in range(3))), split="auto"
        )


@pytest.mark.parametrize("shape", [(6, 10), (10, 6), (6, 2, 2, 3)], ids=str)
def test_normuon_matches_its_formula(shape, backend):
    (param,) = make_weights(shape, dtype=DOUBLE)
    optimizer = schuss.NorMuon([param], 0.1, 0.3, 0.7, beta2=0.8, backend=backend)
    w = param.detach().flatten(1).clone()
    m = 0
    v = 0
    for seed in range(3):
        run_steps(optimizer, steps=1, seed=seed)
        g = param.grad.flatten(1)
        m = 0.7 * m + 0.3 * g
        o = schuss.orthogonalize(0.7 * m + 0.3 * g, "polar_express")
        v = 0.8 * v + 0.2 * o.square().mean(1, keepdim=True)
        p = o / (v.sqrt() + 1e-10)
        w = w * 0.97 - 0.1 * max(1, len(w) / w.shape[1]) ** 0.5 * p * o.norm() / p.norm()
    assert_all_close([param.flatten(1)], [w], 1e-10)


def test_normuon_agrees_with_pytorch_optimizer():
    params = make_weights((24, 24), (48, 16))
    reference_params = clone_weights(params)
    initial_params = clone_weights(params)
    hyperparameters = dict(lr=0.1, momentum=0.7, beta2=0.8, weight_decay=0.3)
    run_steps(
        schuss.NorMuon(params, **hyperparameters, ns_coefficients=(3.4445, -4.775, 2.0315)),
        pytorch_optimizer.NorMuon(
            [{"params": reference_params, "use_muon": True}], **hyperparameters
        ),
    )
    for param, reference_param, before in zip(
        params, reference_params, initial_params, strict=True
    ):
        assert (param - reference_param).norm() < 0.04 * (
            reference_param - before
        ).norm()  # bfloat16 iteration


@pytest.mark.parametrize(
    "name", ["AdamW", "Lion", "AdEMAMix", "Adafactor", "Prodigy", "Muon", "NorMuon", "Shampoo"]
)
def test_cautious_decay_applies_only_where_the_update_shrinks_the_weight(name, backend):
    params = make_weights((6, 9), dtype=DOUBLE)
    initial_params = clone_weights(params)
    undecayed_params = clone_weights(params)
    decayed_params = clone_weights(params)
    run_steps(
        get_case(name).build(params, cautious_decay=True, backend=backend),
        get_case(name).build(undecayed_params, weight_decay=0, backend=backend),
        get_case(name).build(decayed_params, backend=backend),
        steps=1,
    )
    shrinks = (initial_params[0] - undecayed_params[0]) * initial_params[0] >= 0
    assert 0 < shrinks.sum() < shrinks.numel()
    assert_all_close(params, [torch.where(shrinks, decayed_params[0], undecayed_params[0])])


@pytest.mark.parametrize("name", ["SGD", "Adam", "ScheduleFreeAdamW"])
def test_cautious_decay_is_rejected_without_decoupled_decay(name):
    optimizer = get_case(name).build(params := make_weights((3, 3)), cautious_decay=True)
    params[0].grad = torch.ones(3, 3)
    assert_refused(optimizer, (TypeError, ValueError), "cautious_decay needs decoupled")


def run_first_steps(name, scale, dtype=torch.float32):
    weight = torch.zeros(64, 128, dtype=dtype, requires_grad=True)
    run_steps(get_case(name).build([weight]), steps=2, scale=scale)
    return weight.detach()


@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [*((torch.float32, n) for n in (-40, -80, -110, 110)), (DOUBLE, -900)],
    ids=str,
)
def test_step_is_invariant_to_the_gradient_scale(name, dtype, exponent):
    expected = run_first_steps(name, 1.0, dtype)
    assert (run_first_steps(name, 2.0**exponent, dtype) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
@pytest.mark.parametrize("scale", [0.0, 1e-43])
def test_zero_or_subnormal_momentum_leaves_the_weight_unchanged(name, scale):
    assert not run_first_steps(name, scale).any()


def test_a_large_eps_damps_as_in_torch():
    expected, actual, undamped = (torch.zeros(64, 128, requires_grad=True) for _ in range(3))
    damped = torch.optim.Muon([expected], eps=1e-3), schuss.Muon([actual], eps=1e-3)
    run_steps(*damped, schuss.Muon([undamped]), steps=2, scale=1e-8)
    assert (actual - expected).norm() < 0.03 * expected.norm()
    assert actual.norm() < 0.1 * undamped.norm()
