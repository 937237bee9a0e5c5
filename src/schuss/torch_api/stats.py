"""The result of `Optimizer.stats()`: each tensor's norms in one step, in layer order."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from schuss.options.stats import Norms, TrackStats, extract_norms
from schuss.runtime.parameters import ParameterInfo
from schuss.runtime.step_result import StepResult
from schuss.torch_api.tables import Column, Table


@dataclass(frozen=True)
class TensorStats:
    """L2 norms, over all shards. `stats["grad_norm"]` is the same as `stats.grad_norm`."""

    grad_norm: float
    """The norm of the gradient, before clipping and penalties."""
    update_norm: float
    """The norm of the weight's change, including decay, before it is rounded to 16 bits."""
    weight_norm: float
    """The norm of the weight after the step."""
    layer: int | None
    """The layer index that `layer_decay` would use, if the optimizer was given a module."""
    shape: tuple[int, ...]

    @property
    def ratio(self) -> float:
        """`update_norm / weight_norm`."""
        if self.weight_norm == 0:
            return math.inf if self.update_norm else 0.0
        return self.update_norm / self.weight_norm

    def __getitem__(self, key: str) -> float:
        if key not in ("grad_norm", "update_norm", "weight_norm", "ratio"):
            raise KeyError(key)
        return float(getattr(self, key))


def collect_norms(step_result: StepResult) -> list[tuple[ParameterInfo, Norms]]:
    """Return the norms that the last step measured. This synchronizes with the device."""
    if not any(static.get_option(TrackStats) for static in step_result.static_configs):
        raise RuntimeError(
            "the last step recorded no norms: pass track_stats=True, or set optimizer.track_stats "
            "before the step"
        )
    return [
        (parameter, norms)
        for parameter, scalars, is_stored in step_result.iter_parameter_metrics()
        if (norms := extract_norms(scalars, is_stored=is_stored))
    ]


class Stats(Table, Mapping[str, TensorStats]):
    """The stats of each tensor that had a gradient, by name. Print it, or use `schuss.plot`."""

    def __init__(
        self, measurements: Iterable[tuple[ParameterInfo, Norms]], layers: Mapping[Tensor, int]
    ) -> None:
        module_order = {
            tensor: (layer, index) for index, (tensor, layer) in enumerate(layers.items())
        }

        def get_sort_key(measurement: tuple[ParameterInfo, Norms]) -> tuple[float, ...]:
            parameter, _ = measurement
            return *module_order.get(parameter.tensor, (math.inf, 0)), parameter.global_index

        self._rows: dict[str, TensorStats] = {}
        for parameter, (grad_norm, update_norm, weight_norm) in sorted(
            measurements, key=get_sort_key
        ):
            positional_name = f"group_{parameter.group_index}.{parameter.index_in_group}"
            name = parameter.name or positional_name
            if name in self._rows:
                name = f"{name} ({positional_name})"
            self._rows[name] = TensorStats(
                grad_norm=grad_norm,
                update_norm=update_norm,
                weight_norm=weight_norm,
                layer=layers.get(parameter.tensor),
                shape=tuple(parameter.tensor.shape),
            )

    def __getitem__(self, name: str) -> TensorStats:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def _build_columns(self) -> list[Column]:
        rows = list(self.values())
        previous_layers = [None, *(row.layer for row in rows)]
        layer_labels = [
            "" if row.layer in (None, previous_layers[index]) else str(row.layer)
            for index, row in enumerate(rows)
        ]
        norm_fields = {"gradient": "grad_norm", "update": "update_norm", "weight": "weight_norm"}
        are_finite = (all(math.isfinite(row[key]) for key in norm_fields.values()) for row in rows)
        return [
            Column("layer", ">", layer_labels),
            Column("tensor", "<", list(self)),
            *(
                Column(header, ">", [f"{row[key]:.2e}" for row in rows])
                for header, key in (norm_fields | {"ratio": "ratio"}).items()
            ),
            Column("", "<", ["" if is_finite else "not finite" for is_finite in are_finite]),
        ]
