"""Algorithms that torch lacks, each against a published implementation."""

import copy

import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import nn

import schuss
from schuss.backends import orthogonalization

from conftest import USES_INTERPRETER
from support.cases import (
    assert_all_close,
    assert_identical,
    assert_refused,
    clone_weights,
    get_params,
    make_weights,
    run_steps,
    take_snapshot,
)
from support.newton_schulz import record_batch_sizes, set_matmul_dtype

DOUBLE = torch.float64


def change(params, start):
    return torch.cat(
        [(param - before).detach().flatten() for param, before in zip(params, start, strict=True)]
    )


@pytest.mark.parametrize("warmup", [None, 4])
def test_ademamix(warmup, backend):
    params = make_weights(dtype=DOUBLE)
    copies, hyper = (
        clone_weights(params),
        dict(lr=0.05, betas=(0.6, 0.8, 0.95), alpha=3.0, eps=0.01, weight_decay=0.3),
    )
    ours = schuss.AdEMAMix(params, **hyper, t_alpha=warmup, t_beta3=warmup, backend=backend)
    run_steps(
        ours,
        pytorch_optimizer.AdEMAMix(copies, **hyper, weight_decouple=True, t_alpha_beta3=warmup),
        steps=6,
    )
    assert_all_close(params, copies)


@pytest.mark.parametrize("hyper", [{}, dict(warmup_steps=3, r=0.5, weight_lr_power=1.0)], ids=str)
def test_schedule_free(hyper, backend):
    params = make_weights(dtype=DOUBLE)
    copies, hyper = (
        clone_weights(params),
        dict(lr=0.1, betas=(0.7, 0.9), eps=0.01, weight_decay=0.3, **hyper),
    )
    both = (
        schuss.ScheduleFreeAdamW(params, **hyper, backend=backend),
        schedulefree.AdamWScheduleFree(copies, **hyper),
    )
    for lr in (0.1, 0.03):
        for mode in ("train", "eval"):
            for optimizer in both:
                optimizer.param_groups[0]["lr"] = lr
                getattr(optimizer, mode)()
            if mode == "train":
                run_steps(*both)
            assert_all_close(params, copies)


def test_schedule_free_modes_are_idempotent_saved_and_enforced():
    params = make_weights()
    optimizer = schuss.ScheduleFreeAdamW(params, lr=0.1)
    optimizer.train()
    run_steps(optimizer)
    training = take_snapshot(optimizer)
    optimizer.train()
    assert_identical(take_snapshot(optimizer), training)
    optimizer.eval()
    evaluating = take_snapshot(optimizer)
    assert not torch.equal(evaluating["weights"][0], training["weights"][0])
    optimizer.eval()
    assert_identical(take_snapshot(optimizer), evaluating)
    resumed = schuss.ScheduleFreeAdamW(clone_weights(params))
    resumed.load_state_dict(optimizer.state_dict())
    assert_refused(resumed, RuntimeError, r"train\(\) first", lambda: run_steps(resumed))
    for each in (optimizer, resumed):
        each.train()
    run_steps(optimizer, resumed)
    assert_identical(take_snapshot(resumed), take_snapshot(optimizer))


@pytest.mark.parametrize(
    "option", [dict(cautious=True), dict(max_weight_norm=1.0), dict(ema_decay=0.0)], ids=str
)
def test_schedule_free_refuses_what_has_no_meaning(option):
    with pytest.raises(ValueError, match="has no meaning"):
        schuss.ScheduleFreeAdamW(make_weights(), **option)


@pytest.mark.parametrize(
    "hyper",
    [
        {},
        dict(weight_decay=0.1, use_bias_correction=True, d_coef=2.0, growth_rate=1.5),
        dict(weight_decay=0.1, decouple=False, safeguard_warmup=True, beta3=0.8, lr=0.5),
        dict(betas=(0.0, 0.9)),
    ],
    ids=str,
)
def test_prodigy(hyper, backend):
    params = make_weights((5, 7), (19,), dtype=DOUBLE)
    copies, start = clone_weights(params), clone_weights(params)
    ours, theirs = (
        cls([{"params": each[:1]}, {"params": each[1:]}], d0=1e-3, **hyper, **extra)
        for cls, each, extra in (
            (schuss.Prodigy, params, {"backend": backend}),
            (prodigyopt.Prodigy, copies, {}),
        )
    )
    for _ in range(10):
        for optimizer in (ours, theirs):
            for param, origin in zip(get_params(optimizer), start, strict=True):
                param.grad = (param - 3 * origin).detach()  # a bowl, so that d has reason to grow
            optimizer.step()
    d = ours.state_dict()["param_groups"][1]["d"]  # on a device, the live group shows it late
    assert d == pytest.approx(theirs.param_groups[0]["d"], rel=1e-10)
    assert d > 5e-3
    assert_all_close(params, copies, 1e-10)


