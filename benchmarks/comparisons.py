"""The optimizer implementations that are benchmarked, and schuss's target time ratios."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

import schuss

StepFunction = Callable[[], object]
FUSED_SGD = "torch SGD fused"
FUSED_ADAMW = "torch AdamW fused"
MEMORY_FLOOR = "memory floor"
PYTORCH_OPTIMIZER = "pytorch_optimizer"
DEEPSPEED = "deepspeed.ops.adam.DeepSpeedCPUAdam"
LARGE_LISTS = ("resnet50", "gpt2")


@dataclass(frozen=True)
class Implementation:
    """An optimizer to time. `build` takes the parameters and returns the step function.

    The role "reference" marks a baseline that runs another algorithm, and is thus not a peer.
    """

    build: Callable[[list[Tensor]], StepFunction]
    dtype: torch.dtype = torch.float32
    slow_to_compile: bool = False
    role: Literal["schuss", "peer", "reference"] = "peer"


@dataclass(frozen=True)
class Target:
    """An upper bound on the time of the implementation `name` over that of `baseline`."""

    baseline: str
    max_ratio: float
    shape_lists: tuple[str, ...] = LARGE_LISTS
    name: str = "schuss"


@dataclass(frozen=True)
class Comparison:
    """Implementations that are timed together, by label, and their targets."""

    implementations: dict[str, Implementation]
    targets: list[Target] = field(default_factory=list)


def make_implementation(
    path: str, dtype: torch.dtype = torch.float32, slow: bool = False, **hyperparameters: Any
) -> Implementation:
    """Return the optimizer class with the dotted `path`, which is imported on first use."""
    module_name, _, class_name = path.rpartition(".")

    def build(params: list[Tensor]) -> StepFunction:
        optimizer = getattr(importlib.import_module(module_name), class_name)(
            params, **hyperparameters
        )
        getattr(optimizer, "train", list)()
        return optimizer.step

    return Implementation(build, dtype, slow, "schuss" if module_name == "schuss" else "peer")


def make_compiled(implementation: Implementation) -> Implementation:
    """Return `implementation` with its step wrapped in `torch.compile`."""
    return Implementation(
        lambda params: torch.compile(implementation.build(params)), slow_to_compile=True
    )


class MemoryFloor(schuss.Optimizer):
    """Has the memory traffic of a rule with `state_count` states, and minimal arithmetic."""

    states = {name: schuss.State(when=f"with_{name}") for name in "abcd"}

    def __init__(self, params: list[Tensor], state_count: int) -> None:
        super().__init__(
            params, {"lr": 1.0} | {f"with_{name}": name in "abcd"[:state_count] for name in "abcd"}
        )

    @staticmethod
    def rule(w, g, a, b, c, d, *, lr, with_a, with_b, with_c, with_d):
        # The addition keeps the compiler from eliminating the store.
        states = dict(a=a, b=b, c=c, d=d)
        new_states = {name: None if state is None else state + g for name, state in states.items()}
        return schuss.Update(g, **new_states)


def make_memory_floor(state_count: int) -> Implementation:
    """Return a `MemoryFloor` as a reference implementation."""
    return Implementation(lambda params: MemoryFloor(params, state_count).step, role="reference")


def make_reference(name: str) -> Implementation:
    """Return the baseline `name` as a reference implementation."""
    return replace(BASELINES[name], role="reference")


def build_schedule_free(params: list[Tensor]) -> StepFunction:
    """Return the step of the schedulefree package's AdamW."""
    optimizer = importlib.import_module("schedulefree").AdamWScheduleFree(params)
    optimizer.train()
    return optimizer.step


def make_torch_variants(
    name: str, fused: bool, **hyperparameters: Any
) -> dict[str, Implementation]:
    """Return the default, foreach and optionally fused variants of `torch.optim.<name>`."""
    modes = {"default": {}, "foreach": {"foreach": True}} | (
        {"fused": {"fused": True}} if fused else {}
    )
    return {
        f"torch {name} {mode}": make_implementation(
            f"torch.optim.{name}", **hyperparameters, **mode_options
        )
        for mode, mode_options in modes.items()
    }


def make_rule_comparison(
    name: str,
    state_count: int,
    peers: dict[str, Implementation],
    *,
    uses_norms: bool = False,
    **hyperparameters: Any,
) -> Comparison:
    """Compare a rule with `peers`, its memory floor, and a fused step of equal traffic."""
    implementations = {
        "schuss": make_implementation(f"schuss.{name}", **hyperparameters),
        MEMORY_FLOOR: make_memory_floor(state_count),
        **peers,
    }
    if baseline := {1: FUSED_SGD, 2: FUSED_ADAMW}.get(state_count):
        implementations.setdefault(baseline, make_reference(baseline))
    return Comparison(implementations, [] if uses_norms else [Target(MEMORY_FLOOR, 1.1)])


