"""Layer-wise learning rate decay with the interface of the ConvNeXt fine-tuning scripts."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

from schuss.groups import clean_name, hints
from schuss.schedules.checks import parse_float, parse_int

_logger = logging.getLogger(__name__)

# Names in the original, and in timm: `stem`, `stages.S.downsample` and `stages.S.blocks.B`.
_DOWNSAMPLING_NAME = re.compile(
    r"(?:stem|downsample_layers\.(\d+)|stages\.(\d+)\.downsample)(?:\.|$)"
)
_BLOCK_NAME = re.compile(r"stages\.(\d+)\.(?:blocks\.)?(\d+)(?:\.|$)")
_GROUPED_DEPTHS = (3, 3, 27, 3)
_GROUPED_HEAD_ID = 13
_NAMING_HINT = (
    "The ConvNeXt functions expect names that start with 'stem.', 'downsample_layers.' or "
    "'stages.'; for any other model, use schuss.param_groups(..., layer_decay=...)."
)


def get_num_layer_for_convnext_single(var_name: str, depths: Sequence[int]) -> int:
    """Return a layer id with one id per block, from 1. The head has the highest.

    A downsampling layer has the id of the next block.

    Args:
        var_name: The name of a parameter.
        depths: The number of blocks in each stage.

    >>> get_num_layer_for_convnext_single("stages.1.0.dwconv.weight", depths=[2, 2, 6, 2])
    3
    """
    location = _parse_stage_and_block(var_name, depths)
    if location is None:
        return sum(depths) + 1
    stage, block = location
    return sum(depths[:stage]) + (block or 0) + 1


def get_num_layer_for_convnext(var_name: str) -> int:
    """Return a layer id for depths 3, 3, 27, 3, with one id per three blocks.

    The stem is 0 and the head is 13.

    Args:
        var_name: The name of a parameter.

    >>> get_num_layer_for_convnext("stages.2.7.dwconv.weight")
    5
    """
    location = _parse_stage_and_block(var_name, _GROUPED_DEPTHS)
    if location is None:
        return _GROUPED_HEAD_ID
    stage, block = location
    if block is None:
        return (0, 2, 3, 12)[stage]
    return (1, 2, 3 + block // 3, 12)[stage]


def _parse_stage_and_block(var_name: str, depths: Sequence[int]) -> tuple[int, int | None] | None:
    """Return (stage, block) for a block, (stage, None) for a downsampling, or None for the head."""
    name = clean_name(var_name)
    top_level_name = name.partition(".")[0]
    if match := _BLOCK_NAME.match(name):
        stage = int(match[1])
        block = int(match[2])
    elif match := _DOWNSAMPLING_NAME.match(name):
        stage = int(match[1] or match[2] or 0)
        block = None
    elif hints.is_input(top_level_name) or top_level_name.startswith(("stages", "downsampl")):
        raise ValueError(
            f"{var_name!r} is not a ConvNeXt parameter name, and would get the learning rate of "
            f"the head. {_NAMING_HINT}"
        )
    else:
        return None
    if stage >= len(depths) or (block or 0) >= depths[stage]:
        raise ValueError(
            f"{var_name!r} is outside a model with depths {tuple(depths)}: "
            "pass the model's depths, with layer_decay_type='single'"
        )
    return stage, block


class LayerDecayValueAssigner:
    """Maps a parameter's name to its layer id, and a layer id to its learning rate factor.

    Args:
        values: The factor of each layer id: ``sum(depths) + 2`` of them, or 14 for ``"group"``.
        depths: The number of blocks in each stage.
        layer_decay_type: ``"single"`` for an id per block, ``"group"`` for one per three blocks.

    >>> assigner = LayerDecayValueAssigner([0.125, 0.25, 0.5, 1.0], depths=[1, 1])
    >>> assigner.get_scale(assigner.get_layer_id("stages.1.0.dwconv.weight"))
    0.5
    """

    def __init__(
        self,
        values: Iterable[float],
        depths: Iterable[int] = (3, 3, 27, 3),
        layer_decay_type: str = "single",
    ) -> None:
        if layer_decay_type not in ("single", "group"):
            raise ValueError(
                f"layer_decay_type must be 'single' or 'group', not {layer_decay_type!r}"
            )
        self.values = [parse_float("each of values", value) for value in values]
        self.depths = [parse_int("each of depths", depth, low=1) for depth in depths]
        self.layer_decay_type = layer_decay_type
        head_id = sum(self.depths) + 1 if layer_decay_type == "single" else _GROUPED_HEAD_ID
        if len(self.values) <= head_id:
            raise ValueError(
                f"layer ids run from 0 to {head_id} for depths {tuple(self.depths)} and "
                f"layer_decay_type={layer_decay_type!r}, so {head_id + 1} values are needed, "
                f"not {len(self.values)}"
            )

    def get_layer_id(self, var_name: str) -> int:
        """Return the layer id of a parameter.

        Args:
            var_name: The name of the parameter.
        """
        if self.layer_decay_type == "single":
            return get_num_layer_for_convnext_single(var_name, self.depths)
        return get_num_layer_for_convnext(var_name)

    def get_scale(self, layer_id: int) -> float:
        """Return the learning rate factor of a layer.

        Args:
            layer_id: A result of `get_layer_id`.
        """
        return self.values[layer_id]


def get_parameter_groups(
    model: nn.Module,
    weight_decay: float = 1e-5,
    skip_list: str | Iterable[str] = (),
    get_num_layer: Callable[[str], int] | None = None,
    get_layer_scale: Callable[[int], float] | None = None,
) -> list[dict[str, Any]]:
    """Group the trainable parameters by layer and weight decay, in order of first appearance.

    1-D tensors, names that end in ``.bias``, ``.gamma`` or ``.beta``, and names in `skip_list` get
    no weight decay. Each group's ``lr_scale`` is applied by a schuss optimizer or scheduler.

    Args:
        model: The model, wrapped or not.
        weight_decay: The weight decay of the groups that have any.
        skip_list: The names of additional parameters that get no weight decay.
        get_num_layer: A function from a parameter's name to its layer id.
        get_layer_scale: A function from a layer id to its ``lr_scale``.

    >>> [(g["name"], g["weight_decay"]) for g in get_parameter_groups(torch.nn.Linear(4, 2), 0.05)]
    [('decay', 0.05), ('no_decay', 0.0)]
    """
    weight_decay = parse_float("weight_decay", weight_decay)
    if get_layer_scale is not None and get_num_layer is None:
        raise ValueError("get_layer_scale needs get_num_layer, which maps names to layer ids")
    skipped_names = set(map(clean_name, [skip_list] if isinstance(skip_list, str) else skip_list))

    groups: dict[str, dict[str, Any]] = {}
    names_by_group: dict[str, list[str]] = {}
    layer_ids = set()
    for wrapped_name, param in model.named_parameters():
        name = clean_name(wrapped_name)
        layer = None if get_num_layer is None else get_num_layer(name)
        # Many other models have a stem too, so its id does not show that the names are ConvNeXt's.
        if not (_is_convnext_function(get_num_layer) and name.startswith("stem.")):
            layer_ids.add(layer)
        if not param.requires_grad:
            continue
        is_exempt = (
            param.ndim <= 1 or name.endswith((".bias", ".gamma", ".beta")) or name in skipped_names
        )
        group_name = "no_decay" if is_exempt else "decay"
        if layer is not None:
            group_name = f"layer_{layer}_{group_name}"
        if group_name not in groups:
            scale = get_layer_scale(layer) if get_layer_scale and layer is not None else 1.0
            groups[group_name] = {
                "params": [],
                "weight_decay": 0.0 if is_exempt else weight_decay,
                "lr_scale": scale,
                "name": group_name,
            }
        groups[group_name]["params"].append(param)
        names_by_group.setdefault(group_name, []).append(name)

    if get_layer_scale is not None and len(layer_ids) == 1:
        raise ValueError(
            f"get_num_layer put every parameter in layer {layer_ids.pop()}, so layer decay would "
            f"have no effect. {_NAMING_HINT}"
        )
    for group_name, names in names_by_group.items():
        _logger.info("%s: %s", group_name, ", ".join(names))
    return list(groups.values())


def _is_convnext_function(get_num_layer: Any) -> bool:
    """Return whether `get_num_layer` is defined in this module, or is a partial of one that is."""
    function = getattr(get_num_layer, "func", get_num_layer)
    return getattr(function, "__module__", None) == __name__
