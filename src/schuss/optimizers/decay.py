"""Weight decay as an L2 penalty, which is added to the gradient."""

import torch
from torch import Tensor


def add_l2_penalty(g: Tensor, w: Tensor, weight_decay: Tensor) -> Tensor:
    """Return `g + weight_decay * w`, or `g` if `weight_decay` is 0.

    The second case avoids the NaN of `0 * w` for an infinite weight, such as a masked logit.
    """
    return torch.where(weight_decay == 0, g, g + weight_decay * w)
