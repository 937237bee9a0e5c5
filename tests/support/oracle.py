"""Each algorithm and option in plain float64 torch calls, sharing no code with schuss.

Each `step_*` function takes the weight `w`, the gradient `g`, the state, the group's
hyperparameters and the number `t` of completed steps. It returns (delta, decay), and the new weight
is `w * (1 - decay) - delta`.
"""

from collections import defaultdict

import torch


def step_lion(w, g, state, group, t):
    beta1, beta2 = group["betas"]
    direction = torch.sign(beta1 * state["m"] + (1 - beta1) * g)
    state["m"] = beta2 * state["m"] + (1 - beta2) * g
    decay = group["weight_decay"] / (
        group["initial_lr"] if group.get("decoupled_weight_decay") else 1
    )
    return group["effective_lr"] * direction, group["effective_lr"] * decay


def step_lars(w, g, state, group, t):
    denominator = g.norm() + group["weight_decay"] * w.norm()
    trust_ratio = group["eta"] * w.norm() / denominator if w.norm() > 0 and denominator > 0 else 1
    update = group["effective_lr"] * trust_ratio * (g + group["weight_decay"] * w)
    state["buf"] = group["momentum"] * state["buf"] + update
    return state["buf"], 0


def update_adam_moments(g, state, group, t):
    """Update the two moments in `state`, and return their bias-corrected values."""
    beta1, beta2, *_ = group["betas"]
    state["m"] = beta1 * state["m"] + (1 - beta1) * g
    state["v"] = beta2 * state["v"] + (1 - beta2) * g**2
    return state["m"] / (1 - beta1 ** (t + 1)), state["v"] / (1 - beta2 ** (t + 1))


def step_lamb(w, g, state, group, t):
    m, v = update_adam_moments(g, state, group, t)
    direction = m / (v.sqrt() + group["eps"])
    update_norm = (direction + group["weight_decay"] * w).norm()
    trust_ratio = w.norm() / update_norm if w.norm() > 0 and update_norm > 0 else 1
    step_size = group["effective_lr"] * trust_ratio
    return step_size * direction, step_size * group["weight_decay"]


def step_ademamix(w, g, state, group, t):
    m, v = update_adam_moments(g, state, group, t)
    beta3 = group["betas"][2]
    state["slow"] = beta3 * state["slow"] + (1 - beta3) * g
    lr = group["effective_lr"]
    delta = lr * (m + group["alpha"] * state["slow"]) / (v.sqrt() + group["eps"])
    return delta, lr * group["weight_decay"]


def step_sparse_adam(w, g, state, group, t):
    update_adam_moments(g, state, group, t)
    beta1, beta2 = group["betas"]
    step_size = group["effective_lr"] * (1 - beta2 ** (t + 1)) ** 0.5 / (1 - beta1 ** (t + 1))
    return step_size * state["m"] / (state["v"].sqrt() + group["eps"]), 0


def step_adopt(w, g, state, group, t):
    beta1, beta2 = group["betas"]
    g = g + group["weight_decay"] * w
    if t:
        scaled = (g / state["v"].sqrt().clamp(min=group["eps"])).clamp(-(t**0.25), t**0.25)
        state["m"] = beta1 * state["m"] + (1 - beta1) * scaled
    state["v"] = beta2 * state["v"] + (1 - beta2) * g**2 if t else g**2
    return group["effective_lr"] * state["m"] * torch.ones_like(w), 0


def step_adan(w, g, state, group, t):
    beta2 = group["betas"][1]
    grad_difference = g - state["g"] if t else 0 * g
    state["g"] = g
    samples = (g, grad_difference, (g + beta2 * grad_difference) ** 2)
    debiased = []
    for key, beta, sample in zip("mvn", group["betas"], samples, strict=True):
        state[key] = beta * state[key] + (1 - beta) * sample
        debiased.append(state[key] / (1 - beta ** (t + 1)))
    m, v, n = debiased
    delta = group["effective_lr"] * (m + beta2 * v) / (n.sqrt() + group["eps"])
    shrinkage = 1 / (1 + group["effective_lr"] * group["weight_decay"])
    return delta * shrinkage, 1 - shrinkage


def step_stable_adamw(w, g, state, group, t):
    m, v = update_adam_moments(g, state, group, t)
    rms = (g**2 / v.clamp(min=group["eps"] ** 2)).mean().sqrt()
    step_size = group["effective_lr"] / max(1, rms)
    return step_size * m / (v.sqrt() + group["eps"]), step_size * group["weight_decay"]


def step_keras_sgd(w, g, state, group, t):
    effective_lr = max(0, group["lr"] - group["decay"] * t) * group["lr_mult"]
    state["v"] = group["momentum"] * state["v"] - effective_lr * g
    return -(
        group["momentum"] * state["v"] - effective_lr * g if group.get("nesterov") else state["v"]
    ), 0


def step_keras_rmsprop(w, g, state, group, t):
    state["a"] = group["rho"] * state["a"] + (1 - group["rho"]) * g**2
    return group["effective_lr"] * g / torch.sqrt(state["a"] + group["epsilon"]), 0