def build_manual_stats_step(params: list[Tensor]) -> StepFunction:
    """Return an AdamW step that computes the norms of `track_stats` with foreach operations."""
    optimizer, previous_weights = schuss.AdamW(params), [param.detach().clone() for param in params]

    @torch.no_grad()
    def step() -> None:
        torch._foreach_norm([param.grad for param in params if param.grad is not None])
        torch._foreach_copy_(previous_weights, params)
        optimizer.step()
        torch._foreach_sub_(previous_weights, params)
        torch._foreach_norm([*previous_weights, *params])

    return step


def build_torch_clip_and_ema_step(params: list[Tensor]) -> StepFunction:
    """Return a step of clipping, fused AdamW and an EMA, built from torch's operations."""
    optimizer, average = torch.optim.AdamW(params, fused=True), [p.detach().clone() for p in params]

    @torch.no_grad()
    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_lerp_(average, params, 0.001)

    return step


def make_grouped_adamw(group_count: int) -> Implementation:
    """Return AdamW with `group_count` groups, whose learning rates change at every step."""

    def build(params: list[Tensor]) -> StepFunction:
        groups = [
            {"params": params[index::group_count], "lr_mult": 0.95**index}
            for index in range(group_count)
        ]
        optimizer = schuss.AdamW(groups)

        def step() -> None:
            for group in optimizer.param_groups:
                group["lr"] *= 0.999
            optimizer.step()

        return step

    return Implementation(build, role="schuss")


