"""Layer decay in a schuss optimizer, verified by the size of each layer's update."""

import copy

import pytest
import torch
from torch import nn

import schuss
from schuss.optimizers import OPTIMIZERS_BY_NAME

LAYER_FACTORS = [0.25, 0.5, 1.0]


def build_mlp():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4, dtype=torch.float64) for _ in range(3)))


def measure_updates(model, optimizer, gradient=1.0, name="weight"):
    """Take one step, and return the mean absolute update of each layer."""
    before = copy.deepcopy(model)
    if isinstance(optimizer, schuss.Optimizer):
        optimizer.train()
    for param in model.parameters():
        param.grad = torch.full_like(param, gradient) if param.requires_grad else None
    optimizer.step()
    return [
        (getattr(new, name) - getattr(old, name)).abs().mean().item()
        for new, old in zip(model, before, strict=True)
    ]


# SOAP and ADOPT do not update the weights in their first step.
@pytest.mark.parametrize("name", sorted(OPTIMIZERS_BY_NAME.keys() - {"soap", "adopt"}))
def test_layer_decay_scales_each_layers_update(name):
    def measure_first_step(**options):
        model = build_mlp()
        # Adan's weight decay is not linear in lr, and the other two have none.
        options |= {} if name in ("adan", "rprop", "sparseadam") else {"weight_decay": 0.1}
        return measure_updates(model, schuss.create(name, model, lr=0.1, **options))

    ratios = [
        scaled / unscaled
        for scaled, unscaled in zip(
            measure_first_step(layer_decay=0.5), measure_first_step(), strict=True
        )
    ]
    assert ratios == pytest.approx(LAYER_FACTORS)


def make_manual_scheduler(optimizer):
    lrs = iter([0.3, 0.2, 0.1, 0.4])

    def step_scheduler():
        lr = next(lrs)
        for group in optimizer.param_groups:
            group["lr"] = lr

    return step_scheduler


@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda optimizer: lambda: None,
        lambda optimizer: schuss.Scheduler(optimizer, schuss.schedules.cosine(8)).step,
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, 10).step,
        lambda optimizer: schuss.classic.CosineSchedule(optimizer, 0.5, 2, 8).step,
        make_manual_scheduler,
    ],
    ids=["nothing", "Scheduler", "OneCycleLR", "CosineSchedule", "manual"],
)
def test_layer_decay_is_applied_exactly_once(make_scheduler):
    model = build_mlp()
    optimizer = schuss.Lion(model, lr=0.1, layer_decay=0.5, max_grad_norm=1.0)
    step_scheduler = make_scheduler(optimizer)
    for _ in range(4):
        (base,) = {group["lr"] for group in optimizer.param_groups}
        assert measure_updates(model, optimizer) == pytest.approx(
            [base * factor for factor in LAYER_FACTORS]
        )
        step_scheduler()


def test_param_groups_match_module():
    model = build_mlp()
    options = {"lr": 0.1, "layer_decay": 0.5, "overrides": {"0.*": {"lr_mult": 3}}}
    for optimizer in (
        schuss.Lion(schuss.param_groups(model, **options)),
        schuss.Lion(model, **options),
    ):
        assert measure_updates(model, optimizer) == pytest.approx([0.075, 0.05, 0.1])


def test_lr_scale_is_applied_once_under_scheduler():
    model = build_mlp()
    groups = [
        {"params": layer.parameters(), "lr_scale": factor}
        for layer, factor in zip(model, LAYER_FACTORS, strict=True)
    ]
    optimizer = schuss.Lion(groups, lr=0.1)
    schuss.Scheduler(optimizer, schuss.schedules.constant())
    assert measure_updates(model, optimizer) == pytest.approx(
        [0.1 * factor for factor in LAYER_FACTORS]
    )


def test_no_decay_and_overrides_set_per_layer_weight_decay():
    def measure_decay(name):
        model = build_mlp()
        for param in model.parameters():
            nn.init.ones_(param)
        overrides = {"2.*": {"lr_mult": 3}}
        optimizer = schuss.Lion(
            model, lr=0.1, weight_decay=0.5, layer_decay=0.5, no_decay="1.*", overrides=overrides
        )
        return measure_updates(model, optimizer, gradient=0.0, name=name)

    assert measure_decay("weight") == pytest.approx([0.0125, 0, 0.15])
    assert measure_decay("bias") == [0, 0, 0]


