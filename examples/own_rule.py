"""A custom optimizer with a fused kernel: AdaBelief (Zhuang et al., arXiv 2010.07468)."""

import torch
from torch import nn

import schuss


class AdaBelief(schuss.Optimizer):
    states = {"exp_avg": schuss.State(), "exp_avg_var": schuss.State(nonnegative=True)}
    limits = {"betas": ("[0, 1)", "[0, 1)"), "eps": "[0, inf)"}

    @staticmethod
    def rule(w, g, exp_avg, exp_avg_var, *, step, lr, betas, eps, weight_decay):
        beta1, beta2 = betas
        m = beta1 * exp_avg + (1 - beta1) * g
        s = beta2 * exp_avg_var + (1 - beta2) * (g - m) ** 2 + eps
        delta = lr * m / (1 - beta1**step) / ((s / (1 - beta2**step)).sqrt() + eps)
        return schuss.Update(delta, decay=lr * weight_decay, exp_avg=m, exp_avg_var=s)

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-16, weight_decay=0.0, **options):
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults, **options)


def main() -> None:
    torch.manual_seed(0)
    x = torch.rand(512, 2) * 4 - 2
    y = (2 * x[:, :1]).sin() * x[:, 1:]
    model = nn.Sequential(
        nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)
    )

    # The base class provides parameter groups, gradient clipping and quantized state.
    optimizer = AdaBelief(model, lr=1e-2, weight_decay=0.01, max_grad_norm=1.0, state_dtype="int8")
    for step in range(301):
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step:3}  loss {loss.item():.5f}")
    print(optimizer.report())


if __name__ == "__main__":
    main()
