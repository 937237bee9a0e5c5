"""`max_grad_norm` and `skip_nonfinite`, which share the norm of all gradients."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch

from schuss.compiler.axis_mapping import AxisMapping
from schuss.compiler.graph import Graph
from schuss.compiler.partitioner import partition_scalar_graph
from schuss.compiler.program import Program
from schuss.compiler.tracing import TensorProxy
from schuss.options.base import (
    GroupValues,
    Option,
    OptionKeySpec,
    TraceContext,
    compute_clip_coefficient,
)
from schuss.rules.declaration import Rule
from schuss.rules.hyperparameters import (
    make_number_parser,
    make_optional_parser,
    make_zero_as_none_parser,
    parse_bool,
)

GRAD_NORM = "grad_norm"
SKIPPED_STEPS = "skipped_steps"
CONSECUTIVE_SKIPS = "skipped_in_a_row"


@dataclass(frozen=True)
class GlobalNorm(Option):
    """Computes the norm of all gradients, to clip them or to skip a non-finite step."""

    clips_gradients: bool
    skips_nonfinite: bool

    keys = {
        "max_grad_norm": OptionKeySpec(
            make_zero_as_none_parser(make_number_parser("(0, inf]")), "step"
        ),
        "skip_nonfinite": OptionKeySpec(make_optional_parser(parse_bool), "step"),
    }

    @classmethod
    def from_values(cls, values: GroupValues, rule: Rule) -> Self | None:
        clips = values["max_grad_norm"] is not None
        skips = clips if values["skip_nonfinite"] is None else values["skip_nonfinite"]
        return cls(clips, skips) if clips or skips else None

    def before_rule(self, step: TraceContext) -> None:
        norm = TensorProxy(
            step.graph, step.graph.add_global_reduction("norm", step.grad.index, GRAD_NORM)
        )
        if self.skips_nonfinite:
            step.skip_unless_finite(norm)
        if self.clips_gradients:
            step.grad = step.grad * compute_clip_coefficient(
                norm, step.load_hyperparameter("max_grad_norm")
            )


@cache
def build_skip_counter_program() -> Program:
    """Return the program that updates the optimizer's total and consecutive skip counts."""
    graph = Graph(torch.float64, (), AxisMapping.create_shape_agnostic(has_rows=False))
    norm = TensorProxy.create_leaf(graph, "device_scalar", GRAD_NORM)
    skip_count = TensorProxy.create_leaf(graph, "device_scalar", SKIPPED_STEPS)
    consecutive_count = TensorProxy.create_leaf(graph, "device_scalar", CONSECUTIVE_SKIPS)
    is_skipped = ~(norm < math.inf)
    counts = {
        SKIPPED_STEPS: skip_count + is_skipped,
        CONSECUTIVE_SKIPS: (consecutive_count + 1) * is_skipped,
    }
    return partition_scalar_graph(graph, {name: count.index for name, count in counts.items()})
