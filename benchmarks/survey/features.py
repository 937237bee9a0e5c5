"""Each feature of schuss, beside what a user would otherwise call."""

import enum
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR

import schuss
from benchmarks.comparisons import FUSED_ADAMW, MOMENTUM
from benchmarks.survey.float32_products import Float32Products
from benchmarks.survey.interfaces import INTERFACES
from benchmarks.survey.recipe import OptimizerBuilder, Recipe

RUN_STEP_COUNT = 10_000
RUN_EVENT_INTERVAL = 500


class Work(enum.Enum):
    """The part of a run that is timed. A step lasts from backward's end to the next forward."""

    NEW_PROCESS = "the import, construction and first step of a new process"
    STARTUP = "construction and the first step"
    RESUME = "construction, loading and the first step"
    STEP = "a step"
    ITERATION = "a whole iteration"
    EVALUATION = "a step and an evaluation of one batch"
    CHECKPOINT = "a step and a checkpoint"

    def count_occurrences(self) -> int:
        """Return how often this work occurs in a run of `RUN_STEP_COUNT` steps."""
        if self in (Work.STEP, Work.ITERATION):
            return RUN_STEP_COUNT
        if self in (Work.EVALUATION, Work.CHECKPOINT):
            return RUN_STEP_COUNT // RUN_EVENT_INTERVAL
        return 1


@dataclass(frozen=True)
class Feature:
    """A recipe with schuss, and its baseline.

    Attributes:
        period: The step count after which the work of a step repeats.
        is_common: Most runs use it, so it is measured early.
        multiplies_matrices: A step on the large model takes seconds, so that is measured last.
    """

    recipe: Recipe
    baseline: Recipe
    baseline_name: str
    work: Work = Work.STEP
    period: int = 1
    interface_names: Collection[str] = tuple(INTERFACES)
    is_common: bool = False
    multiplies_matrices: bool = False


def make_recipe(name: str = "AdamW", **options: Any) -> Recipe:
    """Return the recipe of `schuss.<name>(model, **options)`."""
    return Recipe(partial(getattr(schuss, name), **options), uses_callback=True)


def make_peer(path: str, **options: Any) -> Recipe:
    """Return the recipe of the optimizer class at `path`, which is imported on first use."""
    return Recipe(lambda model: resolve_name(path)(model.parameters(), **options))


def compare_with_fused(recipe: Recipe, work: Work = Work.STEP) -> Feature:
    """Return a common feature whose baseline is torch's fused AdamW in the same dtype."""
    return Feature(recipe, replace(FUSED, dtype=recipe.dtype), FUSED_ADAMW, work, is_common=True)


def compare_with_plain(**options: Any) -> Feature:
    """Return a feature for AdamW's `options`, which no peer has."""
    return Feature(make_recipe(**options), PLAIN, PLAIN_NAME)


def compare_with_torch(name: str, mode: str, **options: Any) -> Feature:
    """Return a feature for the optimizer `name`, beside torch's in its fastest `mode`."""
    peer = make_peer(f"torch.optim.{name}", **options, **{mode: True})
    return Feature(make_recipe(name, **options), peer, f"torch {name} {mode}")


def compare_with_peer(name: str, path: str, **options: Any) -> Feature:
    """Return a feature for the optimizer `name`, beside the class at `path` with `options`."""
    return Feature(make_recipe(name), make_peer(path, **options), path)


