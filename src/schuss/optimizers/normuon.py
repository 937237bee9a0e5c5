"""NorMuon."""

from typing import Any, Literal, Unpack

import torch
from torch import Tensor

from schuss.language import Options, Params, State, Update, call, orthogonalize, register
from schuss.optimizers.muon import Coefficients, Muon, Scale, Split, get_output_dim


def _get_input_dims(ndim: int, flatten: bool | None, transposed: bool) -> tuple[int, ...]:
    """Return the dimensions that index the inputs of one neuron."""
    first_matrix_dim = get_output_dim(ndim, flatten, transposed=False)
    neuron_dim = get_output_dim(ndim, flatten, transposed)
    return tuple(dim for dim in range(first_matrix_dim, ndim) if dim != neuron_dim)


def _get_row_var_shape(
    shape: tuple[int, ...], flatten: bool | None, transposed: bool
) -> tuple[int, ...]:
    """Return the shape of `row_var`, which has one element for each neuron."""
    input_dims = _get_input_dims(len(shape), flatten, transposed)
    return tuple(1 if dim in input_dims else size for dim, size in enumerate(shape))


def _sum_within_splits(x: Tensor, split: Any, dim: int) -> Tensor:
    """Replace each element of `x` by the sum along `dim` of the split that contains it."""
    parts = x.chunk(split, dim) if isinstance(split, int) else x.split(list(split), dim)
    return torch.cat([part.sum(dim, keepdim=True).expand_as(part) for part in parts], dim)


@register
class NorMuon(Muon):
    """Muon with an adaptive learning rate for each neuron (Li et al., arXiv 2510.05491).

        O = Muon's direction
        v ← β2 · v + (1 − β2) · the mean of O² over each row
        P = O / (√v + 1e-10)
        w ← w · (1 − lr · weight_decay) − lr · scale · P · ‖O‖ / ‖P‖

    The norms are computed for each matrix of a stack, and for each part of a `split`.
    The defaults were tuned on short runs of a small transformer. For long runs of a large model,
    also try the usual `lr=0.02, momentum=0.95`.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        weight_decay: The coefficient of decoupled weight decay.
        momentum: The momentum factor: the decay rate of the gradient's EMA.
        nesterov: Use Nesterov momentum.
        ns_coefficients: The coefficients (a, b, c) of the Newton-Schulz iteration, a list with one
            triple for each iteration, or "polar_express", which converges faster.
        eps: The lower bound of the norm by which the momentum is divided before the iteration.
            Values below 1e-6 have no effect.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: Selects `scale`, the factor on the learning rate of a matrix with r output and
            c input features: √max(1, r / c) for None or "original", √(r / c) for
            "spectral_unclamped", and 0.2 · √max(r, c) for "match_rms_adamw", with which AdamW's
            learning rate and weight decay carry over.
        beta2: The decay rate of v, the EMA of each neuron's mean squared update.
        split: Orthogonalize the parts of a fused weight, such as a QKV projection, separately. Pass
            the number of equal parts along the output features, a list of their sizes, or "auto",
            which finds the fused projections of a module.
        adamw_lr: The initial learning rate of the parameters that use AdamW. A scheduler scales it
            in proportion to `lr`. None means `lr / 8`, or `lr` with "match_rms_adamw".
        adamw_betas: The `betas` of the parameters that use AdamW.
        adamw_eps: The `eps` of the parameters that use AdamW.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    >>> optimizer = schuss.NorMuon(model)
    """

    states = Muon.states | {
        "row_var": State(shape=_get_row_var_shape, nonnegative=True, exact=True)
    }
    limits = Muon.limits | {"beta2": "[0, 1)"}
    width_factors = staticmethod(Muon.width_factors)

    @staticmethod
    def rule(  # type: ignore[override]
        w: Tensor,
        g: Tensor,
        momentum_buffer: Tensor,
        row_var: Tensor,
        *,
        lr: Tensor,
        weight_decay: Tensor,
        momentum: Tensor,
        nesterov: bool,
        ns_coefficients: Any,
        eps: Tensor,
        ns_steps: Tensor,
        adjust_lr_fn: Scale | None,
        beta2: Tensor,
        flatten: bool | None,
        transposed: bool = False,
        split: Split = None,
    ) -> Update:
        m = momentum_buffer.lerp(g, 1 - momentum)
        direction = orthogonalize(
            g.lerp(m, momentum) if nesterov else m,
            ns_coefficients,
            ns_steps,
            eps,
            flatten=bool(flatten),
            transposed=transposed,
            split=split,
            scale=adjust_lr_fn or "original",
        )
        dim = get_output_dim(w.ndim, flatten, transposed)

        def sum_over_neurons(x: Tensor) -> Tensor:
            return (
                call(_sum_within_splits, x, split, dim, like=x, may_raise=False)
                if split
                else x.sum(dim, keepdim=True)
            )

        mean_square = direction.square().mean(
            _get_input_dims(w.ndim, flatten, transposed), keepdim=True
        )
        v = row_var.lerp(mean_square, 1 - beta2)
        neuron_scale = 1 / (v.sqrt() + 1e-10)
        square_sum = sum_over_neurons(mean_square)
        scaled_square_sum = sum_over_neurons(mean_square * neuron_scale * neuron_scale)
        square_ratio = torch.where(scaled_square_sum == 0, 0.0, square_sum / scaled_square_sum)
        step_size = lr * neuron_scale * square_ratio.sqrt()
        return Update(step_size * direction, decay=lr * weight_decay, momentum_buffer=m, row_var=v)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.04,
        weight_decay: float = 0.1,
        momentum: float = 0.8,
        nesterov: bool = True,
        ns_coefficients: Coefficients = "polar_express",
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Scale | None = None,
        beta2: float = 0.95,
        *,
        split: Split | Literal["auto"] = None,
        adamw_lr: float | None = None,
        adamw_betas: tuple[float, float] = (0.8, 0.95),
        adamw_eps: float = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        super(Muon, self).__init__(params, dict(locals(), flatten=None), **options)
