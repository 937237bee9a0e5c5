"""Keeps 16-bit matrix products out of the timings: most CPUs emulate them 100 times slower."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PRODUCTS = {
    functional.linear,
    functional.conv2d,
    functional.scaled_dot_product_attention,
    torch.addmm,
    torch.baddbmm,
    torch.bmm,
    torch.mm,
}


def _is_bfloat16(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bfloat16


class Float32Products(TorchFunctionMode):
    """Computes each product of bfloat16 operands in float32, and rounds the result to bfloat16."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function not in _PRODUCTS or not any(map(_is_bfloat16, args)):
            return function(*args, **kwargs)
        output = kwargs.pop("out", None)
        result = function(*(arg.float() if _is_bfloat16(arg) else arg for arg in args), **kwargs)
        return result.bfloat16() if output is None else output.copy_(result)