def split_parameters(model: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """Return the parameters that have at least two dimensions, and the others."""
    matrices = [param for param in model.parameters() if param.ndim >= 2]
    vectors = [param for param in model.parameters() if param.ndim < 2]
    return matrices, vectors


def compare_on_matrices(name: str, build_peer: OptimizerBuilder, period: int = 1) -> Feature:
    """Return a feature in which both sides apply the matrix rule to the same weights."""

    def build_optimizer(model: nn.Module) -> Optimizer:
        matrices, vectors = split_parameters(model)
        groups = [{"params": matrices, "adamw": False}, {"params": vectors, "adamw": True}]
        return schuss.create(name, groups, model=model)

    recipe = Recipe(build_optimizer, uses_callback=True)
    return Feature(
        recipe, Recipe(build_peer), "pytorch_optimizer", period=period, multiplies_matrices=True
    )


def build_peer_muon(name: str, model: nn.Module) -> Optimizer:
    """Return pytorch_optimizer's Muon or NorMuon, with its products in float32."""
    matrices, vectors = split_parameters(model)
    groups = [{"params": matrices, "use_muon": True}, {"params": vectors, "use_muon": False}]
    optimizer = resolve_name(f"pytorch_optimizer.{name}")(groups)
    context = ExitStack()

    def enter_context(*_: Any) -> None:
        context.enter_context(Float32Products())

    optimizer.register_step_pre_hook(enter_context)
    optimizer.register_step_post_hook(lambda *_: context.close())
    return optimizer


def build_peer_with_adaptive_clipping(model: nn.Module) -> Optimizer:
    """Return torch's fused AdamW, with timm's `adaptive_clip_grad` before each step."""
    from timm.utils import adaptive_clip_grad

    def clip_gradients(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if closure := kwargs.pop("closure", None):  # Lightning runs backward in the closure.
            closure()
        adaptive_clip_grad(optimizer.param_groups[0]["params"], 0.01)

    optimizer = FUSED.build_optimizer(model)
    optimizer.register_step_pre_hook(clip_gradients)
    return optimizer


def build_peer_with_layer_decay(model: nn.Module) -> Optimizer:
    """Return torch's fused AdamW with a group for each layer's matrices and vectors."""
    return torch.optim.AdamW(schuss.param_groups(model, 1e-3, 0.01, layer_decay=0.9), fused=True)


def add_schedulers(feature: Feature) -> Feature:
    """Return `feature` with a cosine schedule on both sides."""
    schedule = schuss.schedules.cosine(RUN_STEP_COUNT)
    return replace(
        feature,
        recipe=replace(
            feature.recipe, build_scheduler=partial(schuss.Scheduler, schedule=schedule)
        ),
        baseline=replace(
            feature.baseline, build_scheduler=partial(CosineAnnealingLR, T_max=RUN_STEP_COUNT)
        ),
        baseline_name=f"{feature.baseline_name}, CosineAnnealingLR",
    )


def compare_accumulation(grad_dtype: str) -> Feature:
    """Return a feature for quantized gradients, on four micro-batches."""
    return Feature(
        replace(make_recipe(grad_dtype=grad_dtype), micro_batch_count=4),
        replace(PLAIN, micro_batch_count=4),
        PLAIN_NAME,
        Work.ITERATION,
    )


PLAIN = make_recipe()
PLAIN_NAME = "schuss AdamW"
FUSED = make_peer("torch.optim.AdamW", fused=True)

_INT8_STATE = make_recipe(state_dtype="int8")
_EMA = Feature(
    make_recipe(ema_decay=0.999),
    replace(FUSED, averaged_model_decay=0.999),
    f"{FUSED_ADAMW}, AveragedModel",
    is_common=True,
)
_SCHEDULE_FREE = compare_with_peer("ScheduleFreeAdamW", "schedulefree.AdamWScheduleFree")
_PEER_SHAMPOO = make_peer(
    "pytorch_optimizer.ScalableShampoo",
    start_preconditioning_step=1,
    preconditioning_compute_steps=10,
    block_size=1024,
    skip_preconditioning_rank_lt=2,
    use_svd=True,
)

FEATURES = {
    "AdamW": compare_with_fused(PLAIN),
    "max_grad_norm": Feature(
        make_recipe(max_grad_norm=1.0),
        replace(FUSED, max_grad_norm=1.0),
        f"{FUSED_ADAMW}, clip_grad_norm_",
        is_common=True,
    ),
    "new-process": replace(compare_with_fused(PLAIN, Work.NEW_PROCESS), interface_names=["loop"]),
    "startup": compare_with_fused(PLAIN, Work.STARTUP),
    "scheduler": add_schedulers(compare_with_fused(PLAIN)),
    "callback": Feature(
        PLAIN,
        replace(PLAIN, uses_callback=False),
        f"{PLAIN_NAME} without it",
        interface_names=["trainer", "lightning"],
        is_common=True,
    ),
    "backward_and_step": Feature(
        replace(PLAIN, backward_and_step=True), PLAIN, PLAIN_NAME, Work.ITERATION, is_common=True
    ),
    "int8-gradients": replace(compare_accumulation("int8"), is_common=True),
    "ema": _EMA,
    "ema-evaluation": replace(_EMA, work=Work.EVALUATION),
    "checkpoint": compare_with_fused(PLAIN, Work.CHECKPOINT),
    "resume": compare_with_fused(PLAIN, Work.RESUME),
    # Options.
    "layer_decay": add_schedulers(
        Feature(make_recipe(layer_decay=0.9), Recipe(build_peer_with_layer_decay), FUSED_ADAMW)
    ),
    "ema-checkpoint": replace(_EMA, work=Work.CHECKPOINT, is_common=False),
    **{
        name: replace(compare_with_fused(recipe), is_common=False)
        for name, recipe in {
            "int8-state": _INT8_STATE,
            "int4-state": make_recipe(state_dtype="int4"),
            "bfloat16": replace(PLAIN, dtype=torch.bfloat16),
            "bfloat16-int8-state": replace(_INT8_STATE, dtype=torch.bfloat16),
        }.items()
    },
    "compensated": Feature(
        replace(make_recipe(rounding="compensated"), dtype=torch.bfloat16),
        replace(make_peer("optimi.AdamW", lr=1e-3, foreach=True), dtype=torch.bfloat16),
        "optimi.AdamW",
    ),
    "cautious": Feature(
        make_recipe(cautious=True),
        make_peer("timm.optim.AdamWLegacy", caution=True, foreach=True),
        "timm AdamW with caution",
    ),
    "adaptive_clip": Feature(
        make_recipe(adaptive_clip=0.01),
        Recipe(build_peer_with_adaptive_clipping),
        f"{FUSED_ADAMW}, timm's adaptive_clip_grad",
    ),
    "skip_nonfinite": compare_with_plain(skip_nonfinite=True),
    "spike_clip": compare_with_plain(spike_clip=1.05),
    "penalties": compare_with_plain(l1=1e-6, l2=1e-4),
    "cautious_decay": compare_with_plain(cautious_decay=True),
    "max_weight_norm": compare_with_plain(max_weight_norm=10.0),
    "track_stats": compare_with_plain(track_stats=True),
    # Optimizers.
    "ScheduleFreeAdamW": _SCHEDULE_FREE,
    "schedule-free-evaluation": replace(_SCHEDULE_FREE, work=Work.EVALUATION),
    "SGD": compare_with_torch("SGD", "fused", **MOMENTUM),
    "Muon": compare_on_matrices("Muon", partial(build_peer_muon, "Muon")),
    "Lion": compare_with_peer("Lion", "pytorch_optimizer.Lion", foreach=True),
    "Adafactor": compare_with_torch("Adafactor", "foreach"),
    "LAMB": compare_with_peer("LAMB", "pytorch_optimizer.Lamb", foreach=True),
    "Prodigy": compare_with_peer("Prodigy", "prodigyopt.Prodigy"),
    "SOAP": compare_on_matrices("SOAP", make_peer("pytorch_optimizer.SOAP").build_optimizer, 10),
    "Shampoo": compare_on_matrices("Shampoo", _PEER_SHAMPOO.build_optimizer, 10),
    "NorMuon": compare_on_matrices("NorMuon", partial(build_peer_muon, "NorMuon")),
    "LARS": Feature(
        make_recipe("LARS", **MOMENTUM),
        make_peer("pytorch_optimizer.LARS", foreach=True, **MOMENTUM),
        "pytorch_optimizer.LARS",
    ),
    **{name: compare_with_torch(name, "fused") for name in ("Adam", "Adagrad")},
    **{
        name: compare_with_torch(name, "foreach")
        for name in ("RMSprop", "Adadelta", "NAdam", "RAdam", "Adamax", "ASGD", "Rprop")
    },
    **{
        name: compare_with_peer(name, f"pytorch_optimizer.{name}")
        for name in ("AdEMAMix", "ADOPT", "Adan", "StableAdamW", "CAME")
    },
}

# The baselines of these features raise an error on DTensors.
_WITHOUT_SHARDED_PEER = {
    *("compensated", "cautious", "adaptive_clip", "SGD", "Adafactor", "LAMB", "Prodigy", "SOAP"),
    *("Shampoo", "NorMuon", "LARS", "Adagrad", "Rprop", "ADOPT", "Adan", "StableAdamW", "CAME"),
}


def get_feature(name: str, interface_name: str) -> Feature:
    """Return the feature `name`. If its peer cannot run under FSDP2, plain AdamW replaces that."""
    feature = FEATURES[name]
    if interface_name == "fsdp2" and name in _WITHOUT_SHARDED_PEER:
        baseline = replace(PLAIN, dtype=feature.recipe.dtype)
        return replace(feature, baseline=baseline, baseline_name=PLAIN_NAME)
    return feature
