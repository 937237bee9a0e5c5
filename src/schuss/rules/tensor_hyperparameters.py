"""Tensor-valued hyperparameters, which kernels read directly, without a device synchronization."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from schuss.backends.transfer import HostCopyQueue, is_host_readable


class _DevicePlaceholder(float):
    """A placeholder for a number on a device. It is nonzero, and equals only itself."""

    def __eq__(self, other: object) -> bool:
        return other is self

    def __ne__(self, other: object) -> bool:
        return other is not self

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "a tensor on a device"


DEVICE_PLACEHOLDER: float = _DevicePlaceholder("nan")


def find_scalar_tensors(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """Yield each one-element float tensor in `value`, with a name such as "lr" or "betas[0]"."""
    if isinstance(value, Tensor) and value.is_floating_point() and value.numel() == 1:
        yield name, value
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from find_scalar_tensors(f"{name}[{index}]", item)


def _substitute_numbers(name: str, value: object, numbers: Mapping[str, float]) -> object:
    """Return `value`, with the items that `numbers` names replaced."""
    if isinstance(value, tuple | list):
        return tuple(
            _substitute_numbers(f"{name}[{index}]", item, numbers)
            for index, item in enumerate(value)
        )
    return numbers.get(name, value)


class TensorHyperparameterValidator:
    """Validates hyperparameters on a device once their asynchronous copies to the host complete.

    With `synchronous`, it waits for each copy.
    """

    def __init__(self, parse: Callable[[str, Any], Any], *, synchronous: bool) -> None:
        self._parse = parse
        self._is_synchronous = synchronous
        self._pending_values: dict[str, HostCopyQueue[None]] = defaultdict(HostCopyQueue)

    def parse(self, key: str, value: object, tensors: Mapping[str, Tensor]) -> Any:
        """Parse `value`, with a placeholder for each of its `tensors` that the CPU cannot read."""
        placeholders = {
            name: DEVICE_PLACEHOLDER
            for name, tensor in tensors.items()
            if not is_host_readable(tensor)
        }
        if not placeholders:
            return self._parse(key, value)
        for name in placeholders:
            queue = self._pending_values[name]
            if not queue:
                queue.start_copy(tensors[name].detach().reshape(()), None)
            for number, _ in queue.pop_completed(wait=self._is_synchronous):
                self._parse(key, _substitute_numbers(key, value, placeholders | {name: number}))
        return self._parse(key, _substitute_numbers(key, value, placeholders))
