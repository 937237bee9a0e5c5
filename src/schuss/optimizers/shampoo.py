"""Shampoo."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, Unpack

import torch
from torch import Tensor

from schuss.language import Options, Params, State, Update, call, register
from schuss.optimizers.adam import compute_adam_delta, update_moments
from schuss.optimizers.factors import Factors, check_frequency, compute_eigenpairs, merge_dimensions
from schuss.optimizers.matrix import MatrixOptimizer


def _make_factors(
    shape: tuple[int, ...], block_size: int, precondition_1d: bool, merge_dims: bool
) -> Factors:
    """Return the blocks of a weight, and the dimensions that get a preconditioner."""
    view_shape = merge_dimensions(shape, block_size) if merge_dims else tuple(shape)
    is_preconditioned = (len(shape) > 1 or precondition_1d) and 0 not in shape
    dims = tuple(range(len(view_shape))) if is_preconditioned else ()
    return Factors(view_shape, dims, block_size)


def _get_packed_shape(
    shape: tuple[int, ...], max_precond_dim: int, precondition_1d: bool, merge_dims: bool
) -> tuple[int] | None:
    """Return the shape of the flat tensor that holds all factors, or None if there are none."""
    return _make_factors(shape, max_precond_dim, precondition_1d, merge_dims).get_packed_shape()


def _recompute_roots(
    roots: Tensor, covariances: Tensor, factors: Factors, bias_correction: float, eps: float
) -> Tensor:
    """Return the inverse roots of `covariances`. A failed decomposition keeps the old root."""
    roots = roots.clone()
    exponent = -1 / (2 * len(factors.dims))
    root_matrices = chain.from_iterable(factors.unpack_factors(roots))
    covariance_matrices = chain.from_iterable(factors.unpack_factors(covariances))
    for root, covariance in zip(root_matrices, covariance_matrices, strict=True):
        if decomposition := compute_eigenpairs(covariance):
            eigenvalues, eigenvectors = decomposition
            eigenvalues = (eigenvalues - eigenvalues[0].clamp(max=0)) / bias_correction + eps
            root.copy_((eigenvectors * eigenvalues**exponent @ eigenvectors.T).to(root.dtype))
    return roots


def _graft_direction(m: Tensor, adam_direction: Tensor, roots: Tensor, factors: Factors) -> Tensor:
    """Return Shampoo's direction with Adam's norm in each block, or Adam's if it has no roots."""
    result = adam_direction.clone(memory_format=torch.contiguous_format)
    blocks = zip(
        factors.split_into_blocks(m),
        factors.split_into_blocks(result),
        factors.unpack_factors(roots),
        strict=True,
    )
    for m_block, result_block, block_roots in blocks:
        direction = factors.multiply_along_dims(m_block, block_roots)
        # The norm of the unscaled direction can overflow.
        direction = direction / direction.abs().amax().clamp(min=torch.finfo(m.dtype).tiny)
        norm = torch.linalg.vector_norm(direction)
        grafted = direction * (torch.linalg.vector_norm(result_block) / norm)
        result_block.copy_(torch.where(norm == 0, result_block, grafted))
    return result


@register
class Shampoo(MatrixOptimizer):
    """Block-diagonal Shampoo, with the update norm of Adam (Shi et al., arXiv 2309.06497).

        L ← β · L + (1 − β) · GGᵀ,  R ← β · R + (1 − β) · GᵀG
        S = L̂^(−1/4) · m̂ · R̂^(−1/4)            D = m̂ / (√v̂ + eps)
        W ← W · (1 − lr · weight_decay) − lr · S · ‖D‖ / ‖S‖

    m̂ and v̂ are Adam's bias-corrected moments. A block with k dimensions has k covariance matrices,
    each raised to the power −1/(2k). Until these inverse roots are first computed, the update is
    Adam's. If `params` is a module, the embeddings, the output head and all vectors use AdamW. See
    `schuss.MatrixOptimizer`.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates (β1, β2) of the EMAs of the gradient and of its square.
        shampoo_beta: The decay rate β of the gradient's covariance EMAs L and R. None means β2, and
            1 makes them sums.
        eps: Added to the denominator for numerical stability.
        weight_decay: The coefficient of decoupled weight decay.
        precondition_frequency: The number of steps between computations of the inverse roots.
        max_precond_dim: The block size: a larger dimension is split into blocks, each with its own
            preconditioner.
        precondition_1d: Precondition 1-D parameters too. If `params` is a module, they still use
            AdamW by default.
        merge_dims: Merge trailing dimensions up to the size `max_precond_dim`, so that a
            convolution's weight is preconditioned as a matrix.
        shampoo_eps: Added to the eigenvalues of L and R.
        adamw_lr: The initial learning rate of the parameters that use AdamW. A scheduler scales it
            in proportion to `lr`. None means `lr`.
        adamw_betas: The `betas` of the parameters that use AdamW.
        adamw_eps: The `eps` of the parameters that use AdamW.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    >>> optimizer = schuss.Shampoo(model, lr=3e-3)
    """

    states = {
        # With low-rank gradients, the inverse roots amplify any rounding error.
        "exp_avg": State(exact=True, former_bits=8),
        "exp_avg_sq": State(nonnegative=True, min_bits=8, former_bits=4),
        "covariances": State(shape=_get_packed_shape, exact=True),
        "roots": State(shape=_get_packed_shape, exact=True),
    }
    limits = {
        "betas": ("[0, 1)", "[0, 1)"),
        **dict.fromkeys(("eps", "shampoo_eps"), "(0, inf)"),
        **dict.fromkeys(("precondition_frequency", "max_precond_dim"), "[1, inf)"),
        "shampoo_beta": "[0, 1] or None",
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
        roots: Tensor,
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
        merge_dims: bool,
        shampoo_eps: Tensor,
    ) -> Update:
        factors = _make_factors(w.shape, max_precond_dim, precondition_1d, merge_dims)
        m, v = update_moments(g, exp_avg, exp_avg_sq, betas)
        direction = compute_adam_delta(m, v, step, 1.0, betas, eps)
        if factors.dims:
            beta = betas[1] if shampoo_beta is None else shampoo_beta
            bias_correction = torch.where(beta < 1, 1 - beta**step, 1.0)
            is_refresh_step = step % precondition_frequency == 0
            covariances = call(
                factors.update_covariances, covariances, g, beta, like=covariances, may_raise=False
            )
            roots = call(
                _recompute_roots,
                roots,
                covariances,
                factors,
                bias_correction,
                shampoo_eps,
                like=roots,
                may_raise=False,
                when=is_refresh_step,
            )
            direction = call(
                _graft_direction, m, direction, roots, factors, like=w, may_raise=False
            )
        state = dict(exp_avg=m, exp_avg_sq=v, covariances=covariances, roots=roots)
        return Update(lr * direction, decay=lr * weight_decay, **state)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precond_dim: int = 1024,
        *,
        precondition_1d: bool = False,
        merge_dims: bool = True,
        shampoo_eps: float = 1e-12,
        adamw_lr: float | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals(), **options)

    @staticmethod
    def check_group(group: Mapping[str, Any]) -> None:
        check_frequency(group)
