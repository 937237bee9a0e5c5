"""Supports torch's random functions in a rule, without using torch's global generator.

All randomness derives from `Graph.generate_random_bits`. Kernels compute uniform and normal
samples, per element or per tensor. Any other random function is an extern call, seeded from those
bits.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from schuss._torch_internals import DispatchMode
from schuss.compiler.axis_mapping import ALL_DIMS
from schuss.compiler.decompositions import Decomposition, ProxyOrNumber
from schuss.compiler.node_proxy import NodeProxy

_SQRT_HALF_BITS = 0x3F3504F3  # √½ as a float32


def _generate_bits(like: NodeProxy) -> tuple[NodeProxy, NodeProxy]:
    return like.graph.generate_random_bits(like.axes)


def _sample_uniform(like: NodeProxy) -> NodeProxy:
    """Sample from [0, 1), with 24 random bits in a float32 graph and 53 in a float64 graph."""
    dtype = like.graph.get_compute_dtype(like.axes)
    high_bits, low_bits = _generate_bits(like)
    sample = (high_bits >> 8).cast(dtype) * 2.0**-24
    if like.graph.dtype == torch.float64:
        return sample + (low_bits >> 3).cast(dtype) * 2.0**-53
    return sample


def _sample_normal(like: NodeProxy) -> NodeProxy:
    """Sample from the standard normal distribution, by the Box-Muller transform.

    The logarithm and the sine are series, which vectorize and give the same bits on every backend.
    """
    dtype = like.graph.get_compute_dtype(like.axes)
    radius_bits, angle_bits = _generate_bits(like)
    term_count = 6 if dtype == torch.float32 else 11
    # The radius comes from u = mantissa · 2^(exponent − 31), with a mantissa in [√½, √2).
    odd_integer = (radius_bits >> 1) | 1
    exponent = (odd_integer.cast(torch.float32).bitcast(torch.int32) - _SQRT_HALF_BITS) >> 23
    unscaled = odd_integer.cast(dtype)
    mantissa = unscaled * ((127 - exponent) << 23).bitcast(torch.float32).cast(dtype)
    ratio = mantissa.apply("div", mantissa - 1, mantissa + 1)  # log(mantissa) = 2 artanh(ratio)
    angle = angle_bits.cast(dtype) * (math.pi / 2**32)
    artanh_series: ProxyOrNumber = 0.0
    sine_series: ProxyOrNumber = 1.0
    for n in range(2 * term_count - 1, 0, -2):
        artanh_series = 1 / n + ratio * ratio * artanh_series
        sine_series = 1 - angle * angle * (1 / ((n + 1) * (n + 2))) * sine_series
    negative_log = (31 - exponent).cast(dtype) * math.log(2) - 2 * ratio * artanh_series
    radius = like.apply("sqrt", 2 * negative_log)
    return radius * (angle * sine_series)


def _make_like_function(sample: Callable[[NodeProxy], NodeProxy]) -> Decomposition:
    """Return the decomposition of a `*_like` function, for elementwise and scalar floats."""

    def decompose(x: NodeProxy) -> NodeProxy | None:
        if (x.axes & ALL_DIMS) in (0, ALL_DIMS) and x.dtype.is_floating_point:
            return sample(x).broadcast(x.axes)
        return None

    return decompose


def _dropout(x: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Express dropout with `rand_like`, because torch's GPU kernel takes no generator."""
    return torch.where(torch.rand_like(x) < p, 0.0, x / (1 - x.lift(p))) if training else x


RANDOM_DECOMPOSITIONS: dict[Callable[..., object], Decomposition] = {
    torch.rand_like: _make_like_function(_sample_uniform),
    torch.randn_like: _make_like_function(_sample_normal),
    torch.nn.functional.dropout: _dropout,
}
"""The decompositions of torch's random functions."""


class SeededRandomMode(DispatchMode):
    """Gives a private generator to every random operation that is called without one."""

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}
        self.has_sampled = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags or kwargs.get("generator") is not None:
            return op(*args, **kwargs)
        self.has_sampled = True
        devices = (arg.device for arg in args if isinstance(arg, Tensor))
        device = torch.device(kwargs.get("device") or next(devices, "cpu"))
        if device.type == "meta":
            return op(*args, **kwargs)
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return op.overloadpacket(*args, **kwargs | {"generator": self._generators[device]})


def add_seed_argument[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap `function` so that it takes a seed first, and runs under `SeededRandomMode`."""

    @wraps(function)
    def call_with_seed(seed: int, *args: object, **kwargs: object) -> Result:
        with SeededRandomMode(seed):
            return function(*args, **kwargs)

    return call_with_seed
