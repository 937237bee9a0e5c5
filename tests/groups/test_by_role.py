"""Roles in patterns and in the report, and the defaults that depend on them."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import schuss

from support.cases import (
    assert_all_close,
    assert_identical,
    assert_refused,
    clone_weights,
    get_params,
    make_weights,
    run_steps,
)


def build_model():
    layers = nn.Embedding(9, 6), nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 3, bias=False)
    return nn.Sequential(*layers)


def get_values_by_name(optimizer, key):
    return {name: group[key] for group in optimizer.param_groups for name in group["param_names"]}


def test_overrides_and_no_decay_select_by_role():
    overrides = {f"role:{role}": {"lr_mult": n} for n, role in enumerate(schuss.groups.ROLES, 1)}
    optimizer = schuss.AdamW(build_model(), overrides=overrides, no_decay="role:embedding")
    vectors = dict.fromkeys(("1.bias", "2.weight", "2.bias"), 4)
    assert (
        get_values_by_name(optimizer, "lr_mult")
        == {"0.weight": 1, "1.weight": 2, "3.weight": 3} | vectors
    )
    decayed = {
        name for name, decay in get_values_by_name(optimizer, "weight_decay").items() if decay
    }
    assert decayed == {"1.weight", "3.weight"}


def test_tied_head_is_embedding_and_absent_role_matches_nothing():
    model = build_model()
    model[3].weight = model[0].weight
    groups = schuss.param_groups(model, 1.0, overrides={"role:head": {"lr": 5.0}})
    assert {group["lr"] for group in groups} == {1}


def test_unknown_role_raises():
    with pytest.raises(ValueError, match=r"role 'embeddings'.*did you mean 'embedding'"):
        schuss.AdamW(build_model(), no_decay="role:embeddings")


def test_report_shows_roles_and_algorithm():
    model = build_model()
    report = schuss.NorMuon(model).report()
    assert [(row.roles, row.algorithm) for row in report.rows] == [
        (("hidden",), "NorMuon"),
        (("embedding", "head"), "AdamW"),
        (("vector",), "AdamW"),
    ]
    assert "embedding, head" in str(report)
    assert schuss.AdamW(model.parameters()).report().rows[0].roles == ()


@pytest.mark.parametrize("norm", [nn.Identity, nn.LayerNorm])
def test_lars_accuracy_on_module_matches_bare_parameters(norm):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))

    def train_and_evaluate(get_params):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), norm(64), nn.ReLU(), nn.Linear(64, 10)).double()
        optimizer = schuss.LARS(get_params(model), lr=20)
        scheduler = schuss.Scheduler(optimizer, schuss.schedules.cosine(100, warmup_steps=10))
        for indices in torch.randint(len(labels), (100, 128)):
            optimizer.zero_grad()
            F.cross_entropy(model(images[indices] / 16), labels[indices]).backward()
            optimizer.step()
            scheduler.step()
        return (model(images / 16).argmax(1) == labels).double().mean()

    assert (
        train_and_evaluate(lambda model: model)
        > train_and_evaluate(nn.Module.parameters) - 0.01
        > 0.92
    )


@pytest.mark.parametrize("name", ["muon", "normuon"])
@pytest.mark.parametrize("shape", [(32, 32, 3), (16, 1, 31), (1, 8, 3)], ids=str)
def test_ambiguous_3d_bare_weight_raises(name, shape):
    with pytest.raises(ValueError, match="Add model=, or give its group flatten=True"):
        schuss.create(name, make_weights(shape))
    with pytest.raises(ValueError, match="Add model="):
        schuss.AdamW([{"params": make_weights(shape), "algorithm": name}])


@pytest.mark.parametrize(("shape", "keys"), [((3, 8, 5), {}), ((8, 4, 3), {"flatten": False})])
def test_bare_stack_matches_separate_matrices(shape, keys):
    (stack,) = make_weights(shape, dtype=torch.float64)
    matrices = clone_weights(stack)
    stack.grad = torch.randn_like(stack)
    for matrix, grad in zip(matrices, stack.grad, strict=True):
        matrix.grad = grad
    schuss.Muon([stack], lr=0.1, **keys).step()
    schuss.Muon(matrices, lr=0.1).step()
    assert_all_close(stack, matrices)


def apply_timm_schedule(optimizer):
    for group in optimizer.param_groups:
        group["lr"] = 0.05 * group["lr_scale"]


SCHEDULERS = {
    "none": lambda optimizer: [group.update(lr=0.05) for group in optimizer.param_groups],
    "torch": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5),
    "schuss": lambda optimizer: schuss.Scheduler(optimizer, lambda step: 0.5),
    "timm": apply_timm_schedule,
}


@pytest.mark.parametrize("lr_includes_scale", [False, True])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_lr_scale_is_applied_once_under_any_scheduler(scheduler, lr_includes_scale):
    groups = [{"params": make_weights(), "lr_scale": scale} for scale in (0.25, 1.0)]
    for group in groups:
        group["lr"] = 0.1 * (group["lr_scale"] if lr_includes_scale else 1)
    optimizer = schuss.SGD(groups)
    groups_with_lrs = zip(groups, (0.0125, 0.05), strict=True)
    reference = torch.optim.SGD(
        [{"params": clone_weights(group["params"]), "lr": lr} for group, lr in groups_with_lrs]
    )
    SCHEDULERS[scheduler](optimizer)
    run_steps(optimizer, reference)
    assert_all_close(get_params(optimizer), get_params(reference))


def test_unapplied_lr_scale_raises():
    optimizer = schuss.SGD([{"params": make_weights()} for _ in range(2)], lr=0.1)
    run_steps(optimizer)
    optimizer.param_groups[0]["lr_scale"] = 0.5
    assert_refused(optimizer, ValueError, "nothing applies the scale")
    schuss.Scheduler(optimizer, schuss.schedules.constant())
    optimizer.step()


def test_keys_for_override_sets_per_parameter_options():
    class SlowHead(schuss.SGD):
        @staticmethod
        def keys_for(model, group, defaults):
            return {model[3].weight: {"momentum": 0.5}}

    actual = get_values_by_name(SlowHead(build_model()), "momentum")
    assert_identical({name: value for name, value in actual.items() if value}, {"3.weight": 0.5})
