"""Prodigy."""

import math
from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor

from schuss.language import Optimizer, Options, Params, State, Update, register, total
from schuss.optimizers.decay import add_l2_penalty


@register
class Prodigy(Optimizer):
    """Adam that estimates its own learning rate, as `prodigyopt` (arXiv 2306.06101).

        m, v: Adam's moments of d · g
        s ← β3 · s + d² / d0 · lr · g
        n ← β3 · n + d² / d0 · lr · ⟨g, w0 − w⟩           over all weights
        d' = max(d, d_coef · n / ‖s‖₁)                    estimates the distance to a solution
        w ← w − d · lr · m / (√v + d' · eps)

    From Mishchenko and Defazio. The current estimate is `param_groups[0]["d"]`.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: A multiplier of the estimated learning rate d. Leave it at 1, or let a scheduler decay
            it from 1.
        betas: The decay rates (β1, β2) of the EMAs of the gradient and of its square.
        beta3: The decay rate of the sums s and n, from which d is estimated. None means √β2.
        eps: Added to the denominator for numerical stability.
        weight_decay: The weight decay coefficient: decoupled, unless `decouple` is False.
        decouple: Apply `weight_decay` as `AdamW` does, and not as an L2 penalty.
        use_bias_correction: Apply Adam's bias correction to the step size.
        safeguard_warmup: Leave `lr` out of s, so that a warm-up does not inflate d.
        d0: The initial value of the estimated learning rate d.
        d_coef: A multiplier of each new estimate of d.
        growth_rate: The largest factor by which d may grow in one step.
        fsdp_in_use: Must be False. Accepted for compatibility with `prodigyopt`. FSDP2 needs no
            flag.
        slice_p: Must be 1. To save memory, pass `state_dtype="int8"`.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> optimizer = schuss.Prodigy(torch.nn.Linear(4, 2), weight_decay=0.01)
    """

    states = {
        "step": State(),  # Unused, but prodigyopt's checkpoints contain it.
        "exp_avg": State(relative_to="exp_avg_sq"),
        "exp_avg_sq": State(nonnegative=True),
        "s": State(min_bits=8),
        "p0": State(initial="weight"),
        **dict.fromkeys(("d", "d_max"), State(shared=True, initial="d0")),
        "d_numerator": State(shared=True),
        "k": State(shared=True, initial=0),
    }
    limits = {
        "betas": ("[0, 1)", "[0, 1)"),
        "beta3": "[0, 1] or None",
        "growth_rate": "[1, inf]",
        "k": "[0, inf)",
        **dict.fromkeys(("eps", "d0", "d_coef"), "(0, inf)"),
    }

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        s: Tensor,
        p0: Tensor,
        d: Tensor,
        d_max: Tensor,
        d_numerator: Tensor,
        k: Tensor,
        *,
        lr: Tensor,
        betas: tuple[Tensor, Tensor],
        beta3: Tensor | None,
        eps: Tensor,
        weight_decay: Tensor,
        decouple: bool,
        use_bias_correction: bool,
        safeguard_warmup: bool,
        d0: Tensor,
        d_coef: Tensor,
        growth_rate: Tensor,
    ) -> Update:
        estimate_decay = betas[1].sqrt() if beta3 is None else beta3
        is_active = lr > 0  # A group with lr=0 keeps its state, and does not contribute to d.
        beta1, beta2, beta3 = (
            torch.where(is_active, beta, 1.0) for beta in (*betas, estimate_decay)
        )
        step_size = d * lr
        if use_bias_correction:
            step_size = step_size * (1 - betas[1] ** (k + 1)).sqrt() / (1 - betas[0] ** (k + 1))
        if not decouple:
            g = add_l2_penalty(g, w, weight_decay)
        m = beta1 * exp_avg + (1 - beta1) * d * g
        v = beta2 * exp_avg_sq + (1 - beta2) * d * d * g * g
        s = beta3 * s + d / d0 * (is_active * d if safeguard_warmup else step_size) * g

        numerator = estimate_decay * d_numerator + total(d / d0 * step_size * g * (p0 - w))
        denominator = total(is_active * s.abs())
        estimate = d_coef * numerator / denominator
        max_estimate = d_max.maximum(estimate)
        # growth_rate does not limit the first increase.
        growth_base = torch.where(d == d0, d.maximum(estimate), d)
        bounded_estimate = max_estimate.minimum(growth_base * growth_rate)
        # A non-finite estimate leaves the shared state unchanged. A NaN then shows in the weights.
        is_finite = estimate.isfinite()
        d_next = bounded_estimate.where(is_finite, d)
        d_max = max_estimate.where(is_finite, d_max)
        d_numerator = numerator.where(is_finite, d_numerator)

        has_seen_gradient = denominator != 0
        step_size = step_size * has_seen_gradient
        k = k + has_seen_gradient
        decay = step_size * weight_decay if decouple else None
        # Without momentum, m must be d' · g.
        step_size = step_size * torch.where(betas[0] == 0, d_next / d, 1.0)
        delta = step_size * m / (v.sqrt() + d_next * eps)
        shared_state = dict(k=k, d=d_next, d_max=d_max, d_numerator=d_numerator)
        return Update(delta, decay=decay, exp_avg=m, exp_avg_sq=v, s=s, p0=p0, **shared_state)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **options: Unpack[Options],
    ) -> None:
        if slice_p != 1:
            raise ValueError(
                f"slice_p is not supported, but is {slice_p}. To save memory, pass "
                "state_dtype='int8'"
            )
        if fsdp_in_use:
            raise ValueError(
                "fsdp_in_use is for FSDP1, which is not supported. fully_shard needs no flag"
            )
        del slice_p, fsdp_in_use  # They are not group keys.
        super().__init__(params, locals(), **options)

    @staticmethod
    def check_group(group: Mapping[str, Any]) -> None:
        if group["max_weight_norm"] is not None:
            raise ValueError(
                "max_weight_norm has no meaning in Prodigy, because rescaling the weights would "
                f"distort the estimate d. Omit max_weight_norm={group['max_weight_norm']}"
            )
