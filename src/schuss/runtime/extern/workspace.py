"""The temporary memory of one step's extern calls, allocated before anything is modified."""

from collections import Counter
from collections.abc import Hashable

import torch
from torch import Tensor

_ALIGNMENT_BYTES = 256


def align_size(byte_count: int) -> int:
    return -(-byte_count // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


class Workspace:
    """One buffer for each device, divided into regions. Users of a region must run one at a time.

    It exists only during a step, so the forward pass can use the same memory for activations.
    """

    def __init__(self) -> None:
        self._region_sizes: dict[torch.device, dict[Hashable, int]] = {}
        self._headroom_bytes: Counter[torch.device] = Counter()
        self._regions: dict[tuple[torch.device, Hashable], Tensor] = {}

    def reserve_region(self, device: torch.device, key: Hashable, byte_count: int) -> None:
        """Make the region `key` at least `byte_count` bytes large."""
        sizes = self._region_sizes.setdefault(device, {})
        sizes[key] = max(sizes.get(key, 0), align_size(byte_count))

    def reserve_headroom(self, device: torch.device, byte_count: int) -> None:
        """Require `byte_count` further free bytes, for calls that allocate their own results."""
        self._headroom_bytes[device] = max(self._headroom_bytes[device], align_size(byte_count))

    def count_bytes(self) -> Counter[torch.device]:
        """Return the memory that a step needs on each device, with the headroom."""
        region_bytes = {device: sum(sizes.values()) for device, sizes in self._region_sizes.items()}
        return Counter(region_bytes) + self._headroom_bytes

    def allocate(self) -> None:
        """Allocate all regions, and raise now if they or the headroom do not fit."""
        for device, sizes in self._region_sizes.items():
            memory = torch.empty(sum(sizes.values()), dtype=torch.uint8, device=device)
            for key, region in zip(sizes, memory.split_with_sizes([*sizes.values()]), strict=True):
                self._regions[device, key] = region
        for device, byte_count in self._headroom_bytes.items():
            torch.empty(byte_count, dtype=torch.uint8, device=device)  # The allocator caches it.

    def get_region(self, device: torch.device, key: Hashable) -> Tensor:
        return self._regions[device, key]

    def release(self) -> None:
        self._regions = {}