def test_prodigy_refuses_what_it_cannot_do():
    params = make_weights()
    with pytest.raises(ValueError, match="needs all gradients"):
        schuss.backward_and_step(schuss.Prodigy(params), params[0].sum())
    with pytest.raises(ValueError, match="has no meaning"):
        schuss.Prodigy(make_weights(), max_weight_norm=1.0)
    with pytest.raises(ValueError, match="slice_p"):
        schuss.Prodigy(make_weights(), slice_p=11)
    optimizer = schuss.Prodigy(
        [{"params": make_weights()}, {"params": make_weights(), "d_coef": 2.0}]
    )
    assert_refused(optimizer, ValueError, "d_coef cannot differ", lambda: run_steps(optimizer))


@pytest.mark.parametrize(
    "hyper", [{}, dict(lr=0.8, eps=(0.5, 2.0), d=1.2, beta2_decay=-0.3, maximize=True)], ids=str
)
def test_adafactor(hyper, backend):
    slow = backend == "triton" and USES_INTERPRETER
    shapes = [
        (40, 37),
        (37, 37),
        (1, 9),
        (9, 1),
        (1, 1),
        (4, 5, 3, 3),
        (4, 5, 1, 1),
        (3, 10, 12),
        (5, 30, 30) if slow else (5, 300, 300),
        (7,),
        (),
    ]
    params = [
        *make_weights(*shapes, (3, 2**13 + 1 if slow else 2**17 + 1), dtype=DOUBLE),
        torch.randn(6, 9, dtype=DOUBLE).T.requires_grad_(),
    ]
    copies = clone_weights(params)
    ours = schuss.Adafactor(params, weight_decay=0.2, backend=backend, **hyper)
    theirs = torch.optim.Adafactor(copies, weight_decay=0.2, **hyper)
    run_steps(ours, theirs)
    assert_all_close(params, copies)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "hyper",
    [{}, dict(nesterov=False, momentum=0.5, ns_steps=7, adjust_lr_fn="match_rms_adamw")],
    ids=str,
)
@pytest.mark.parametrize("stack", [1, 1 << 21], ids=["alone", "stacked"])
def test_muon(hyper, dtype, stack, backend, monkeypatch):
    monkeypatch.setitem(orthogonalization._MAX_SCRATCH_ELEMENTS, "cpu", stack)
    set_matmul_dtype(monkeypatch, dtype)
    params = make_weights((24, 24), (16, 48), (48, 16), (16, 48), (1, 9))
    copies, start = clone_weights(params), clone_weights(params)
    ours, theirs = (
        schuss.Muon(params, lr=0.1, backend=backend, **hyper),
        torch.optim.Muon(copies, lr=0.1, **hyper),
    )
    run_steps(ours, theirs)
    for param, twin, before in zip(params, copies, start, strict=True):
        assert (param - twin).norm() < 0.04 * (twin - before).norm()  # torch iterates in bfloat16
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("steps", [0, 1, 5, 12])
def test_the_gram_form_is_more_accurate_than_bfloat16_on_an_ill_conditioned_matrix(
    steps, monkeypatch
):
    left, right = (torch.linalg.qr(torch.randn(n, 32, dtype=DOUBLE)).Q for n in (32, 200))
    values = torch.logspace(0, -7, 32, dtype=DOUBLE)
    matrix, values = (left * values @ right.T).float()[None], values / values.norm()
    for _ in range(steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    errors = []
    for dtype in (torch.float32, torch.bfloat16):
        set_matmul_dtype(monkeypatch, dtype)
        result = schuss.orthogonalize(matrix, steps=steps)
        errors.append((result[0] - left * values @ right.T).norm() / values.norm())
    assert errors[0] < min(0.02, errors[1] / 5)


def test_muon_takes_convolutions_as_one_matrix_and_experts_as_several(backend):
    conv, experts, conv1d = make_weights((6, 2, 2, 3), (3, 9, 4), (6, 4, 3), dtype=DOUBLE)
    conv.data = conv.data.contiguous(memory_format=torch.channels_last)
    flat = clone_weights([conv.reshape(6, 12), *experts, conv1d.reshape(6, 12)])
    ours = schuss.Muon(
        [{"params": [conv, experts]}, {"params": [conv1d], "flatten": True}],
        lr=0.1,
        backend=backend,
    )
    run_steps(ours, steps=1)
    for twin, grad in zip(
        flat, [conv.grad.reshape(6, 12), *experts.grad, conv1d.grad.reshape(6, 12)], strict=True
    ):
        twin.grad = grad
    schuss.Muon(flat, lr=0.1, backend=backend).step()
    assert_all_close([conv.reshape(6, 12), *experts, conv1d.reshape(6, 12)], flat)


def test_muon_multiplies_equal_shapes_together_but_honours_each_groups_values():
    params = make_weights(*[(8, 8)] * 5, dtype=DOUBLE)
    copies = clone_weights(params)
    groups = [
        {"params": params[:2]},
        {"params": params[2:4], "lr": 0.5},
        {"params": params[4:], "ns_steps": 2},
    ]
    with record_batch_sizes() as batch_sizes:
        run_steps(schuss.Muon(groups), steps=1)
    assert batch_sizes == [4, 1]
    copies[4].grad = params[4].grad
    schuss.Muon(copies[4:], ns_steps=2).step()
    assert_identical(params[4], copies[4])


def test_muon_refuses_vectors_and_says_what_to_do():
    optimizer = schuss.Muon(make_weights((3, 3)))
    assert_refused(
        optimizer,
        ValueError,
        "adamw=True",
        lambda: optimizer.add_param_group({"params": make_weights((3,)), "adamw": False}),
    )


def test_muon_on_huge_gradients_takes_its_usual_step(monkeypatch):
    set_matmul_dtype(monkeypatch)
    params = make_weights((8, 20))
    copies = clone_weights(params)
    run_steps(schuss.Muon(params, lr=0.1), steps=1, scale=2.0**70)
    run_steps(schuss.Muon(copies, lr=0.1), steps=1)
    assert_all_close(params, copies, 2e-3)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        (
            dict(max_precond_dim=5, normalize_grads=True, correct_bias=False, shampoo_beta=0.5),
            dict(
                max_precondition_dim=5,
                normalize_gradient=True,
                correct_bias=False,
                shampoo_beta=0.5,
            ),
        ),
    ],
    ids=["defaults", "changed"],
)
def test_soap(ours, theirs, backend):
    # Shapes whose first covariances have full rank, since other eigenvectors are arbitrary.
    params = make_weights((6, 6), (4, 3, 2), (5, 4, 6), (7,), dtype=DOUBLE)
    copies, start = clone_weights(params), clone_weights(params)
    hyper = dict(lr=0.1, betas=(0.7, 0.9), weight_decay=0.2, precondition_frequency=3)
    run_steps(
        schuss.SOAP([{"params": params, "adamw": False}], **hyper, **ours, backend=backend),
        pytorch_optimizer.SOAP(copies, **hyper, **theirs),
        steps=8,
    )
    wanted = change(copies, start)
    assert (change(params, start) - wanted).norm() < 1e-5 * wanted.norm()  # its QR is float32