MOMENTUM = dict(lr=1e-3, momentum=0.9)
LION = dict(lr=1e-4, weight_decay=0.01)
BASELINES = {
    FUSED_SGD: make_implementation("torch.optim.SGD", fused=True, **MOMENTUM),
    FUSED_ADAMW: make_implementation("torch.optim.AdamW", fused=True),
}
BF16 = torch.bfloat16
COMPARISONS = {
    "Lion": make_rule_comparison(
        "Lion",
        1,
        {
            "lion-pytorch": make_implementation("lion_pytorch.Lion", **LION),
            "lion-pytorch foreach": make_implementation("lion_pytorch.foreach.Lion", **LION),
            "pytorch_optimizer": make_implementation(
                "pytorch_optimizer.Lion", foreach=False, **LION
            ),
            "pytorch_optimizer foreach": make_implementation(
                "pytorch_optimizer.Lion", foreach=True, **LION
            ),
            "torch.compile": make_compiled(make_implementation("lion_pytorch.Lion", **LION)),
            "DeepSpeed": make_implementation(
                "deepspeed.ops.lion.DeepSpeedCPULion", slow=True, **LION
            ),
        },
        **LION,
    ),
    "SGD": make_rule_comparison("SGD", 1, make_torch_variants("SGD", True, **MOMENTUM), **MOMENTUM),
    "RMSprop": make_rule_comparison("RMSprop", 1, make_torch_variants("RMSprop", False)),
    "Adagrad": make_rule_comparison("Adagrad", 1, make_torch_variants("Adagrad", True)),
    "Adadelta": make_rule_comparison("Adadelta", 2, make_torch_variants("Adadelta", False)),
    "Adam": make_rule_comparison("Adam", 2, make_torch_variants("Adam", True)),
    "AdamW": make_rule_comparison(
        "AdamW",
        2,
        {
            **make_torch_variants("AdamW", True),
            "torch.compile": make_compiled(make_implementation("torch.optim.AdamW")),
            "DeepSpeed": make_implementation(DEEPSPEED, slow=True),
        },
    ),
    "LARS": make_rule_comparison(
        "LARS",
        1,
        {
            "pytorch_optimizer": make_implementation(
                "pytorch_optimizer.LARS", foreach=False, **MOMENTUM
            ),
            "pytorch_optimizer foreach": make_implementation(
                "pytorch_optimizer.LARS", foreach=True, **MOMENTUM
            ),
        },
        uses_norms=True,
        **MOMENTUM,
    ),
    "LAMB": make_rule_comparison(
        "LAMB",
        2,
        {
            "pytorch_optimizer": make_implementation("pytorch_optimizer.Lamb", foreach=False),
            "pytorch_optimizer foreach": make_implementation(
                "pytorch_optimizer.Lamb", foreach=True
            ),
            "torch.compile": make_compiled(
                make_implementation("pytorch_optimizer.Lamb", foreach=False)
            ),
        },
        uses_norms=True,
    ),
    "AdEMAMix": make_rule_comparison(
        "AdEMAMix",
        3,
        {"pytorch_optimizer": make_implementation("pytorch_optimizer.AdEMAMix", foreach=False)},
    ),
    **{
        name: make_rule_comparison(
            name, 1 if name == "ASGD" else 2, make_torch_variants(name, False)
        )
        for name in ("NAdam", "RAdam", "Adamax", "ASGD", "Rprop")
    },
    **{
        name: make_rule_comparison(
            name,
            states,
            {PYTORCH_OPTIMIZER: make_implementation(f"{PYTORCH_OPTIMIZER}.{name}")},
            uses_norms=uses_norms,
        )
        for name, states, uses_norms in (
            ("ADOPT", 2, False),
            ("Adan", 4, False),
            ("StableAdamW", 2, True),
            ("CAME", 1, True),
        )
    },
    "Adafactor": Comparison(
        {
            "schuss": make_implementation("schuss.Adafactor"),
            FUSED_ADAMW: make_reference(FUSED_ADAMW),
            **make_torch_variants("Adafactor", False),
            "torch.compile": make_compiled(make_implementation("torch.optim.Adafactor")),
        },
    ),
    "Prodigy": Comparison(
        {
            "schuss": make_implementation("schuss.Prodigy"),
            "prodigyopt": make_implementation("prodigyopt.Prodigy"),
        },
        [Target("prodigyopt", 0.5)],
    ),
    "clip+average": Comparison(
        {
            "schuss": make_implementation("schuss.AdamW", max_grad_norm=1.0, ema_decay=0.999),
            "torch assembled": Implementation(build_torch_clip_and_ema_step),
        },
        [Target("torch assembled", 1 / 1.3), Target("torch assembled", 1 / 3, ("small",))],
    ),
    "groups": Comparison(
        {"schuss": make_grouped_adamw(32), "one group": make_grouped_adamw(1)},
        [Target("one group", 1.05, ("resnet50",)), Target("one group", 1.1, ("small",))],
    ),
    "low-precision": Comparison(
        {
            "int8 state": make_implementation("schuss.AdamW", state_dtype="int8"),
            "bfloat16": make_implementation("schuss.AdamW", BF16),
            "bfloat16 compensated": make_implementation(
                "schuss.AdamW", BF16, rounding="compensated"
            ),
            "bfloat16, int8 state": make_implementation("schuss.AdamW", BF16, state_dtype="int8"),
            "bfloat16, int4 state": make_implementation("schuss.AdamW", BF16, state_dtype="int4"),
            FUSED_ADAMW: BASELINES[FUSED_ADAMW],
            "torch AdamW fused, bfloat16": make_implementation(
                "torch.optim.AdamW", BF16, fused=True
            ),
            "DeepSpeed": make_implementation(DEEPSPEED, slow=True),
            "DeepSpeed, bfloat16": make_implementation(DEEPSPEED, BF16, slow=True),
            "bitsandbytes 8-bit": make_implementation("bitsandbytes.optim.AdamW8bit"),
            "optimi bfloat16": make_implementation("optimi.AdamW", BF16, lr=1e-3, foreach=False),
            "optimi bfloat16 foreach": make_implementation(
                "optimi.AdamW", BF16, lr=1e-3, foreach=True
            ),
        },
        [
            Target(FUSED_ADAMW, 1.0, name="int8 state"),
            *(Target("bfloat16", 1.3, ("lora",), f"bfloat16, int{n} state") for n in (8, 4)),
        ],
    ),
    "ScheduleFreeAdamW": make_rule_comparison(
        "ScheduleFreeAdamW", 2, {"schedulefree": Implementation(build_schedule_free)}
    ),
    "watching": Comparison(
        {
            "plain": make_implementation("schuss.AdamW"),
            "track_stats": make_implementation("schuss.AdamW", track_stats=True),
            "stats by hand": Implementation(build_manual_stats_step, role="reference"),
            "between averages": make_implementation(
                "schuss.AdamW", ema_decay=0.999, ema_every=10**6
            ),
        },
        [Target("plain", 1.1, ("resnet50",), name) for name in ("track_stats", "between averages")],
    ),
}

# The strictest targets, each with the name of its comparison.
HEADLINE_TARGETS = [
    ("Lion", Target(FUSED_SGD, 0.9)),
    ("AdamW", Target(FUSED_ADAMW, 0.9)),
    ("LARS", Target(FUSED_SGD, 1.15)),
    ("LAMB", Target(FUSED_ADAMW, 1.2)),
    ("Adafactor", Target(FUSED_ADAMW, 1.0)),
    ("low-precision", Target(FUSED_ADAMW, 0.5, name="bfloat16")),
    ("low-precision", Target(FUSED_ADAMW, 0.67, name="bfloat16, int8 state")),
    ("low-precision", Target(FUSED_ADAMW, 0.67, name="bfloat16, int4 state")),
]
for name, target in HEADLINE_TARGETS:
    COMPARISONS[name].targets.append(target)
COMPARISONS["AdamW"].targets.extend(
    [
        Target(FUSED_ADAMW, 0.2, ("small",)),
        Target(FUSED_ADAMW, 0.9, ("lora",)),
    ]
)
