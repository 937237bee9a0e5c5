"""Refuses the first step after a load if the model holds the checkpoint's average.

That happens if the model was saved in evaluation mode and the optimizer in training mode, or if
`train()` was called before the model was loaded. The training weights are then lost.
"""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from schuss._torch_internals import has_own_storage
from schuss.distributed import sharding
from schuss.runtime.binding.step_counter import parse_step_count
from schuss.state.keys import STEP
from schuss.torch_api.checkpoint import migration
from schuss.torch_api.ema.modes import ModeSwitch, interpolate_unfused, reduce_any
from schuss.torch_api.ema.swapping import holds_rounded

_SAMPLE_SIZE = 4096


@dataclass(frozen=True)
class PairCheck:
    """The check that is pending between a load and the next step."""

    checksums: list[int] | None  # From `compute_checksums`. None if the checkpoint has none.

    def check_weights(self, modes: ModeSwitch) -> None:
        # Both are collectives, so they run whatever this rank has loaded.
        equals_ema = _equals_ema(modes)
        matches_average = self._matches_average_checksum(modes)
        if (equals_ema and self.checksums is None) or matches_average:
            raise RuntimeError(
                "the model holds the average of the loaded checkpoint, and not its training "
                "weights. Save the model and the optimizer in the same mode, and load both before "
                "optimizer.train(). To train from the average, build a new optimizer and load no "
                "state into it"
            )

    def _matches_average_checksum(self, modes: ModeSwitch) -> bool:
        """Return whether a shard on any rank has the average's checksum, and none the other."""
        params = [parameter.tensor for parameter, _ in modes.iter_averaged()]
        shards = map(sharding.get_local_tensor, params)
        checksums = [_compute_checksum(shard) if self.checksums else -1 for shard in shards]
        has_average, has_training_weight = (
            any(reduce_any([checksum == saved for checksum in checksums], params))
            for saved in self.checksums or (None, None)
        )
        return has_average and not has_training_weight


def compute_checksums(modes: ModeSwitch) -> list[int]:
    """Return the checksums of one tensor's average and training weight, where they differ."""
    for parameter, source in modes.iter_averaged():
        weight = modes.read_training_weight(parameter.tensor)
        values = modes.read_state(parameter, source.key)
        if has_own_storage(weight):  # The average is elementwise, so only its sample is computed.
            weight = _sample_elements(weight)
            values = _sample_elements(values)
        if source.share is not None:
            values = interpolate_unfused(weight, values, source.share)
        average = values.to(parameter.tensor.dtype)
        checksums = [_compute_checksum(average), _compute_checksum(weight)]
        if checksums[0] != checksums[1]:
            return checksums
    return []


def save_checksums(saved: dict[str, Any], modes: ModeSwitch, pending: PairCheck | None) -> None:
    """Add to a state dict what `PairCheck` cannot find out from the state.

    That is an empty list if the training weights equal their average, and otherwise the checksums
    of an implicit average. Each rank adds those of its own shard, so that saving needs no
    collective. A distributed checkpoint keeps those of one rank, which suffices for the check.
    """
    saves_values = modes.access.group_parser.optimizer_class.implicit_average
    with suppress(TypeError, ValueError):  # Invalid state is saved as it is.
        checksums = pending.checksums if pending else compute_checksums(modes)
        if checksums is not None and (saves_values or not checksums):
            migration.put_checksums(saved["param_groups"][0], checksums)


def _sample_elements(tensor: Tensor) -> Tensor:
    """Return evenly spaced elements of `tensor`. Sampling the result again does not change it."""
    return tensor.reshape(-1)[:: tensor.numel() // _SAMPLE_SIZE | 1]


def _compute_checksum(weight: Tensor) -> int:
    if weight.is_meta or weight.numel() == 0 or not has_own_storage(weight):
        return 0
    sample = _sample_elements(weight)
    dtype = torch.complex64 if weight.is_complex() else torch.float32
    return zlib.crc32(torch.empty(sample.shape, dtype=dtype, device="cpu").copy_(sample).numpy())


def _equals_ema(modes: ModeSwitch) -> bool:
    """Return whether every weight equals its EMA, although that should lag behind it."""
    differs = []
    params = []
    for parameter, source in modes.iter_averaged():
        param = parameter.tensor
        group = modes.access.groups[parameter.group_index]
        # The first step of a warm-up may have lr=0.
        has_moved = parse_step_count(modes.access.state[param].get(STEP, 1)) > 1 and group["lr"]
        if source.share is None and has_moved and group["ema_decay"] and not param.is_meta:
            average = modes.compute_average(parameter, source)
            differs.append(not holds_rounded(sharding.get_local_tensor(param), average))
            params.append(param)
    return bool(params) and not any(reduce_any(differs, params))
