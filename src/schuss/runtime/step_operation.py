"""One entry of a step's execution list."""

from collections.abc import Callable
from typing import NamedTuple

from schuss.runtime.binding.bucket import Bucket


class StepOperation(NamedTuple):
    description: str
    bucket: Bucket | None  # None if the operation covers several buckets.
    run: Callable[[], None]  # Such as `KernelLauncher.run_kernels`, with its arguments bound.
    is_collective: bool = False  # Whether other ranks take part.
