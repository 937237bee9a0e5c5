"""Collects the weights whose gradients are complete into batches, as DistributedDataParallel does.

An update costs the host the same for one tensor as for many: on a GPU, an upload and some launches.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from schuss._torch_internals import get_local_tensors

_BATCH_COUNT = 32  # Limits the queued gradients to a small fraction of all gradients.
_MIN_BATCH_COUNT = 8  # Takes precedence over `_MIN_BATCH_ELEMENTS`.
_MIN_BATCH_ELEMENTS = 1 << 19  # A smaller batch costs more time to prepare than it saves memory.
_MAX_BATCH_ELEMENTS = 1 << 23  # Enough to keep a GPU busy while the host prepares the next batch.


class GradientQueue:
    """The queue of one backward pass. All ranks form the same batches."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        element_count = sum(map(Tensor.numel, params))
        min_elements = min(element_count // _MIN_BATCH_COUNT, _MIN_BATCH_ELEMENTS)
        batch_elements = max(element_count // _BATCH_COUNT, min_elements)
        self._batch_elements = min(batch_elements, _MAX_BATCH_ELEMENTS)
        self._batches: dict[Hashable, list[Tensor]] = defaultdict(list)
        self._element_counts: dict[Hashable, int] = defaultdict(int)

    def put(self, param: Tensor) -> list[Tensor]:
        """Add `param` to its batch. Return that batch if it is now full, or else an empty list."""
        stream = _get_stream(param)  # An update on another stream would not wait for the gradient.
        self._batches[stream].append(param)
        self._element_counts[stream] += param.numel()
        if self._element_counts[stream] < self._batch_elements:
            return []
        del self._element_counts[stream]
        return self._batches.pop(stream)


def _get_stream(param: Tensor) -> Hashable:
    (shard,) = get_local_tensors([param])
    return None if shard.is_cpu or shard.is_meta else torch.accelerator.current_stream(shard.device)
