"""The parameters of an optimizer, each with its position in the groups and its name."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from schuss.compiler.tracing import TraceError
from schuss.groups import clean_name

ParamGroup = dict[str, Any]
"""An element of `optimizer.param_groups`."""
ParameterState = dict[str, Any]
"""The state of one parameter. Users may add their own keys."""
OptimizerState = MutableMapping[Any, Any]
"""`optimizer.state`: an entry for each parameter that has one."""


@dataclass(frozen=True, eq=False)
class ParameterInfo:
    """A parameter tensor, with its position in the optimizer's groups and its name."""

    tensor: Tensor
    group_index: int
    index_in_group: int
    global_index: int  # Its index among all parameters of the optimizer.
    name: str | None
    shape_ordinal: int  # Consecutive among equal shapes, for round-robin assignment to ranks.

    @cached_property
    def seed(self) -> int:
        """The seed of its rounding noise. With a name, it does not depend on the order."""
        identifier = clean_name(self.name) if self.name else str(self.global_index)
        return zlib.crc32(identifier.encode()) >> 1

    @contextmanager
    def annotate_errors(self) -> Iterator[None]:
        """Prefix this parameter's name to a TypeError or ValueError that the block raises."""
        try:
            yield
        except (TypeError, ValueError) as error:
            if type(error) in (TypeError, ValueError, TraceError):
                error.args = (f"{self}: {error}",)
            raise

    def __str__(self) -> str:
        return (
            f"parameter {self.name!r}"
            if self.name
            else f"parameter {self.index_in_group} of group {self.group_index}"
        )


def collect_parameters(groups: Sequence[Mapping[str, Any]]) -> list[ParameterInfo]:
    """Return each distinct tensor in `groups`, at its first occurrence."""
    parameters: dict[int, ParameterInfo] = {}
    ordinals = Counter[tuple[int, ...]]()
    for group_index, group in enumerate(groups):
        tensors = group["params"]
        names = group.get("param_names", ())
        for index, tensor in enumerate(tensors):
            name = names[index] if len(names) == len(tensors) else None
            if id(tensor) not in parameters:
                shape = () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
                # Each shape starts at a different ordinal, which balances the ranks.
                ordinals[shape] = 1 + (ordinals[shape] or len(ordinals))
                parameters[id(tensor)] = ParameterInfo(
                    tensor, group_index, index, len(parameters), name, ordinals[shape]
                )
    return list(parameters.values())
