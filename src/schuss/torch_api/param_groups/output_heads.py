"""Selects the output heads, which get int8 state when the optimizer's `state_dtype` is "int4".

In language models, the head's state causes nearly all of the loss that int4 state adds.
"""

from collections.abc import Set

from torch import Tensor, nn

from schuss.groups.analysis_cache import cache_analysis
from schuss.groups.roles import classify_parameters, infer_roles
from schuss.runtime.parameters import ParamGroup, collect_parameters


@cache_analysis
def find_output_heads(module: nn.Module) -> set[Tensor]:
    """Return the parameters with the role "head", and the linear weights tied to an embedding."""
    uses = [(param, kind) for param, _, kind in classify_parameters(module)]
    lookup_weights = {param for param, kind in uses if kind == "lookup"}
    tied_weights = {param for param, kind in uses if kind == "linear" and param in lookup_weights}
    return tied_weights | {param for param, role in infer_roles(module).items() if role == "head"}


def select_int8_heads(
    group: ParamGroup, explicit_keys: Set[str], module: nn.Module | None
) -> set[str]:
    """Return the names of the heads in `group`, if it inherits `state_dtype="int4"`.

    Names remain valid when a wrapper replaces the parameters, as accelerate does for FSDP2.
    """
    if module is None or group["state_dtype"] != "int4" or "state_dtype" in explicit_keys:
        return set()
    heads = find_output_heads(module)
    members = collect_parameters([group])
    return {member.name for member in members if member.name and member.tensor in heads}
