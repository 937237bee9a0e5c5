"""SOAP."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor

from schuss.language import Options, Params, State, Update, call, register
from schuss.optimizers.adam import update_moments
from schuss.optimizers.factors import (
    Factors,
    check_frequency,
    compute_eigenpairs,
    merge_dimensions,
    move_to_solver_device,
)
from schuss.optimizers.matrix import MatrixOptimizer


def _make_factors(
    shape: tuple[int, ...], max_size: int, precondition_1d: bool, merge_dims: bool
) -> Factors:
    """Return a single block, with a basis for each dimension of at most `max_size`."""
    view_shape = merge_dimensions(shape, max_size) if merge_dims else tuple(shape)
    is_preconditioned = (len(shape) > 1 or precondition_1d) and 0 not in shape
    dims = tuple(dim for dim, size in enumerate(view_shape) if size <= max_size)
    return Factors(view_shape, dims if is_preconditioned else (), max_size)


def _get_packed_shape(
    shape: tuple[int, ...], max_precond_dim: int, precondition_1d: bool, merge_dims: bool
) -> tuple[int] | None:
    """Return the shape of the flat tensor that holds all factors, or None if there are none."""
    return _make_factors(shape, max_precond_dim, precondition_1d, merge_dims).get_packed_shape()


def _rotate_tensor(x: Tensor, bases: Tensor, factors: Factors, inverse: bool) -> Tensor:
    """Rotate `x` into the eigenbasis, or with `inverse` back out of it."""
    (block,) = factors.split_into_blocks(x)
    (block_bases,) = factors.unpack_factors(bases)
    matrices = [basis.T if inverse else basis for basis in block_bases]
    return factors.multiply_along_dims(block, matrices).reshape(x.shape)


def _update_bases(
    covariances: Tensor, bases: Tensor, m: Tensor, v: Tensor, factors: Factors, t: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the updated bases, and the moments `m` and `v` expressed in them."""
    new_bases = torch.empty_like(bases)
    (v_block,) = factors.split_into_blocks(v)
    matrices = (factors.unpack_factors(packed)[0] for packed in (covariances, bases, new_bases))
    for dim, covariance, basis, new_basis in zip(factors.dims, *matrices, strict=True):
        if t > 0:
            # One step of power iteration, with the columns sorted by their estimated eigenvalue.
            product = covariance @ basis
            order = (basis * product).sum(0).argsort(descending=True, stable=True)
            # This is `torch.linalg.qr(...).Q`, without the copy that extracts R.
            reflectors = torch.geqrf(move_to_solver_device(product.index_select(1, order)))
            new_basis.copy_(torch.linalg.householder_product(*reflectors))
            v_block = v_block.index_select(dim, order)
        elif decomposition := compute_eigenpairs(covariance):
            _, eigenvectors = decomposition
            new_basis.copy_(eigenvectors.flip(1).to(new_basis.dtype))
        else:
            new_basis.copy_(torch.eye(len(new_basis), device=new_basis.device))
    m = _rotate_tensor(m, bases, factors, inverse=True)
    m = _rotate_tensor(m, new_bases, factors, inverse=False)
    return new_bases, m, v_block.reshape(v.shape)


