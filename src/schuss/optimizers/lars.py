"""LARS."""

from typing import Unpack

import torch
from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register


@register
class LARS(Optimizer):
    """Momentum SGD with a trust ratio for each tensor (You et al., arXiv 1708.03888).

        trust = eta · ‖w‖ / (‖g‖ + weight_decay · ‖w‖)
        buf ← momentum · buf + lr · trust · (g + weight_decay · w)
        w ← w − buf

    `trust` is 1 if ‖w‖ or its denominator is 0, and in groups with `trust_ratio=False`. In a group
    with `lr_in_momentum=False`, `lr` is applied outside the momentum buffer, as in `SGD`. Loading a
    checkpoint from timm or pytorch_optimizer sets that key.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate, typically 1 to 40 with `eta=1e-3`. Required unless every group has
            one.
        momentum: The momentum factor.
        weight_decay: The coefficient of the L2 penalty, which is added to the gradient.
        eta: The trust coefficient, which multiplies the ratio of the weight and gradient norms.
        nesterov: Use Nesterov momentum, as in timm.
        eps: Added to the denominator of `trust`, as in timm.
        trust_clip: Use min(lr, trust) instead of lr · trust, as LARC does.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.LARS(torch.nn.Linear(4, 2).parameters(), lr=4.0)
    """

    states = {"momentum_buffer": State(min_bits=8, former_bits=4)}
    limits = {"eta": "[0, inf)", "eps": "[0, inf) or None"}

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        momentum_buffer: Tensor,
        *,
        lr: Tensor,
        momentum: Tensor,
        weight_decay: Tensor,
        eta: Tensor,
        trust_ratio: bool,
        nesterov: bool = False,
        eps: Tensor | None = None,
        trust_clip: bool = False,
        lr_in_momentum: bool = True,
    ) -> Update:
        scale = lr if lr_in_momentum else torch.ones_like(lr)
        if trust_ratio:
            weight_norm = w.norm()
            update_norm = g.norm() + weight_decay * weight_norm
            trust = eta * weight_norm / (update_norm if eps is None else update_norm + eps)
            trust = torch.where((weight_norm == 0) | (update_norm == 0), 1.0, trust)
            if not trust_clip:
                scale = scale * trust
            elif lr_in_momentum:
                scale = lr.minimum(trust)
            else:
                scale = torch.where(trust < lr, trust / lr, 1.0)
            scale = scale.clamp(max=torch.finfo(w.dtype).max)  # trust overflows as ‖g‖ approaches 0
        scaled_g = scale * (g + weight_decay * w)
        buffer = momentum * momentum_buffer + scaled_g
        delta = scaled_g + momentum * buffer if nesterov else buffer
        return Update(delta if lr_in_momentum else lr * delta, momentum_buffer=buffer)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        momentum: float = 0.9,
        weight_decay: float = 5e-4,
        eta: float = 1e-3,
        *,
        nesterov: bool = False,
        eps: float | None = None,
        trust_clip: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, dict(locals(), trust_ratio=True), **options)