@pytest.mark.parametrize("cls", [schuss.Muon, schuss.SOAP])
def test_given_a_module_the_rest_follows_adamw_under_the_same_schedule(cls):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(9, 4)
            self.blocks = nn.ModuleList(
                nn.Sequential(nn.Conv1d(4, 4, 3), nn.Linear(4, 4), nn.LayerNorm(4))
                for _ in range(2)
            )
            self.head = nn.Linear(4, 9)

    model = Model().double()
    twin = copy.deepcopy(model)
    optimizer = cls(model, lr=0.5, weight_decay=0.2, adamw_lr=0.01)
    names = {
        key: {n for g in optimizer.param_groups if g.get(key) for n in g["param_names"]}
        for key in ("adamw", "flatten")
    }
    inner = {f"blocks.{block}.{part}.weight" for block in range(2) for part in range(2)}
    assert names["adamw"] == dict(model.named_parameters()).keys() - inner
    assert names["flatten"] == (
        {"blocks.0.0.weight", "blocks.1.0.weight"} if cls is schuss.Muon else set()
    )
    rest = [dict(twin.named_parameters())[name] for name in sorted(names["adamw"])]
    groups = [{"params": [param], "weight_decay": 0.2 * (param.ndim > 1)} for param in rest]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for factor in (1.0, 0.3):
        for each, lr in ((optimizer, 0.5), (adamw, 0.01)):
            for group in each.param_groups:
                group["lr"] = lr * factor
        for param, other in zip(model.parameters(), twin.parameters(), strict=True):
            param.grad = other.grad = torch.randn_like(param)
        optimizer.step()
        adamw.step()
    assert_all_close(
        [dict(model.named_parameters())[name] for name in sorted(names["adamw"])], rest
    )


def test_muon_refuses_betas_that_it_cannot_use():
    with pytest.raises(ValueError, match="has no betas"):
        schuss.Muon([{"params": make_weights((3, 3)), "betas": (0.9, 0.95)}])


def test_muon_steps_a_transposed_linear_layer_of_transformers_as_the_linear_one():
    from transformers.pytorch_utils import Conv1D

    plain = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 16), nn.Linear(16, 4)).double()
    ours = copy.deepcopy(plain)
    ours[1] = Conv1D(16, 4).double()
    ours[1].load_state_dict({"weight": plain[1].weight.T, "bias": plain[1].bias})
    x = torch.randn(32, 4, dtype=DOUBLE)
    for model in (plain, ours):
        model(x).sin().sum().backward()
        schuss.Muon(model, lr=0.1).step()
    assert_all_close([ours[1].weight.T], [plain[1].weight], 1e-9)
