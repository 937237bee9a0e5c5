"""Puts other values into the weights, such as their average. Ctrl-C cannot leave half of that."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from schuss._torch_internals import clear_autocast_cache, has_own_storage
from schuss.distributed import sharding
from schuss.runtime.interrupts import SigintBlocker
from schuss.torch_api import wrappers

_CACHE_LINE_BYTES = 64


def set_weights(weights: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy each value into its parameter, and drop the copies cached by FSDP2 and autocast."""
    moved = []
    with SigintBlocker(), torch.no_grad():
        try:
            for param, value in weights:
                sharding.get_local_tensor(param).copy_(sharding.get_local_tensor(value))
                moved.append(param)
        finally:
            wrappers.drop_gathered_copies(moved)
            clear_autocast_cache()


def iter_copies(weights: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield a copy of each of `weights`. The copies in CPU memory are freed only together.

    The page faults of a new CPU tensor take several times as long as filling it. So these copies
    share one NumPy allocation, for which NumPy requests huge pages.
    """
    byte_counts = list(map(_count_pooled_bytes, weights))
    pool = np.empty(sum(byte_counts), np.uint8)
    offset = 0
    for weight, byte_count in zip(weights, byte_counts, strict=True):
        if byte_count:
            copy = torch.frombuffer(pool, dtype=weight.dtype, count=weight.numel(), offset=offset)
            copy[:] = weight.detach().view(-1)
            yield copy.view(weight.shape)
        else:
            yield weight.detach().clone()
        offset += byte_count


def _count_pooled_bytes(weight: Tensor) -> int:
    """Return the padded size of a plain contiguous CPU tensor, and 0 for any other tensor."""
    if type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.is_contiguous():
        return weight.nbytes + -weight.nbytes % _CACHE_LINE_BYTES
    return 0


def are_equal(weight: Tensor, values: Tensor) -> bool:
    """Return whether copying `values` into `weight` would change nothing. NaN equals NaN."""
    if weight.is_meta:
        return True
    if not has_own_storage(weight):
        # A quantized weight may round stochastically, so allow twice the error of one copy.
        error = (_to_plain(weight.clone().copy_(values)) - _to_plain(values)).abs()
        difference = (_to_plain(weight) - _to_plain(values)).abs()
        return weight.numel() == 0 or bool(difference.max() <= 2 * error.max())
    copied = values.to(weight)
    if torch.equal(weight, copied):  # This needs no temporaries, but is False for NaN.
        return True
    return bool(((weight == copied) | ((weight != weight) & (copied != copied))).all())


def holds_rounded(weight: Tensor, values: Tensor) -> bool:
    """Return whether `weight` equals `values`, possibly after being saved in 16 bits."""
    expected = values.to(weight.dtype)
    dtypes = [weight.dtype] + ([] if weight.is_complex() else [torch.bfloat16, torch.float16])
    return any(are_equal(weight, expected.to(dtype)) for dtype in dtypes)


def _to_plain(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def holds_renormalized(weight: Tensor, values: Tensor) -> bool:
    """Return whether `weight` is `values` with some rows scaled down to one common norm.

    The forward pass of `nn.Embedding(max_norm=...)` makes that change in place, also in evaluation.
    """
    if weight.ndim != 2 or not weight.is_floating_point():
        return False
    tolerance = max(1e-5, 4 * torch.finfo(weight.dtype).eps)
    expected = values.to(weight.dtype)
    is_changed = (weight != expected).any(dim=1)
    new_rows = weight.detach()[is_changed].float()
    old_rows = expected[is_changed].float()
    scales = new_rows.norm(dim=1, keepdim=True) / old_rows.norm(dim=1, keepdim=True)
    is_scaled_down = bool(((scales > 0) & (scales <= 1 + tolerance)).all())
    if not (is_scaled_down and torch.allclose(new_rows, scales * old_rows, rtol=tolerance)):
        return False
    row_norms = (new_rows.norm(p=order, dim=1) for order in (1, 2, torch.inf))
    return any(torch.allclose(norms, norms[:1], rtol=tolerance) for norms in row_norms)
