"""Compares ADOPT, Adan, StableAdamW, CAME, SparseAdam, LARS and LAMB with other libraries."""

import importlib

import pytest
import torch
from torch import nn

import schuss

from support.cases import (
    assert_all_close,
    assert_identical,
    clone_weights,
    get_params,
    make_weights,
    run_steps,
)

COMMON_OPTIONS = dict(lr=0.05, weight_decay=0.3)
ADAM_OPTIONS = COMMON_OPTIONS | dict(betas=(0.7, 0.9), eps=0.01)
LARS_OPTIONS = COMMON_OPTIONS | dict(lr=0.5, momentum=0.7, eps=0.5)
# The schuss optimizer and its arguments, then the peer and its additional arguments.
PEER_CASES = [
    ("ADOPT", ADAM_OPTIONS, "timm.optim.Adopt", dict(clip_exp=0.25)),
    ("ADOPT", ADAM_OPTIONS | dict(clip_exp=None), "timm.optim.Adopt", {}),
    (
        "ADOPT",
        ADAM_OPTIONS | dict(decoupled_weight_decay=True, clip_exp=0.4),
        "timm.optim.Adopt",
        {},
    ),
    ("Adan", COMMON_OPTIONS | dict(betas=(0.7, 0.8, 0.9), eps=0.01), "timm.optim.Adan", {}),
    ("Adan", COMMON_OPTIONS | dict(no_prox=True), "timm.optim.Adan", {}),
    ("StableAdamW", ADAM_OPTIONS, "optimi.StableAdamW", dict(triton=False)),
    ("CAME", COMMON_OPTIONS | dict(betas=(0.7, 0.9, 0.95)), "pytorch_optimizer.CAME", {}),
    ("CAME", COMMON_OPTIONS | dict(clip_threshold=0.5), "pytorch_optimizer.CAME", {}),
    ("LARS", LARS_OPTIONS | dict(eta=0.1, nesterov=True), "timm.optim.Lars", {}),
    ("LARS", LARS_OPTIONS | dict(eta=0.6, trust_clip=True), "timm.optim.Lars", {}),
    ("LAMB", ADAM_OPTIONS | dict(trust_clip=True), "timm.optim.Lamb", dict(max_grad_norm=None)),
]
PEER_ARGUMENT_NAMES = {"decoupled_weight_decay": "decoupled", "eta": "trust_coeff"}


@pytest.mark.parametrize(
    ("name", "hyperparameters", "path", "peer_options"), PEER_CASES, ids=lambda x: str(x)[:16]
)
def test_matches_a_published_implementation(
    name, hyperparameters, path, peer_options, long_run_backend
):
    module, _, class_name = path.rpartition(".")
    params = make_weights((5, 7), (19,), (2, 3, 4), dtype=torch.float64)
    peer_arguments = {
        PEER_ARGUMENT_NAMES.get(key, key): value for key, value in hyperparameters.items()
    } | peer_options
    reference = getattr(importlib.import_module(module), class_name)(
        clone_weights(params), **peer_arguments
    )
    actual = schuss.create(name, params, backend=long_run_backend, **hyperparameters)
    for step, scale in enumerate([1, 1, 0.1, 5, 1, 1]):  # The jump triggers clipping.
        for optimizer in (actual, reference):  # Separately: some peers overwrite gradients.
            run_steps(optimizer, steps=1, seed=step, scale=scale)
    assert_all_close(params, get_params(reference), 1e-6)


@pytest.mark.parametrize("maximize", [False, True])
def test_sparse_adam_matches_torch_and_leaves_other_rows_unchanged(backend, maximize):
    embeddings = [nn.Embedding(30, 4, sparse=True, dtype=torch.float64) for _ in range(2)]
    embeddings[1].load_state_dict(embeddings[0].state_dict())
    hyperparameters = dict(lr=0.1, betas=(0.6, 0.8), eps=0.01, maximize=maximize)
    initial_weights = clone_weights([embeddings[0].weight])
    actual = schuss.SparseAdam(embeddings[0].parameters(), backend=backend, **hyperparameters)
    reference = torch.optim.SparseAdam(list(embeddings[1].parameters()), **hyperparameters)
    for rows in ([1, 5, 5, 9], [2], [], [5, 1, 20]):
        for embedding, optimizer in zip(embeddings, (actual, reference), strict=True):
            optimizer.zero_grad()
            embedding(torch.tensor(rows, dtype=torch.long)).sin().sum().backward()
            optimizer.step()
    assert_all_close([embeddings[0].weight], [embeddings[1].weight])
    assert_all_close(
        [actual.state[embeddings[0].weight]["exp_avg"]],
        [reference.state[embeddings[1].weight]["exp_avg"]],
    )
    assert_identical(embeddings[0].weight[21:], initial_weights[0][21:])


@pytest.mark.parametrize("option", [dict(cautious=True), dict(max_weight_norm=1.0)], ids=str)
def test_asgd_rejects_options_that_its_average_would_miss(option):
    with pytest.raises(ValueError, match="no meaning in ASGD"):
        schuss.ASGD(make_weights(), **option)


@pytest.mark.parametrize("lr_mult", [0.0, 0.1])
def test_lr_mult_scales_every_step_of_rprop(lr_mult):
    param, reference_param = (
        torch.zeros(3, dtype=torch.float64, requires_grad=True) for _ in range(2)
    )
    run_steps(
        schuss.Rprop([param], lr_mult=lr_mult), torch.optim.Rprop([reference_param]), steps=30
    )
    assert_all_close([param], [lr_mult * reference_param])


def test_stable_adamw_is_finite_when_the_square_of_eps_underflows():
    (param,) = make_weights((2,))
    before = param.detach().clone()
    param.grad = torch.tensor([0.0, 1.0])
    schuss.StableAdamW([param], lr=0.1, eps=1e-30, weight_decay=0).step()
    assert_all_close([param], [before - torch.tensor([0.0, 0.1])])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Rprop", dict(step_sizes=(1, 0.1)), r"\(minimum, maximum\), but is"),
        ("NorMuon", dict(ns_steps=2.5), "whole number"),
        ("Adan", dict(adaptive_clip=float("nan")), r"must be in \(0, inf]"),
    ],
)
def test_invalid_values_are_named_in_the_error(name, options, message):
    with pytest.raises(ValueError, match=message):
        schuss.create(name, make_weights((3, 3)), **options)
