"""Checks that a step can be captured in a CUDA graph, and keeps its memory alive for replays."""

from collections.abc import Sequence

from schuss._warnings import emit_warning
from schuss.backends import transfer
from schuss.lowering.config import GroupConfig
from schuss.runtime.binding.bucket import Bucket
from schuss.runtime.parameters import ParamGroup

_RESERVED_BYTES_PER_PARAMETER = 1 << 13  # Enough for a few uploads of its kernel table row.


class CudaGraphResources:
    """Keeps alive every object whose address an optimizer's captured steps contain."""

    def __init__(self) -> None:
        self._retained: list[object] = []
        self._is_current = False

    def retain_buckets(
        self, buckets: Sequence[Bucket], configs: Sequence[GroupConfig], *other_resources: object
    ) -> None:
        """Keep the arguments alive, or raise `CaptureError` if a bucket cannot be replayed."""
        for bucket in buckets:
            device = bucket.launcher.device
            first_parameter = bucket.bindings[0].parameter
            if not bucket.launcher.capturable:
                raise transfer.CaptureError(
                    f"{first_parameter} is updated by the {bucket.launcher.backend} backend, and "
                    f"only the triton backend can be replayed. {bucket.fallback_reason}".strip()
                )
            for group_index in bucket.group_indices:
                for name, tensor in configs[group_index].tensor_scalars.items():
                    if tensor.device != device:
                        raise transfer.CaptureError(
                            f"{name} is a tensor on {tensor.device}, which replays on {device} "
                            f"would not read. Move {name} to {device}"
                        )
        self._retained += [
            *buckets,
            *(list(bucket.bindings) for bucket in buckets),
            configs,
            *other_resources,
        ]
        self._is_current = True

    def check_load_allowed(self) -> None:
        """Raise if a captured graph still uses the state tensors that a load would replace."""
        if self._is_current:
            raise RuntimeError(
                "a CUDA graph has captured this optimizer's step, and its replays would keep using "
                "the old state. Load into a new optimizer, and capture its step"
            )

    def mark_outdated(self) -> None:
        """Warn once that a captured graph no longer matches the optimizer's groups."""
        if self._is_current:
            self._is_current = False
            emit_warning(
                "schuss: param_groups changed after a CUDA graph captured the step, and replays "
                "ignore the change. Take a step, and capture the graph again"
            )


def reserve_capture_memory(parameter_count: int) -> None:
    """Reserve the pinned memory that capturing a later step will need."""
    transfer.reserve_pinned_memory(parameter_count * _RESERVED_BYTES_PER_PARAMETER)


def check_groups_capturable(groups: Sequence[ParamGroup], configs: Sequence[GroupConfig]) -> None:
    """Raise `CaptureError` if a group is not capturable, or a scheduler changes a Python number."""
    for group, config in zip(groups, configs, strict=True):
        _check_group_capturable(group, config)


def _check_group_capturable(group: ParamGroup, config: GroupConfig) -> None:
    if not config.capturable:
        raise transfer.CaptureError("the optimizer was not built with capturable=True")
    for name in config.scalars.keys() - config.tensor_scalars.keys():
        # CyclicLR and OneCycleLR write the key "max_momentum".
        is_cycled = "max_momentum" in group and name in ("momentum", "betas[0]")
        if is_cycled or f"initial_{name}" in group:
            raise transfer.CaptureError(
                f"a scheduler changes {name}, but replays would keep its current value. Give "
                f"{name} as a tensor on the weights' device"
            )