@register
class SOAP(MatrixOptimizer):
    """Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., arXiv 2409.11321).

        L ← β · L + (1 − β) · GGᵀ,  R ← β · R + (1 − β) · GᵀG,  with eigenvectors Q_L and Q_R
        N = Adam's direction for the gradient Q_Lᵀ G Q_R
        W ← (W − lr · Q_L N Q_Rᵀ) · (1 − lr · weight_decay)

    The first step only computes the eigenvectors, and changes no weight. If `params` is a module,
    the embeddings, the output head and all vectors use AdamW. See `schuss.MatrixOptimizer`.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates (β1, β2) of the EMAs of the gradient and of its square.
        shampoo_beta: The decay rate β of the gradient's covariance EMAs L and R. None means β2.
        eps: Added to the denominator for numerical stability.
        weight_decay: The coefficient of decoupled weight decay.
        precondition_frequency: The number of steps between updates of the eigenvectors.
        max_precond_dim: The largest dimension that is preconditioned. Each one of size n takes 2n²
            elements of state, and larger ones are not rotated.
        precondition_1d: Precondition 1-D parameters too. If `params` is a module, they still use
            AdamW by default.
        normalize_grads: Normalize each parameter's update to an RMS of 1, before the learning rate
            is applied.
        correct_bias: Apply Adam's bias correction.
        merge_dims: Merge trailing dimensions up to the size `max_precond_dim`, so that a
            convolution's weight is preconditioned as a matrix.
        adamw_lr: The initial learning rate of the parameters that use AdamW. A scheduler scales it
            in proportion to `lr`. None means `lr`.
        adamw_betas: The `betas` of the parameters that use AdamW.
        adamw_eps: The `eps` of the parameters that use AdamW.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    >>> optimizer = schuss.SOAP(model, lr=3e-3)
    """

    states = {
        "exp_avg": State(min_bits=8, former_bits=4),  # Both moments are in the eigenbasis.
        "exp_avg_sq": State(nonnegative=True, min_bits=8, former_bits=4),
        "covariances": State(shape=_get_packed_shape, exact=True),
        "bases": State(shape=_get_packed_shape, exact=True),
    }
    limits = {
        "betas": ("[0, 1)", "[0, 1)"),
        "eps": "(0, inf)",
        "precondition_frequency": "[1, inf)",
        "shampoo_beta": "[0, 1) or None",
        "max_precond_dim": "[0, inf)",
    }
    integers = ("max_precond_dim",)
    uses_weight_layout = False  # Each dimension has its own factor.

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        covariances: Tensor,
        bases: Tensor,
        *,
        step: Tensor,
        lr: Tensor,
        betas: tuple[Tensor, Tensor],
        shampoo_beta: Tensor | None,
        eps: Tensor,
        weight_decay: Tensor,
        precondition_frequency: Tensor,
        max_precond_dim: int,
        precondition_1d: bool,
        normalize_grads: bool,
        correct_bias: bool,
        merge_dims: bool = False,
    ) -> Update:
        factors = _make_factors(w.shape, max_precond_dim, precondition_1d, merge_dims)
        t = step - 1  # The first step only initializes the bases.

        def rotate_tensor(x: Tensor, *, inverse: bool) -> Tensor:
            return (
                call(_rotate_tensor, x, bases, factors, inverse, like=w, may_raise=False)
                if factors.dims
                else x
            )

        m, v = update_moments((t > 0) * rotate_tensor(g, inverse=False), exp_avg, exp_avg_sq, betas)
        direction = rotate_tensor(m / (v.sqrt() + eps), inverse=True)
        if normalize_grads:
            direction = direction / (direction.square().mean().sqrt() + eps)
        decay = (t > 0) * lr * weight_decay
        step_size = lr
        if correct_bias:
            step_size = lr * (1 - betas[1] ** t).sqrt() / (1 - betas[0] ** t.clamp(min=1))
        if factors.dims:
            beta = betas[1] if shampoo_beta is None else shampoo_beta
            covariances = call(
                factors.update_covariances, covariances, g, beta, like=covariances, may_raise=False
            )
            state = (bases, m, v)
            is_refresh_step = t % precondition_frequency == 0
            bases, m, v = call(
                _update_bases,
                covariances,
                *state,
                factors,
                t,
                like=state,
                may_raise=False,
                when=is_refresh_step,
            )
        delta = (1 - decay) * step_size * direction
        return Update(
            delta, decay=decay, exp_avg=m, exp_avg_sq=v, covariances=covariances, bases=bases
        )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10_000,
        *,
        precondition_1d: bool = False,
        normalize_grads: bool = False,
        correct_bias: bool = True,
        merge_dims: bool = False,
        adamw_lr: float | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)

    @staticmethod
    def check_group(group: Mapping[str, Any]) -> None:
        check_frequency(group)