def test_unfrozen_layer_uses_its_lr_mult():
    model = build_mlp()
    model[0].requires_grad_(False)
    optimizer = schuss.Lion(model, lr=0.1, layer_decay=0.5)
    assert measure_updates(model, optimizer) == pytest.approx([0, 0.05, 0.1])
    model.requires_grad_(True)
    assert measure_updates(model, optimizer) == pytest.approx([0.025, 0.05, 0.1])


def test_layer_decay_without_module_raises():
    with pytest.raises((TypeError, ValueError), match="layer_decay"):
        schuss.Lion(build_mlp().parameters(), layer_decay=0.5)


def add_groups_incrementally(model, groups):
    optimizer = schuss.Lion(groups[:1])
    for group in groups[1:]:
        optimizer.add_param_group(group)
    return optimizer


@pytest.mark.parametrize(
    "build_optimizer",
    [
        lambda model, groups: schuss.Lion(groups),
        lambda model, groups: schuss.Lion(groups, model=model),
        lambda model, groups: schuss.Lion(schuss.Lion(groups).param_groups),
        add_groups_incrementally,
    ],
    ids=["constructor", "model=", "reused groups", "add_param_group"],
)
@pytest.mark.parametrize("lr_type", [float, torch.tensor])
def test_param_groups_keep_layer_ratios_under_one_cycle_lr(lr_type, build_optimizer):
    model = build_mlp()
    overrides = {"2.*": {"lr_mult": 3}}
    groups = schuss.param_groups(model, lr_type(0.125), layer_decay=0.5, overrides=overrides)
    optimizer = build_optimizer(model, groups)
    assert measure_updates(model, optimizer) == pytest.approx([0.03125, 0.0625, 0.375])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.5, total_steps=10)
    for _ in range(3):
        lr = float(scheduler.get_last_lr()[0])
        assert measure_updates(model, optimizer) == pytest.approx([lr / 4, lr / 2, lr * 3])
        scheduler.step()


def test_param_groups_match_the_module_under_adamw_and_one_cycle_lr():
    options = {"lr": 0.1, "weight_decay": 0.3, "layer_decay": 0.7}
    model = build_mlp()
    reference_model = build_mlp()
    optimizer = schuss.AdamW(schuss.param_groups(model, **options))
    reference = torch.optim.AdamW(schuss.param_groups(reference_model, **options))
    peak_lrs = [5 * group["lr"] for group in reference.param_groups]
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=10)
    reference_scheduler = torch.optim.lr_scheduler.OneCycleLR(reference, peak_lrs, total_steps=10)
    for _ in range(4):
        assert measure_updates(model, optimizer) == pytest.approx(
            measure_updates(reference_model, reference)
        )
        scheduler.step()
        reference_scheduler.step()


@pytest.mark.parametrize("lr_mult", [1, 0])
def test_edited_param_groups_keep_their_effective_lr(lr_mult):
    model = build_mlp()
    overrides = {"0.*": {"lr_mult": lr_mult}}
    groups = schuss.param_groups(model, 0.1, layer_decay=0.5, overrides=overrides)
    for group in groups:
        group["lr"] += 0.1
    expected = [0.1 + 0.025 * lr_mult, 0.15, 0.2]
    assert measure_updates(model, schuss.Lion(groups)) == pytest.approx(expected)


def test_param_groups_from_a_scheduled_torch_optimizer_are_scaled_once():
    model = build_mlp()
    groups = schuss.param_groups(model, 0.1, layer_decay=0.5)
    schuss.Scheduler(torch.optim.SGD(groups), schuss.schedules.constant(4))
    optimizer = schuss.Lion(groups)
    schuss.Scheduler(optimizer, schuss.schedules.constant())
    assert measure_updates(model, optimizer) == pytest.approx([0.025, 0.05, 0.1])


@pytest.mark.parametrize("pass_model", [False, True])
@pytest.mark.parametrize("lr", [1e-3, 5e-4])
def test_param_groups_with_one_tensor_each_are_not_mistaken_for_mmengine(lr, pass_model):
    """With lr=5e-4, one group's base `lr` equals the default `lr` times its `lr_mult`."""
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
    groups = schuss.param_groups(model, lr, layer_decay=0.5)
    optimizer = schuss.AdamW(groups, lr=1e-3, model=model if pass_model else None)
    actual = [(group["lr"], group["lr_mult"]) for group in optimizer.param_groups]
    assert actual == [(lr, 1.0), (lr, 0.5), (lr, 0.25)]
