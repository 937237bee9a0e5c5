"""The torch implementation of each operation. A value is a list of tensors, one for each slab."""

import math
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from schuss._torch_internals import get_foreach_op

Arrays = list[Tensor]

REDUCTION_IDENTITIES = {"sum": 0.0, "norm": 0.0, "max": -math.inf}
REDUCTION_COMBINERS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "norm": torch.hypot,
    "max": torch.maximum,
}

# op -> (torch name, keyword arguments). The foreach minimum and maximum are clamps, so are omitted.
_FOREACH_OPS = {
    **{op: (op, {}) for op in ("add", "sub", "mul", "div", "neg", "abs", "sqrt", "exp", "log")},
    **{f"add_{op}": (f"addc{op}", {}) for op in ("mul", "div")},
    **{f"sub_{op}": (f"addc{op}", {"value": -1}) for op in ("mul", "div")},
}
_SAME_NAME_OPS = "fmod pow minimum maximum lt le eq ne where"
ELEMENTWISE_OPS: dict[str, Callable[..., Tensor]] = {
    **{
        op: partial(getattr(torch, name), **keywords)
        for op, (name, keywords) in _FOREACH_OPS.items()
    },
    **{op: getattr(torch, op) for op in _SAME_NAME_OPS.split()},
    **{op: getattr(torch, f"bitwise_{op}") for op in ("and", "or", "xor")},
    "tame": partial(torch.nan_to_num, nan=math.nan, posinf=math.inf, neginf=-math.inf),
    "shl": torch.bitwise_left_shift,
    "sar": torch.bitwise_right_shift,  # arithmetic shift
}


def apply_elementwise(op: str, args: list[Arrays], outputs: Arrays | None) -> Arrays:
    """Apply `op` to each slab, in one foreach call if possible. `outputs` may be one of `args`."""
    if op in _FOREACH_OPS and len(args[0]) > 1 and (outputs is None or outputs is args[0]):
        name, keywords = _FOREACH_OPS[op]
        results = get_foreach_op(name, in_place=outputs is not None)(*args, **keywords)
        return outputs or list(results)
    function = ELEMENTWISE_OPS[op]
    if outputs is None:
        return list(map(function, *args))
    return [
        function(*operands, out=output) for output, *operands in zip(outputs, *args, strict=True)
    ]


def view_upper_half(x: Tensor) -> Tensor:
    """Return an int16 view of the upper 16 bits of each 32-bit element."""
    return x.unsqueeze(-1).view(torch.int16).select(-1, int(sys.byteorder == "little"))


def unpack_uint4(pairs: Tensor, width: int) -> Tensor:
    """Unpack two 4-bit values from each byte, low nibble first, into `width` int32 columns."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)[..., :width].int()


def pack_uint4(x: Tensor) -> Tensor:
    """Pack adjacent pairs of 4-bit values into bytes, low nibble first."""
    pairs = x[..., ::2].to(torch.uint8, memory_format=torch.contiguous_format)
    pairs[..., : x.shape[-1] // 2].add_(x[..., 1::2].to(torch.uint8), alpha=16)
    return pairs


def reduce_dims(kind: str, x: Tensor, dims: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Compute the "sum", "max" or "norm" of `x` over `dims` in `dtype`, with keepdim=True."""
    if kind == "sum":
        return x.sum(dims, keepdim=True, dtype=dtype)
    if kind == "max":
        return x.amax(dims, keepdim=True).to(dtype)
    if dtype == torch.float64:
        return x.to(dtype).square().sum(dims, keepdim=True).sqrt()
    # Scaled, because the square of a finite float32 can overflow.
    scale = x.abs().amax(dims, keepdim=True).clamp(2.0**-126, 2.0**126)
    return (x / scale).square().sum(dims, keepdim=True).sqrt() * scale
