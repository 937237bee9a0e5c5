"""Counts the memory traffic, operations and scratch memory of the torch backend.

    python -m benchmarks.traffic

Steps run on the meta device, so these are counts and not times, and no accelerator is needed.
"""

import math
import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import schuss
from benchmarks.shapes import SHAPE_LISTS, Shapes
from benchmarks.tables import print_table

OptimizerBuilder = Callable[[list[Tensor]], torch.optim.Optimizer]

_ADAMW = partial(schuss.AdamW, backend="torch")
_FOREACH = partial(torch.optim.AdamW, foreach=True)
STEPS: dict[str, tuple[OptimizerBuilder, torch.dtype]] = {
    "AdamW": (_ADAMW, torch.float32),
    "torch's foreach AdamW": (_FOREACH, torch.float32),
    "AdamW, bfloat16": (_ADAMW, torch.bfloat16),
    "torch's foreach AdamW, bfloat16": (_FOREACH, torch.bfloat16),
    "AdamW, clipped": (partial(_ADAMW, max_grad_norm=1.0), torch.float32),
    "Lion": (partial(schuss.Lion, weight_decay=0.1, backend="torch"), torch.float32),
}


class Traffic(TorchDispatchMode):
    """Counts the operations on one type of device, except for views and empty allocations."""

    def __init__(self, device_type: str = "meta") -> None:
        super().__init__()
        self._device_type = device_type
        self.operations = 0
        self.unrolled = 0  # with a foreach operation counted once for each tensor
        self.moved = 0  # bytes read and written
        self.scratch = 0  # peak allocated bytes
        self._allocated_bytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        name = operation.overloadpacket.__name__
        if operation.is_view or not self._find_tensors(args, kwargs, result):
            return result
        written = self._find_tensors(args[0] if name.endswith("_") else result)
        input_storages = {tensor.untyped_storage() for tensor in self._find_tensors(args, kwargs)}
        for storage in {tensor.untyped_storage() for tensor in written} - input_storages:
            self._track_allocation(storage)
        if "empty" not in name:
            read = self._find_tensors(
                args[1:] if name.endswith(("copy_", "fill_", "zero_")) else args
            )
            self.operations += 1
            self.unrolled += len(written) if "foreach" in name else 1
            self.moved += sum(tensor.nbytes for tensor in read + written)
        return result

    def _find_tensors(self, *values: object) -> list[Tensor]:
        tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
        return [tensor for tensor in tensors if tensor.device.type == self._device_type]

    def _track_allocation(self, storage: torch.UntypedStorage) -> None:
        self._allocated_bytes += storage.nbytes()
        self.scratch = max(self.scratch, self._allocated_bytes)
        weakref.finalize(storage, self._track_release, storage.nbytes())

    def _track_release(self, size: int) -> None:
        self._allocated_bytes -= size


def count_traffic(build: OptimizerBuilder, dtype: torch.dtype, shapes: Shapes) -> Traffic:
    """Return the counts of the second step, which allocates no state."""
    params = [torch.empty(s, dtype=dtype, device="meta", requires_grad=True) for s in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer = build(params)
    optimizer.step()
    with Traffic() as traffic:
        optimizer.step()
    return traffic


def main() -> None:
    for model in ("resnet50", "gpt2"):
        shapes = SHAPE_LISTS[model]()
        rows = []
        for name, (build, dtype) in STEPS.items():
            traffic = count_traffic(build, dtype, shapes)
            bytes_per_element = traffic.moved / sum(map(math.prod, shapes))
            values = (
                bytes_per_element,
                traffic.operations,
                traffic.unrolled,
                traffic.scratch / 2**20,
            )
            rows.append([name, *(f"{value:,.0f}" for value in values)])
        print_table([model, "bytes an element", "operations", "unrolled", "scratch MiB"], rows)


if __name__ == "__main__":
    main()