def step_keras_adagrad(w, g, state, group, t):
    state["a"] = state["a"] + g**2
    return group["effective_lr"] * g / torch.sqrt(state["a"] + group["epsilon"]), 0


def step_keras_adadelta(w, g, state, group, t):
    state["a"] = group["rho"] * state["a"] + (1 - group["rho"]) * g**2
    u = g * (state["d"] + group["epsilon"]) ** 0.5 / torch.sqrt(state["a"] + group["epsilon"])
    state["d"] = group["rho"] * state["d"] + (1 - group["rho"]) * u**2
    return group["effective_lr"] * u, 0


FORMULAS = {
    "Lion": step_lion,
    "LARS": step_lars,
    "LAMB": step_lamb,
    "AdEMAMix": step_ademamix,
    "SparseAdam": step_sparse_adam,
    "ADOPT": step_adopt,
    "Adan": step_adan,
    "StableAdamW": step_stable_adamw,
    "classic.SGD": step_keras_sgd,
    "classic.RMSprop": step_keras_rmsprop,
    "classic.Adagrad": step_keras_adagrad,
    "classic.Adadelta": step_keras_adadelta,
}


def make_torch_formula(case):
    """Return a `step_*` function that runs torch.optim and separates its decoupled decay."""

    def step_torch(w, g, state, group, t):
        if t == 0:
            state["w"] = w.clone()
            state["torch"] = getattr(torch.optim, case.name)(
                [state["w"]], **(case.hyperparameters | {"maximize": False})
            )
        state["w"].copy_(w).grad = g
        state["torch"].param_groups[0]["lr"] = group[
            "lr" if case.name == "Rprop" else "effective_lr"
        ]
        eta = float(state["torch"].state[state["w"]].get("eta", group["effective_lr"]))
        try:
            torch.set_default_dtype(torch.float64)  # for its scalars
            state["torch"].step()
        finally:
            torch.set_default_dtype(torch.float32)
        if case.name == "Rprop":  # whose lr is only its first step size
            return group["lr_mult"] * (w - state["w"]), 0
        decoupled = case.name == "AdamW" or group.get("decoupled_weight_decay")
        decay = group["effective_lr"] * group["weight_decay"] if decoupled else 0
        decay += eta * group.get("lambd", 0)
        return w * (1 - decay) - state["w"], decay

    return step_torch


def clip_unitwise(g, w, ratio):
    def compute_unit_norms(x):
        return x.norm() if x.ndim < 2 else x.flatten(1).norm(dim=1).view(-1, *[1] * (x.ndim - 1))

    return g * (
        ratio * compute_unit_norms(w).clamp(min=1e-3) / compute_unit_norms(g).clamp(min=1e-6)
    ).clamp(max=1)


class Oracle:
    """A reference optimizer with the `param_groups` and `step` that `run_steps` needs."""

    def __init__(self, case, params, **options):
        self.weights = [param.detach().double().clone() for param in params]
        self.averages = [w.clone() for w in self.weights]
        self.states = [defaultdict(float) for _ in params]
        self.formula = FORMULAS.get(case.name) or make_torch_formula(case)
        self.param_groups = [
            {"params": self.weights, "lr_mult": 1, **case.hyperparameters, **options}
        ]
        self.initial_lr = self.param_groups[0]["lr"]
        self.steps = 0

    def step(self):
        group = self.param_groups[0] | {"initial_lr": self.initial_lr}
        group["effective_lr"] = group["lr"] * group["lr_mult"]
        self.grad_norm = torch.cat([w.grad.flatten() for w in self.weights]).norm()
        max_grad_norm = group.get("max_grad_norm", torch.inf)
        for w, average, state in zip(self.weights, self.averages, self.states, strict=True):
            g = w.grad * (max_grad_norm / self.grad_norm if self.grad_norm > max_grad_norm else 1)
            g = clip_unitwise(g, w, group["adaptive_clip"]) if "adaptive_clip" in group else g
            g = (
                (-g if group.get("maximize") else g)
                + group.get("l1", 0) * w.sign()
                + group.get("l2", 0) * w
            )
            delta, decay = self.formula(w, g, state, group, self.steps)
            if group.get("cautious_decay"):
                decay = (delta * w >= 0).double() * decay
            if group.get("cautious") and w.numel():
                mask = (delta * g > 0).double()
                delta = delta * mask / max(mask.mean(), 1e-3)
            w.mul_(1 - decay).sub_(delta)
            if "max_weight_norm" in group and w.ndim >= 2:
                for row in w:
                    if row.norm() > group["max_weight_norm"]:
                        row *= group["max_weight_norm"] / row.norm()
            n = self.steps + 1
            ema_every = group.get("ema_every", 1)
            ema_decay = group.get("ema_decay", 1)
            ema_decay = (
                min(ema_decay, (1 + n) / (10 + n)) if group.get("ema_warmup", True) else ema_decay
            )
            average += (n % ema_every == 0) * (1 - ema_decay**ema_every) * (w - average)
        self.steps += 1
