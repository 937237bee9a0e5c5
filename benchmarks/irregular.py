"""Times AdamW on 500 tensors of 64 × 64 while their gradients or options change.

python -m benchmarks.irregular
"""

import itertools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import schuss
from benchmarks.measure import CPU, TimedStep, measure_interleaved
from benchmarks.tables import describe_machine, print_table

STEADY = "steady"
FUSED = "torch's fused step, steady"
MAX_RATIO = 1.3
GradientTransform = Callable[[int, int, Tensor], Tensor | None]
GRADIENT_TRANSFORMS: dict[str, GradientTransform] = {
    STEADY: lambda step, index, grad: grad,
    "one is absent every other step": lambda step, index, grad: (
        None if index == 250 and step % 2 else grad
    ),
    "one is transposed": lambda step, index, grad: grad.T if index == 250 else grad,
    "one is sparse": lambda step, index, grad: grad.to_sparse(1) if index == 250 else grad,
    "a random half is absent": lambda step, index, grad: None if random.random() < 0.5 else grad,
}


OptionToggle = Callable[[Any, bool], None]
OPTION_TOGGLES: dict[str, OptionToggle] = {
    "cautious_decay, in a group of 10": lambda optimizer, is_enabled: optimizer.param_groups[
        0
    ].update(cautious_decay=is_enabled),
    "track_stats": lambda optimizer, is_enabled: setattr(optimizer, "track_stats", is_enabled),
}


def build_timed_step(
    build: Callable[[Any], torch.optim.Optimizer],
    transform: GradientTransform = GRADIENT_TRANSFORMS[STEADY],
    toggle: OptionToggle | None = None,
) -> TimedStep:
    """Return a step before which `transform` makes the gradients and `toggle` flips an option."""
    params = [torch.randn(64, 64, requires_grad=True) for _ in range(500)]
    optimizer = build([{"params": params[:10]}, {"params": params[10:]}] if toggle else params)
    grads = [torch.randn_like(param) for param in params]
    steps = itertools.count()

    def assign_gradients() -> None:
        step = next(steps)
        if toggle:
            toggle(optimizer, step % 2 == 1)
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            param.grad = transform(step, index, grad)

    return TimedStep(optimizer.step, assign_gradients)


def main() -> None:
    torch.set_num_threads(2)
    print(describe_machine(CPU), end="\n\n")
    timed_steps = {
        name: build_timed_step(schuss.AdamW, transform)
        for name, transform in GRADIENT_TRANSFORMS.items()
    }
    timed_steps[FUSED] = build_timed_step(lambda params: torch.optim.AdamW(params, fused=True))
    timings = measure_interleaved(timed_steps, CPU, rounds=150, warmup_rounds=20)
    rows = [
        [name, f"{1e3 * timings.get_median(name):.2f}", f"{timings.get_ratio(name, STEADY):.2f}"]
        for name in timed_steps
    ]
    print_table(["gradients", "ms", f"over {STEADY} (at most {MAX_RATIO})"], rows)

    timed_steps = {STEADY: build_timed_step(schuss.AdamW)}
    timed_steps |= {
        name: build_timed_step(schuss.AdamW, toggle=toggle)
        for name, toggle in OPTION_TOGGLES.items()
    }
    timings = measure_interleaved(timed_steps, CPU, rounds=50, warmup_rounds=4)
    rows = [
        [name, f"{1e3 * timings.get_median(name):.2f}", f"{timings.get_ratio(name, STEADY):.1f}"]
        for name in OPTION_TOGGLES
    ]
    print_table(["switched at each step", "ms", f"over {STEADY}"], rows)


if __name__ == "__main__":
    main()
