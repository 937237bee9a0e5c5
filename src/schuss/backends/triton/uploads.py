"""Device copies of a host table, which are reused while its contents recur."""

from collections.abc import Callable, Hashable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from schuss.backends.launcher import upload_to_device


class UploadCache:
    """Keeps the most recent uploads of one table, each under a key that determines its contents.

    Changed contents get a new tensor, because queued launches may still read the old one.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._uploads: dict[Hashable, Tensor] = {}
        self._latest: tuple[Hashable, Tensor] | None = None

    def get_or_upload(
        self, key: Hashable, build_table: Callable[[], NDArray[np.generic]], capacity: int
    ) -> Tensor:
        """Return the copy for `key`, and keep up to `capacity`. With 0, the cache is bypassed."""
        if not capacity:
            return upload_to_device(build_table(), self._device)
        # Comparing a long key is far faster than hashing it.
        if self._latest is None or self._latest[0] != key:
            if key not in self._uploads:
                if len(self._uploads) >= capacity:
                    del self._uploads[next(iter(self._uploads))]
                self._uploads[key] = upload_to_device(build_table(), self._device)
            self._latest = key, self._uploads[key]
        return self._latest[1]

    def clear(self) -> None:
        self._uploads = {}
        self._latest = None
