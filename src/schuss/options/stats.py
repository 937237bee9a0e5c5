"""`track_stats`: the norms of each tensor's gradient, update and weight."""

from collections.abc import Mapping
from typing import Any

from schuss.compiler.graph import Graph
from schuss.options.base import Option, OptionKeySpec, TraceContext
from schuss.rules.hyperparameters import make_optional_parser, parse_bool
from schuss.state.keys import GRAD, WEIGHT

Norms = tuple[float, float, float]
"""The L2 norms of the gradient, the update and the weight."""
_GRAD = "stats.grad"
_UPDATE = "stats.update"
_WEIGHT = "stats.weight"
_SKIPPED_GRAD = "stats.skipped.grad"
_SKIPPED_WEIGHT = "stats.skipped.weight"


class TrackStats(Option):
    keys = {"track_stats": OptionKeySpec(make_optional_parser(parse_bool), "process")}

    def after_stores(self, step: TraceContext) -> None:
        graph = step.graph
        grad = step.inputs[GRAD]
        old_weight = step.inputs[WEIGHT]
        _measure_norms(
            graph, {_GRAD: grad, _UPDATE: step.weight - old_weight, _WEIGHT: step.weight}
        )
        if graph.predicate is not None:
            with graph.branch((~step.load_predicate(graph.predicate)).index):
                _measure_norms(graph, {_SKIPPED_GRAD: grad, _SKIPPED_WEIGHT: old_weight})


def _measure_norms(graph: Graph, values: Mapping[str, Any]) -> None:
    graph.measures += [
        graph.add_measure("norm", value.index, name) for name, value in values.items()
    ]


def extract_norms(scalars: Mapping[str, float], *, is_stored: bool) -> Norms | None:
    """Return the norms among a parameter's device scalars, or None if the step measured none."""
    if _GRAD not in scalars:
        return None
    if is_stored:
        return scalars[_GRAD], scalars[_UPDATE], scalars[_WEIGHT]
    return scalars[_SKIPPED_GRAD], 0.0, scalars[_SKIPPED_WEIGHT]
